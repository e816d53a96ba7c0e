//! Sandboxes that have an owner: where their workspaces are, and what they may take of the node.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use std::sync::Arc;

use bytesize::ByteSize;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::users::{NodeKey, is_place_of};
use sandkeep_rpc::{Link, read_config};
use sandkeep_types::{Digest, Error, IoContext, Result, SandboxId, TraceId, UserName};

use crate::Runtime;

impl Runtime {
    /// `settings` with every limit that a new sandbox of the caller's gets. The caller holds `creating`.
    pub async fn admit(&self, link: &Link, mut settings: Settings) -> Result<Settings> {
        settings.check()?;
        let Some(user) = link.caller() else { return Ok(settings) };
        let most = read_config(&self.environment)?.hosted;
        let too_much = |what: &str, most: String| {
            Error::refused(format!("a sandbox on this node can have at most {most} {what}")).hint(
                format!("ask for less, or have the operator raise `hosted.{what}` in config.yaml"),
            )
        };
        if *settings.cpus.get_or_insert(most.cpus) > most.cpus {
            return Err(too_much("cpus", most.cpus.to_string()));
        }
        for (what, wanted, most) in
            [("memory", &mut settings.memory, most.memory), ("disk", &mut settings.disk, most.disk)]
        {
            if *wanted.get_or_insert(most.0) > most.0 {
                return Err(too_much(what, format!("{most} of")));
            }
        }
        self.check_quota(link, user, None, &settings).await.map(|()| settings)
    }

    /// Whether the user has room for a sandbox with `settings`, in place of `replaced`.
    pub async fn check_quota(
        &self,
        link: &Link,
        user: &UserName,
        replaced: Option<SandboxId>,
        settings: &Settings,
    ) -> Result<()> {
        self.refresh(link).await?;
        let is_counted =
            |one: &Sandbox| one.owner.as_ref() == Some(user) && Some(one.id) != replaced;
        let (others, quota) =
            tokio::try_join!(self.entries(link, is_counted), link.quota_of(user))?;
        let all = || others.iter().map(|entry| &entry.sandbox);
        let running = || {
            all()
                .filter(|one| !one.destroyed && !one.settings.paused)
                .map(|one| &one.settings)
                .chain([settings])
        };
        let sum = |sizes: &mut dyn Iterator<Item = Option<u64>>| {
            sizes.flatten().fold(0, u64::saturating_add)
        };
        let disks = all().map(|one| one.settings.disk).chain([settings.disk]);
        for (what, wanted, most) in [
            ("sandboxes", others.len() as u64 + 1, Some(quota.sandboxes)),
            ("cpus", sum(&mut running().map(|it| it.cpus.map(u64::from))), quota.cpus),
            ("memory", sum(&mut running().map(|it| it.memory)), quota.memory),
            ("disk", sum(&mut { disks }), quota.disk),
        ] {
            if let Some(most) = most.filter(|most| wanted > *most) {
                let most = if matches!(what, "memory" | "disk") {
                    ByteSize(most).to_string()
                } else {
                    most.to_string()
                };
                return Err(Error::refused(format!("that would pass {user}'s quota for {what}, which is {most}"))
                    .hint(format!("end a sandbox, with its snapshots; or have the operator raise it with `sandkeep quota {user} --{what} …`")));
            }
        }
        Ok(())
    }

    /// A directory that was made for a sandbox which never came counts against the quota too.
    pub async fn check_room_for_directory(&self, link: &Link) -> Result<()> {
        let Some(user) = link.caller() else { return Ok(()) };
        self.check_quota(link, user, None, &Settings::default()).await?;
        let entries = fs::read_dir(self.forks_dir()).into_iter().flatten().flatten();
        let made = entries.filter(|entry| is_place_of(user, &entry.path(), &self.state_dir)).count()
            as u64;
        match made < link.quota_of(user).await?.sandboxes.saturating_mul(2) {
            true => Ok(()),
            false => {
                Err(Error::refused(format!("{user} has too many workspaces that no sandbox uses"))
                    .hint(format!(
                        "the operator can remove them from {}",
                        self.forks_dir().display()
                    )))
            }
        }
    }

    pub async fn node_key(self: Arc<Self>, _: Link, _: NodeKey) -> Result<Digest> {
        let _alone = self.creating.lock().await;
        let path = self.state_dir.join("gateway-key");
        let key = match fs::read(&path) {
            Ok(key) if !key.is_empty() => key,
            _ => {
                let key = [TraceId::random()?.0, TraceId::random()?.0].concat();
                let file =
                    File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
                let written =
                    file.and_then(|mut file| file.write_all(&key).and_then(|()| file.sync_all()));
                written.map(|()| key).cannot(|| format!("write {}", path.display()))?
            }
        };
        Ok(Digest::of(&key))
    }
}
