//! The store against a real server.

use sandkeep_testkit::S3Server;

use super::*;

fn open(server: &S3Server, path: &str, secret: &str, log_id: &str) -> S3Store {
    let settings = Settings::parse(&|name| match name {
        "SANDKEEP_S3_URL" => Some(format!("{}/{path}", server.url())),
        "SANDKEEP_S3_KEY_ID" => Some(S3Server::KEY_ID.into()),
        "SANDKEEP_S3_SECRET" => Some(secret.into()),
        _ => None,
    });
    let store = S3Store::new(settings.unwrap().unwrap(), log_id.into()).unwrap();
    S3Store { names_per_page: 2, ..store }
}

fn of_cluster(server: &S3Server, prefix: &str, log_id: &str) -> S3Store {
    open(server, &format!("{}/{prefix}", S3Server::BUCKET), S3Server::SECRET, log_id)
}

/// One test, since the server takes seconds to start.
#[tokio::test]
async fn a_real_server_keeps_each_clusters_blobs() {
    let Some(mut server) = S3Server::start() else { return };
    blobs_are_stored_listed_and_deleted(&server).await;
    another_log_may_only_read(&server).await;
    a_wrong_setting_is_not_taken_for_a_missing_blob(&server).await;

    server.kill();
    let error = of_cluster(&server, "one", "log").get("node/0").await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::Unavailable);
    assert!(error.message.contains("refused") && !error.message.contains("X-Amz"), "{error}");
}

async fn blobs_are_stored_listed_and_deleted(server: &S3Server) {
    let (store, beside) = (of_cluster(server, "one", "log"), of_cluster(server, "one2", "log"));
    assert_eq!(store.names().await.unwrap(), [""; 0]);
    beside.put("node/0", "beside".into()).await.unwrap();
    let blobs = [0, 1, 70_000, 9 << 20, 3].map(|size| vec![size as u8; size]);
    let names = ["node/0", "node/0.index", "node/1", "other/0", "other/1"];
    for (name, blob) in names.iter().zip(&blobs) {
        store.put(name, blob.clone().into()).await.unwrap();
        assert!(store.get(name).await.unwrap() == *blob, "{name}");
    }
    assert_eq!(store.names().await.unwrap(), names);
    for _ in 0..2 {
        store.delete("node/0").await.unwrap();
    }
    assert_eq!(store.get("node/0").await.unwrap_err().kind, ErrorKind::NotFound);
    assert_eq!(store.names().await.unwrap(), names[1..]);
    assert_eq!(beside.get("node/0").await.unwrap(), b"beside");
}

async fn another_log_may_only_read(server: &S3Server) {
    let [first, second] = ["first", "second"].map(|log_id| of_cluster(server, "shared", log_id));
    first.put("node/0", "kept".into()).await.unwrap();
    for refused in [second.delete("node/0").await, second.put("node/0", "lost".into()).await] {
        assert!(refused.unwrap_err().hint.unwrap().ends_with("shared/sandkeep-log-id"));
    }
    assert_eq!(second.get("node/0").await.unwrap(), b"kept");

    server.delete("shared/sandkeep-log-id");
    second.put("node/1", "new".into()).await.unwrap();
    assert_eq!(first.delete("node/1").await.unwrap_err().kind, ErrorKind::Refused);
    second.delete("node/0").await.unwrap();
    assert_eq!(first.names().await.unwrap(), ["node/1"]);
}

async fn a_wrong_setting_is_not_taken_for_a_missing_blob(server: &S3Server) {
    for (bucket, secret, cause) in [
        ("absent", S3Server::SECRET, "NoSuchBucket"),
        (S3Server::BUCKET, "wrong", "SignatureDoesNotMatch"),
    ] {
        let store = open(server, bucket, secret, "log");
        let error = store.put("node/0", "new".into()).await.unwrap_err();
        assert!(error.kind == ErrorKind::Unavailable && error.message.contains(cause), "{error}");
        assert_eq!(store.get("node/0").await.unwrap_err(), error);
    }
}
