//! The threads that scan and write.

use std::sync::LazyLock;

use sandkeep_types::{Error, Result};

const MAX_THREADS: usize = 8;
/// Up to this many entries take less time than waking another thread does.
pub const NOT_WORTH_SHARING: usize = 8;

/// Their work recurses, and a waiting thread takes on other work, so their stacks are large.
static POOL: LazyLock<Result<rayon::ThreadPool>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    rayon::ThreadPoolBuilder::new()
        .num_threads(cores.min(MAX_THREADS))
        .stack_size(64 << 20)
        .thread_name(|_| "scan".into())
        .build()
        .map_err(|cause| Error::failed(format!("cannot start threads: {cause}")))
});

/// Runs `work`, whose parallel iterators then use these threads.
pub fn shared<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    POOL.as_ref().map_err(Clone::clone)?.install(work)
}
