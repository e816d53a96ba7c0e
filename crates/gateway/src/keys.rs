//! The keys to one sandbox. No gateway stores them: each is derived from a secret that the sandbox's node has.
//!
//! A key names the token that asked for it, and is good only for as long as that is.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use sandkeep_operations::users::{Token, TokenId, valid_token};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::users::SandboxKey;
use sandkeep_types::{Digest, Result};

use crate::Gateway;

const MAX_SECRETS: usize = 200_000;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Commands and files: E2B's `envdAccessToken`.
    Envd,
    /// Its other ports: E2B's `trafficAccessToken`.
    Traffic,
}

/// It takes as long whatever part of them is the same.
pub fn are_equal(a: &str, b: &str) -> bool {
    blake3::hash(a.as_bytes()) == blake3::hash(b.as_bytes())
}

/// As the SDKs sign a file's URL. `parts` are its path, `read` or `write`, the user, the key, and any expiry.
pub fn signature(parts: &[&str]) -> String {
    format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, parts.join(":").as_bytes())))
}

impl Gateway {
    async fn secret_of(&self, sandbox: &Sandbox) -> Result<Digest> {
        let which = (sandbox.id, sandbox.moves);
        if let Some(known) = self.secrets.lock().get(&which) {
            return Ok(*known);
        }
        let secret = self.client.call_at(sandbox, SandboxKey { sandbox: sandbox.id }).await?;
        let mut all = self.secrets.lock();
        if all.len() >= MAX_SECRETS {
            all.clear();
        }
        all.insert(which, secret);
        Ok(secret)
    }

    /// It is short enough for one label of a host name.
    pub async fn key(&self, sandbox: &Sandbox, token: TokenId, purpose: Purpose) -> Result<String> {
        let Digest(secret) = self.secret_of(sandbox).await?;
        let proof =
            blake3::keyed_hash(&secret, &[&sandbox.id.0[..], &token.0, &[purpose as u8]].concat());
        Ok(format!("{token}{}", hex::encode(&proof.as_bytes()[..16])))
    }

    /// The token that `key` names, if that is good. The key itself is yet to be checked.
    pub async fn token_of(&self, key: &str) -> Result<Option<Token>> {
        match key.get(..2 * size_of::<TokenId>()).and_then(|id| id.parse().ok()) {
            Some(id) => valid_token(&self.client, id).await,
            None => Ok(None),
        }
    }
}
