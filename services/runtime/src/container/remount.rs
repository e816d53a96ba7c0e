//! Protecting a path of a live container again, after the host has replaced it.

use std::path::PathBuf;
use std::sync::Arc;

use sandkeep_confine::container_init::OWN_DIRECTORY;
use sandkeep_confine::remount::{self, Cover, Remount};
use sandkeep_container::{Attach, Attachment, FoundContainer};
use sandkeep_protocol::container::{Needs, RenewGuards};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, HostPath, Result};

use super::LockedContainer;
use crate::Runtime;

impl Runtime {
    pub async fn renew_guards(self: Arc<Self>, link: Link, call: RenewGuards) -> Result<()> {
        let locked = self.hold(&link, call.sandbox).await?;
        let gone = || Error::conflict("the container is gone");
        let locked_container = locked.container().await?;
        let found = locked_container.container.find().await?.ok_or_else(gone)?;
        let (own, guarding) = locked_container.mounts_for(&call.needs, &call.protected)?;
        locked_container.remount(&found, &call.needs, &own, &guarding).await
    }
}

impl LockedContainer<'_> {
    pub(super) async fn remount(
        &self,
        found: &FoundContainer,
        needs: &Needs,
        own: &[Attachment],
        guarding: &[(Attachment, PathBuf)],
    ) -> Result<()> {
        let program = own.iter().filter(|one| needs.program_at.contains(&one.target));
        let mut attachments: Vec<_> = program.cloned().collect();
        let mut mounts = Vec::new();
        for (Attachment { target, what, read_only }, guarded) in guarding {
            let cover = match what {
                Attach::Host(blank) if **blank != **guarded => {
                    let at = HostPath::new(format!("{OWN_DIRECTORY}-{}", blank.is_dir()))?;
                    if attachments.iter().all(|one| one.target != at) {
                        let (target, what) = (at.clone(), what.clone());
                        attachments.push(Attachment { target, what, read_only: true });
                    }
                    Cover::Blank(at)
                }
                _ if *read_only => Cover::ReadOnly,
                _ => Cover::Writable,
            };
            mounts.push((target.clone(), cover));
        }
        let job = serde_json::to_string(&Remount { container_init: found.pid, mounts });
        let job = job.map_err(|cause| Error::failed(cause.to_string()))?;
        let argv = needs.program.iter().cloned().chain([remount::COMMAND.into(), job]).collect();
        let repository = &self.locked.runtime.repository;
        self.container.run_beside(repository, argv, &attachments, &remount::CAPABILITIES).await
    }
}
