//! Where each object lies.

use std::collections::HashMap;

use sandkeep_tree::Class;
use sandkeep_types::Digest;

use crate::pack::Checksum;

/// Packs are numbered in the order of their making.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub pack: PackId,
    pub class: Class,
    pub payload_at: u64,
    pub payload_len: u32,
    pub plain_len: u32,
    /// Of the payload.
    pub checksum: Checksum,
}

#[derive(Clone, Copy)]
struct Slot {
    frame: u32,
    offset: u32,
    len: u32,
}

/// An object's place in the decompressed payload of a frame.
#[derive(Clone, Copy)]
pub struct Place {
    pub frame: Frame,
    pub offset: u32,
    pub len: u32,
}

#[derive(Default)]
pub struct Index {
    frames: Vec<Frame>,
    slots: HashMap<Digest, Slot>,
}

impl Index {
    /// A later copy of an object takes the place of an earlier one, which is how damage heals.
    pub fn add(&mut self, frame: Frame, objects: &[(Digest, u32)]) {
        let slots = self.slots_of(frame, objects);
        self.slots.extend(slots);
    }

    pub fn add_missing(&mut self, frame: Frame, objects: &[(Digest, u32)]) {
        if !objects.iter().all(|(digest, _)| self.contains(digest)) {
            for (digest, slot) in self.slots_of(frame, objects) {
                self.slots.entry(digest).or_insert(slot);
            }
        }
    }

    fn slots_of(&mut self, mut frame: Frame, objects: &[(Digest, u32)]) -> Vec<(Digest, Slot)> {
        frame.plain_len = 0;
        let slot = |(digest, len): &(Digest, u32)| {
            let slot = Slot { frame: self.frames.len() as u32, offset: frame.plain_len, len: *len };
            frame.plain_len = frame.plain_len.saturating_add(*len);
            (*digest, slot)
        };
        let slots = objects.iter().map(slot).collect();
        self.frames.push(frame);
        slots
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.slots.contains_key(digest)
    }

    pub fn place(&self, digest: &Digest) -> Option<Place> {
        self.slots.get(digest).map(|slot| self.resolve(slot))
    }

    pub fn places(&self) -> impl Iterator<Item = (Digest, Place)> {
        self.slots.iter().map(|(digest, slot)| (*digest, self.resolve(slot)))
    }

    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    pub fn forget(&mut self, digest: &Digest) -> Option<Place> {
        self.slots.remove(digest).map(|slot| self.resolve(&slot))
    }

    pub fn forget_frames(&mut self, lost: impl Fn(&Frame) -> bool) {
        let frames = &self.frames;
        self.slots.retain(|_, slot| !lost(&frames[slot.frame as usize]));
    }

    fn resolve(&self, slot: &Slot) -> Place {
        Place { frame: self.frames[slot.frame as usize], offset: slot.offset, len: slot.len }
    }
}

impl Place {
    /// The object within its frame's `plain` bytes, if it is whole.
    pub fn cut<'a>(&self, plain: &'a [u8], digest: &Digest) -> Option<&'a [u8]> {
        let bytes = plain.get(self.offset as usize..)?.get(..self.len as usize)?;
        (Digest::of(bytes) == *digest).then_some(bytes)
    }

    /// Sorts places into the order in which they lie on the disk.
    pub fn order(&self) -> (PackId, u64, u32) {
        (self.frame.pack, self.frame.payload_at, self.offset)
    }
}
