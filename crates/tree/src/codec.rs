//! The stored form of a directory. `docs/formats.md` describes it.

use std::num::NonZeroU64;

use sandkeep_types::{Digest, RelPath, Result};

use crate::{Class, Dir, Entry, File, Holds, Mtime, Node, Sink, Skip};

/// The first byte of a listing says what it is and doubles as its format version.
pub(crate) const ENTRIES_V1: u8 = 1;
pub(crate) const PAGES_V1: u8 = 2;

pub(crate) const UNPAGED_ENTRIES: usize = 1024;
const MEAN_PAGE_ENTRIES: u32 = 512;
const MAX_PAGE_ENTRIES: usize = 4096;

const SKIPS: [Skip; 7] = [
    Skip::Cache,
    Skip::Configured,
    Skip::Special,
    Skip::TooDeep,
    Skip::Unreadable,
    Skip::NoRoom,
    Skip::Elsewhere,
];

/// Stores `entries`, which must be sorted by name. A large directory is cut into pages at points
/// that its names choose, so that one changed entry stores one page.
pub fn write_dir<'a>(
    sink: &dyn Sink,
    mode: u16,
    entries: impl IntoIterator<Item = &'a Entry, IntoIter: ExactSizeIterator>,
) -> Result<Dir> {
    let entries = entries.into_iter();
    let (is_paged, mut holds) = (entries.len() > UNPAGED_ENTRIES, Holds::NOTHING);
    let mut entries = entries.inspect(|entry| holds = holds | Holds::of(&entry.name, &entry.node));
    let listing = if is_paged {
        let mut pages = PageWriter::new(sink);
        entries.try_for_each(|entry| pages.push(entry))?;
        pages.finish()?
    } else {
        let mut page = vec![ENTRIES_V1];
        entries.for_each(|entry| encode(&mut page, entry));
        sink.put(Class::Listing, &page)?
    };
    Ok(Dir { mode, listing, holds, attributes: None })
}

/// Cuts the entries of a large directory into pages, and stores them.
pub(crate) struct PageWriter<'a> {
    sink: &'a dyn Sink,
    list: Vec<u8>,
    page: Vec<u8>,
    in_page: usize,
}

impl<'a> PageWriter<'a> {
    pub(crate) fn new(sink: &'a dyn Sink) -> Self {
        Self { sink, list: vec![PAGES_V1], page: vec![ENTRIES_V1], in_page: 0 }
    }

    pub(crate) fn push(&mut self, entry: &Entry) -> Result<()> {
        encode(&mut self.page, entry);
        self.in_page += 1;
        if self.in_page == MAX_PAGE_ENTRIES || ends_page(&entry.name) {
            self.end_page()?;
        }
        Ok(())
    }

    /// Takes a stored page as the next one, unless a page has been begun.
    pub(crate) fn reuse(&mut self, page: &Digest) -> bool {
        if self.in_page == 0 {
            self.list.extend(page.0);
        }
        self.in_page == 0
    }

    /// Returns the digest of the list of pages.
    pub(crate) fn finish(mut self) -> Result<Digest> {
        if self.in_page > 0 {
            self.end_page()?;
        }
        self.sink.put(Class::Listing, &self.list)
    }

    fn end_page(&mut self) -> Result<()> {
        self.list.extend(self.sink.put(Class::Listing, &self.page)?.0);
        self.page.truncate(1);
        self.in_page = 0;
        Ok(())
    }
}

/// The name of a page's first entry.
pub(crate) fn first_name(page: &[u8]) -> Option<Box<[u8]>> {
    Input(page.strip_prefix(&[ENTRIES_V1])?).text()
}

pub(crate) fn digest_list(bytes: &[u8]) -> Option<Vec<Digest>> {
    let (digests, rest) = bytes.as_chunks();
    rest.is_empty().then(|| digests.iter().copied().map(Digest).collect())
}

/// FNV-1a: the cut points are part of the format, so the hash must never change.
fn ends_page(name: &[u8]) -> bool {
    let hash = name
        .iter()
        .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193));
    (hash >> 8).is_multiple_of(MEAN_PAGE_ENTRIES)
}

fn encode(out: &mut Vec<u8>, entry: &Entry) {
    out.extend_from_slice(&entry.name);
    out.push(0);
    if let Some(attributes) = entry.node.attributes() {
        out.push(b'x');
        out.extend(attributes.0);
    }
    match &entry.node {
        Node::File(file) => {
            out.push(b'f');
            out.extend(file.mode.to_le_bytes());
            out.extend(file.size.to_le_bytes());
            out.extend(file.mtime.secs.to_le_bytes());
            out.extend(file.mtime.nanos.to_le_bytes());
            out.extend(file.link.map_or(0, NonZeroU64::get).to_le_bytes());
            out.extend(file.content.0);
        }
        Node::Dir(dir) => {
            out.push(b'd');
            out.extend(dir.mode.to_le_bytes());
            out.push(dir.holds.0);
            out.extend(dir.listing.0);
        }
        Node::Symlink(target) => {
            out.push(b'l');
            out.extend_from_slice(target);
            out.push(0);
        }
        Node::Fifo { mode, .. } => {
            out.push(b'p');
            out.extend(mode.to_le_bytes());
        }
        Node::Skipped(why) => {
            out.push(b's');
            out.extend((0..).zip(SKIPS).find(|(_, skip)| skip == why).map(|(code, _)| code as u8));
        }
    }
}

/// Write-back trusts the names, so an unsafe or unsorted one makes the page malformed.
pub(crate) fn decode_page(page: &[u8], entries: &mut Vec<Entry>) -> Option<()> {
    let mut input = Input(page.strip_prefix(&[ENTRIES_V1])?);
    while !input.0.is_empty() {
        let name = input.text()?;
        let is_name = RelPath::is_name(&name) || *name == *RelPath::HOST;
        if !is_name || entries.last().is_some_and(|last| last.name >= name) {
            return None;
        }
        entries.push(Entry { name, node: input.node()? });
    }
    Some(())
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*taken)
    }

    fn text(&mut self) -> Option<Box<[u8]>> {
        let (text, rest) = self.0.split_at(self.0.iter().position(|byte| *byte == 0)?);
        self.0 = &rest[1..];
        Some(text.into())
    }

    fn node(&mut self) -> Option<Node> {
        let attributes = match self.0 {
            [b'x', ..] => Some(Digest(*self.take::<33>()?.last_chunk()?)),
            _ => None,
        };
        Some(match self.take()? {
            [b'f'] => Node::File(File {
                mode: u16::from_le_bytes(self.take()?),
                size: u64::from_le_bytes(self.take()?),
                mtime: Mtime {
                    secs: i64::from_le_bytes(self.take()?),
                    nanos: u32::from_le_bytes(self.take()?),
                },
                link: NonZeroU64::new(u64::from_le_bytes(self.take()?)),
                content: Digest(self.take()?),
                attributes,
            }),
            [b'd'] => Node::Dir(Dir {
                mode: u16::from_le_bytes(self.take()?),
                holds: Holds(u8::from_le_bytes(self.take()?)),
                listing: Digest(self.take()?),
                attributes,
            }),
            [b'l'] => Node::Symlink(self.text()?),
            [b'p'] => Node::Fifo { mode: u16::from_le_bytes(self.take()?), attributes },
            [b's'] => Node::Skipped(*SKIPS.get(usize::from(u8::from_le_bytes(self.take()?)))?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Draft, ObjectSource, read_dir};

    fn entry(name: impl AsRef<[u8]>, node: Node) -> Entry {
        Entry { name: name.as_ref().into(), node }
    }

    fn one_of_each() -> Vec<Entry> {
        let content = Digest::of(b"x");
        let mtime = Mtime { secs: -5, nanos: 7 };
        let file = File {
            mode: 0o4755,
            size: 1,
            mtime,
            content,
            link: NonZeroU64::new(9),
            attributes: None,
        };
        vec![
            entry("a", Node::File(file)),
            entry(
                "b",
                Node::Dir(Dir {
                    mode: 0o700,
                    listing: content,
                    holds: Holds::GIT,
                    attributes: None,
                }),
            ),
            entry("c", Node::Symlink(b"../t"[..].into())),
            entry("d", Node::Fifo { mode: 0o600, attributes: None }),
            entry(b"\xff", Node::Skipped(Skip::TooDeep)),
        ]
    }

    #[test]
    fn every_kind_of_entry_reads_back_and_keeps_its_stored_form() {
        let objects = Draft::default();
        let dir = write_dir(&objects, 0o755, &one_of_each()).unwrap();
        assert_eq!(read_dir(&objects, &dir).unwrap(), one_of_each());
        assert_eq!(dir.holds, Holds::GIT | Holds::SKIPPED | Holds::HARD_LINKS);
        assert_eq!(format!("{:.16}", dir.listing), "c03018ea8b64b181");
    }

    #[test]
    fn a_listing_with_an_unsafe_name_or_a_cut_end_is_refused() {
        let objects = Draft::default();
        for name in ["..", "a/b", ""] {
            let dir =
                write_dir(&objects, 0, &[entry(name, Node::Fifo { mode: 0, attributes: None })])
                    .unwrap();
            assert!(read_dir(&objects, &dir).is_err(), "{name:?}");
        }
        let whole = objects.get(&write_dir(&objects, 0, &one_of_each()).unwrap().listing).unwrap();
        assert!(decode_page(&whole[..whole.len() - 1], &mut Vec::new()).is_none());
    }
}
