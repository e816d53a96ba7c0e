//! What a worker does for a gateway's user.
//!
//! Its task is sealed, so no gateway has seen it. Nothing in it is believed: each sandbox is looked up
//! again, and whatever is not known to be harmless is refused.

use std::fs::File;

use sandkeep_client::Client;
use sandkeep_policy_formats::check_hosted;
use sandkeep_protocol::runs::WhichRuns;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::MeasureDisk;
use sandkeep_protocol::users::is_place_of;
use sandkeep_supervisor::{Job, RunGrants};
use sandkeep_types::{Error, HostPath, IoContext, Result};

use super::find_by_id;
use crate::container::{ContainerSource, devcontainer_of};
use crate::on_node::Task;
use crate::policy::Probe;
use crate::runs;
use crate::worker::Work;

/// Returns the work as it is to be done.
pub async fn checked(client: &Client, mut work: Work, may_write: bool) -> Result<Work> {
    let look_up = async |sandbox: &mut Sandbox| {
        *sandbox = find_by_id(client, sandbox.id).await?;
        Ok::<_, Error>(())
    };
    let only_reads = matches!(
        work,
        Work::Pack { .. }
            | Work::Task(
                Task::status { .. }
                    | Task::policy_in_force { .. }
                    | Task::check_policy { .. }
                    | Task::roots { .. }
                    | Task::bounds { .. }
            )
    );
    if !may_write && !only_reads {
        return Err(Error::refused("this token is read-only")
            .hint("use one that was made without --read-only"));
    }
    match &mut work {
        Work::Run(request) | Work::Detach(request, _) => {
            look_up(&mut request.job.sandbox).await?;
            check_job(client, &mut request.job).await?;
        }
        Work::Pack { from, .. } => require_own_place(client, &from.top)?,
        Work::Unpack(target) => require_own_place(client, &target.place.top)?,
        Work::Task(Task::create_container {
            workspace, wanted: ContainerSource::Image(_), ..
        }) => require_own_place(client, &workspace.path)?,
        Work::Task(
            Task::status { sandbox }
            | Task::policy_in_force { sandbox }
            | Task::check_policy { sandbox, access: Probe::Request { binary: None, .. } }
            | Task::roots { sandbox }
            | Task::bounds { sandbox }
            | Task::start_envd { sandbox }
            | Task::save_variables { sandbox, .. },
        ) => look_up(sandbox).await?,
        Work::Task(Task::rebuild { sandbox }) => {
            look_up(sandbox).await?;
            if devcontainer_of(client, sandbox).await?.is_some() {
                return Err(not_offered("rebuild a devcontainer")
                    .hint("make a new sandbox from its template"));
            }
        }
        Work::Task(Task::create_container { .. }) => {
            return Err(not_offered("build a devcontainer")
                .hint("the operator can offer one as a template"));
        }
        _ => {
            return Err(
                not_offered("do that").hint("it would use the node's own files, logins or ports")
            );
        }
    }
    Ok(work)
}

fn not_offered(what: &str) -> Error {
    Error::refused(format!("a gateway's user cannot {what}"))
}

fn require_own_place(client: &Client, path: &HostPath) -> Result<()> {
    let state_dir =
        client.environment().state_dir.canonicalize().cannot(|| "find the node's state")?;
    match client.link().caller().is_some_and(|user| is_place_of(user, path, &state_dir)) {
        true => Ok(()),
        false => {
            Err(not_offered("name a directory of the node's").hint("name one of your sandboxes"))
        }
    }
}

async fn check_job(client: &Client, job: &mut Job) -> Result<()> {
    let RunGrants { read, write, write_uncovered, sockets, env } = &job.grants;
    if [read, write, write_uncovered, sockets].iter().any(|paths| !paths.is_empty()) {
        return Err(not_offered("grant a path or a socket of the node's")
            .hint("`sandkeep cp` uploads your files"));
    } else if env.iter().any(|(_, value)| value.is_none()) {
        return Err(not_offered("pass on a variable of the node's").hint("leave out `node:`"));
    } else if job.publish.iter().any(|one| one.host_port.is_some()) {
        return Err(not_offered("choose a port of the node's")
            .hint("`--publish` opens one on your machine"));
    } else if !job.agents.is_empty() {
        return Err(not_offered("start an agent with the node's settings")
            .hint("give it its hosts with `--preset`, and your key with `--secret`"));
    }
    check_hosted(&job.layers)?;
    // A supervisor is addressed by its run's id.
    if let Some(id) = job.id
        && !runs::find(&client.for_user(None)?, None, WhichRuns::Named(id.to_string()))
            .await?
            .is_empty()
    {
        return Err(Error::conflict("that run's id is taken").hint("try again"));
    }
    (job.providers, job.set_up, job.is_envd) = (Vec::new(), false, false);
    Ok(())
}

/// How many bytes may still be written in `workspace`, if that is limited. While the file is open the sandbox
/// does not move, and if it has a limit no other upload begins.
pub async fn room_in(client: &Client, workspace: &HostPath) -> Result<(Option<u64>, File)> {
    let is_meant =
        |it: &Sandbox| it.workspace == *workspace && it.node == *client.node() && !it.destroyed;
    let sandbox = client.sandboxes().await?.into_iter().find(is_meant);
    let limit = match &sandbox {
        Some(sandbox) => sandbox.settings.disk,
        None => {
            client.link().caller().map(|_| client.config()).transpose()?.map(|it| it.hosted.disk.0)
        }
    };
    let lock = |it: File| if limit.is_some() { it.lock() } else { it.lock_shared() }.map(|()| it);
    let turn = File::open(&**workspace).and_then(lock).cannot(|| format!("lock {workspace}"))?;
    if !workspace.exists() {
        return Err(Error::conflict("the sandbox has moved to another node").hint("try again"));
    }
    let Some(limit) = limit else { return Ok((None, turn)) };
    let used = client
        .call(MeasureDisk { workspace: workspace.clone(), sandbox: sandbox.map(|it| it.id) })
        .await?;
    Ok((Some(limit.saturating_sub(used)), turn))
}
