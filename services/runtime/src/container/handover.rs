//! Handing over what a container wrote on the host, when its init process has died without doing so.
//!
//! Its own root filesystem may be gone or broken, so another container is started for that.

use std::fs;

use sandkeep_confine::container_init::{InitSettings, OWN_DIRECTORY};
use sandkeep_container::{Attach, Attachment, Blueprint};
use sandkeep_protocol::container::Needs;
use sandkeep_protocol::{decode, encode};
use sandkeep_service::blocking;
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId, Timestamp};
use serde::{Deserialize, Serialize};

use super::LockedContainer;
use super::mounts::has_no_link;
use super::prepare_run::init_command;

const FILE: &str = "will";

#[derive(Serialize, Deserialize)]
struct HandoverRecord {
    program: Vec<String>,
    /// The sources and targets of the mounts that the program needs.
    own: Vec<(HostPath, HostPath)>,
    written: Vec<HostPath>,
    since: Timestamp,
}

impl LockedContainer<'_> {
    pub(super) fn record_handover(
        &self,
        needs: &Needs,
        all: &[Attachment],
        init_settings: &InitSettings,
    ) -> Result<()> {
        let (mut own, mut written) = (Vec::new(), Vec::new());
        for Attachment { target, what, .. } in all {
            match what {
                Attach::Host(source) if init_settings.handed_over.contains(target) => {
                    written.push(source.clone())
                }
                Attach::Host(source) if needs.program_at.contains(target) => {
                    own.push((source.clone(), target.clone()))
                }
                _ => {}
            }
        }
        let handover = HandoverRecord {
            program: needs.program.clone(),
            own,
            written,
            since: Timestamp::now(),
        };
        let path = self.private_dir().join(FILE);
        fs::write(&path, encode(&handover)?).cannot(|| format!("write {}", path.display()))
    }

    /// A failure leaves files to root, which the checkpoint reports if it cannot read them.
    pub(super) async fn finish_handover(&self) {
        let helper = self.container.helper();
        let carry_out = async {
            let handover =
                fs::read(self.private_dir().join(FILE)).cannot(|| "read what it had mounted")?;
            let HandoverRecord { program, own, written, since } = decode(&handover)?;
            let attach = |source, target, read_only| Attachment {
                target,
                what: Attach::Host(source),
                read_only,
            };
            let mut attachments: Vec<_> =
                own.into_iter().map(|(source, target)| attach(source, target, true)).collect();
            let mut handed_over = Vec::new();
            for source in written.into_iter().filter(|source| has_no_link(source)) {
                // At a place that no run can have spoilt.
                let target = HostPath::new(format!("{OWN_DIRECTORY}-{}", RunId::random()?))?;
                handed_over.push(target.clone());
                attachments.push(attach(source, target, false));
            }
            let foreign = [OWN_DIRECTORY, "/dev", "/proc", "/sys"].map(HostPath::new);
            let foreign = foreign.into_iter().collect::<Result<_>>()?;
            let init_settings = InitSettings {
                counted: Vec::new(),
                handed_over,
                foreign,
                since: Some(since),
                shed: Vec::new(),
            };
            let blueprint = Blueprint {
                image: &self.last.state.contents.image,
                argv: init_command(&program, &init_settings)?,
                attachments: &attachments,
                privileges: &Default::default(),
                has_ordinary_user: false,
                reserved: &[],
                memory: None,
                pids: None,
                cpus: None,
                marks: Vec::new(),
            };
            helper.remove().await?;
            helper.create(&self.locked.runtime.repository, blueprint).await?;
            helper.start().await?;
            let found = helper.find().await?.ok_or_else(|| Error::conflict("it was removed"))?;
            let control_dir = self.control_dir(&found);
            blocking(move || control_dir.survey()).await.map(drop)
        };
        if let Err(error) = carry_out.await.and(helper.remove().await) {
            tracing::warn!("cannot hand over what the container wrote last: {error}");
        }
    }
}
