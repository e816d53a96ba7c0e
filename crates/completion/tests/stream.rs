//! A streamed completion from a server on loopback that answers badly.
#![cfg(test)]

use sandkeep_agents::{Heard, Vendor};
use sandkeep_types::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

async fn ask(key: &str, answer: String) -> Result<Vec<Heard>> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        stream.read_u8().await?;
        stream.write_all(answer.as_bytes()).await?;
        stream.read_to_end(&mut Vec::new()).await
    });
    let variables = |name: &str| match name {
        "ANTHROPIC_BASE_URL" => Some(url.clone()),
        "ANTHROPIC_API_KEY" => Some(key.into()),
        _ => None,
    };
    let (completion, mut all) = (Vendor::Claude.completion(&variables, None, "hi")?, Vec::new());
    let hear = |heard| {
        all.push(heard);
        Ok(())
    };
    sandkeep_completion::stream(Vendor::Claude, completion, hear).await?;
    Ok(all)
}

fn answer(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

const END: &str = "data: {\"type\": \"message_stop\"}\n\n";

#[tokio::test]
async fn a_key_that_fits_no_header_is_refused_and_not_shown() {
    assert_eq!(ask("hush", answer(200, END)).await, Ok(vec![Heard::End]));
    let error = ask("hush\nhush", answer(200, END)).await.unwrap_err();
    assert!(!error.message.contains("hush"), "{error}");
    assert_eq!(error.hint.unwrap(), "check the key and the base URL");
}

#[tokio::test]
async fn a_refusal_that_gives_no_reason_is_told_by_its_status() {
    let heard = ask("k", answer(502, "<html>")).await;
    assert_eq!(heard, Ok(vec![Heard::Failure("502 Bad Gateway".into())]));
}

#[tokio::test]
async fn an_event_without_an_end_is_not_held_for_ever() {
    let error = ask("k", answer(200, &"x".repeat(33 << 20))).await.unwrap_err();
    assert_eq!(error.message, "the provider sent an event over 32 MiB");
}
