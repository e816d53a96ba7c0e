//! Merging a fork back into its source, which may be on another node.

use std::sync::Arc;

use sandkeep_protocol::capped;
use sandkeep_protocol::moves::{MergeFork, Offer};
use sandkeep_protocol::runtime::{Apply, Restored};
use sandkeep_protocol::snapshot::{AttachGitDirectory, Merge};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, SnapshotKind, Style};
use sandkeep_types::{Error, Result};

use crate::Runtime;
use crate::restore::{Beside, refuse_conflicts};
use crate::timeline::Timeline;
use crate::transfer::Origin;

impl Runtime {
    pub async fn apply(self: Arc<Self>, link: Link, call: Apply) -> Result<Restored> {
        let Apply { force, dry_run, .. } = call;
        let fork = self.enter(&link, call.fork).await?;
        let name = &fork.sandbox().name;
        let (source, common) = fork.timeline(Timeline::origin).await?.ok_or_else(|| {
            Error::refused(format!("{name} is not a fork"))
                .hint("`sandkeep run --fork NAME -- CMD` makes one")
        })?;
        let source = self.find_anywhere(&link, source).await?.map(|entry| entry.sandbox);
        let source = source.ok_or_else(|| {
            Error::not_found(format!("the sandbox that {name} was made from has been purged"))
                .hint("`sandkeep cp` copies the fork's files")
        })?;
        if !link.may_see(source.owner.as_ref()) {
            return Err(Error::refused(format!(
                "{name} was made from a template, which is not yours to change"
            )));
        }
        fork.require_no_live_run("apply").await?;
        let theirs = fork.scan(false).await?;
        theirs.require_stored()?;
        if !dry_run {
            fork.record(&theirs, SnapshotKind::Checkpoint, None).await?;
        }
        let offer = Offer {
            fork: fork.sandbox().clone(),
            source: source.id,
            trees: [common, theirs.scanned.tree],
            git_directory: fork.timeline(Timeline::copied_git_directory).await?,
            accepted: capped(fork.timeline(Timeline::accepted).await?),
        };
        drop(fork);
        let merge = MergeFork { offer, force, dry_run };
        match self.is_home_of(&link, &source) {
            true => self.merge_fork(link, merge).await,
            false => link.on(&source.node).call(merge).await,
        }
    }

    pub async fn merge_fork(self: Arc<Self>, link: Link, call: MergeFork) -> Result<Restored> {
        let MergeFork { offer, force, dry_run } = call;
        let Offer { fork, source, trees: [common, tree], git_directory, accepted } = offer;
        let git_directory = Vec::from_iter(git_directory);
        let locked = self.enter_with(&link, source, &git_directory).await?;
        let applied = locked.timeline(|timeline| timeline.history().last_applied(fork.id)).await?;
        let (mut trees, mut moved_bytes) = ([applied.unwrap_or(common), tree], 0);
        if !self.is_home_of(&link, &fork) {
            moved_bytes = Origin::Node(link.on(&fork.node)).fetch(&link, trees.into()).await?;
        }
        let (present, _quiesced) = locked.quiesce(false, dry_run).await?;
        if !git_directory.is_empty() {
            trees = link
                .call(AttachGitDirectory {
                    trees,
                    present: present.scanned.tree,
                    workspace: locked.sandbox().workspace.clone(),
                })
                .await?;
        }
        let rescue = Some(format!("sandkeep/{}", fork.name.as_str().replace('.', "-")));
        let merge = Merge { rescue, ..Merge::new(trees[0], trees[1]) };
        let planned = locked.plan(&present, vec![merge], Style::Revert, force).await?;
        let cure = "settle it in either directory; or `--force` takes the fork's content";
        refuse_conflicts(&planned, force, cure)?;
        let planned = match force {
            true => planned,
            false => locked.vet(&present, planned, vec![present.scanned.tree], accepted).await?,
        };
        if planned.changed.is_zero() {
            return Ok(locked.preview(&present, planned));
        }
        let action = Action::Apply { fork: fork.id, name: fork.name, tree };
        let done = locked.carry_out(action, present, planned, Beside::default(), dry_run).await?;
        Ok(Restored { moved_bytes, ..done })
    }
}
