//! A key-value server, and clients that find it by name.
//!
//! ```sh
//! cargo run --example key_value serve 7471 &
//! cargo run --example key_value put 7471 colour teal
//! cargo run --example key_value get 7471 colour
//! ```
//!
//! With no command, it starts a server and runs some clients against it.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use tagwire::{Buffer, Endpoint, Error, Kind, Selector};

/// A request is `KEY` to get, or `KEY=VALUE` to put. The answer is the value that the key had.
const REQUEST: u64 = 1;
const ANSWER: u64 = 2;
const PATIENCE: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Serves until `clients` have come and gone. A request names its sender, so it inserts nobody,
/// and the endpoint forgets each client that has left.
fn serve(endpoint: &Endpoint, mut clients: usize) -> Result<()> {
    let mut store = HashMap::<String, String>::new();
    endpoint.watch_peers(0);
    endpoint.receive(Selector::tag(REQUEST), Buffer::sized_on_arrival::<u8>(), 0)?;
    while clients > 0 {
        let Some(completion) = endpoint.wait(PATIENCE) else { continue };
        match (completion.kind, &completion.result) {
            (Kind::Receive, Ok(message)) => {
                let request = String::from_utf8_lossy(completion.bytes()?);
                let old = match request.split_once('=') {
                    Some((key, value)) => store.insert(key.into(), value.into()),
                    None => store.get(&*request).cloned(),
                };
                let answer = old.unwrap_or_default().into_bytes();
                // A client that has gone must not stop the server.
                if let Err(rejected) = endpoint.send(message.peer, ANSWER, answer, 0) {
                    eprintln!("{rejected}");
                }
            }
            (Kind::Arrival, Ok(arrival)) => println!("client {} has come", arrival.peer.index()),
            (Kind::Departure, Err(Error::Peer { peer, cause, .. })) => {
                println!("client {} has gone: {cause:?}", peer.index());
                clients -= 1;
            }
            (_, Err(error)) => eprintln!("{error}"),
            _ => {}
        }
        if completion.kind == Kind::Receive {
            endpoint.receive(Selector::tag(REQUEST), Buffer::sized_on_arrival::<u8>(), 0)?;
        }
    }
    Ok(())
}

fn ask(name: &str, request: String) -> Result<()> {
    let endpoint = Endpoint::open()?;
    // If the server has yet to start, this waits for it.
    let server = endpoint.insert(&name.parse()?)?;
    endpoint.receive(Selector::tag(ANSWER).from(server), Buffer::sized_on_arrival::<u8>(), 0)?;
    endpoint.send(server, REQUEST, request.into_bytes(), 0)?;
    for _ in 0..2 {
        let completion = endpoint.wait(PATIENCE).ok_or("the server is late")?;
        let bytes = completion.bytes()?;
        if completion.kind == Kind::Receive {
            println!("{}", String::from_utf8_lossy(bytes));
        }
    }
    Ok(endpoint.close()?)
}

fn demonstrate() -> Result<()> {
    let clients: [(&str, &[&str], &str); 4] = [
        ("get", &["colour"], ""),
        ("put", &["colour", "teal"], ""),
        ("put", &["colour", "ochre"], "teal"),
        ("get", &["colour"], "ochre"),
    ];
    let endpoint = Endpoint::open()?;
    let name = endpoint.listen("0")?.to_string();
    let server = std::thread::spawn(move || serve(&endpoint, clients.len()));
    for (command, words, expected) in clients {
        let client =
            Command::new(std::env::current_exe()?).args([command, &name]).args(words).output()?;
        assert!(client.status.success(), "{}", String::from_utf8_lossy(&client.stderr));
        assert_eq!(String::from_utf8(client.stdout)?.trim(), expected);
        println!("{command} {name} {} gave {expected:?}", words.join(" "));
    }
    server.join().expect("the server does not panic")
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", name] => Endpoint::open().map_err(Into::into).and_then(|endpoint| {
            println!("listening on {}", endpoint.listen(name)?);
            serve(&endpoint, usize::MAX)
        }),
        ["get", name, key] if !key.contains('=') => ask(name, key.into()),
        ["put", name, key, value] if !key.contains('=') => ask(name, format!("{key}={value}")),
        ["serve" | "get" | "put", ..] => {
            Err("give serve NAME, get NAME KEY or put NAME KEY VALUE, with no = in a key".into())
        }
        _ => demonstrate(),
    };
    if let Err(error) = outcome {
        eprintln!("{error}");
        std::process::exit(1);
    }
}
