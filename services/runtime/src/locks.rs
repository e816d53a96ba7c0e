//! Who may work on which workspace.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sandkeep_types::HostPath;
use tokio::sync::{Notify, OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};

const GIVE_WAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Locks {
    node: Arc<RwLock<()>>,
    held: Arc<(Mutex<Vec<HostPath>>, Notify)>,
    taken: AtomicU64,
}

/// Keeps out work on these roots, on any within or around one, and a prune.
pub struct WorkspaceLock {
    paths: Vec<HostPath>,
    held: Arc<(Mutex<Vec<HostPath>>, Notify)>,
    _no_prune: OwnedRwLockReadGuard<()>,
}

pub fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}

impl Locks {
    /// A task may hold only one at a time.
    pub async fn workspace(&self, path: &HostPath) -> WorkspaceLock {
        self.roots(vec![path.clone()]).await
    }

    /// The same for several paths, which are taken all at once.
    pub async fn roots(&self, paths: Vec<HostPath>) -> WorkspaceLock {
        self.taken.fetch_add(1, Ordering::Relaxed);
        let no_prune = Arc::clone(&self.node).read_owned().await;
        let (held, released) = &*self.held;
        loop {
            let released = released.notified();
            {
                let mut held = held.lock();
                if !held.iter().any(|other| paths.iter().any(|path| overlap(other, path))) {
                    held.extend(paths.iter().cloned());
                    let held = Arc::clone(&self.held);
                    return WorkspaceLock { paths, held, _no_prune: no_prune };
                }
            }
            released.await;
        }
    }

    /// Keeps out only a prune.
    pub async fn no_prune(&self) -> WorkspaceLock {
        self.roots(Vec::new()).await
    }

    /// While this waits, no other work starts. But what it waits for may in turn wait for another
    /// node, which may need work here. So now and then it lets those behind it pass.
    pub async fn whole_node(&self) -> RwLockWriteGuard<'_, ()> {
        loop {
            if let Ok(alone) = tokio::time::timeout(GIVE_WAY, self.node.write()).await {
                return alone;
            }
        }
    }

    /// Stays the same while the node is quiet.
    pub fn activity(&self) -> u64 {
        self.taken.load(Ordering::Relaxed)
    }
}

impl Drop for WorkspaceLock {
    fn drop(&mut self) {
        self.held.0.lock().retain(|path| !self.paths.contains(path));
        self.held.1.notify_waiters();
    }
}
