use std::collections::HashMap;

use parking_lot::Mutex;
use sandkeep_types::{Digest, Error, Result};

/// Listings are read far more often than content, so a store keeps the two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Listing,
    Content,
}

pub trait ObjectSource: Sync {
    /// The bytes that hash to `digest`, or an error of the kind `Damaged`.
    fn get(&self, digest: &Digest) -> Result<Vec<u8>>;
}

pub trait Sink: Sync {
    fn put(&self, class: Class, bytes: &[u8]) -> Result<Digest>;
}

/// A sink that only hashes.
pub struct Discard;

impl Sink for Discard {
    fn put(&self, _: Class, bytes: &[u8]) -> Result<Digest> {
        Ok(Digest::of(bytes))
    }
}

/// New objects held in memory over a source, so that a tree can be planned and then dropped.
#[derive(Default)]
pub struct Draft<'a> {
    base: Option<&'a dyn ObjectSource>,
    new: Mutex<HashMap<Digest, (Class, Vec<u8>)>>,
}

impl<'a> Draft<'a> {
    pub fn over(base: &'a dyn ObjectSource) -> Self {
        Self { base: Some(base), new: Mutex::default() }
    }

    pub fn save(&self, sink: &dyn Sink) -> Result<()> {
        self.new.lock().values().try_for_each(|(class, bytes)| sink.put(*class, bytes).map(drop))
    }
}

impl ObjectSource for Draft<'_> {
    fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
        if let Some((_, bytes)) = self.new.lock().get(digest) {
            return Ok(bytes.clone());
        }
        self.base.ok_or_else(|| Error::damaged(format!("object {digest} is missing")))?.get(digest)
    }
}

impl Sink for Draft<'_> {
    fn put(&self, class: Class, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        self.new.lock().entry(digest).or_insert_with(|| (class, bytes.to_vec()));
        Ok(digest)
    }
}
