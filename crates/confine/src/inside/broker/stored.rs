//! Which of the workspace's files are known to have a sound copy in the store.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use sandkeep_journal::{CopyQuestion, Fingerprint, read_frame, write_frame};
use sandkeep_types::RelPath;

use super::contents::Stamp;
use super::locate::{moved, take_beneath};
use super::lock;

/// A run that destroys one file mostly goes on to others near it. It is asked for this many times
/// as many as have gone so far, so that the work stays in proportion.
const LOOK_AHEAD: u32 = 8;
/// That is for a question after the count has doubled. One in between is about this many at most.
const NEAR: u32 = 256;

pub struct StoredCopies {
    supervisor: Mutex<UnixStream>,
    known: Mutex<Known>,
}

/// Since the last checkpoint.
#[derive(Default)]
struct Known {
    sound: HashSet<Fingerprint>,
    /// Those that were asked about in vain.
    doubtful: HashSet<Fingerprint>,
    /// Where each directory that the run has renamed was.
    origins: BTreeMap<RelPath, RelPath>,
    destroyed: u32,
    destroyed_at_wide_question: u32,
}

impl Known {
    fn origin_of(&self, path: &RelPath) -> RelPath {
        let renamed = path.ancestors().find_map(|above| Some((self.origins.get(&above)?, above)));
        renamed.map_or(path.clone(), |(origin, above)| moved(path, &above, origin))
    }
}

impl StoredCopies {
    pub fn new(supervisor: UnixStream) -> Self {
        Self { supervisor: Mutex::new(supervisor), known: Mutex::default() }
    }

    /// Whether the file at `path`, which is about to be destroyed, has one. The error is what must
    /// be asked first.
    pub fn has(&self, path: &RelPath, stamp: Stamp) -> Result<bool, CopyQuestion> {
        let mut known = lock(&self.known);
        let path = known.origin_of(path);
        let file = stamp.fingerprint(&path);
        if known.sound.contains(&file) || known.doubtful.contains(&file) {
            known.destroyed = known.destroyed.saturating_add(1);
            return Ok(known.sound.contains(&file));
        }
        let mut neighbours = known.destroyed.saturating_mul(LOOK_AHEAD);
        match known.destroyed / 2 >= known.destroyed_at_wide_question {
            true => known.destroyed_at_wide_question = known.destroyed,
            false => neighbours = neighbours.min(NEAR),
        }
        Err(CopyQuestion { path, file, neighbours })
    }

    /// With no answer, the file counts as having none.
    pub fn ask(&self, question: &CopyQuestion) {
        let mut line = lock(&self.supervisor);
        let answer = write_frame(&mut *line, question)
            .and_then(|()| read_frame::<Vec<Fingerprint>>(&mut *line));
        drop(line);
        let mut known = lock(&self.known);
        known.sound.extend(answer.ok().flatten().unwrap_or_default());
        known.doubtful.insert(question.file);
    }

    pub fn follow_move(&self, from: &RelPath, to: &RelPath) {
        let mut known = lock(&self.known);
        let (origin, beneath) = (known.origin_of(from), take_beneath(&mut known.origins, from));
        known
            .origins
            .extend(beneath.into_iter().map(|(path, origin)| (moved(&path, from, to), origin)));
        known.origins.insert(to.clone(), origin);
    }

    pub fn pass_checkpoint(&self) {
        *lock(&self.known) = Known::default();
    }
}
