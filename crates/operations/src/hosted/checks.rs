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
use sandkeep_types::{Error, HostPath, IoContext, Result, printable, some_of};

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
        Work::Task(Task::remove_unused { workspace }) => require_own_place(client, workspace)?,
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

/// How many bytes may still be written in `workspace`, if that is limited. No other upload begins while the file is open.
pub async fn room_in(client: &Client, workspace: &HostPath) -> Result<Option<(u64, File)>> {
    let is_meant =
        |it: &Sandbox| it.workspace == *workspace && it.node == *client.node() && !it.destroyed;
    let sandbox = client.sandboxes().await?.into_iter().find(is_meant);
    let limit = match &sandbox {
        Some(sandbox) => sandbox.settings.disk,
        None => {
            client.link().caller().map(|_| client.config()).transpose()?.map(|it| it.hosted.disk.0)
        }
    };
    let Some(limit) = limit else { return Ok(None) };
    let turn = File::open(&**workspace)
        .and_then(|it| it.lock().map(|()| it))
        .cannot(|| format!("lock {workspace}"))?;
    let used = client
        .call(MeasureDisk { workspace: workspace.clone(), sandbox: sandbox.map(|it| it.id) })
        .await?;
    Ok(Some((limit.saturating_sub(used), turn)))
}

/// The engine also has every sandbox's own images, which go by their ids and by names that start with `sandkeep-`.
pub fn check_image(name: &str, registries: &[String]) -> Result<()> {
    let (first, rest) = name.split_once('/').unwrap_or(("", name));
    let is_host =
        first.contains(['.', ':']) || first == "localhost" || first.contains(char::is_uppercase);
    let registry = if is_host { first } else { "docker.io" };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let is_id = name.starts_with("sha256:") || name.chars().all(|c| c.is_ascii_hexdigit());
    let shown = format!("{:.80}", printable(name));
    if is_id
        || !name.chars().all(is_plain)
        || name.contains("..")
        || rest.split('/').chain([first]).any(|part| part.starts_with("sandkeep-"))
    {
        Err(Error::not_found(format!("`{shown}` is not the name of an image"))
            .hint("give one such as python:3.13"))
    } else if !registries.iter().any(|allowed| allowed == registry) {
        Err(Error::refused(format!("{shown} is not from {}", some_of(registries)))
            .hint("the operator can list its registry under `hosted.registries` in config.yaml"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::check_image;

    #[test]
    fn an_image_is_named_and_from_a_listed_registry() {
        let passes =
            |name| check_image(name, &["docker.io".into(), "images.test:5000".into()]).is_ok();
        for good in [
            "python:3.13",
            "team/app",
            "docker.io/library/debian",
            "images.test:5000/app@sha256:ab",
        ] {
            assert!(passes(good), "{good}");
        }
        let ids =
            ["", "3f2a", "sha256:3f2a", "sandkeep-1a2b:v1", "docker.io/library/sandkeep-1a2b"];
        for bad in ids.into_iter().chain([
            "localhost/app",
            "10.0.0.7:5000/app",
            "Host/app",
            "a/../../containers/x",
            "a?b",
        ]) {
            assert!(!passes(bad), "{bad}");
        }
    }
}
