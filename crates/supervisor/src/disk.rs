//! Holding a run to its sandbox's disk limit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkeep_protocol::runs::StopRun;
use sandkeep_protocol::settings::MeasureDisk;

use crate::live::Live;

const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// What a run may add to a sandbox that was past its limit already, so that it can clean up.
const SLACK: u64 = 4 << 20;

impl Live {
    /// Returns once the run has passed the limit, and runtime has been asked to stop it.
    pub async fn stop_at_disk_limit(self: Arc<Self>, limit: u64) {
        let (mut allowed, mut free) = (limit.saturating_mul(2).saturating_add(SLACK), None);
        loop {
            let began = Instant::now();
            let now = rustix::fs::statvfs(&*self.sandbox.workspace).ok().map(|disk| disk.f_bfree);
            if (now.is_none() || free != now)
                && let Ok(used) = self.client.call(MeasureDisk::of(&self.sandbox)).await
            {
                if used > allowed {
                    break;
                }
                (allowed, free) = (
                    allowed.min(if used > limit { used.saturating_add(SLACK) } else { limit }),
                    now,
                );
            }
            tokio::time::sleep(LOOK_AGAIN.max(began.elapsed() * 10)).await;
        }
        tokio::spawn(async move {
            self.client.call(StopRun { sandbox: self.sandbox.id, run: self.run }).await
        });
    }
}
