//! The socket that a run has for an SSH agent.
//!
//! A request to sign does not say which host it is for. So a client must first show the server's signature of the
//! session, as OpenSSH does from 8.9, and may then have only a login to that session signed.

use std::io;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use sandkeep_types::{Error, Result};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::host_key::fingerprint;
use crate::signing::{SIGN_OBJECT, kind_of};
use crate::wire::{self, EXTENSION, FAILURE, KEY_LIST, LIST_KEYS, Reader, SIGN, SUCCESS, string};
use crate::{Signer, SshHost, UserAgent};

const BIND_SESSION: &[u8] = b"session-bind@openssh.com";
const LOGIN_REQUEST: u8 = 50;
/// Further connections wait in the kernel's queue.
const MAX_CLIENTS: usize = 64;

#[derive(Default)]
pub struct KeyServer {
    pub hosts: Vec<SshHost>,
    pub agent: Option<UserAgent>,
    pub signer: Option<Signer>,
}

pub enum Purpose {
    /// At this host, if it is a granted one.
    Login(Option<String>),
    /// Of this kind of git object, if it is one.
    Signature(Option<&'static str>),
    /// Such as adding a key to the agent.
    Other,
}

pub struct KeyUse {
    pub purpose: Purpose,
    pub key: Option<String>,
    /// Why it was refused.
    pub refusal: Option<&'static str>,
}

/// One connection from the run.
#[derive(Default)]
struct Client<'a> {
    /// The session that it has shown, with each granted host that the server has proved to be.
    session: Option<(Vec<u8>, Vec<&'a SshHost>)>,
    upstream: Option<UnixStream>,
}

impl KeyServer {
    /// No key is used before `record` has succeeded. It goes on until it is dropped.
    pub async fn serve<F: Future<Output = Result<()>> + Send>(
        self,
        listener: UnixListener,
        record: impl Fn(KeyUse) -> F + Send + Sync + 'static,
    ) {
        let (shared, mut clients) = (Arc::new((self, record)), JoinSet::<io::Result<()>>::new());
        while let Ok((mut stream, _)) = listener.accept().await {
            while clients.try_join_next().is_some()
                || clients.len() >= MAX_CLIENTS && clients.join_next().await.is_some()
            {}
            let shared = Arc::clone(&shared);
            clients.spawn(async move {
                let ((server, record), mut client) = (&*shared, Client::default());
                loop {
                    let request = wire::receive(&mut stream).await?;
                    let reply = server.answer(&mut client, &request, record).await;
                    stream.write_all(&string(&reply.unwrap_or(vec![FAILURE]))).await?;
                }
            });
        }
    }

    async fn answer<'a, F: Future<Output = Result<()>>>(
        &'a self,
        client: &mut Client<'a>,
        request: &[u8],
        record: &impl Fn(KeyUse) -> F,
    ) -> Option<Vec<u8>> {
        let mut fields = Reader(request);
        let used = match fields.bytes()? {
            [LIST_KEYS] if self.agent.is_none() => return Some(vec![KEY_LIST, 0, 0, 0, 0]),
            [LIST_KEYS] => return self.forward(client, request).await,
            [SIGN] => judge_login(client, fields.string()?, fields.string()?),
            [EXTENSION] => match fields.string()? {
                BIND_SESSION => {
                    client.session = Some(self.identify(client, fields).unwrap_or_default());
                    // An agent needs it for keys that are kept to some hosts, and may not know it.
                    self.forward(client, request).await;
                    return Some(vec![SUCCESS]);
                }
                SIGN_OBJECT => {
                    return Some(match self.sign(fields.string()?, record).await {
                        Ok(signature) => [vec![SUCCESS], string(&signature)].concat(),
                        Err(error) => [vec![FAILURE], string(error.message.as_bytes())].concat(),
                    });
                }
                _ => return None,
            },
            _ => KeyUse {
                purpose: Purpose::Other,
                key: None,
                refusal: Some("a run cannot change your SSH agent"),
            },
        };
        let is_allowed = used.refusal.is_none();
        record(used).await.ok().filter(|()| is_allowed)?;
        self.forward(client, request).await
    }

    fn identify(&self, client: &Client, mut fields: Reader) -> Option<(Vec<u8>, Vec<&SshHost>)> {
        let (key, session, signature) = (fields.string()?, fields.string()?, fields.string()?);
        // With forwarding, the requests would be that host's.
        (fields.bytes()? == [0] && client.session.is_none()).then_some(())?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs();
        let proved = self.hosts.iter().filter(|host| {
            host.known_keys.vouch_for(&host.principal, key, [session, signature], now)
        });
        Some((session.into(), proved.collect()))
    }

    async fn forward(&self, client: &mut Client<'_>, request: &[u8]) -> Option<Vec<u8>> {
        if client.upstream.is_none() {
            client.upstream = UnixStream::connect(&self.agent.as_ref()?.socket).await.ok();
        }
        wire::exchange(client.upstream.as_mut()?, request).await.ok()
    }

    async fn sign<F: Future<Output = Result<()>>>(
        &self,
        object: &[u8],
        record: &impl Fn(KeyUse) -> F,
    ) -> Result<Vec<u8>> {
        let kind = kind_of(object);
        let signer = match (&self.signer, kind) {
            (None, _) => Err("this run may not sign; `--sign` allows it"),
            (_, None) => Err("a run may sign only git's commits and tags"),
            (Some(signer), Some(_)) => Ok(signer),
        };
        record(KeyUse {
            purpose: Purpose::Signature(kind),
            key: signer.ok().map(|it| it.key.clone()),
            refusal: signer.err(),
        })
        .await?;
        signer.map_err(Error::refused)?.sign(object).await
    }
}

/// `data` is as in RFC 4252, section 7.
fn judge_login(client: &Client, key: &[u8], data: &[u8]) -> KeyUse {
    let mut fields = Reader(data);
    let session = fields.string().filter(|_| fields.bytes() == Some([LOGIN_REQUEST]));
    let host = match (session, &client.session) {
        (None, _) => Err(
            "a run may use your SSH keys only to log in; for git's commits and tags there is `--sign`",
        ),
        (_, None) => {
            Err("the program did not show which host it is talking to, as OpenSSH does from 8.9")
        }
        (Some(session), Some((shown, hosts))) if session == shown && !hosts.is_empty() => hosts
            .iter()
            .find(|host| host.may_get(key))
            .ok_or("your SSH config does not give that key to that host"),
        _ => Err("that host was not granted; `--ssh HOST` grants one"),
    };
    let purpose = match session {
        Some(_) => Purpose::Login(host.ok().map(|it| it.host.authority(it.port))),
        None => Purpose::Signature(None),
    };
    KeyUse { purpose, key: Some(fingerprint(key)), refusal: host.err() }
}
