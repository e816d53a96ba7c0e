//! A hosted sandbox's variables and key, which are in no event and no snapshot.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use sandkeep_protocol::moves::ExportSecrets;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::users::{SandboxKey, VARIABLES_FILE};
use sandkeep_protocol::{decode, encode};
use sandkeep_rpc::Link;
use sandkeep_sealing::{KeyPair, seal};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Digest, ErrorKind, IoContext, Result, SandboxId, TraceId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::Runtime;

const NODE_KEY_FILE: &str = "gateway-key";
/// In the private directory of a sandbox that has moved: the key that its first node derived.
const KEY_FILE: &str = "key";

#[derive(Serialize, Deserialize)]
struct Secrets {
    variables: Option<ByteBuf>,
    key: Digest,
}

fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).cannot(|| format!("read {}", path.display())),
    }
}

fn write(path: &Path, content: &[u8]) -> Result<()> {
    path.parent().map(make_private_dir).transpose()?;
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(content).and_then(|()| file.sync_all()))
        .cannot(|| format!("write {}", path.display()))
}

impl Runtime {
    async fn node_key(&self) -> Result<Digest> {
        let read_or_make = async || {
            let path = self.state_dir.join(NODE_KEY_FILE);
            if let Some(key) = read(&path)?.filter(|key| !key.is_empty()) {
                return Ok(Digest::of(&key));
            }
            let key = [TraceId::random()?.0, TraceId::random()?.0].concat();
            write(&path, &key).map(|()| Digest::of(&key))
        };
        self.node_key.get_or_try_init(read_or_make).await.copied()
    }

    async fn key_of(&self, sandbox: SandboxId) -> Result<Digest> {
        let brought = read(&self.private_dir_of(sandbox).join(KEY_FILE))?;
        match brought.and_then(|key| key.try_into().ok()) {
            Some(key) => Ok(Digest(key)),
            None => Ok(Digest::of(&[&self.node_key().await?.0[..], &sandbox.0].concat())),
        }
    }

    pub async fn sandbox_key(self: Arc<Self>, link: Link, call: SandboxKey) -> Result<Digest> {
        let key = self.key_of(call.sandbox).await?;
        // Afterwards, since a move takes the file away.
        self.entry(&link, call.sandbox).await.map(|_| key)
    }

    async fn own_secrets(&self, link: &Link, sandbox: SandboxId) -> Result<Secrets> {
        let variables = read(&self.private_dir_of(sandbox).join(VARIABLES_FILE))?.map(Into::into);
        let key = self.key_of(sandbox).await?;
        self.entry(link, sandbox).await.map(|_| Secrets { variables, key })
    }

    pub async fn export_secrets(
        self: Arc<Self>,
        link: Link,
        call: ExportSecrets,
    ) -> Result<ByteBuf> {
        let secrets = self.own_secrets(&link, call.sandbox).await?;
        seal(&call.recipient, encode(&secrets)?).map(Into::into)
    }

    async fn secrets_of(&self, link: &Link, sandbox: &Sandbox) -> Result<Secrets> {
        if self.is_home_of(link, sandbox) {
            return self.own_secrets(link, sandbox.id).await;
        }
        let keys = KeyPair::new()?;
        let export = ExportSecrets { sandbox: sandbox.id, recipient: keys.public.clone().into() };
        decode(&keys.open(&link.on(&sandbox.node).call(export).await?)?)
    }

    fn keep_variables(&self, sandbox: SandboxId, secrets: &Secrets) -> Result<()> {
        let path = self.private_dir_of(sandbox).join(VARIABLES_FILE);
        secrets.variables.iter().try_for_each(|variables| write(&path, variables))
    }

    /// For a sandbox that is moving here.
    pub async fn bring_secrets(&self, link: &Link, sandbox: &Sandbox) -> Result<()> {
        let secrets = self.secrets_of(link, sandbox).await?;
        write(&self.private_dir_of(sandbox.id).join(KEY_FILE), &secrets.key.0)?;
        self.keep_variables(sandbox.id, &secrets)
    }

    /// A copy has them only while its source is alive, on a node that is up.
    pub async fn copy_variables(&self, link: &Link, from: &Sandbox, to: SandboxId) -> Result<()> {
        match self.secrets_of(link, from).await {
            Err(error) if error.kind == ErrorKind::Unavailable => Ok(()),
            secrets => self.keep_variables(to, &secrets?),
        }
    }
}
