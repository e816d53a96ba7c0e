//! Getting the container ready for a run.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use sandkeep_confine::container_init::{self, InitSettings};
use sandkeep_container::{Attach, Attachment, Blueprint, ContainerPhase};
use sandkeep_protocol::container::{ContainerChanged, Needs, ReadyContainer};
use sandkeep_protocol::{Guard, encode};
use sandkeep_service::blocking;
use sandkeep_types::{Digest, Error, HostPath, RelPath, Result};
use serde::Serialize;

use super::LockedContainer;
use super::mounts::{self, Blanks, has_no_link};
use crate::registry::identity_of_any;

/// For the init process alone: to add addresses to loopback, and to take both from all that it starts.
const RESERVED: [(&str, u8); 2] = [("NET_ADMIN", 12), ("SETPCAP", 8)];

type Guarding = Vec<(Attachment, PathBuf)>;

fn mark(of: &impl Serialize) -> Result<String> {
    Ok(format!("{:.16}", Digest::of(&encode(of)?)))
}

pub fn init_command(program: &[String], init_settings: &InitSettings) -> Result<Vec<String>> {
    let init_settings =
        serde_json::to_string(init_settings).map_err(|cause| Error::failed(cause.to_string()))?;
    Ok(program.iter().cloned().chain([container_init::COMMAND.into(), init_settings]).collect())
}

impl LockedContainer<'_> {
    /// The mounts that a run needs, and those of its guards with the path that each covers.
    pub(super) fn mounts_for(
        &self,
        needs: &Needs,
        protected: &[Guard],
    ) -> Result<(Vec<Attachment>, Guarding)> {
        let (state, workspace) = (&self.last.state, &self.locked.sandbox().workspace);
        let own = mounts::attachments(workspace, state, needs)?;
        let guards = mounts::merge_guards(workspace, &needs.guards, protected);
        let guarding = mounts::guard(&own, &guards, &Blanks::under(&self.private_dir())?)?;
        Ok((own, guarding))
    }

    /// The caller has just captured it.
    pub async fn prepare_run(&self, needs: &Needs, protected: &[Guard]) -> Result<ReadyContainer> {
        let (state, (own, guarding)) = (&self.last.state, self.mounts_for(needs, protected)?);

        // A mount stays with its file, so one that the host has replaced must be made again.
        let mut wanted = BTreeMap::from([(mark(&(&needs.program, &state.creation))?, None)]);
        for limit in
            [("memory", needs.memory), ("pids", needs.pids), ("cpus", needs.cpus.map(u64::from))]
        {
            wanted.extend(limit.1.map(|_| mark(&limit)).transpose()?.map(|mark| (mark, None)));
        }
        let binds = own.iter().filter_map(|one| match &one.what {
            Attach::Host(source) => Some((one, &**source)),
            _ => None,
        });
        for (one, path) in binds.chain(guarding.iter().map(|(one, path)| (one, &**path))) {
            wanted.insert(mark(&(one, identity_of_any(path)))?, Some(&one.target));
        }

        let live = self.locked.open_runs().await?.into_iter().find(|run| run.is_alive());
        if let Some(found) =
            self.container.find().await?.filter(|it| it.phase != ContainerPhase::Stopped)
        {
            let lacking = wanted.iter().filter(|(mark, _)| !found.marks.contains(mark));
            let mut lacking: Vec<_> = lacking.map(|(_, target)| *target).collect();
            let is_guard = |target: &Option<&HostPath>| {
                let is_there = |one: &Attachment| Some(&one.target) == *target;
                guarding.iter().any(|(one, _)| is_there(one)) && !own.iter().any(is_there)
            };
            // Those alone can be added to a container that is in use.
            if live.is_some() && !lacking.is_empty() && lacking.iter().all(is_guard) {
                let _paused = self.hold().await?;
                self.remount(&found, needs, &own, &guarding).await?;
                lacking.clear();
            }
            let lacking = lacking.into_iter().max_by_key(|target| (!is_guard(target), *target));
            if lacking.is_none() && (live.is_some() || found.marks.len() == wanted.len()) {
                if found.phase == ContainerPhase::Paused {
                    self.locked
                        .append(&ContainerChanged { resting: false, ..self.last.clone() })
                        .await?;
                    self.container.unpause().await?;
                }
                return Ok(ReadyContainer { container_init: found.pid, fresh: false });
            }
            if let Some(live) = live {
                let what = match lacking.flatten() {
                    Some(target) => format!("a mount at {target}"),
                    None => "other limits".into(),
                };
                return Err(Error::refused(format!(
                    "this run needs {what}, and so a new container, but this one is in use by `{}`",
                    live.started.command.join(" ")
                ))
                .hint("wait for it to end, or use `--fork NAME`"));
            }
        }
        let marks = wanted.into_keys().collect();
        self.start(needs, own, guarding.into_iter().map(|(one, _)| one).collect(), marks).await
    }

    async fn start(
        &self,
        needs: &Needs,
        own: Vec<Attachment>,
        guarding: Vec<Attachment>,
        marks: Vec<String>,
    ) -> Result<ReadyContainer> {
        let state = &self.last.state;
        let (definition, contents) = (&state.creation.definition, &state.contents);
        let _paused = self.locked.pause().await?;
        self.container.remove().await?;
        let absent = ContainerChanged { state: state.clone(), seen: None, resting: false };
        if self.last.seen.is_some() {
            self.locked.append(&absent).await?;
        }
        for (name, volume) in &contents.volumes {
            if !self.container.has_volume(name).await? {
                self.load_volume(name, volume, &contents.image).await?;
            }
        }
        self.make_mount_points(&own);

        let privileges = &definition.privileges;
        let is_granted =
            |name: &str| privileges.capabilities.iter().any(|c| c == name || c == "ALL");
        let shares_network = privileges.network.as_deref() == Some("host");
        let reserved = RESERVED.into_iter().filter(|_| !privileges.privileged && !shares_network);
        let reserved: Vec<_> = reserved.filter(|(name, _)| !is_granted(name)).collect();
        let init_settings =
            self.init_settings(&own, reserved.iter().map(|(_, number)| *number).collect())?;
        self.record_handover(needs, &own, &init_settings)?;
        let all = own.into_iter().chain(guarding).map(|one| (one.target.clone(), one));
        let attachments: Vec<_> = all.collect::<BTreeMap<_, _>>().into_values().collect();
        // The other sandboxes in this workspace are stopped only now.
        let is_planted =
            |one: &Attachment| matches!(&one.what, Attach::Host(at) if !has_no_link(at));
        if attachments.iter().any(is_planted) {
            return Err(Error::conflict("the workspace changed as the container was being made")
                .hint("run the command again"));
        }
        let blueprint = Blueprint {
            image: &contents.image,
            argv: init_command(&needs.program, &init_settings)?,
            attachments: &attachments,
            privileges,
            has_ordinary_user: definition.has_ordinary_user(),
            reserved: &reserved.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
            memory: needs.memory,
            pids: needs.pids,
            cpus: needs.cpus,
            marks,
        };
        self.container.create(&self.locked.runtime.repository, blueprint).await?;
        let started = async {
            self.container.start().await?;
            let found = self.container.find().await?;
            let found = found.ok_or_else(|| Error::conflict("the container was removed"))?;
            let control_dir = self.control_dir(&found);
            Ok((found.pid, blocking(move || control_dir.survey()).await?))
        };
        let (container_init, mut seen) = match started.await {
            Ok(started) => started,
            Err(error) => {
                let said = self.container.last_words().await;
                self.container.remove().await?;
                let error = said.map_or(error, |said| {
                    Error::failed(format!("the container did not start: {said}"))
                });
                let cure =
                    "if a run broke its root filesystem, `sandkeep undo` or `sandkeep rebuild`";
                return Err(if error.hint.is_none() { error.hint(cure) } else { error });
            }
        };
        // A new volume has been filled from the image, and is yet to be captured.
        for (_, at) in
            definition.volumes().filter(|(name, _)| !contents.volumes.contains_key(*name))
        {
            seen.counts.remove(at);
        }
        self.locked.append(&ContainerChanged { seen: Some(seen), ..absent }).await?;
        Ok(ReadyContainer { container_init, fresh: true })
    }

    /// Those in the workspace, which the engine would make as root.
    fn make_mount_points(&self, attachments: &[Attachment]) {
        let (at, workspace) =
            (&self.last.state.creation.definition.workspace_at, &self.locked.sandbox().workspace);
        let directories =
            attachments.iter().filter(|one| !matches!(&one.what, Attach::Host(x) if !x.is_dir()));
        for path in directories.filter_map(|one| RelPath::within(&one.target, at)) {
            let path = path.under(workspace);
            if path
                .ancestors()
                .find(|above| above.symlink_metadata().is_ok())
                .is_some_and(has_no_link)
            {
                let _ = fs::create_dir_all(path);
            }
        }
    }

    fn init_settings(&self, attachments: &[Attachment], shed: Vec<u8>) -> Result<InitSettings> {
        let definition = &self.last.state.creation.definition;
        let counted: Vec<_> = definition.volumes().map(|(_, at)| at.clone()).collect();
        let is_written = |one: &&Attachment| {
            let holds_files = matches!(&one.what, Attach::Host(at) if at.is_dir() || at.is_file());
            holds_files && !one.read_only && one.target != definition.workspace_at
        };
        let written = attachments.iter().filter(is_written).map(|one| &one.target);
        let handed_over: Vec<_> = written.chain([&definition.workspace_at]).cloned().collect();
        let others = attachments.iter().map(|one| one.target.clone());
        let others = others.filter(|at| !counted.contains(at) && !handed_over.contains(at));
        let kernels = ["/dev", "/proc", "/sys"].map(HostPath::new);
        let foreign = others.map(Ok).chain(kernels).collect::<Result<_>>()?;
        Ok(InitSettings { counted, handed_over, foreign, since: None, shed })
    }
}
