//! Captures packets with every opcode of RC and UD in the file that it is given, for `make wire-test`.

fn main() {
    let path = std::env::args_os().nth(1).expect("the name of a pcap file");
    tagwire_trials::fuzz::capture_any_requests(path.as_ref());
}
