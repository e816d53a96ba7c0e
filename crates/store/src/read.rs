//! Reading objects back, and checking them.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_tree::Source;
use sandkeep_types::{Digest, Error, Result};

use crate::index::{Frame, Place};
use crate::{Store, pack};

const CACHE_BYTES: usize = 8 << 20;
const CACHE_FRAMES: usize = 64;

/// The frames read last, newest first. Neighbouring files share a frame.
#[derive(Default)]
pub struct FrameCache(Mutex<VecDeque<(Frame, Arc<Vec<u8>>)>>);

impl FrameCache {
    fn get(&self, frame: &Frame) -> Option<Arc<Vec<u8>>> {
        let mut frames = self.0.lock();
        let at = frames.iter().position(|(cached, _)| cached == frame)?;
        let hit = frames.remove(at)?;
        frames.push_front(hit.clone());
        Some(hit.1)
    }

    fn insert(&self, frame: Frame, plain: Arc<Vec<u8>>) {
        let mut frames = self.0.lock();
        frames.push_front((frame, plain));
        frames.truncate(CACHE_FRAMES);
        while frames.iter().map(|(_, plain)| plain.len()).sum::<usize>() > CACHE_BYTES {
            frames.pop_back();
        }
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Store {
    /// Reads `digests` from the disk, in the order in which they lie there, and returns those that
    /// are missing or damaged. `progress` hears how many are done.
    pub fn verify(
        &self,
        digests: impl IntoIterator<Item = Digest>,
        progress: &dyn Fn(u64),
    ) -> Result<Vec<Digest>> {
        self.cache.clear();
        let index = self.index.read();
        let mut wanted: Vec<_> = digests.into_iter().map(|d| (index.place(&d), d)).collect();
        drop(index);
        wanted.sort_unstable_by_key(|(place, _)| place.map(|place| place.order()));
        let mut bad = Vec::new();
        for (done, (place, digest)) in (1..).zip(wanted) {
            if self.read(&digest, place)?.is_none() {
                bad.push(digest);
            }
            progress(done);
        }
        Ok(bad)
    }

    /// `None` if the object is missing or damaged. The store then forgets it, so that the same
    /// content is stored again when it is next seen.
    pub(crate) fn read(&self, digest: &Digest, place: Option<Place>) -> Result<Option<Vec<u8>>> {
        let bytes = match place {
            Some(place) => self.plain(&place.frame)?.and_then(|plain| {
                let bytes = plain.get(place.offset as usize..)?.get(..place.len as usize)?;
                (Digest::of(bytes) == *digest).then(|| bytes.to_vec())
            }),
            None => None,
        };
        if bytes.is_none() {
            tracing::warn!(%digest, "an object is missing or damaged");
            self.index.write().forget(digest);
            self.note_loss();
            if place.is_some() {
                // It may be the open pack that is damaged or gone.
                self.close_pack()?;
            }
        }
        Ok(bytes)
    }

    fn plain(&self, frame: &Frame) -> Result<Option<Arc<Vec<u8>>>> {
        if let Some(plain) = self.cache.get(frame) {
            return Ok(Some(plain));
        }
        let path = self.path(frame.pack);
        let payload = File::open(&path)
            .and_then(|file| pack::read_at(&file, frame.payload_at, frame.payload_len as usize));
        let payload = match payload {
            Ok(payload) => payload,
            Err(cause) => match cause.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => return Ok(None),
                _ => return Err(Error::io(format!("read {}", path.display()), cause)),
            },
        };
        let Ok(plain) = zstd::bulk::decompress(&payload, frame.plain_len as usize) else {
            return Ok(None);
        };
        let plain = Arc::new(plain);
        self.cache.insert(*frame, Arc::clone(&plain));
        Ok(Some(plain))
    }
}

impl Source for Store {
    fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
        let place = self.index.read().place(digest);
        self.read(digest, place)?.ok_or_else(|| {
            Error::damaged(format!("the stored object {digest:.16} is missing or damaged"))
                .hint("`sandkeep snapshot verify` names the snapshots that need it; use another")
        })
    }
}
