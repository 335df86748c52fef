//! Listening on a name, and inserting one. Every socket here is on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};
use tagwire::{
    Address, AddressError, Device, Endpoint, Error, HostPort, Lookup, NameFailure, Selector,
};

const PATIENCE: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_millis(300);

fn open_with(timeout: Duration) -> Endpoint {
    Endpoint::builder().device(Device::emulated()).connect_timeout(timeout).open().unwrap()
}

fn open() -> Endpoint {
    open_with(PATIENCE)
}

/// A port that nothing listens on. While the socket is open, the system gives it to nobody
/// who asks for any port, and an endpoint can still listen there.
fn reserve() -> (OwnedFd, HostPort) {
    static NEXT: AtomicU8 = AtomicU8::new(2);
    let ip = [127, 0, 0, NEXT.fetch_add(1, Ordering::Relaxed)];
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from((ip, 0))).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    let bound = SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap();
    (socket, bound.into())
}

fn reaches(client: &Endpoint, name: impl ToString, server: &Endpoint) {
    let peer = client.insert(&name.to_string().parse().unwrap()).unwrap();
    assert_eq!(client.address_of(peer).unwrap(), server.address());
    server.receive(Selector::tag(1), vec![0; 8], 0).unwrap();
    client.inject(peer, 1, b"hello").unwrap();
    assert_eq!(server.wait(PATIENCE).unwrap().bytes().unwrap(), b"hello");
}

fn cause<T: std::fmt::Debug>(outcome: Result<T, Error>) -> NameFailure {
    match outcome {
        Err(Error::Name(error)) => {
            assert!(error.to_string().starts_with(&format!("{} ", error.name())), "{error}");
            error.cause()
        }
        other => panic!("{other:?} is no failure of a name"),
    }
}

/// A server of another kind, for one client.
fn mock(serve: impl FnOnce(&mut TcpStream) + Send + 'static) -> Address {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let name = HostPort::from(listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        serve(&mut client);
        _ = client.read_to_end(&mut Vec::new());
    });
    name.into()
}

#[test]
fn a_name_is_an_address_as_text_and_as_bytes() {
    for (typed, shown) in [
        ("7471", "127.0.0.1:7471"),
        (" :7471\n", "127.0.0.1:7471"),
        ("10.1.2.3:0", "10.1.2.3:0"),
        ("[::1]:65535", "[::1]:65535"),
        ("[fe80::1%1]:1", "[fe80::1%1]:1"),
        ("Node-1.Example : 80", "node-1.example:80"),
        ("twenty-five.characters.xx:1", "twenty-five.characters.xx:1"),
        // Too long to keep, so it is looked up. The C library reads it as octal, and asks nobody.
        ("000000177.00000.00000.00001:1", "127.0.0.1:1"),
    ] {
        let address: Address = typed.parse().unwrap();
        assert_eq!(address.to_string(), shown);
        assert_eq!(address.name(), Some(shown.parse().unwrap()));
        assert_eq!(Address::from_bytes(&address.to_bytes()), Ok(address));
        for at in 0..Address::LEN {
            let mut bytes = address.to_bytes();
            bytes[at] ^= 1;
            assert_eq!(Address::from_bytes(&bytes), Err(AddressError::Damaged));
        }
    }
    for typed in
        ["node1:", "65536", "a:65536", "::1", "::1:80", "a b:1", "a/b:1", "10.0.0.1", "é:1"]
    {
        assert_eq!(typed.parse::<Address>(), Err(AddressError::BadName), "{typed}");
    }
    assert_eq!(open().address().name(), None);
}

#[test]
fn a_client_inserts_the_name_that_a_server_listens_on() {
    let (server, client) = (open(), open());
    let bare = server.listen("0").unwrap();
    assert_eq!(bare.to_string(), format!("127.0.0.1:{}", bare.port()));
    reaches(&client, bare, &server);
    reaches(&client, bare.port(), &server);
    reaches(
        &client,
        format!("localhost:{}", server.listen("localhost:0").unwrap().port()),
        &server,
    );
    assert_eq!(client.insert(&bare.into()).unwrap(), client.insert(&server.address()).unwrap());
    match TcpListener::bind("[::1]:0") {
        Ok(_) => reaches(&client, server.listen("[::1]:0").unwrap(), &server),
        Err(_) => assert_eq!(cause(server.listen("[::1]:0")), NameFailure::NotLocal),
    }
}

#[test]
fn it_listens_only_on_its_address_and_only_until_it_closes() {
    let ((_reserved, name), server) = (reserve(), open());
    assert_eq!(server.listen(&name.to_string()).unwrap(), name);
    assert!(TcpStream::connect(("127.0.1.200", name.port())).is_err());
    assert_eq!(cause(open().listen(&name.to_string())), NameFailure::InUse);
    // A context that outlasts the endpoint does not keep the port.
    let _context = server.share();
    server.close().unwrap();
    assert!(TcpStream::connect(name.to_string()).is_err());
}

#[test]
fn a_client_waits_for_its_server_and_reaches_a_restarted_one() {
    let ((_reserved, name), client) = (reserve(), open());
    let lookup = Lookup::start(name, Some(PATIENCE));
    assert!(lookup.wait(BRIEF).is_none());
    assert_eq!(cause(Lookup::once(name).wait(PATIENCE).unwrap()), NameFailure::NoAnswer);
    let first = open();
    first.listen(&name.to_string()).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert_eq!(runtime.block_on(lookup).unwrap(), first.address());
    reaches(&client, name, &first);

    // This leaves a connection behind on the server's port.
    TcpStream::connect(name.to_string()).unwrap().read_to_end(&mut Vec::new()).unwrap();
    drop(first);
    let second = open();
    second.listen(&name.to_string()).unwrap();
    reaches(&client, name, &second);
}

#[test]
fn what_is_not_an_endpoint_gives_its_own_error() {
    let (hasty, patient) = (open_with(BRIEF), open());
    let (_reserved, absent) = reserve();
    assert_eq!(cause(hasty.insert(&absent.into())), NameFailure::NoAnswer);
    assert_eq!(cause(patient.insert(&"0".parse().unwrap())), NameFailure::NoPort);
    assert_eq!(cause(hasty.insert(&mock(|_| ()))), NameFailure::Silent);

    let says = |bytes: Vec<u8>| mock(move |client| client.write_all(&bytes).unwrap());
    assert_eq!(cause(patient.insert(&says(b"SSH-2.0\r\n".into()))), NameFailure::NotTagwire);
    let web = mock(|client| {
        client.read_exact(&mut [0]).unwrap();
        client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    });
    assert_eq!(cause(patient.insert(&web)), NameFailure::NotTagwire);

    let mut older = patient.address().to_bytes();
    older[0] = 1;
    let checksum = crc32fast::hash(&older[..28]);
    older[28..].copy_from_slice(&checksum.to_be_bytes());
    for address in [older, Address::from(absent).to_bytes()] {
        let server = says([&b"tagwire\n"[..], &address].concat());
        assert_eq!(cause(patient.insert(&server)), NameFailure::OtherRelease);
    }
}

#[test]
fn a_greeting_may_come_in_pieces() {
    let endpoint = open();
    let greeting = [&b"tagwire\n"[..], &endpoint.address().to_bytes()].concat();
    let server = mock(move |client| {
        client.set_nodelay(true).unwrap();
        for piece in greeting.chunks(3) {
            client.write_all(piece).unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    assert_eq!(endpoint.address_of(endpoint.insert(&server).unwrap()).unwrap(), endpoint.address());
}

#[test]
fn silent_and_babbling_clients_hold_up_nobody() {
    let server = open();
    let name = server.listen("0").unwrap();
    let mut strays: Vec<_> =
        (0..200).map(|_| TcpStream::connect(name.to_string()).unwrap()).collect();
    strays.iter_mut().step_by(2).for_each(|stray| _ = stray.write(&[0xff; 4096]));
    reaches(&open(), name, &server);
    // The server has hung up on every one, so it holds nothing for them.
    for mut stray in strays {
        stray.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = stray.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(end, Ok(..=40) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
}

#[test]
fn absent_servers_hold_up_no_other_lookup() {
    let ((_reserved, absent), server) = (reserve(), open());
    let waiting: Vec<_> = (0..300).map(|_| Lookup::start(absent, None)).collect();
    reaches(&open(), server.listen("0").unwrap(), &server);
    assert!(waiting.iter().all(|lookup| lookup.outcome().is_none()));
}
