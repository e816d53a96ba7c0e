//! What the sandboxes that have an owner may take of the node.

use bytesize::ByteSize;
use sandkeep_protocol::event::{Data, EventData};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::subject;
use sandkeep_protocol::users::{Quota, QuotaClaim, QuotaClaimed, account};
use sandkeep_rpc::{Link, read_config};
use sandkeep_types::{Error, ErrorKind, Result, SandboxId, Timestamp, UserName};

use crate::Runtime;
use crate::leftovers::Changing;
use crate::lifecycle::{Creating, is_under_way};

impl Runtime {
    /// As [`Self::with_limits`], if the caller's quota allows that now.
    pub async fn admit(&self, link: &Link, settings: Settings) -> Result<Settings> {
        let settings = self.with_limits(link, settings)?;
        match link.caller() {
            Some(user) => {
                self.check_quota(link, user, &[], Some(&settings)).await.map(|()| settings)
            }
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

    /// Holds a part of the user's quota for a sandbox that is about to be made or resumed, until the
    /// result is dropped.
    pub async fn claim_quota(
        &self,
        link: &Link,
        _: &Creating<'_>,
        user: &UserName,
        sandbox: SandboxId,
        settings: &Settings,
    ) -> Result<Changing<'_>> {
        let (changing, account) = (self.leftovers.changing(sandbox), account(user));
        let Settings { cpus, memory, disk, .. } = *settings;
        loop {
            let (last, expect) = link.last(subject::event(account.id, QuotaClaimed::TYPE)).await?;
            let mut claims = Vec::new();
            if let Some(Data::QuotaClaimed(earlier)) = last.map(|event| event.data) {
                for claim in earlier.claims.into_iter().filter(|it| it.node != *link.node()) {
                    if !self.is_only_node
                        && is_under_way(link, &claim.node, claim.sandbox, claim.time).await?
                    {
                        claims.push(claim);
                    }
                }
            }
            let (node, time) = (link.node().clone(), Timestamp::now());
            claims.push(QuotaClaim { sandbox, node, time, cpus, memory, disk });
            // Only now, since a claim that has ended has its sandbox in the log.
            self.check_quota(link, user, &claims, None).await?;
            if self.is_only_node {
                return Ok(changing);
            }
            match link.append(&account, &QuotaClaimed { claims }, expect).await {
                Err(error) if error.kind == ErrorKind::Conflict => {}
                appended => return appended.map(|_| changing),
            }
        }
    }

    /// Whether the user has room for their sandboxes, those that are claimed, and a `new` one.
    async fn check_quota(
        &self,
        link: &Link,
        user: &UserName,
        claims: &[QuotaClaim],
        new: Option<&Settings>,
    ) -> Result<()> {
        self.refresh(link).await?;
        let is_counted = |one: &Sandbox| {
            one.owner.as_ref() == Some(user) && claims.iter().all(|claim| claim.sandbox != one.id)
        };
        let (others, quota) =
            tokio::try_join!(self.entries(link, is_counted), link.quota_of(user))?;
        let others = others.iter().map(|entry| &entry.sandbox).map(
            |Sandbox { settings, destroyed, .. }| match *destroyed || settings.paused {
                true => (None, None, settings.disk),
                false => (settings.cpus, settings.memory, settings.disk),
            },
        );
        let all: Vec<_> = others
            .chain(claims.iter().map(|it| (it.cpus, it.memory, it.disk)))
            .chain(new.map(|it| (it.cpus, it.memory, it.disk)))
            .collect();
        require_within(user, quota, &all)
    }
}

/// Each of `all` is a sandbox's processors, memory and disk.
pub fn require_within(
    user: &UserName,
    quota: Quota,
    all: &[(Option<u32>, Option<u64>, Option<u64>)],
) -> Result<()> {
    let sum =
        |sizes: &mut dyn Iterator<Item = Option<u64>>| sizes.flatten().fold(0, u64::saturating_add);
    for (what, wanted, most) in [
        ("sandboxes", all.len() as u64, Some(quota.sandboxes)),
        ("cpus", sum(&mut all.iter().map(|(cpus, ..)| cpus.map(u64::from))), quota.cpus),
        ("memory", sum(&mut all.iter().map(|(_, memory, _)| *memory)), quota.memory),
        ("disk", sum(&mut all.iter().map(|(.., disk)| *disk)), quota.disk),
    ] {
        if let Some(most) = most.filter(|most| wanted > *most) {
            let [wanted, most] = [wanted, most].map(|amount| {
                if matches!(what, "memory" | "disk") {
                    ByteSize(amount).to_string()
                } else {
                    amount.to_string()
                }
            });
            return Err(Error::refused(format!("that would pass {user}'s quota for {what}, which is {most}: they would have {wanted}"))
 .hint(format!("end a sandbox, with its snapshots; or have the operator raise it with `sandkeep quota {user} --{what} …`")));
        }
    }
    Ok(())
}
