//! The `snapshot` strategy: a container's root filesystem and volumes go into each checkpoint.
//!
//! The newest `container.changed` event says what the container holds. The container itself is made
//! from that by the first run that needs it, and may be removed whenever it has been captured.

mod backend;
mod handover;
mod idle;
mod mounts;
mod prepare_run;
mod remount;
mod swap;
mod undo;

use std::path::PathBuf;

use sandkeep_confine::container_init::Program;
use sandkeep_confine::container_init::{CONTROL_DIR, ControlDir, Hold, Marks, OWN_ON_HOST};
use sandkeep_confine::{Mount, MountKind};
use sandkeep_container::volumes::OwnProgram;
use sandkeep_container::{Attach, Attachment};
use sandkeep_container::{Container, ContainerPhase, Engine, FoundContainer};
use sandkeep_protocol::container::{ContainerChanged, ContainerState, Volume};
use sandkeep_protocol::snapshot::Import;
use sandkeep_service::{blocking, make_private_dir};
use sandkeep_types::{Error, HostPath, Result};

use crate::backend::Depth;
use crate::lifecycle::remove_tree;
use crate::locked_sandbox::LockedSandbox;

/// The one file in a volume's tree.
const TAR: &str = "volume.tar";

/// Working on one sandbox's container.
pub struct LockedContainer<'a> {
    locked: &'a LockedSandbox<'a>,
    container: Container,
    last: ContainerChanged,
}

impl LockedSandbox<'_> {
    pub async fn container(&self) -> Result<LockedContainer<'_>> {
        let last = self.timeline(|all| all.container.clone()).await?;
        let last = last.ok_or_else(|| Error::damaged("the container's definition is missing"))?;
        let container = Engine::at(&last.state.creation.engine)?.container(self.sandbox().id);
        Ok(LockedContainer { locked: self, container, last })
    }
}

impl LockedContainer<'_> {
    fn private_dir(&self) -> PathBuf {
        self.locked.runtime.private_dir_of(self.locked.sandbox().id)
    }

    fn control_dir(&self, found: &FoundContainer) -> ControlDir {
        ControlDir {
            directory: self.private_dir().join(OWN_ON_HOST).join(CONTROL_DIR),
            container_init: found.pid,
        }
    }

    /// An empty directory for a volume on its way in or out.
    async fn transit(&self) -> Result<PathBuf> {
        let directory = self.private_dir().join("transit");
        remove_tree(directory.clone()).await?;
        make_private_dir(&directory).map(|()| directory)
    }

    /// Stops its processes, unless there are none that could run.
    pub async fn hold(&self) -> Result<Option<Hold>> {
        let found =
            self.container.find().await?.filter(|found| found.phase == ContainerPhase::Running);
        let Some(control_dir) = found.map(|found| self.control_dir(&found)) else {
            return Ok(None);
        };
        blocking(move || control_dir.hold()).await.map(|(hold, _)| Some(hold))
    }

    async fn store_changes(&self, depth: Depth) -> Result<ContainerState> {
        let Some(found) = self.container.find().await? else {
            let was_removed = self.last.seen.is_some();
            if was_removed {
                self.finish_handover().await;
            }
            // Its volumes can still be reached through the engine.
            let has_changed =
                |place: &HostPath| (was_removed || depth == Depth::Full) && !is_root(place);
            return self.store(None, has_changed, false).await;
        };
        match found.phase {
            ContainerPhase::Paused if self.last.resting => return Ok(self.last.state.clone()),
            ContainerPhase::Paused => self.container.unpause().await?,
            ContainerPhase::Stopped => return self.salvage().await,
            ContainerPhase::Running => {}
        }
        let has_changed = |marks: &Marks, place: &HostPath| {
            depth == Depth::Full && marks.busy
                || !self.last.seen.as_ref().is_some_and(|seen| marks.is_unchanged(seen, place))
        };
        let must_rest = |marks: &Marks| depth == Depth::ThenRest && marks.stayed;
        let [control_dir, again] = [self.control_dir(&found), self.control_dir(&found)];
        let held = async {
            let marks = blocking(move || control_dir.survey()).await?;
            if must_rest(&marks) || marks.counts.keys().any(|place| has_changed(&marks, place)) {
                return blocking(move || again.hold()).await.map(Some);
            }
            Ok(None)
        };
        match held.await {
            Ok(None) => Ok(self.last.state.clone()),
            Ok(Some((_hold, marks))) => {
                let resting = must_rest(&marks);
                if resting {
                    self.container.pause().await?;
                }
                self.store(Some(marks.clone()), |place| has_changed(&marks, place), resting).await
            }
            Err(error) => match self.container.wait_until_stopped().await {
                Some(_) => self.salvage().await,
                None => Err(error),
            },
        }
    }

    /// Captures a container that has stopped, and removes it.
    async fn salvage(&self) -> Result<ContainerState> {
        if self.last.seen.is_some() {
            self.finish_handover().await;
        }
        // One that the init process never spoke from has run nothing.
        let state = self.store(None, |_| self.last.seen.is_some(), false).await?;
        self.container.remove().await.map(|()| state)
    }

    /// Stores the places that `has_changed`, and records the result if it is news.
    async fn store(
        &self,
        seen: Option<Marks>,
        has_changed: impl Fn(&HostPath) -> bool,
        resting: bool,
    ) -> Result<ContainerState> {
        let (mut state, runtime) = (self.last.state.clone(), self.locked.runtime);
        let contents = &mut state.contents;
        if has_changed(&HostPath::new("/")?) {
            contents.image = self.container.capture(&runtime.repository, &contents.image).await?;
        }
        for (name, at) in state.creation.definition.volumes().filter(|(_, at)| has_changed(at)) {
            let transit = self.transit().await?;
            let file = HostPath::new(transit.join(TAR))?;
            let saving = async {
                let is_there = self.container.engine().image(&contents.image).await?.is_some();
                let (repository, program) = (&runtime.repository, own_program);
                let saved =
                    self.container.save_volume(name, &contents.image, &file, repository, program);
                if is_there && saved.await? {
                    let tree = self.locked.link.call(Import { file }).await?;
                    contents.volumes.insert(name.clone(), Volume { at: at.clone(), tree });
                }
                Ok(())
            };
            let saved = saving.await;
            remove_tree(transit).await.and(saved)?;
        }
        if state != self.last.state || seen != self.last.seen || resting != self.last.resting {
            self.locked.append(&ContainerChanged { state: state.clone(), seen, resting }).await?;
        }
        Ok(state)
    }
}

fn own_program() -> Result<OwnProgram> {
    let Program { argv, mounts } =
        crate::streams::sandkeep_beside().map_or_else(Program::find, |path| Program::at(&path))?;
    let attach = |mount: Mount| match mount.kind {
        MountKind::Bind { source, .. } => {
            Some(Attachment { target: mount.target, what: Attach::Host(source), read_only: true })
        }
        _ => None,
    };
    Ok(OwnProgram { argv, attachments: mounts.into_iter().filter_map(attach).collect() })
}

fn is_root(place: &HostPath) -> bool {
    place.parent().is_none()
}
