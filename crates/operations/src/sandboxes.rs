//! Making, listing and destroying sandboxes.

use std::ffi::OsString;
use std::path::PathBuf;

use futures_util::future::try_join_all;
use sandkeep_client::{Client, new_workspace};
use sandkeep_protocol::container::Describe;
use sandkeep_protocol::event::{Data, EventData, SandboxDestroyed};
use sandkeep_protocol::node::{ContainerDemand, Demand, NodeState};
use sandkeep_protocol::runs::WhichRuns;
use sandkeep_protocol::runtime::{
    BackendKind, Create, Destroy, Disposal, Fork, NewWorkspace, Restored, Sandbox,
};
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::subject;
use sandkeep_types::{ErrorKind, HostPath, NodeName, Result, SandboxName};
use serde::Serialize;

use crate::container::ContainerSource;
use crate::paths::{cwd, workspace_on};
use crate::signals::Interrupts;
use crate::{Session, copy, nodes, on_node, runs};

/// Which node a new sandbox goes to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// The session's.
    Here,
    /// This machine, if it is a node with room, and else the least loaded one that can run it.
    Anywhere,
}

/// Where a new sandbox's files are.
pub enum Workspace {
    /// The current directory's git checkout, or that directory. On another node, a new and empty one.
    Usual,
    /// A directory of the node's.
    At(PathBuf),
    /// A new directory, filled from the caller's directory or a git URL.
    From(OsString),
}

pub async fn create(
    session: Session<'_>,
    name: SandboxName,
    (workspace, placement): (Workspace, Placement),
    container: Option<ContainerSource>,
    settings: Settings,
) -> Result<Sandbox> {
    let client = session.client;
    let is_on_node = !client.is_remote()
        && (placement == Placement::Here || !client.on_any_node().await.is_remote());
    let source = match workspace {
        Workspace::At(path) => {
            return create_at(session, name, workspace_on(client, &path)?, container, settings)
                .await;
        }
        Workspace::Usual if is_on_node => {
            let workspace = Client::default_workspace(&cwd()?)?;
            return create_at(session, name, workspace, container, settings).await;
        }
        Workspace::Usual => None,
        Workspace::From(source) => Some(source),
    };
    let mut interrupts = Interrupts::catch()?;
    let source = match source {
        Some(source) => Some(interrupts.or(copy::Source::fetch(&source)).await?),
        None => None,
    };
    let reserved = match placement {
        Placement::Here => client.reserve(&name, &settings).await?,
        Placement::Anywhere => {
            let demand = demand_of(&settings, container.as_ref());
            client.place(&name, &demand, is_on_node.then(|| client.node())).await?
        }
    };
    let (client, path) = (&reserved.client, &reserved.path);
    let session = Session { client, workspace: Some(path), ..session };
    let made = async {
        if let Some(source) = &source {
            source.copy_into(session, path, &mut interrupts).await?;
            reserved.confirm().await?;
        }
        interrupts.or(create_at(session, name, new_workspace(path)?, container, settings)).await
    };
    let made = made.await;
    reserved.settle(made).await
}

pub(crate) fn demand_of(settings: &Settings, container: Option<&ContainerSource>) -> Demand {
    let container = container.map(|source| match source {
        ContainerSource::Image(name) => {
            ContainerDemand { image: Some(name.clone()), mounts: Vec::new() }
        }
        ContainerSource::Devcontainer(_) => ContainerDemand::default(),
    });
    Demand { settings: settings.clone(), container }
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

/// Makes a new sandbox from `source`, on `preferred` if that has room, and else on the least loaded node.
pub async fn place_copy(
    client: &Client,
    source: &Sandbox,
    request: Fork,
    preferred: Option<&NodeName>,
) -> Result<Restored> {
    let container = match source.backend {
        BackendKind::Native => None,
        _ => {
            client
                .on_node(&source.node)
                .on_any_node()
                .await
                .call(Describe { sandbox: source.id })
                .await?
        }
    };
    let demand = Demand::like(request.settings.clone(), container.as_ref());
    let reserved = match client.place(&request.name, &demand, preferred).await {
        // The name is taken, and the request itself says how to replace that sandbox.
        Err(error) if error.kind == ErrorKind::Conflict => return client.call(request).await,
        placed => placed?,
    };
    let is_elsewhere = *reserved.client.node() != source.node;
    let made = reserved
        .client
        .call(Fork { reserved: Some(reserved.path.clone()), ..request.clone() })
        .await;
    match reserved.settle(made).await {
        // That node's engine may keep its images in another way.
        Err(error) if is_elsewhere && container.is_some() && error.kind == ErrorKind::Failed => {
            client.on_node(&source.node).call(request).await.map_err(|_| error)
        }
        made => made,
    }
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
    pub workspace_deleted: bool,
}

/// `purge` also deletes a workspace that Sandkeep made. `force` stops its live runs first, and lets a fork's
/// unapplied changes go.
pub async fn destroy(
    client: &Client,
    sandbox: Sandbox,
    purge: bool,
    force: bool,
) -> Result<Destroyed> {
    let client = &client.on_node(&sandbox.node);
    if purge && force && client.state_of(&sandbox.node).await? == NodeState::Forgotten {
        nodes::give_up(client, &sandbox).await?;
    } else {
        if force {
            let live = runs::find(client, Some(&sandbox), WhichRuns::Live).await?;
            try_join_all(live.iter().map(|run| runs::stop(client, run))).await?;
        }
        let workspace = match (purge, force) {
            (false, _) => Disposal::Usual,
            (true, false) => Disposal::DeleteIfApplied,
            (true, true) => Disposal::Delete,
        };
        client.call_at(&sandbox, Destroy { sandbox: sandbox.id, purge, workspace }).await?;
    }
    let (end, _) = client.link().last(subject::event(sandbox.id, SandboxDestroyed::TYPE)).await?;
    let workspace_deleted = end.is_some_and(
        |event| matches!(event.data, Data::SandboxDestroyed(end) if end.workspace_deleted),
    );
    let Sandbox { name, workspace, .. } = sandbox;
    Ok(Destroyed { name, workspace, purged: purge, workspace_deleted })
}
