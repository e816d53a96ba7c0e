//! Opening the store, and appending frames to its newest pack.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use parking_lot::{Mutex, RwLock};
use rustix::fs::{Advice, fadvise};
use rustix::fs::{FlockOperation, flock};
use sandkeep_fault::point;
use sandkeep_tree::Class;
use sandkeep_types::{Digest, Error, IoContext, Result};

use crate::index::{Frame, Index, PackId};
use crate::pack::{self, PACK_MAGIC};
use crate::read::{Decompressors, FrameCache};

const FULL_PACK: u64 = 32 << 20;
const WRITE_AHEAD: u64 = 4 << 20;

pub struct Store {
    pub(crate) dir: PathBuf,
    /// Holds the lock that keeps a second process out, and syncs new names.
    pub(crate) dir_file: File,
    pub(crate) index: RwLock<Index>,
    pub(crate) cache: FrameCache,
    pub(crate) decompressors: Decompressors,
    tail: Mutex<Tail>,
    losses: AtomicU64,
}

/// The pack that is being written. A process never appends to one that it did not make.
struct Tail {
    next: PackId,
    open: Option<OpenPack>,
    /// The directory's time when all packs were last seen there.
    listed: Option<SystemTime>,
}

struct OpenPack {
    id: PackId,
    file: File,
    len: u64,
    synced: u64,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let open = || format!("open the object store {}", dir.display());
        DirBuilder::new().recursive(true).mode(0o700).create(dir).cannot(open)?;
        let dir_file = File::open(dir).cannot(open)?;
        flock(&dir_file, FlockOperation::NonBlockingLockExclusive).map_err(|_| {
            Error::refused(format!("another process is using the object store {}", dir.display()))
                .hint("stop it (`sandkeep daemon stop`), or give this one its own SANDKEEP_HOME")
        })?;
        let store = Self {
            dir: dir.to_owned(),
            dir_file,
            index: RwLock::default(),
            cache: FrameCache::default(),
            decompressors: Decompressors::default(),
            tail: Mutex::new(Tail { next: PackId(1), open: None, listed: None }),
            losses: AtomicU64::new(0),
        };
        let packs = store.packs()?;
        if packs.is_empty() {
            // The first manifest depends on the names that lead here.
            for parent in dir.ancestors().skip(1).take(2) {
                File::open(parent).and_then(|parent| parent.sync_all()).cannot(open)?;
            }
        }
        for (id, _) in packs {
            store.load(id, Index::add)?;
            store.tail.lock().next = PackId(id.0.saturating_add(1));
        }
        Ok(store)
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.index.read().contains(digest)
    }

    /// The bytes of all packs.
    pub fn size(&self) -> Result<u64> {
        Ok(self.packs()?.iter().map(|(_, size)| size).sum())
    }

    /// Grows whenever objects that the store had are found damaged or lost. Whoever remembers
    /// that content is stored must forget that when this changes.
    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::SeqCst)
    }

    /// Forgets the objects of packs that something else has deleted. Most calls cost one `fstat`.
    pub fn notice_deletions(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        let time = self.dir_file.metadata().and_then(|about| about.modified()).ok();
        if time.is_some() && time == tail.listed {
            return Ok(());
        }
        let packs = self.packs()?;
        let is_gone = |pack| packs.binary_search_by_key(&pack, |(id, _)| *id).is_err();
        tail.open.take_if(|open| is_gone(open.id));
        let mut index = self.index.write();
        if index.frames().iter().any(|frame| is_gone(frame.pack))
            && index.places().any(|(_, place)| is_gone(place.frame.pack))
        {
            index.forget_frames(|frame| is_gone(frame.pack));
            self.note_loss();
        }
        tail.listed = time;
        Ok(())
    }

    pub(crate) fn note_loss(&self) {
        self.losses.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn path(&self, pack: PackId) -> PathBuf {
        self.dir.join(format!("{:08}.pack", pack.0))
    }

    /// Each pack with its size, oldest first.
    pub(crate) fn packs(&self) -> Result<Vec<(PackId, u64)>> {
        let list = || -> io::Result<_> {
            let mut packs = Vec::new();
            for entry in fs::read_dir(&self.dir)? {
                let entry = entry?;
                let name = entry.file_name();
                if let Some(Ok(id)) = name.to_string_lossy().strip_suffix(".pack").map(str::parse) {
                    packs.push((PackId(id), entry.metadata()?.len()));
                }
            }
            packs.sort();
            Ok(packs)
        };
        list().cannot(|| format!("list the object store {}", self.dir.display()))
    }

    pub(crate) fn load(
        &self,
        pack: PackId,
        add: fn(&mut Index, Frame, &[(Digest, u32)]),
    ) -> Result<()> {
        let path = self.path(pack);
        let read = || format!("read {}", path.display());
        let file = File::open(&path).cannot(read)?;
        let magic = pack::read_at(&file, 0, PACK_MAGIC.len()).unwrap_or_default();
        let headers = pack::read_headers(&file).cannot(read)?;
        // With frames that check out, an odd version is a damaged byte, not a newer format.
        if headers.is_empty() && magic.starts_with(&PACK_MAGIC[..7]) && magic[7] > PACK_MAGIC[7] {
            return Err(Error::refused(format!("a newer Sandkeep wrote {}", path.display()))
                .hint("upgrade Sandkeep"));
        }
        let mut index = self.index.write();
        for pack::Header { class, objects, payload_at, payload_len, checksum } in headers {
            add(
                &mut index,
                Frame { pack, class, payload_at, payload_len, plain_len: 0, checksum },
                &objects,
            );
        }
        Ok(())
    }

    pub(crate) fn append(
        &self,
        class: Class,
        objects: &[(Digest, u32)],
        payload: &[u8],
    ) -> Result<()> {
        let checksum = pack::checksum(payload);
        let header = pack::encode_header(class, objects, payload, checksum);
        let mut tail = self.tail.lock();
        if tail.open.as_ref().is_some_and(|open| open.len >= FULL_PACK) {
            self.sync_tail(&mut tail)?;
            tail.open = None;
        }
        let open = match tail.open.take() {
            Some(open) => open,
            None => self.create_pack(&mut tail)?,
        };
        let open = tail.open.insert(open);
        let payload_at = open.len + header.len() as u64;
        let written = (open.file.write_all_at(&header, open.len))
            .and_then(|()| Ok(point("write a frame")?))
            .and_then(|()| open.file.write_all_at(payload, payload_at));
        if let Err(cause) = written {
            // Give the space back. If this fails too, the next frame overwrites the torn one.
            let _ = open.file.set_len(open.len);
            return Err(Error::io(format!("write {}", self.path(open.id).display()), cause));
        }
        open.len = payload_at + payload.len() as u64;
        if payload_at / WRITE_AHEAD != open.len / WRITE_AHEAD {
            // This starts writing the dirty pages out, so that the sync has little left to wait for.
            let from = (open.len / WRITE_AHEAD - 1) * WRITE_AHEAD;
            let _ = fadvise(&open.file, from, WRITE_AHEAD.try_into().ok(), Advice::DontNeed);
        }
        let payload_len = payload.len() as u32;
        let frame = Frame { pack: open.id, class, payload_at, payload_len, plain_len: 0, checksum };
        self.index.write().add(frame, objects);
        Ok(())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.sync_tail(&mut self.tail.lock())
    }

    /// Syncs the open pack and leaves it, so that the next frame starts a new one.
    pub(crate) fn close_pack(&self) -> Result<()> {
        let mut tail = self.tail.lock();
        self.sync_tail(&mut tail)?;
        tail.open = None;
        Ok(())
    }

    fn sync_tail(&self, tail: &mut Tail) -> Result<()> {
        let Some(open) = tail.open.as_mut().filter(|open| open.len > open.synced) else {
            return Ok(());
        };
        let sync =
            || point("sync a pack").map_err(io::Error::from).and_then(|()| open.file.sync_data());
        if let Err(cause) = sync() {
            // The kernel may have dropped those pages, and a second sync would claim success.
            let (id, synced) = (open.id, open.synced);
            let _ = open.file.set_len(synced);
            tail.open = None;
            self.index.write().forget_frames(|f| f.pack == id && f.payload_at >= synced);
            self.note_loss();
            return Err(Error::io(format!("sync {}", self.path(id).display()), cause));
        }
        // Without its seal a frame is only slower to load.
        let seal = pack::seal();
        if point("seal a pack").is_ok() && open.file.write_all_at(&seal, open.len).is_ok() {
            open.len += seal.len() as u64;
        }
        open.synced = open.len;
        Ok(())
    }

    fn create_pack(&self, tail: &mut Tail) -> Result<OpenPack> {
        let (id, path) = (tail.next, self.path(tail.next));
        tail.next = PackId(id.0.saturating_add(1));
        let create = || format!("create {}", path.display());
        let mut options = OpenOptions::new();
        let file = options.write(true).create_new(true).mode(0o600).open(&path).cannot(create)?;
        let begin = || {
            point("begin a pack")?;
            file.write_all_at(&PACK_MAGIC, 0)?;
            point("sync the store's directory")?;
            self.dir_file.sync_all()
        };
        if let Err(cause) = begin() {
            let _ = fs::remove_file(&path);
            return Err(Error::io(create(), cause));
        }
        Ok(OpenPack { id, file, len: PACK_MAGIC.len() as u64, synced: 0 })
    }
}
