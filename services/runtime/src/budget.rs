//! Keeping the store within its cap, and off the disk's reserve.

use std::sync::atomic::Ordering;

use sandkeep_protocol::snapshot::{FindSurplus, Forget, Measure, RetentionNeeds, Which};
use sandkeep_rpc::Link;
use sandkeep_types::Result;

use crate::Runtime;
use crate::plans::record::{EVERY_PLAN, Plans};

/// So many numbers fit one message.
const PAGE: usize = 50_000;

impl Runtime {
    /// Frees what a failed checkpoint has left, and drops checkpoints if the store is over budget.
    /// `floor` is what it held the last time that nothing could go. That is not tried again until the
    /// store has grown by a tenth.
    pub async fn keep_to_budget(&self, link: &Link, floor: &mut u64) -> Result<()> {
        let usage = link.call(Measure {}).await?;
        *floor = usage.stored_bytes.min(*floor);
        let is_due = usage.is_over_budget() && usage.stored_bytes > *floor + *floor / 10;
        if !self.has_garbage.swap(false, Ordering::Relaxed) && !is_due {
            return Ok(());
        }
        *floor = usage.stored_bytes;
        let dropped = self.drop_surplus(link).await?;
        let stored_bytes = self.free_space(link).await?.stored_bytes;
        *floor = if dropped == 0 { stored_bytes } else { 0 };
        Ok(())
    }

    /// Returns how many checkpoints went.
    pub async fn drop_surplus(&self, link: &Link) -> Result<u64> {
        // A plan is rolled back through the checkpoints of all its steps.
        let has_open_plan = |all: &Plans| all.0.values().any(|plan| plan.is_under_way());
        if !link.call(Measure {}).await?.is_over_budget()
            || self.plans.read(link, EVERY_PLAN, has_open_plan).await?
        {
            return Ok(0);
        }
        let _alone = self.locks.whole_node().await;
        let (mut needs, mut dropped) = (Vec::<RetentionNeeds>::new(), 0);
        for entry in self.local_entries(link, |_| true).await? {
            needs.push(self.needs_of(link, entry.sandbox.id).await?);
        }
        for (sandbox, versions) in link.call(FindSurplus { needs }).await? {
            let RetentionNeeds { keep_from, keep, .. } = self.needs_of(link, sandbox).await?;
            let sandbox = self.entry(link, sandbox).await?.sandbox.about();
            for which in versions.chunks(PAGE).map(|page| Which::These(page.into())) {
                dropped += link
                    .call(Forget { sandbox: sandbox.clone(), which, keep_from, keep: keep.clone() })
                    .await?;
            }
        }
        Ok(dropped)
    }
}
