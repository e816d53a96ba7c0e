//! The objects of some trees in the order of their paths, also where some are missing.

use std::collections::HashSet;

use parking_lot::Mutex;
use sandkeep_types::{Digest, ErrorKind, Result};

use crate::{Dir, Node, ObjectSource, chunks, read_dir};

/// Each object is listed once. That order is about the one in which a store has them.
#[derive(Default)]
pub struct Survey {
    /// Those that say which others are needed, each with whether it could be read.
    pub listings: Vec<(Digest, bool)>,
    pub contents: Vec<Digest>,
}

struct Walk<'a> {
    source: &'a dyn ObjectSource,
    listings: Mutex<Vec<(Digest, bool)>>,
    entered: HashSet<Digest>,
    known: HashSet<Digest>,
    contents: Vec<Digest>,
}

impl Survey {
    pub fn of(source: &dyn ObjectSource, trees: &[Dir]) -> Result<Self> {
        let (listings, entered, known, contents) = Default::default();
        let mut walk = Walk { source, listings, entered, known, contents };
        trees.iter().try_for_each(|tree| walk.enter(tree))?;
        let (mut listings, mut seen) = (walk.listings.into_inner(), HashSet::new());
        listings.retain(|(digest, _)| seen.insert(*digest));
        Ok(Self { listings, contents: walk.contents })
    }

    pub fn missing_listings(&self) -> impl Iterator<Item = Digest> {
        self.listings.iter().filter(|(_, is_there)| !is_there).map(|(digest, _)| *digest)
    }

    pub fn all(self) -> impl Iterator<Item = Digest> {
        self.listings.into_iter().map(|(digest, _)| digest).chain(self.contents)
    }
}

impl ObjectSource for Walk<'_> {
    fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
        let found = self.source.get(digest);
        self.listings.lock().push((*digest, found.is_ok()));
        found
    }
}

impl Walk<'_> {
    fn add(&mut self, contents: impl IntoIterator<Item = Digest>) {
        self.contents.extend(contents.into_iter().filter(|it| self.known.insert(*it)));
    }

    fn enter(&mut self, dir: &Dir) -> Result<()> {
        self.add(dir.attributes);
        if !self.entered.insert(dir.listing) {
            return Ok(());
        }
        for entry in self.unless_missing(read_dir(self, dir))? {
            match &entry.node {
                Node::Dir(child) => self.enter(child)?,
                Node::File(file) => {
                    let chunks = chunks(self, file).map(|all| all.objects().collect());
                    self.add(self.unless_missing(chunks)?.into_iter().chain(file.attributes));
                }
                other => self.add(other.attributes()),
            }
        }
        Ok(())
    }

    fn unless_missing<T>(&self, read: Result<Vec<T>>) -> Result<Vec<T>> {
        let is_missing = || self.listings.lock().last().is_some_and(|(_, is_there)| !is_there);
        read.or_else(|error| match error.kind == ErrorKind::Damaged && is_missing() {
            true => Ok(Vec::new()),
            false => Err(error),
        })
    }
}
