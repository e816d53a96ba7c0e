//! What every command starts from: a connection, and the sandbox that is meant.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sandkeep_client::protocol::PathSet;
use sandkeep_client::protocol::runtime::{Named, Sandbox};
use sandkeep_client::{Client, Launch};
use sandkeep_types::{Error, IoContext, NodeName, RelPath, Result, SandboxName, printable};

use crate::{Global, progress};

pub struct Context {
    /// It calls the node of the sandbox that was looked up last.
    pub client: Client,
    pub json: bool,
    pub name: Option<SandboxName>,
    pub node: Option<NodeName>,
}

pub fn cwd() -> Result<PathBuf> {
    std::env::current_dir().cannot(|| "find the current directory")
}

impl Context {
    pub async fn connect(Global { name, node, json }: Global) -> Result<Self> {
        let client = Client::connect(Launch::ThisProgram).await?;
        let client = client.on_node(node.as_ref().unwrap_or(client.node()));
        if let Some(node) =
            node.as_ref().filter(|_| client.is_remote() && client.environment().nats_url.is_none())
        {
            return Err(Error::not_found(format!("there is no node named {node}, and no cluster"))
                .hint("SANDKEEP_NATS_URL selects one"));
        }
        let notice = client.environment().daemon_notice();
        if let Ok(text) = std::fs::read_to_string(&notice)
            && std::fs::remove_file(notice).is_ok()
        {
            crate::output::say(printable(text));
        }
        Ok(Self { client: progress::shown(client), json, name, node })
    }

    pub async fn named(&mut self, name: SandboxName) -> Result<Sandbox> {
        let sandbox = self.client.on_any_node().await.call(Named { name }).await?;
        self.client = self.client.on_node(&sandbox.node);
        Ok(sandbox)
    }

    pub async fn find(&mut self) -> Result<Option<Sandbox>> {
        match self.name.clone() {
            Some(name) => self.named(name).await.map(Some),
            None => self.client.find_sandbox(&cwd()?).await,
        }
    }

    pub async fn existing(&mut self) -> Result<Sandbox> {
        self.find().await?.ok_or_else(|| {
            Error::not_found("this directory has no sandbox yet")
                .hint("`sandkeep run -- CMD` makes one; `-n NAME` picks one of `sandkeep list`")
        })
    }

    pub async fn find_or_create(&mut self) -> Result<Sandbox> {
        match self.name.clone() {
            Some(name) => self.named(name).await,
            None => self.client.sandbox_for(&cwd()?).await,
        }
    }

    /// A command for the user to type, on the same sandbox.
    pub fn suggest(&self, arguments: impl std::fmt::Display) -> String {
        match (&self.name, &self.node) {
            (Some(name), _) => format!("`sandkeep -n {name} {arguments}`"),
            (None, Some(node)) => format!("`sandkeep --node {node} {arguments}`"),
            (None, None) => format!("`sandkeep {arguments}`"),
        }
    }
}

/// Where in the workspace the user stands: at its top, if they are outside.
pub fn position(sandbox: &Sandbox) -> RelPath {
    cwd().ok().and_then(|cwd| RelPath::within(&cwd, &sandbox.workspace)).unwrap_or_default()
}

/// Paths as the user typed them. They need not exist. One outside the workspace may be in another root.
pub fn resolve(sandbox: &Sandbox, typed: &[PathBuf]) -> Result<PathSet> {
    let (from, workspace) = (position(sandbox), &sandbox.workspace);
    let one = |path: &PathBuf| {
        let through_link = || {
            let real = path.ancestors().filter_map(|dir| Some((dir, dir.canonicalize().ok()?)));
            let (top, _) = real.filter(|(_, real)| **real == **workspace).last()?;
            RelPath::root().resolve(path.strip_prefix(top).ok()?.as_os_str().as_bytes(), workspace)
        };
        let text = path.as_os_str().as_bytes();
        let outside = || {
            let whole = from.under(workspace).join(path);
            let real = crate::paths::resolve(whole.parent()?).join(whole.file_name()?);
            RelPath::outside(&real)
        };
        from.resolve(text, workspace).or_else(through_link).or_else(outside).ok_or_else(|| {
            Error::usage(format!("{} is outside the workspace {workspace}", printable(text)))
        })
    };
    typed.iter().map(one).collect::<Result<_>>().map(PathSet)
}
