//! Credentials that expire or sign: logins, cloud keys and helper commands.
//!
//! All of it runs outside the sandbox, for the proxy. It must not know the policy, which decides where a
//! credential may go.

mod aws;
mod google;
mod helper;
mod login;
mod oauth;

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use sandkeep_agents::{AwsKeys, KeySource};
use sandkeep_types::{Error, Result};
use tokio::sync::Mutex;

pub use crate::helper::Helpers;
pub use crate::login::StoredLogin;

/// A token is renewed this long before it expires.
const MARGIN: Duration = Duration::from_secs(60);
/// A sandbox can provoke refusals, so they lead to a renewal no more often than this.
const AFTER_REFUSAL: Duration = Duration::from_secs(30);

/// What authorises a request just now. It has no `Debug`, since it is secret.
#[derive(Clone, PartialEq, Eq)]
pub enum Proof {
    /// It takes the place of the placeholder.
    Token(String),
    Google {
        token: String,
        quota_project: Option<String>,
    },
    Aws {
        keys: AwsKeys,
        region: String,
    },
}

pub enum Source {
    Login(StoredLogin),
    Key(KeySource, Helpers),
}

#[derive(Default)]
struct State {
    cached: Option<(Proof, SystemTime)>,
    last_refusal: Option<Instant>,
}

pub struct Renewable {
    source: Source,
    /// Held for as long as a renewal lasts.
    state: Arc<Mutex<State>>,
}

impl Renewable {
    pub fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { source, state: Arc::default() })
    }

    /// `refused` is one that the server has just turned down.
    ///
    /// The work goes on if the caller gives up, since a refresh token is spent once it has been sent.
    pub async fn current(self: &Arc<Self>, refused: Option<Proof>) -> Result<Proof> {
        let (mut state, this) = (Arc::clone(&self.state).lock_owned().await, Arc::clone(self));
        let work = tokio::spawn(async move { this.renew_if_due(&mut state, refused).await });
        work.await.map_err(|_| Error::unavailable("the run has ended"))?
    }

    /// Returns once no renewal is under way. Call it before the process ends.
    pub async fn settle(&self) {
        drop(self.state.lock().await);
    }

    async fn renew_if_due(&self, state: &mut State, refused: Option<Proof>) -> Result<Proof> {
        let refused =
            refused.filter(|_| state.last_refusal.is_none_or(|at| at.elapsed() > AFTER_REFUSAL));
        state.last_refusal = refused.as_ref().map(|_| Instant::now()).or(state.last_refusal);
        let (source, helpers) = match &self.source {
            Source::Login(login) => return login.token(refused).await.map(Proof::Token),
            Source::Key(source, helpers) => (source.clone(), helpers.clone()),
        };
        if let Some((proof, until)) = &state.cached
            && SystemTime::now() + MARGIN < *until
            && refused.as_ref() != Some(proof)
        {
            return Ok(proof.clone());
        }
        let (proof, until) = match source {
            KeySource::Google(credentials) => google::token(&credentials).await?,
            source => {
                let work = tokio::task::spawn_blocking(move || helpers.run(source));
                work.await.map_err(|_| Error::unavailable("the run has ended"))??
            }
        };
        Ok(state.cached.insert((proof, until)).0.clone())
    }
}

impl Proof {
    /// What no answer may show to the sandbox.
    pub fn secrets(&self) -> Vec<&str> {
        match self {
            Self::Token(token) | Self::Google { token, .. } => vec![token],
            Self::Aws { keys, .. } => [&keys.secret_access_key]
                .into_iter()
                .chain(&keys.session_token)
                .map(|it| &**it)
                .collect(),
        }
    }

    /// `parts` has `placeholder` in one or more of its headers.
    pub fn authorise(&self, parts: &mut Parts, body: &[u8], placeholder: &str) -> Result<()> {
        let holding = parts.headers.iter().filter_map(|(name, value)| {
            Some((
                name.clone(),
                value.to_str().ok().filter(|it| it.contains(placeholder))?.to_owned(),
            ))
        });
        for (name, value) in Vec::from_iter(holding) {
            match self {
                Self::Token(token) => {
                    parts.headers.insert(name, header(&value.replace(placeholder, token))?)
                }
                _ => parts.headers.remove(name),
            };
        }
        match self {
            Self::Token(_) => {}
            Self::Google { token, quota_project } => {
                parts.headers.insert(AUTHORIZATION, header(&format!("Bearer {token}"))?);
                if let Some(project) = quota_project {
                    parts.headers.insert("x-goog-user-project", header(project)?);
                }
            }
            Self::Aws { keys, region } => aws::sign(parts, body, keys, region, SystemTime::now())?,
        }
        Ok(())
    }
}

fn header(text: &str) -> Result<HeaderValue> {
    let unfit = |_| Error::refused("the credential has a line break or another control character");
    let mut value = HeaderValue::from_str(text).map_err(unfit)?;
    value.set_sensitive(true);
    Ok(value)
}
