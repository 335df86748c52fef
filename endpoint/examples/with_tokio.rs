//! A server and its clients as Tokio tasks: `cargo run --example with_tokio`.
//!
//! The futures belong to no executor: the helper thread wakes them.

use std::sync::Arc;
use std::time::Duration;

use tagwire::{Endpoint, Error, Header, Peer, Received, Selector};

const QUESTION: u64 = 0;
const CLIENTS: u32 = 50;

/// Answers each question under the tag that its remote data names.
async fn serve(server: Endpoint) -> Result<(), Error> {
    for _ in 0..CLIENTS {
        let Received { envelope, buffer, .. } =
            server.receive_whole(Selector::tag(QUESTION)).await?;
        let answer = buffer.to_ascii_uppercase();
        let tag = u64::from(envelope.data.expect("each client names a tag"));
        server.send_whole(envelope.peer, tag, answer).await?;
    }
    server.close_async().await
}

async fn ask(client: Arc<Endpoint>, server: Peer, number: u32) -> Result<(), Error> {
    let question = format!("client {number}").into_bytes();
    client.send_whole(server, Header::tag(QUESTION).data(number), question).await?;
    let answer = client.receive_whole(Selector::tag(number.into())).await?;
    assert_eq!(*answer.buffer, *format!("CLIENT {number}").as_bytes());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (server, client) = (Endpoint::open()?, Arc::new(Endpoint::open()?));
    let to_server = client.insert(&server.address())?;

    let mut tasks = tokio::task::JoinSet::new();
    tasks.spawn(serve(server));
    for number in 1..=CLIENTS {
        tasks.spawn(ask(Arc::clone(&client), to_server, number));
    }
    while let Some(outcome) = tasks.join_next().await {
        outcome??;
    }

    // A timeout drops the future, which withdraws the receive.
    let never = client.receive_whole(Selector::any());
    assert!(tokio::time::timeout(Duration::from_millis(10), never).await.is_err());
    println!("{CLIENTS} clients got their answers");
    Ok(())
}
