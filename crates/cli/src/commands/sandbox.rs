use std::path::PathBuf;

use clap::Args;
use futures_util::future::try_join_all;
use sandkeep_client::protocol::node::MakeWorkspaceDir;
use sandkeep_client::protocol::runs::WhichRuns;
use sandkeep_client::protocol::runtime;
use sandkeep_client::protocol::runtime::Sandbox;
use sandkeep_client::{Client, ContainerBuilder, Wanted, new_workspace};
use sandkeep_operations::{launch, runs};
use sandkeep_types::{HostPath, Result, SandboxName};
use serde::Serialize;

use super::restored::{self, Reverse, Wording};
use crate::context::{Context, cwd};
use crate::forward;
use crate::output::{Out, answer, say, word};

#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep create api --workspace ~/src/api
  sandkeep create box --image debian:13
  sandkeep create dev --devcontainer")]
pub struct Create {
    /// Letters, digits, `-`, `_` and `.`
    #[arg(value_name = "NAME")]
    sandbox: SandboxName,
    /// The directory that it may write [default: this git checkout, or else this directory; on
    /// another node, a new one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Make it a container of this image, which the Docker engine must have already
    #[arg(long)]
    image: Option<String>,
    /// Make it a container from a devcontainer.json [default: the workspace's]
    #[arg(long, value_name = "FILE", require_equals = true, conflicts_with = "image")]
    devcontainer: Option<Option<PathBuf>>,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep list --json")]
pub struct List {
    /// Also the destroyed ones whose snapshots are kept
    #[arg(long)]
    all: bool,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep destroy api --purge")]
pub struct Destroy {
    /// The sandboxes, as `list` names them
    #[arg(required = true, value_name = "NAME")]
    sandboxes: Vec<SandboxName>,
    /// Delete their snapshots too
    #[arg(long)]
    purge: bool,
    /// First stop their live runs
    #[arg(long)]
    force: bool,
}

/// `destroy --json` prints one on a line for each sandbox.
#[derive(Serialize)]
struct Destroyed<'a> {
    name: &'a SandboxName,
    workspace: &'a HostPath,
    purged: bool,
}

/// Take a snapshot, then reset the sandbox's package caches, or make its container anew
///
/// The workspace, the private home, the volumes and the policy stay. A devcontainer's file is read
/// again, and its lifecycle commands run again.
#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep rebuild")]
pub struct Rebuild {}

#[derive(Args)]
#[command(
    after_help = "Example:\n  sandkeep run --fork try -- ./refactor.sh\n  sandkeep apply try"
)]
pub struct Apply {
    /// The fork, as `list` names it
    fork: SandboxName,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// On a conflict, take the fork's content
    #[arg(long)]
    force: bool,
}

fn builder(client: &Client) -> ContainerBuilder<'_> {
    ContainerBuilder { client, on_note: &|note| say(note) }
}

impl Create {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let is_placed = context.node.is_some() || self.workspace.is_some();
        let client =
            if is_placed { context.client.clone() } else { context.client.on_any_node().await };
        let workspace = match &self.workspace {
            Some(path) => forward::workspace_on(&client, path)?,
            None if client.is_remote() => {
                new_workspace(&client.call(MakeWorkspaceDir { name: self.sandbox.clone() }).await?)?
            }
            None => Client::default_workspace(&cwd()?)?,
        };
        let wanted = self.image.map(Wanted::Image).or(self.devcontainer.map(Wanted::Devcontainer));
        let name = self.sandbox;
        let made = match wanted {
            None => client.call(runtime::Create { name, workspace, container: None }).await?,
            Some(_) if client.is_remote() => {
                let new = ["--workspace".into(), workspace.path.as_os_str().into()];
                let more = new.into_iter().filter(|_| self.workspace.is_none()).collect();
                return forward::to(&client, more, Some(workspace.path), false).await;
            }
            Some(wanted) => {
                let made = builder(&client).create(name, workspace, &wanted).await?;
                launch::set_up(&client, &made).await?;
                // Without this, the next `run` would quietly be outside the container.
                let usual = client.find_sandbox(&made.workspace).await.ok().flatten();
                if let Some(usual) = usual.filter(|usual| usual.id != made.id) {
                    let (usual, made) = (usual.name, &made.name);
                    say(format!("commands there use {usual}; `-n {made}` picks the new one"));
                }
                made
            }
        };
        let node = if client.is_remote() { format!(" on {}", made.node) } else { String::new() };
        answer(context.json, &made, format!("Created {} for {}{node}", made.name, made.workspace))
    }
}

impl List {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let mut sandboxes = context.client.sandboxes().await?;
        sandboxes.retain(|sandbox| self.all || !sandbox.destroyed);
        sandboxes.sort_by_key(|sandbox| (sandbox.name.clone(), sandbox.created_at));
        let mut out = Out::new();
        if context.json {
            out.json(&sandboxes)?;
        } else if sandboxes.is_empty() {
            say("there is no sandbox yet; `sandkeep run -- CMD` in a project makes one");
        } else {
            let mut rows = vec![["NAME", "WORKSPACE", "BACKEND", "NODE"].map(String::from)];
            rows.extend(sandboxes.iter().map(|one| {
                let backend = if one.destroyed {
                    format!("destroyed; -n {}", one.id)
                } else {
                    word(&one.backend)
                };
                [one.name.to_string(), one.workspace.to_string(), backend, one.node.to_string()]
            }));
            out.table(&rows)?;
        }
        out.finish()
    }
}

impl Destroy {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        // A name that is mistyped destroys none.
        let mut all = Vec::new();
        for name in &self.sandboxes {
            all.push(context.named(name.clone()).await?);
        }
        for sandbox in all {
            self.destroy(&context.client.on_node(&sandbox.node), &sandbox, context.json).await?;
        }
        Ok(0)
    }

    async fn destroy(&self, client: &Client, sandbox: &Sandbox, json: bool) -> Result<u8> {
        if self.force {
            let live = runs::find(client, Some(sandbox), WhichRuns::Live).await?;
            try_join_all(live.iter().map(|run| runs::stop(client, run))).await?;
        }
        client.call(runtime::Destroy { sandbox: sandbox.id, purge: self.purge }).await?;
        let (name, workspace) = (&sandbox.name, &sandbox.workspace);
        let text = match self.purge {
            true => format!("Destroyed {name} and its snapshots; {workspace} stays"),
            false => {
                format!("Destroyed {name}; {workspace} stays, and its snapshots until --purge")
            }
        };
        answer(json, &Destroyed { name, workspace, purged: self.purge }, text)
    }
}

impl Rebuild {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let rebuilt = builder(&context.client).rebuild(&sandbox).await?;
        launch::set_up(&context.client, &sandbox).await?;
        let wording = Wording::new(["Rebuilt", "rebuild"], sandbox.name, Reverse::Needless);
        restored::print(context, &rebuilt, wording).await
    }
}

impl Apply {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { fork, dry_run, force } = self;
        let fork = context.named(fork).await?;
        let applied = context.client.call(runtime::Apply { fork: fork.id, force, dry_run }).await?;
        let what = format!("{} into {}", fork.name, applied.sandbox.workspace);
        context.name = Some(applied.sandbox.name.clone());
        let wording = Wording::new(["Merged", "merge"], what, Reverse::Command("undo"));
        restored::print(context, &applied, wording).await
    }
}
