//! Each sandbox's layers, without a read of the log for each verdict, and never stale.
//!
//! Before a verdict goes by what is remembered, a look at the log that began after its request came
//! must have found no change. One look covers every sandbox of a partition, so all the verdicts that
//! wait share it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sandkeep_protocol::event::EventData;
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_types::{Error, Partition, Result, SandboxId};
use tokio::time::{Instant, sleep_until};

const MAX_REMEMBERED: usize = 8192;
/// While verdicts come faster than looks, a look waits this long after the last, and so serves more.
const PAUSE: Duration = Duration::from_millis(2);
/// After more changes, or a longer time, it is quicker to read the layers again than to catch up.
const MAX_CHANGES: usize = 8;
const MAX_IDLE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Layers(Mutex<HashMap<Partition, Arc<Watch>>>);

/// What is known of one partition.
#[derive(Default)]
struct Watch {
    known: Mutex<Known>,
    /// How many looks have begun.
    begun: AtomicU64,
    last_look: tokio::sync::Mutex<Look>,
}

#[derive(Default)]
struct Look {
    number: u64,
    began: Option<Instant>,
}

#[derive(Default)]
struct Known {
    revisions: HashMap<SandboxId, Arc<Revision>>,
    /// No change up to this sequence is missing from `revisions`. Absent: none may be kept yet.
    checked: Option<u64>,
    /// The newest verdict that was written here.
    written: u64,
    /// Rises with each change that is found, so that a read which it overtook is not kept.
    generation: u64,
}

impl Known {
    fn start_over(&mut self) {
        *self = Self { generation: self.generation + 1, ..Self::default() };
    }
}

/// The layers for one verdict.
pub struct Current {
    pub revision: Arc<Revision>,
    watch: Arc<Watch>,
    /// The log was known to reach this far.
    reached: u64,
}

impl Layers {
    pub async fn of(&self, link: &Link, sandbox: SandboxId) -> Result<Current> {
        let partition = Partition::of_sandbox(sandbox);
        let watch = Arc::clone(self.0.lock().entry(partition).or_default());
        let reached = watch.known.lock().written;
        let revision = match watch.remembered(link, sandbox).await? {
            Some(revision) => revision,
            None => watch.read(link, sandbox).await?,
        };
        Ok(Current { revision, watch, reached })
    }
}

impl Current {
    /// Fails if the verdict's sequence shows that the log is not the one that the layers are from.
    pub fn recorded_as(self, seq: u64) -> Result<()> {
        let mut known = self.watch.known.lock();
        if seq <= self.reached {
            known.start_over();
            return Err(Error::unavailable("the event log was replaced during this verdict")
                .hint("try again"));
        }
        known.written = known.written.max(seq);
        Ok(())
    }
}

impl Watch {
    async fn remembered(&self, link: &Link, sandbox: SandboxId) -> Result<Option<Arc<Revision>>> {
        let get = || self.known.lock().revisions.get(&sandbox).cloned();
        if get().is_none() {
            return Ok(None);
        }
        self.look(link, Partition::of_sandbox(sandbox)).await?;
        Ok(get())
    }

    async fn read(&self, link: &Link, sandbox: SandboxId) -> Result<Arc<Revision>> {
        let generation = {
            let mut known = self.known.lock();
            if known.revisions.len() >= MAX_REMEMBERED {
                known.start_over();
            }
            known.checked = known.checked.or((known.written > 0).then_some(known.written));
            known.checked.map(|_| known.generation)
        };
        let revision = Arc::new(link.policy_of(sandbox).await?.0);
        let mut known = self.known.lock();
        if generation == Some(known.generation) {
            known.revisions.insert(sandbox, Arc::clone(&revision));
        }
        Ok(revision)
    }

    /// Forgets all that had changed when this was called.
    async fn look(&self, link: &Link, partition: Partition) -> Result<()> {
        let too_early = self.begun.load(Ordering::SeqCst);
        let (mut last, is_busy) = match self.last_look.try_lock() {
            Ok(last) => (last, false),
            Err(_) => (self.last_look.lock().await, true),
        };
        if last.number > too_early {
            return Ok(());
        }
        if let Some(began) = last.began.filter(|_| is_busy) {
            sleep_until(began + PAUSE).await;
        }
        let (number, began) = (self.begun.fetch_add(1, Ordering::SeqCst) + 1, Instant::now());
        let is_recent = last.began.is_none_or(|last| began - last < MAX_IDLE);
        if !(is_recent && self.forget_changed(link, partition).await?) {
            self.known.lock().start_over();
        }
        *last = Look { number, began: Some(began) };
        Ok(())
    }

    /// False if they are too many.
    async fn forget_changed(&self, link: &Link, partition: Partition) -> Result<bool> {
        let changes = subject::within(partition, &subject::everyones(Revision::TYPE));
        for _ in 0..MAX_CHANGES {
            let (checked, written) = {
                let known = self.known.lock();
                (known.checked, known.written)
            };
            let Some(checked) = checked else { return Ok(true) };
            let change = link.next(&changes, checked + 1).await?;
            let mut known = self.known.lock();
            let reached = change.as_ref().map_or(written, |change| change.seq);
            known.checked = known.checked.map(|checked| checked.max(reached));
            let Some(change) = change else { return Ok(true) };
            known.revisions.remove(&change.header.sandbox_id);
            known.generation += 1;
        }
        Ok(false)
    }
}
