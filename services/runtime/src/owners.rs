//! What the sandboxes that have an owner may take of the node.

use bytesize::ByteSize;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::Settings;
use sandkeep_rpc::{Link, read_config};
use sandkeep_types::{Error, Result, SandboxId, UserName};

use crate::Runtime;

impl Runtime {
    /// As [`Self::with_limits`], if the caller's quota allows that. It holds for as long as `creating` is held.
    pub async fn admit(&self, link: &Link, settings: Settings) -> Result<Settings> {
        let settings = self.with_limits(link, settings)?;
        match link.caller() {
            Some(user) => self.check_quota(link, user, None, &settings).await.map(|()| settings),
            None => Ok(settings),
        }
    }

    /// `settings` with every limit that a new sandbox of the caller's gets.
    pub fn with_limits(&self, link: &Link, mut settings: Settings) -> Result<Settings> {
        settings.check()?;
        if link.caller().is_none() {
            return Ok(settings);
        }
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
        Ok(settings)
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
}
