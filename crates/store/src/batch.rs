//! Gathering objects into frames.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use sandkeep_tree::{Class, Sink};
use sandkeep_types::{Digest, Error, IoContext, Result};
use zstd::bulk::Compressor;

use crate::Store;
use crate::pack::MAX_FRAME_OBJECTS;

/// On source code, level 3 takes a third longer and saves 5%.
const ZSTD_LEVEL: i32 = 2;
const MAX_OBJECT: usize = 1 << 30;

/// Reading one object decompresses its whole frame, so listings get small frames.
fn frame_size(class: Class) -> usize {
    match class {
        Class::Listing => 64 << 10,
        Class::Content => 1 << 20,
    }
}

/// Puts objects from any number of threads. Nothing may refer to them before [`Batch::commit`].
pub struct Batch<'a> {
    store: &'a Store,
    losses: u64,
    size: AtomicU64,
    /// Objects in a frame that is not written yet.
    waiting: Mutex<HashSet<Digest>>,
    /// A thread fills its own frames, which keeps neighbouring files together for compression.
    lanes: Mutex<HashMap<ThreadId, Arc<Mutex<Lane>>>>,
}

#[derive(Default)]
struct Lane {
    listings: Filling,
    content: Filling,
    compressor: Option<Compressor<'static>>,
}

#[derive(Default)]
struct Filling {
    objects: Vec<(Digest, u32)>,
    bytes: Vec<u8>,
}

impl Store {
    pub fn batch(&self) -> Batch<'_> {
        Batch {
            store: self,
            losses: self.losses(),
            size: Default::default(),
            waiting: Default::default(),
            lanes: Default::default(),
        }
    }
}

impl Batch<'_> {
    /// About how many bytes it adds to the store.
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// Makes every object that was put durable, those that another batch wrote first included.
    pub fn commit(self) -> Result<()> {
        for lane in self.lanes.lock().values() {
            let mut lane = lane.lock();
            self.flush(&mut lane, Class::Content)?;
            self.flush(&mut lane, Class::Listing)?;
        }
        self.store.sync()?;
        if self.store.losses() != self.losses || !self.waiting.lock().is_empty() {
            return Err(Error::damaged("the object store lost data while it was being written")
                .hint("try again, and run `sandkeep snapshot verify`"));
        }
        Ok(())
    }

    /// Adds an object whether or not the store has it.
    pub(crate) fn add(&self, class: Class, digest: Digest, bytes: &[u8]) -> Result<()> {
        if !self.waiting.lock().insert(digest) {
            return Ok(());
        }
        let lane = Arc::clone(self.lanes.lock().entry(thread::current().id()).or_default());
        let mut lane = lane.lock();
        let filling = lane.filling(class);
        if filling.bytes.len() + bytes.len() > frame_size(class)
            || filling.objects.len() == MAX_FRAME_OBJECTS
        {
            self.flush(&mut lane, class)?;
        }
        let filling = lane.filling(class);
        filling.objects.push((digest, bytes.len() as u32));
        filling.bytes.extend_from_slice(bytes);
        self.size.fetch_add(bytes.len() as u64, Relaxed);
        Ok(())
    }

    fn flush(&self, lane: &mut Lane, class: Class) -> Result<()> {
        if lane.filling(class).objects.is_empty() {
            return Ok(());
        }
        let mut compressor = match lane.compressor.take() {
            Some(compressor) => compressor,
            None => Compressor::new(ZSTD_LEVEL).cannot(|| "start compressing")?,
        };
        let filling = lane.filling(class);
        let payload = compressor.compress(&filling.bytes).cannot(|| "compress")?;
        self.store.append(class, &filling.objects, &payload)?;
        self.size.fetch_sub(filling.bytes.len().saturating_sub(payload.len()) as u64, Relaxed);
        let mut waiting = self.waiting.lock();
        for (digest, _) in filling.objects.drain(..) {
            waiting.remove(&digest);
        }
        filling.bytes.clear();
        lane.compressor = Some(compressor);
        Ok(())
    }
}

impl Lane {
    fn filling(&mut self, class: Class) -> &mut Filling {
        match class {
            Class::Listing => &mut self.listings,
            Class::Content => &mut self.content,
        }
    }
}

impl Sink for Batch<'_> {
    fn put(&self, class: Class, bytes: &[u8]) -> Result<Digest> {
        if bytes.len() > MAX_OBJECT {
            return Err(Error::refused("an object is larger than the limit of 1 GiB"));
        }
        let digest = Digest::of(bytes);
        if !self.store.contains(&digest) {
            self.add(class, digest, bytes)?;
        }
        Ok(digest)
    }
}
