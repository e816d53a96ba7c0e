//! A log on three servers, one of which is behind the others.

#![cfg(test)]

use std::net::TcpListener;

use futures_util::future::join_all;
use sandkeep_bus::conformance::{EVENTS, append, filter, replayed, subject};
use sandkeep_bus::{Bus, Bytes, Expect};
use sandkeep_bus_nats::{NatsBus, StreamSettings};
use sandkeep_testkit::NatsServer;

fn three_servers() -> Option<Vec<NatsServer>> {
    let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let routes = free.each_ref().map(|one| format!("nats://{}", one.local_addr().unwrap()));
    let start = |(at, listener): (usize, TcpListener)| {
        let address = listener.local_addr().unwrap();
        drop(listener);
        NatsServer::start_with(&format!(
            "server_name: s{at}\njetstream {{}}\n\
             cluster {{ name: test, listen: \"{address}\", routes: {routes:?} }}"
        ))
    };
    free.into_iter().enumerate().map(start).collect()
}

/// Now and then a new cluster of NATS 2.10 cannot place a stream on all three, and stays so.
async fn replicated_log() -> Option<(Vec<NatsServer>, NatsBus)> {
    let mut refusals = Vec::new();
    while refusals.len() < 5 {
        let servers = three_servers()?;
        let (name, bucket) = ("LOG".to_owned(), "BLOBS".to_owned());
        let stream = StreamSettings {
            name,
            subjects: filter(EVENTS),
            partition_prefix: "part".into(),
            bucket,
            replicas: Some(3),
        };
        let all = servers.iter().map(NatsServer::address).collect::<Vec<_>>().join(",");
        match NatsBus::connect(&all, &Default::default(), stream).await {
            Ok(bus) => return Some((servers, bus)),
            Err(error) => refusals.push(error),
        }
    }
    panic!("no cluster formed: {refusals:?}");
}

async fn leader(server: &NatsServer) -> usize {
    let operator = async_nats::connect(server.address()).await.unwrap();
    let info = operator.request("$JS.API.STREAM.INFO.LOG", Bytes::new()).await.unwrap();
    let info: serde_json::Value = serde_json::from_slice(&info.payload).unwrap();
    info["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap()
}

#[tokio::test]
async fn a_replay_is_whole_while_a_server_catches_up() {
    let Some((mut servers, bus)) = replicated_log().await else { return };
    // After a restart, the stream's first leader gives its state although it no longer leads.
    let behind = leader(&servers[0]).await;
    servers[behind].kill();
    let (bulk, payload) = (subject("evt.bulk"), Bytes::from(vec![0; 256 << 10]));
    let mut failures = 0;
    for _ in 0..400 {
        // An election can take longer than an append waits.
        failures += u32::from(bus.append(&bulk, payload.clone(), Expect::Any).await.is_err());
        assert!(failures < 4, "the two that are left elect no leader");
    }
    let last = append(&bus, "evt.last").await;

    servers[behind].restart();
    for _ in 0..20 {
        for seen in join_all((0..16).map(|_| replayed(&bus, "evt.last", 1))).await {
            assert_eq!(seen, [last.0]);
        }
    }
}
