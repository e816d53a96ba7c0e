//! Objects on their way to a backup, or back from one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandkeep_protocol::backup::{KeepObjects, OBJECT_BYTES, ObjectPart, ReadObjects, WriteObjects};
use sandkeep_rpc::Link;
use sandkeep_tree::{Class, ObjectSource, Sink, write_dir};
use sandkeep_types::{Error, ErrorKind, Result, StreamId};

use crate::Snapshots;

/// A backup that was killed keeps the objects for no longer.
const HOLD: Duration = Duration::from_secs(60);
/// What an object takes in a message beside its bytes.
const OVERHEAD: usize = 32;

/// The backups and restores under way.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<StreamId, Hold>>);

struct Hold {
    renewed: Instant,
    /// The start of an object whose rest is yet to come.
    begun: Vec<u8>,
}

impl Holds {
    pub fn require_none(&self) -> Result<()> {
        let mut all = self.0.lock();
        all.retain(|_, hold| hold.renewed.elapsed() < HOLD);
        match all.is_empty() {
            true => Ok(()),
            false => {
                Err(Error::unavailable("no space was freed: a backup is being made or restored")
                    .hint("try again when it has ended, or a minute after it was killed"))
            }
        }
    }
}

impl Snapshots {
    pub fn keep_objects(&self, _: &Link, call: KeepObjects) -> Result<()> {
        // A collection that has begun ends first.
        let (_store, mut all, renewed) = (self.store.read(), self.holds.0.lock(), Instant::now());
        if call.releases {
            all.remove(&call.holder);
        } else {
            all.entry(call.holder).or_insert(Hold { renewed, begun: Vec::new() }).renewed = renewed;
        }
        Ok(())
    }

    pub fn read_objects(&self, _: &Link, call: ReadObjects) -> Result<Vec<ObjectPart>> {
        let (store, mut parts, mut room) = (self.store.read(), Vec::new(), OBJECT_BYTES);
        let mut offset = usize::try_from(call.offset).unwrap_or(usize::MAX);
        for digest in &call.digests {
            let object = match store.get(digest) {
                Err(error) if error.kind == ErrorKind::Damaged => None,
                read => Some(read?),
            };
            let rest = object.as_ref().and_then(|all| all.get(std::mem::take(&mut offset)..));
            let has_more = rest.is_some_and(|rest| rest.len() > room);
            let bytes = rest.map(|rest| rest[..rest.len().min(room)].to_vec());
            room = room.saturating_sub(bytes.as_ref().map_or(0, Vec::len) + OVERHEAD);
            parts.push(ObjectPart { bytes: bytes.map(Into::into), has_more });
            offset = 0;
            if room == 0 {
                break;
            }
        }
        Ok(parts)
    }

    pub fn write_objects(&self, _: &Link, call: WriteObjects) -> Result<()> {
        let swap_begun = |with: Vec<u8>| match self.holds.0.lock().get_mut(&call.holder) {
            Some(hold) => Ok(std::mem::replace(&mut hold.begun, with)),
            None => Err(Error::unavailable("the snapshot service restarted during the restore")
                .hint("run the command again")),
        };
        let (store, mut object) = (self.store.read(), swap_begun(Vec::new())?);
        let (batch, class) =
            (store.batch(), if call.are_listings { Class::Listing } else { Class::Content });
        // No backup has this one, since a reader does without it.
        write_dir(&batch, 0, &[])?;
        for ObjectPart { bytes, has_more } in &call.parts {
            object.extend(bytes.iter().flatten());
            if !has_more {
                batch.put(class, &std::mem::take(&mut object))?;
            }
        }
        batch.commit().and_then(|()| swap_begun(object)).map(drop)
    }
}
