//! The vendors' own hosts, behind an HTTPS proxy: token endpoints whose refresh tokens are good for one
//! use, and APIs that take only the newest access token.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::model::{self, MockModel};
use super::routes::Failure;
use super::{Listening, Seen, acceptor};

const NAMES: [&str; 9] = [
    "*.anthropic.com",
    "*.claude.com",
    "*.github.com",
    "*.githubcopilot.com",
    "*.googleapis.com",
    "*.openai.com",
    "*.eu-west-1.amazonaws.com",
    "chatgpt.com",
    "a.test",
];

#[derive(Default)]
struct Account {
    /// The valid tokens are `hush-access-N` and `hush-refresh-N`.
    generation: u32,
    is_revoked: bool,
    /// Each target starts with its host.
    seen: Vec<Seen>,
    token_requests: Vec<String>,
}

/// It passes requests for completions on to a [`MockModel`].
pub struct MockVendors {
    listening: Listening,
    account: Arc<Mutex<Account>>,
    directory: TempDir,
}

impl MockVendors {
    pub fn start(model: &MockModel) -> Self {
        let directory = tempfile::tempdir().expect("a scratch directory");
        let tls = acceptor(&NAMES, &directory.path().join("ca.pem")).expect("certificates");
        let (account, model) = (Arc::<Mutex<Account>>::default(), Arc::clone(&model.state));
        let served = Arc::clone(&account);
        let listening = Listening::start("127.0.0.1", move |stream| {
            let (account, model, tls) = (Arc::clone(&served), Arc::clone(&model), tls.clone());
            async move {
                let (mut stream, mut head) = (BufReader::new(stream), String::new());
                while stream.read_line(&mut head).await.is_ok_and(|length| length > 2) {}
                let host = head.split([' ', ':']).nth(1).unwrap_or_default().to_owned();
                let _ = stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                let Ok(stream) = tls.accept(stream).await else { return };
                let service = service_fn(move |request| {
                    answer(host.clone(), Arc::clone(&account), Arc::clone(&model), request)
                });
                let _ = auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service)
                    .await;
            }
        });
        Self { listening, account, directory }
    }

    /// For `HTTPS_PROXY`.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.listening.port)
    }

    pub fn ca_file(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.account.lock().expect("a sound lock").seen.clone()
    }

    /// The body of each.
    pub fn token_requests(&self) -> Vec<String> {
        self.account.lock().expect("a sound lock").token_requests.clone()
    }

    /// The access token is refused from now on, though it has not expired.
    pub fn revoke_access_token(&self) {
        self.account.lock().expect("a sound lock").is_revoked = true;
    }
}

impl Account {
    fn renew(&mut self, body: &str) -> (u16, Value) {
        self.token_requests.push(body.into());
        if !body.contains(&format!("hush-refresh-{}", self.generation))
            && !body.contains("assertion=")
        {
            return (400, json!({ "error": "invalid_grant" }));
        }
        (self.generation, self.is_revoked) = (self.generation + 1, false);
        let [access, refresh] =
            ["access", "refresh"].map(|kind| format!("hush-{kind}-{}", self.generation));
        (200, json!({ "access_token": access, "refresh_token": refresh, "expires_in": 3600 }))
    }

    /// `None` for what is the model's to answer.
    fn answer(&mut self, seen: Seen, body: &str) -> Option<(u16, Value)> {
        let login = seen.headers.get("authorization").cloned().unwrap_or_default();
        let path = seen.target.split('?').next().unwrap_or_default().to_owned();
        self.seen.push(seen);
        let is_valid =
            login == format!("Bearer hush-access-{}", self.generation) && !self.is_revoked;
        Some(match path.rsplit(['/', ':']).next().unwrap_or_default() {
            "token" => self.renew(body),
            _ if login.starts_with("Bearer ") && !login.contains("-key") && !is_valid => {
                (401, json!({ "error": { "message": "a stale token" } }))
            }
            "echo" => (200, json!({ "sent": login })),
            "tokeninfo" => (200, json!({ "expires_in": 3600, "scope": "all" })),
            "loadCodeAssist" => (
                200,
                json!({ "currentTier": { "id": "standard-tier" }, "cloudaicompanionProject": "project" }),
            ),
            "check" => (
                200,
                json!({ "accounts": [{ "id": "account", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT" }] }),
            ),
            "inference-profiles" => (200, json!({ "inferenceProfileSummaries": [] })),
            "invoke" | "rawPredict" => (
                200,
                json!({ "type": "message", "role": "assistant", "content": [], "usage": { "input_tokens": 1, "output_tokens": 1 } }),
            ),
            _ => return None,
        })
    }
}

async fn answer(
    host: String,
    account: Arc<Mutex<Account>>,
    model: Arc<Mutex<model::State>>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Failure> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let seen = Seen {
        method: head.method.to_string(),
        target: format!("{host}{}", head.uri.path_and_query().map_or("", |it| it.as_str())),
        is_h2: head.version == hyper::Version::HTTP_2,
        headers: head
            .headers
            .iter()
            .map(|(name, to)| (name.to_string(), to.to_str().unwrap_or("").into()))
            .collect(),
    };
    let own = account.lock().expect("a sound lock").answer(seen, &String::from_utf8_lossy(&body));
    match own {
        Some((status, reply)) => Ok(Response::builder()
            .status(status)
            .header("content-type", "application/json")
            .body(reply.to_string().into())?),
        None => model::answer_whole(&model, &head, &body),
    }
}
