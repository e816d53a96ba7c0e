//! Reading objects back, and checking them.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_tree::{Class, ObjectSource};
use sandkeep_types::{Digest, Error, IoContext, Result};
use zstd::bulk::Decompressor;

use crate::index::{Frame, PackId, Place};
use crate::{Store, pack};

const CACHE_BYTES: usize = 8 << 20;
const CACHE_FRAMES: usize = 64;
const RESTING_FRAMES: usize = 16;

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

/// Those that are not in use. Making one runs `cpuid`, which in a virtual machine takes longer than
/// unpacking a listing does.
#[derive(Default)]
pub struct Decompressors(Mutex<Vec<Decompressor<'static>>>);

impl Decompressors {
    /// `None` if the payload is damaged.
    fn unpack(&self, payload: &[u8], plain_len: u32) -> Result<Option<Vec<u8>>> {
        let spare = self.0.lock().pop();
        let mut decompressor =
            spare.map_or_else(Decompressor::new, Ok).cannot(|| "start decompressing")?;
        let Ok(plain) = decompressor.decompress(payload, plain_len as usize) else {
            return Ok(None);
        };
        self.0.lock().push(decompressor);
        Ok(Some(plain))
    }
}

impl Store {
    /// Like [`Self::verify`], but it unpacks no frame whose bytes are still as they were written.
    pub fn check(
        &self,
        digests: impl IntoIterator<Item = Digest>,
        progress: &dyn Fn(u64),
    ) -> Result<Vec<Digest>> {
        let (wanted, mut doubtful, mut done) = (self.in_disk_order(digests), Vec::new(), 0);
        let frame = |(place, _): &(Option<Place>, Digest)| place.map(|place| place.frame);
        for group in wanted.chunk_by(|a, b| frame(a) == frame(b)) {
            let is_intact = match frame(&group[0]) {
                Some(frame) => {
                    self.payload(&frame)?.is_some_and(|it| pack::checksum(&it) == frame.checksum)
                }
                None => false,
            };
            doubtful.extend(group.iter().filter(|_| !is_intact).map(|(_, digest)| *digest));
            done += group.len() as u64;
            progress(done);
        }
        if doubtful.is_empty() { Ok(doubtful) } else { self.verify(doubtful, &|_| ()) }
    }

    fn in_disk_order(
        &self,
        digests: impl IntoIterator<Item = Digest>,
    ) -> Vec<(Option<Place>, Digest)> {
        let index = self.index.read();
        let mut wanted: Vec<_> = digests.into_iter().map(|d| (index.place(&d), d)).collect();
        drop(index);
        wanted.sort_unstable_by_key(|(place, _)| place.map(|place| place.order()));
        wanted
    }

    /// The length of an object, from the index alone.
    pub fn size_of(&self, digest: &Digest) -> Option<u64> {
        self.index.read().place(digest).map(|place| place.len.into())
    }

    /// So that the next reads show what the disk holds.
    pub fn drop_cache(&self) {
        self.cache.clear();
    }

    /// Frees what only a stream of reads has a use for.
    pub fn rest(&self) {
        let mut frames = self.cache.0.lock();
        frames.retain(|(frame, _)| frame.class == Class::Listing);
        frames.truncate(RESTING_FRAMES);
        self.decompressors.0.lock().truncate(1);
    }

    /// Reads `digests` from the disk, in the order in which they lie there, and returns those that
    /// are missing or damaged. `progress` hears how many are done.
    pub fn verify(
        &self,
        digests: impl IntoIterator<Item = Digest>,
        progress: &dyn Fn(u64),
    ) -> Result<Vec<Digest>> {
        self.cache.clear();
        let mut bad = Vec::new();
        for (done, (place, digest)) in (1..).zip(self.in_disk_order(digests)) {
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
        let bytes = place.map(|place| self.object(digest, place)).transpose()?.flatten();
        if bytes.is_none() {
            tracing::warn!(%digest, "an object is missing or damaged");
            let believed = self.index.write().forget(digest);
            let examined = believed.map(|place| self.examine(place.frame.pack)).transpose();
            self.note_loss();
            examined?;
        }
        Ok(bytes)
    }

    /// Damage seldom keeps to one object, so all else in that pack is read before it is believed.
    pub(crate) fn examine(&self, pack: PackId) -> Result<()> {
        // It may be the open pack that is damaged or gone.
        self.close_pack()?;
        self.cache.clear();
        let mut held: Vec<_> =
            self.index.read().places().filter(|(_, place)| place.frame.pack == pack).collect();
        held.sort_unstable_by_key(|(_, place)| place.order());
        for group in held.chunk_by(|(_, a), (_, b)| a.frame == b.frame) {
            let plain = self.plain(&group[0].1.frame)?;
            for (digest, place) in group {
                if plain.as_ref().and_then(|plain| place.cut(plain, digest)).is_none() {
                    self.index.write().forget(digest);
                }
            }
        }
        Ok(())
    }

    fn object(&self, digest: &Digest, place: Place) -> Result<Option<Vec<u8>>> {
        Ok(self.plain(&place.frame)?.and_then(|plain| Some(place.cut(&plain, digest)?.to_vec())))
    }

    fn plain(&self, frame: &Frame) -> Result<Option<Arc<Vec<u8>>>> {
        if let Some(plain) = self.cache.get(frame) {
            return Ok(Some(plain));
        }
        let Some(payload) = self.payload(frame)? else { return Ok(None) };
        let Some(plain) = self.decompressors.unpack(&payload, frame.plain_len)? else {
            return Ok(None);
        };
        let plain = Arc::new(plain);
        self.cache.insert(*frame, Arc::clone(&plain));
        Ok(Some(plain))
    }

    fn payload(&self, frame: &Frame) -> Result<Option<Vec<u8>>> {
        let path = self.path(frame.pack);
        let read = |file| pack::read_at(&file, frame.payload_at, frame.payload_len as usize);
        match File::open(&path).and_then(read) {
            Ok(payload) => Ok(Some(payload)),
            Err(cause) => match cause.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => Ok(None),
                _ => Err(Error::io(format!("read {}", path.display()), cause)),
            },
        }
    }
}

impl ObjectSource for Store {
    fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
        let place = self.index.read().place(digest);
        self.read(digest, place)?.ok_or_else(|| {
            Error::damaged(format!("the stored object {digest:.16} is missing or damaged"))
                .hint("`sandkeep snapshot verify` names the snapshots that need it; use another")
        })
    }
}
