use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use sandkeep_operations::container::ContainerSource;
use sandkeep_operations::restore::{Restoration, RestorationKind};
use sandkeep_operations::sandboxes::{self, Destroyed, Placement, Workspace};
use sandkeep_operations::{on_node, runs};
use sandkeep_protocol::settings::Settings;
use sandkeep_types::{Result, SandboxName, Timestamp};

use super::restored::{self, Reverse, Wording};
use super::run;
use crate::context::Context;
use crate::output::{Out, answer, say, word};

#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep create api --workspace ~/src/api
  sandkeep create trial --from https://example.com/team/api.git
  sandkeep create box --image debian:13
  sandkeep create dev --devcontainer")]
pub struct Create {
    /// The new sandbox's name, of letters, digits, `-`, `_` and `.`
    #[arg(value_name = "NAME")]
    sandbox: SandboxName,
    /// The directory that it may write [default: this git checkout, or else this directory; on
    /// another node, a new one]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Give it a directory of its own, filled with a copy of this directory or a clone of this git URL
    #[arg(long, value_name = "DIR|URL", conflicts_with = "workspace")]
    from: Option<OsString>,
    /// Make it a container of this image, which the Docker engine must have already
    #[arg(long)]
    image: Option<String>,
    /// Make it a container from a devcontainer.json [default: the workspace's]
    #[arg(long, value_name = "FILE", require_equals = true, conflicts_with = "image")]
    devcontainer: Option<Option<PathBuf>>,
    /// Stop its runs and destroy it after this long, such as 30m or 2d. Its snapshots stay
    #[arg(long, value_name = "DURATION", value_parser = run::duration)]
    ttl: Option<Duration>,
    /// Give it this label, by which `list` can find it. With template=true, a gateway's users can start from it
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// Let each of its runs use only this many processors
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// Stop a run of it that uses more memory than this
    #[arg(long, value_name = "SIZE", value_parser = run::size)]
    memory: Option<u64>,
    /// Stop a run that makes its workspace and its private directories larger than this
    #[arg(long, value_name = "SIZE", value_parser = run::size)]
    disk: Option<u64>,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep list --json")]
pub struct List {
    /// Also list destroyed sandboxes whose snapshots are kept
    #[arg(long)]
    all: bool,
    /// List only those that have this label
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
}

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep destroy api --purge")]
pub struct Destroy {
    /// The sandboxes, as `list` names them
    #[arg(required = true, value_name = "NAME")]
    sandboxes: Vec<SandboxName>,
    /// Delete their snapshots too, and a workspace that Sandkeep made
    #[arg(long)]
    purge: bool,
    /// First stop their live runs. With --purge, also delete a fork's changes that were never applied
    #[arg(long)]
    force: bool,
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

fn label(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).ok_or("give KEY=VALUE")
}

impl Create {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let placement = if context.node.is_some() { Placement::Here } else { Placement::Anywhere };
        let workspace = self
            .workspace
            .map(Workspace::At)
            .or(self.from.map(Workspace::From))
            .unwrap_or(Workspace::Usual);
        let container = self
            .image
            .map(ContainerSource::Image)
            .or(self.devcontainer.map(ContainerSource::Devcontainer));
        let made = sandboxes::create(
            context.session(),
            self.sandbox,
            (workspace, placement),
            container,
            Settings {
                labels: self.label.into_iter().collect(),
                expires_at: self.ttl.map(|ttl| Timestamp::now().after(ttl)),
                cpus: self.cpus,
                memory: self.memory,
                disk: self.disk,
                ..Settings::default()
            },
        )
        .await?;
        let is_remote = context.client.on_node(&made.node).is_remote();
        let node = if is_remote { format!(" on {}", made.node) } else { String::new() };
        answer(context.json, &made, format!("Created {} for {}{node}", made.name, made.workspace))
    }
}

impl List {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandboxes = sandboxes::list(&context.client, self.all, &self.label).await?;
        let mut out = Out::new();
        if context.json {
            out.json(&sandboxes)?;
        } else if sandboxes.is_empty() {
            say("there is no sandbox yet; `sandkeep run -- CMD` in a project makes one");
        } else {
            let down = runs::nodes_down(&context.client).await?;
            let mut rows = vec![["NAME", "WORKSPACE", "BACKEND", "NODE"].map(String::from)];
            rows.extend(sandboxes.iter().map(|one| {
                let backend = if one.destroyed {
                    format!("destroyed; -n {}", one.id)
                } else {
                    word(&one.backend)
                };
                let name = match &one.owner {
                    Some(owner) if !context.client.is_through_gateway() => {
                        format!("{} ({owner}'s; -n {})", one.name, one.id)
                    }
                    _ => one.name.to_string(),
                };
                let state = if down.contains(&one.node) { " (down)" } else { "" };
                [name, one.workspace.to_string(), backend, format!("{}{state}", one.node)]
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
            let destroyed =
                sandboxes::destroy(&context.client, sandbox, self.purge, self.force).await?;
            let Destroyed { name, workspace, workspace_deleted, .. } = &destroyed;
            let text = match self.purge {
                true if *workspace_deleted => {
                    format!("Destroyed {name}, its workspace and its snapshots")
                }
                false if *workspace_deleted => {
                    format!("Destroyed {name}; its files stay in its snapshots until --purge")
                }
                true => format!("Destroyed {name} and its snapshots; {workspace} stays"),
                false => {
                    format!("Destroyed {name}; {workspace} stays, and its snapshots until --purge")
                }
            };
            answer(context.json, &destroyed, text)?;
        }
        Ok(0)
    }
}

impl Rebuild {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let rebuilt = on_node::rebuild(context.session(), sandbox.clone()).await?;
        let wording = Wording::new(["Rebuilt", "rebuild"], sandbox.name, Reverse::Needless);
        restored::print(context, &rebuilt, wording).await
    }
}

impl Apply {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { fork, dry_run, force } = self;
        let fork = context.named(fork).await?;
        let apply = Restoration { sandbox: fork.id, kind: RestorationKind::Apply, force };
        let applied = apply.run(&context.client, dry_run).await?;
        let what = format!("{} into {}", fork.name, applied.sandbox.workspace);
        context.name = Some(applied.sandbox.name.clone());
        let wording = Wording::new(["Merged", "merge"], what, Reverse::Command("undo"));
        restored::print(context, &applied, wording).await
    }
}
