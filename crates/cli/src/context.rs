//! What every command starts from: a connection, and the sandbox that is meant.

use sandkeep_client::{Client, environment};
use sandkeep_operations::paths::cwd;
use sandkeep_operations::{Session, daemon};
use sandkeep_protocol::runtime::{Named, Sandbox};
use sandkeep_types::{Error, HostPath, NodeName, Result, SandboxName, printable};

use crate::printer::Printer;
use crate::{Global, progress};

pub struct Context {
    /// It calls the node of the sandbox that was looked up last.
    pub client: Client,
    pub json: bool,
    pub name: Option<SandboxName>,
    pub node: Option<NodeName>,
    /// Of the sandbox that was named last.
    workspace: Option<HostPath>,
}

/// How the user picked the sandbox, which the commands that are suggested to them must repeat.
pub struct Addressee {
    pub name: Option<SandboxName>,
    pub node: Option<NodeName>,
}

impl Addressee {
    /// A command for the user to type, on the same sandbox.
    pub fn suggest(&self, arguments: impl std::fmt::Display) -> String {
        match (&self.name, &self.node) {
            (Some(name), _) => format!("`sandkeep -n {name} {arguments}`"),
            (None, Some(node)) => format!("`sandkeep --node {node} {arguments}`"),
            (None, None) => format!("`sandkeep {arguments}`"),
        }
    }
}

impl Context {
    pub async fn connect(Global { name, node, json }: Global) -> Result<Self> {
        let client = daemon::connect(environment()?).await?;
        let client = client.on_node(node.as_ref().unwrap_or(client.node()));
        if let Some(node) = node
            .as_ref()
            .filter(|node| !client.is_clustered() && **node != client.environment().node)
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
        Ok(Self { client: progress::shown(client), json, name, node, workspace: None })
    }

    /// For a sandbox that is known already.
    pub fn of(client: &Client, sandbox: &Sandbox) -> Self {
        let (name, workspace) = (Some(sandbox.name.clone()), Some(sandbox.workspace.clone()));
        Self { client: client.on_node(&sandbox.node), json: false, name, node: None, workspace }
    }

    pub fn session(&self) -> Session<'_> {
        Session {
            client: &self.client,
            workspace: self.workspace.as_ref(),
            observer: &Printer { json: false },
        }
    }

    /// Whether this machine is only a client of a cluster, and the user has picked no sandbox or node.
    pub async fn is_off_the_nodes(&self) -> bool {
        self.name.is_none() && self.node.is_none() && self.client.on_any_node().await.is_remote()
    }

    /// A client for the node that is meant. Off the nodes, one for each that is up.
    pub async fn nodes(&mut self) -> Result<Vec<Client>> {
        if !self.is_off_the_nodes().await {
            if let Some(name) = self.name.clone() {
                self.named(name).await?;
            }
            return Ok(vec![self.client.clone()]);
        }
        let up = self.client.nodes().await?.into_iter().filter(|node| node.status.is_some());
        Ok(up.map(|node| self.client.on_node(&node.name)).collect())
    }

    pub async fn named(&mut self, name: SandboxName) -> Result<Sandbox> {
        let sandbox = self.client.on_any_node().await.call(Named { name }).await?;
        self.client = self.client.on_node(&sandbox.node);
        self.workspace = Some(sandbox.workspace.clone());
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

    pub fn addressee(&self) -> Addressee {
        Addressee { name: self.name.clone(), node: self.node.clone() }
    }

    pub fn suggest(&self, arguments: impl std::fmt::Display) -> String {
        self.addressee().suggest(arguments)
    }
}
