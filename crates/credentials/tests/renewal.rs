//! Credentials that cannot be renewed, or need not be. Every token endpoint is on loopback.
#![cfg(test)]

use std::fs;
use std::path::Path;

use hyper::Request;
use sandkeep_agents::{Agent, AwsKeys, GoogleCredentials, KeySource};
use sandkeep_credentials::{Helpers, Proof, Renewable, Source, StoredLogin};
use sandkeep_types::{ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

const EXPIRED: &str = r#"{"access": "old", "refresh": "once", "expires": 1}"#;

/// A login whose file has `content`, and whose token endpoint gives this answer once.
async fn login(
    state: &Path,
    content: &str,
    more: &str,
    (status, body): (u16, &str),
) -> StoredLogin {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let file = format!(
        "name: acme\ndirectory: .acme\nlogin: {{file: login.json, access_token: access, \
         refresh_token: refresh, expires_at: expires, hosts: [], token_url: 'http://{}/', {more}}}",
        listener.local_addr().unwrap()
    );
    let answer = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}", body.len());
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await?;
        stream.read_u8().await?;
        stream.write_all(answer.as_bytes()).await?;
        stream.read_to_end(&mut Vec::new()).await
    });
    let agent = Box::leak(Box::new(Agent::parse("acme.yaml".as_ref(), file.into()).unwrap()));
    fs::create_dir_all(state.join("logins/acme")).unwrap();
    fs::write(state.join("logins/acme/login.json"), content).unwrap();
    StoredLogin::of(agent, state).unwrap()
}

async fn proof(source: Source) -> Result<Proof> {
    Renewable::new(source).current(None).await
}

const RENEWED: (u16, &str) = (200, r#"{"access_token": "new"}"#);

#[tokio::test]
async fn a_file_with_no_token_asks_for_a_new_login() {
    let state = tempfile::tempdir().unwrap();
    for content in ["{}", "cut {"] {
        let error = login(state.path(), content, "", RENEWED).await.read().unwrap_err();
        assert!(error.kind == ErrorKind::Damaged && error.message.ends_with("holds no login"));
        assert_eq!(error.hint.unwrap(), "run `sandkeep login acme` again");
    }
}

#[tokio::test]
async fn only_a_refusal_asks_for_a_new_login_and_an_outage_keeps_the_old() {
    let state = tempfile::tempdir().unwrap();
    for (status, kind) in [(503, ErrorKind::Unavailable), (400, ErrorKind::Refused)] {
        let stored = login(state.path(), EXPIRED, "", (status, "")).await;
        let error = proof(Source::Login(stored)).await.err().unwrap();
        assert_eq!((error.kind, error.hint.is_some()), (kind, status == 400), "{error}");
        assert_eq!(
            fs::read_to_string(state.path().join("logins/acme/login.json")).unwrap(),
            EXPIRED
        );
    }
}

#[tokio::test]
async fn a_renewal_needs_the_client_that_the_real_program_names() {
    let state = tempfile::tempdir().unwrap();
    let program = state.path().join("acme.js");
    let renew = async |code: &str| {
        fs::write(&program, code).unwrap();
        let client = "client_in_program: {id: ID, secret: SECRET}";
        let mut stored = login(state.path(), EXPIRED, client, RENEWED).await;
        stored.program = Some(program.clone());
        proof(Source::Login(stored)).await
    };
    let error = renew("exec(realProgram)").await.err().unwrap();
    assert!(error.message.ends_with("does not say which OAuth client it is"), "{error}");
    assert!(error.hint.unwrap().contains("version manager's shim"));
    assert_eq!(renew(r#"var ID = "a"; var SECRET = "b";"#).await.unwrap().secrets(), ["new"]);
}

#[tokio::test]
async fn a_service_account_needs_an_rsa_key() {
    let account = GoogleCredentials::ServiceAccount {
        client_email: "a@a.test".into(),
        private_key: "hush".into(),
    };
    let error =
        proof(Source::Key(KeySource::Google(account), Helpers::default())).await.err().unwrap();
    assert_eq!(error.message, "the service account's `private_key` is no RSA key");
}

#[tokio::test]
async fn a_plain_key_takes_the_placeholders_place_and_aws_keys_sign_with_their_session() {
    let authorised = async |source| {
        let request = Request::post("https://a.test/").header("host", "a.test");
        let (mut parts, ()) =
            request.header("authorization", "Bearer HELD").body(()).unwrap().into_parts();
        let proof = proof(Source::Key(source, Helpers::default())).await.unwrap();
        proof.authorise(&mut parts, b"", "HELD").unwrap();
        parts.headers
    };
    assert_eq!(authorised(KeySource::Text("key".into())).await["authorization"], "Bearer key");
    for session_token in [None, Some("session".to_owned())] {
        let has_session = session_token.is_some();
        let keys =
            AwsKeys { access_key_id: "ID".into(), secret_access_key: "hush".into(), session_token };
        let headers = authorised(KeySource::Aws { keys, region: "eu-west-1".into() }).await;
        let signature = headers["authorization"].to_str().unwrap();
        assert!(signature.starts_with("AWS4-HMAC-SHA256 Credential=ID/"), "{signature}");
        assert_eq!(signature.contains("x-amz-security-token"), has_session);
        assert_eq!(
            headers.get("x-amz-security-token").is_some_and(|it| it == "session"),
            has_session
        );
    }
}
