//! Making, listing and destroying sandboxes, and the nodes that they are on.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use sandkeep_client::{Client, new_workspace};
use sandkeep_protocol::node::MakeWorkspaceDir;
use sandkeep_protocol::runs::WhichRuns;
use sandkeep_protocol::runtime::{Create, Destroy, Fork, NewWorkspace, Restored, Sandbox};
use sandkeep_protocol::settings::Settings;
use sandkeep_types::{HostPath, IoContext, NodeName, Result, SandboxName, Timestamp};
use serde::Serialize;

use crate::container::ContainerSource;
use crate::paths::{cwd, workspace_on};
use crate::signals::Interrupts;
use crate::{Session, copy, on_node, runs};

/// Where a new sandbox's files are.
pub enum Workspace {
    /// The current directory's git checkout, or that directory. On another node, a new and empty one.
    Usual,
    /// A directory of the node's.
    At(PathBuf),
    /// A new directory, filled from the caller's directory or a git URL.
    From(OsString),
}

/// On the session's node.
pub async fn create(
    session: Session<'_>,
    name: SandboxName,
    workspace: Workspace,
    container: Option<ContainerSource>,
    settings: Settings,
) -> Result<Sandbox> {
    let client = session.client;
    let source = match workspace {
        Workspace::At(path) => {
            return create_at(session, name, workspace_on(client, &path)?, container, settings)
                .await;
        }
        Workspace::Usual if !client.is_remote() => {
            return create_at(
                session,
                name,
                Client::default_workspace(&cwd()?)?,
                container,
                settings,
            )
            .await;
        }
        Workspace::Usual => None,
        Workspace::From(source) => Some(source),
    };
    let mut interrupts = Interrupts::catch()?;
    let source = match source {
        Some(source) => Some(interrupts.or(copy::Source::fetch(&source)).await?),
        None => None,
    };
    let path = client.call(MakeWorkspaceDir { name: name.clone() }).await?;
    let session = Session { workspace: Some(&path), ..session };
    let mut is_undecided = false;
    let made = async {
        if let Some(source) = &source {
            source.copy_into(session, &path, &mut interrupts).await?;
        }
        // Runtime goes on with a request whose caller has gone.
        is_undecided = true;
        let create = create_at(session, name, new_workspace(&path)?, container, settings);
        interrupts.or(create.inspect(|_| is_undecided = false)).await
    };
    let made = made.await;
    if made.is_err()
        && !is_undecided
        && let Err(error) = on_node::remove_unused(session, path.clone()).await
    {
        session.observer.failed(&error);
    }
    made
}

pub(crate) async fn create_at(
    session: Session<'_>,
    name: SandboxName,
    workspace: NewWorkspace,
    container: Option<ContainerSource>,
    settings: Settings,
) -> Result<Sandbox> {
    let Some(wanted) = container else {
        return session.client.call(Create { name, workspace, container: None, settings }).await;
    };
    let path = workspace.path.clone();
    on_node::create_container(
        Session { workspace: Some(&path), ..session },
        name,
        workspace,
        wanted,
        settings,
    )
    .await
}

/// Removes a directory that was made for a new sandbox, unless that sandbox exists all the same.
pub(crate) async fn remove_unused(session: Session<'_>, workspace: HostPath) -> Result<()> {
    if session
        .client
        .sandboxes()
        .await?
        .iter()
        .any(|one| one.workspace == workspace && !one.destroyed)
    {
        return Ok(());
    }
    fs::remove_dir_all(&workspace).cannot(|| format!("remove {workspace}"))
}

/// A copy of the sandbox as it is now, which `apply` merges back.
pub async fn fork(session: Session<'_>, of: &Sandbox, name: SandboxName) -> Result<Restored> {
    session.client.call(fork_request(session, of, name).await?).await
}

pub(crate) async fn fork_request(
    session: Session<'_>,
    of: &Sandbox,
    name: SandboxName,
) -> Result<Fork> {
    let (client, roots) = (session.client, on_node::roots(session, of.clone()).await?);
    let mut trusted = None;
    if !client.is_remote()
        && sandkeep_supervisor::main_checkout(client, &of.workspace).await?.is_some()
    {
        let project = sandkeep_supervisor::Sources::of(client, of).await?.project;
        trusted = project.filter(|it| it.trusted).map(|it| it.digest);
    }
    let Settings { cpus, memory, disk, .. } = of.settings;
    let settings = Settings { cpus, memory, disk, ..Settings::default() };
    Ok(Fork { trusted, settings, ..Fork::of_present(of.id, name, roots) })
}

/// On every node, by name. Only those that have all of `labels`.
pub async fn list(
    client: &Client,
    with_destroyed: bool,
    labels: &[(String, String)],
) -> Result<Vec<Sandbox>> {
    let mut sandboxes = client.sandboxes().await?;
    sandboxes.retain(|sandbox| with_destroyed || !sandbox.destroyed);
    sandboxes.retain(|sandbox| {
        labels.iter().all(|(key, value)| sandbox.settings.labels.get(key) == Some(value))
    });
    sandboxes.sort_by_key(|sandbox| (sandbox.name.clone(), sandbox.created_at));
    Ok(sandboxes)
}

#[derive(Serialize)]
pub struct Destroyed {
    pub name: SandboxName,
    pub workspace: HostPath,
    purged: bool,
}

/// With `force`, its live runs are stopped first.
pub async fn destroy(
    client: &Client,
    sandbox: Sandbox,
    purge: bool,
    force: bool,
) -> Result<Destroyed> {
    let client = &client.on_node(&sandbox.node);
    if force {
        let live = runs::find(client, Some(&sandbox), WhichRuns::Live).await?;
        try_join_all(live.iter().map(|run| runs::stop(client, run))).await?;
    }
    client.call(Destroy { sandbox: sandbox.id, purge }).await?;
    Ok(Destroyed { name: sandbox.name, workspace: sandbox.workspace, purged: purge })
}

/// An item of `nodes`.
#[derive(Serialize)]
pub struct NodeItem {
    pub name: NodeName,
    pub up: bool,
    pub started_at: Option<Timestamp>,
    #[serde(flatten)]
    pub load: Option<Load>,
}

#[derive(Serialize)]
pub struct Load {
    pub version: String,
    pub sandboxes: u64,
    pub live_runs: u64,
    pub roots: Vec<HostPath>,
}

pub async fn nodes(client: &Client) -> Result<Vec<NodeItem>> {
    let items = client.nodes().await?.into_iter().map(|node| {
        let load = node.status.map(|it| Load {
            version: it.version,
            sandboxes: it.sandboxes,
            live_runs: it.live_runs,
            roots: it.roots,
        });
        NodeItem { name: node.name, up: load.is_some(), started_at: node.started_at, load }
    });
    Ok(items.collect())
}
