//! The suite of every transport on a real server, and the servers that the bus refuses.

#![cfg(test)]

use futures_util::TryStreamExt;
use sandkeep_bus::conformance::{EVENTS, Fixture, Remote, filter, subject};
use sandkeep_bus::{BlobStore, Bus, Bytes, Expect, Seq, async_trait};
use sandkeep_bus_nats::{NatsBus, StreamSettings};
use sandkeep_testkit::NatsServer;
use sandkeep_types::{Error, ErrorKind, Partition, Result};
use serde_json::json;

struct Nats(NatsServer);

impl Fixture for Nats {
    type Bus = NatsBus;

    fn start() -> Option<Self> {
        NatsServer::start().map(Self)
    }

    fn connect(&self) -> impl Future<Output = NatsBus> + Send + 'static {
        let url = self.0.url();
        async move { connect(&url).await.unwrap() }
    }
}

impl Remote for Nats {
    async fn stop(&mut self) {
        self.0.kill();
    }

    fn resume(&mut self) {
        self.0.restart();
    }

    fn resume_empty(&mut self) {
        self.0.wipe();
    }
}

sandkeep_bus::conformance_tests!(Nats);
sandkeep_bus::outage_tests!(Nats);

fn settings() -> StreamSettings {
    StreamSettings {
        name: "LOG".into(),
        subjects: filter(EVENTS),
        partition_prefix: "part".into(),
        bucket: "BLOBS".into(),
        replicas: Some(1),
    }
}

async fn connect(url: &str) -> Result<NatsBus> {
    NatsBus::connect(url, &Default::default(), settings()).await
}

async fn refusal(url: &str) -> Error {
    let error = connect(url).await.err().unwrap();
    assert_eq!(error.kind, ErrorKind::Refused, "{error}");
    error
}

#[tokio::test]
async fn each_partition_has_its_own_sequences() {
    let Some(server) = NatsServer::start() else { return };
    let bus = connect(&server.url()).await.unwrap();
    for number in [1, 12, 1] {
        bus.add_partition(Partition(number)).await.unwrap();
    }
    let append = async |name: &str, expect| bus.append(&subject(name), Bytes::new(), expect).await;
    let (one, twelve) = (Partition(1).base(), Partition(12).base());
    assert_eq!(append("part.1.a", Expect::Empty).await.unwrap(), Seq(one + 1));
    assert_eq!(append("part.12.a", Expect::Empty).await.unwrap(), Seq(twelve + 1));
    assert_eq!(append("part.1.a", Expect::Last(Seq(one + 1))).await.unwrap(), Seq(one + 2));
    let late = append("part.1.a", Expect::Last(Seq(one + 1))).await;
    assert_eq!(late.unwrap_err().kind, ErrorKind::Conflict);
    append("part.1.b", Expect::Any).await.unwrap();
    bus.delete(&[Seq(one + 1)]).await.unwrap();
    let all = bus.replay(&filter("part.1.>"), Seq::FIRST).await.unwrap();
    let seqs: Vec<_> = all.map_ok(|record| record.seq.0 - one).try_collect().await.unwrap();
    assert_eq!(seqs, [2, 3]);
    let next = bus.next(&filter("part.12.*"), Seq::FIRST).await.unwrap();
    assert_eq!(next.unwrap().seq, Seq(twelve + 1));
    assert_eq!(bus.last(&filter("part.2.>")).await.unwrap_err().kind, ErrorKind::Damaged);
}

#[tokio::test]
async fn wrong_credentials_are_refused_and_not_shown() {
    let Some(server) = NatsServer::start() else { return };
    let error = refusal(&format!("nats://sandkeep:hunter2@{}", server.address())).await;
    assert!(!format!("{error:?}").contains("hunter2"));
    refusal(&server.address()).await;
    assert!(connect(&server.url()).await.is_ok());
}

#[tokio::test]
async fn a_server_that_is_down_is_unavailable() {
    let Some(mut server) = NatsServer::start() else { return };
    server.kill();
    assert_eq!(connect(&server.url()).await.err().unwrap().kind, ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_server_that_cannot_carry_the_log_is_refused_with_the_cause() {
    for (config, cause) in [("port: -1", "JetStream"), ("jetstream {}\nmax_payload: 4096", "4096")]
    {
        let Some(server) = NatsServer::start_with(config) else { return };
        let error = refusal(&server.address()).await;
        assert!(error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn an_operators_stream_is_used_only_if_it_keeps_every_event() {
    for (setting, value, is_fit) in [
        ("description", json!("made by hand"), true),
        ("storage", json!("memory"), false),
        ("max_msgs", json!(10), false),
        ("max_age", json!(3_600_000_000_000_u64), false),
        ("duplicate_window", json!(1_000_000_000), false),
        ("subjects", json!(["other.>"]), false),
    ] {
        let Some(server) = NatsServer::start_with("jetstream {}") else { return };
        let mut config = json!({ "name": "LOG", "subjects": [EVENTS] });
        config[setting] = value;
        let operator = async_nats::connect(server.address()).await.unwrap();
        operator.request("$JS.API.STREAM.CREATE.LOG", config.to_string().into()).await.unwrap();
        let error = connect(&server.address()).await.err();
        assert_eq!(error.map(|it| it.kind), (!is_fit).then_some(ErrorKind::Refused), "{setting}");
    }
}

#[tokio::test]
async fn an_event_outside_the_streams_subjects_is_a_usage_error() {
    let Some(server) = NatsServer::start() else { return };
    let bus = connect(&server.url()).await.unwrap();
    let error = bus.append(&subject("rpc.a"), Bytes::new(), Expect::Any).await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Usage);
}

#[tokio::test]
async fn a_stream_that_was_deleted_under_the_bus_is_named_as_damage() {
    let Some(server) = NatsServer::start_with("jetstream {}") else { return };
    let bus = connect(&server.address()).await.unwrap();
    let operator = async_nats::connect(server.address()).await.unwrap();
    operator.request("$JS.API.STREAM.DELETE.LOG", Bytes::new()).await.unwrap();
    let error = bus.last(&subject("evt.a").into()).await.unwrap_err();
    assert!(error.kind == ErrorKind::Damaged && error.message.contains("LOG"), "{error}");
}

#[tokio::test]
async fn only_a_service_makes_the_stream_and_only_under_a_name_that_nats_takes() {
    let Some(server) = NatsServer::start_with("jetstream {}\nauthorization { token: a-b }") else {
        return;
    };
    let url = format!("nats://a%2Db@{}", server.address());
    for (name, replicas, cause) in [
        ("LOG", None, "no service of Sandkeep's has used"),
        ("A.B", Some(1), "cannot name a stream"),
        ("LOG", Some(3), "cannot create the stream LOG"),
    ] {
        let (name, bucket) = (name.to_owned(), "BLOBS".to_owned());
        let stream = StreamSettings {
            name,
            subjects: filter(EVENTS),
            partition_prefix: "part".into(),
            bucket,
            replicas,
        };
        let error = NatsBus::connect(&url, &Default::default(), stream).await.err().unwrap();
        assert!(error.message.contains(cause), "{error}");
    }
    connect(&url).await.unwrap();
}

#[tokio::test]
async fn a_stream_with_fewer_replicas_than_were_asked_for_is_refused() {
    let Some(server) = NatsServer::start() else { return };
    connect(&server.url()).await.unwrap();
    let stream = StreamSettings { replicas: Some(3), ..settings() };
    let error = NatsBus::connect(&server.url(), &Default::default(), stream).await.err().unwrap();
    assert!(error.message.contains("has 1 of the 3 replicas"), "{error}");
}

#[tokio::test]
async fn a_url_with_more_than_a_server_is_refused_and_not_shown() {
    let Some(server) = NatsServer::start() else { return };
    for rest in ["/hunter2", "?hunter2", "#hunter2"] {
        let error = connect(&(server.url() + rest)).await.err().unwrap();
        assert!(error.kind == ErrorKind::Usage && !format!("{error:?}").contains("hunter2"));
    }
    connect(&server.url()).await.unwrap();
}

#[tokio::test]
async fn what_an_operators_stream_does_not_allow_is_reported() {
    let Some(server) = NatsServer::start_with("jetstream {}") else { return };
    let config = json!({ "name": "LOG", "subjects": [EVENTS], "deny_delete": true, "max_msgs": 1, "discard": "new" });
    let operator = async_nats::connect(server.address()).await.unwrap();
    operator.request("$JS.API.STREAM.CREATE.LOG", config.to_string().into()).await.unwrap();
    let bus = connect(&server.address()).await.unwrap();
    let append = async || bus.append(&subject("evt.a"), Bytes::new(), Expect::Any).await;
    let first = append().await.unwrap();
    let (full, kept) = (append().await.unwrap_err(), bus.delete(&[first]).await.unwrap_err());
    assert!(full.message.starts_with("cannot append to"), "{full}");
    assert!(kept.message.starts_with("cannot delete from"), "{kept}");
    assert_eq!(bus.last(&filter(EVENTS)).await.unwrap().unwrap().seq, first);
}

/// A second store, which has one blob.
struct External;

#[async_trait]
impl BlobStore for External {
    async fn put(&self, _: &str, _: Bytes) -> Result<()> {
        Err(Error::refused("it is read-only"))
    }

    async fn get(&self, name: &str) -> Result<Vec<u8>> {
        (name == "far").then(|| b"theirs".into()).ok_or_else(|| Error::not_found("no such blob"))
    }

    async fn names(&self) -> Result<Vec<String>> {
        Ok(vec!["far".into()])
    }

    async fn delete(&self, _: &str) -> Result<()> {
        Err(Error::refused("it is read-only"))
    }
}

#[tokio::test]
async fn a_blob_is_missing_only_if_both_stores_say_so() {
    let Some(server) = NatsServer::start_with("jetstream {}") else { return };
    let bus = connect(&server.address()).await.unwrap();
    let store = bus.blob_store().unwrap();
    store.put("near", "ours".into()).await.unwrap();
    store.redirect(Box::new(External)).unwrap();
    assert_eq!(store.get("near").await.unwrap(), b"ours");
    assert_eq!(store.get("far").await.unwrap(), b"theirs");
    assert_eq!(store.get("absent").await.unwrap_err().kind, ErrorKind::NotFound);

    let operator = async_nats::connect(server.address()).await.unwrap();
    operator.request("$JS.API.STREAM.DELETE.OBJ_BLOBS", Bytes::new()).await.unwrap();
    assert_eq!(store.get("far").await.unwrap(), b"theirs");
    let error = store.get("absent").await.unwrap_err();
    assert!(error.message.starts_with("cannot use the object store BLOBS"), "{error}");
}
