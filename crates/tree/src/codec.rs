//! The stored form of a directory. `docs/formats.md` describes it.

use std::collections::{HashMap, HashSet, hash_map};
use std::num::NonZeroU64;
use std::sync::LazyLock;

use sandkeep_types::{Digest, Error, RelPath, Result};

use crate::{Class, Dir, Entry, File, Holds, Mtime, Node, ObjectSource, Sink, Skip, find};

/// The first byte of a listing says what it is and doubles as its format version.
const ENTRIES_V1: u8 = 1;
const PAGES_V1: u8 = 2;

const UNPAGED_ENTRIES: usize = 1024;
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
    let total = entries.len();
    let paged = total > UNPAGED_ENTRIES;
    let (mut holds, mut in_page) = (Holds::NOTHING, 0);
    let (mut page, mut pages) = (vec![ENTRIES_V1], vec![PAGES_V1]);
    for (index, entry) in entries.enumerate() {
        holds = holds | Holds::of(entry);
        encode(&mut page, entry);
        in_page += 1;
        if paged && (index + 1 == total || in_page == MAX_PAGE_ENTRIES || ends_page(&entry.name)) {
            pages.extend(sink.put(Class::Listing, &page)?.0);
            page.truncate(1);
            in_page = 0;
        }
    }
    let listing = sink.put(Class::Listing, if paged { &pages } else { &page })?;
    Ok(Dir { mode, listing, holds, attributes: None })
}

/// A directory's entries, sorted by name.
pub fn read_dir(source: &dyn ObjectSource, dir: &Dir) -> Result<Vec<Entry>> {
    Listing::open(source, dir)?.all(source)
}

/// The entries, and the pages that they came from.
pub(crate) fn read_listing(
    source: &dyn ObjectSource,
    dir: &Dir,
) -> Result<(Vec<Entry>, Vec<Digest>)> {
    let mut listing = Listing::open(source, dir)?;
    let pages = std::mem::take(&mut listing.pages);
    Ok((listing.with(source, &pages)?, pages))
}

/// The entries of two directories, less the pages that both have.
pub(crate) fn read_unshared(
    source: &dyn ObjectSource,
    [a, b]: [&Dir; 2],
) -> Result<[Vec<Entry>; 2]> {
    let (a, b) = (Listing::open(source, a)?, Listing::open(source, b)?);
    let [only_a, only_b] = [(&a, &b), (&b, &a)].map(|(own, other)| -> Vec<_> {
        let shared: HashSet<_> = other.pages.iter().collect();
        own.pages.iter().filter(|page| !shared.contains(page)).copied().collect()
    });
    Ok([a.with(source, &only_a)?, b.with(source, &only_b)?])
}

/// One entry of a directory. Of a large one it reads a few pages.
pub(crate) fn read_entry(
    source: &dyn ObjectSource,
    dir: &Dir,
    name: &[u8],
) -> Result<Option<Node>> {
    Listing::open(source, dir)?.find(source, name)
}

/// A directory's first object, which has either its entries or the digests of its pages.
pub(crate) struct Listing {
    digest: Digest,
    entries: Vec<Entry>,
    pages: Vec<Digest>,
    /// The pages that a search has read so far.
    searched: HashMap<Digest, Vec<Entry>>,
}

impl Listing {
    pub(crate) fn open(source: &dyn ObjectSource, dir: &Dir) -> Result<Self> {
        let (digest, searched) = (dir.listing, HashMap::new());
        let listing = Self { digest, entries: Vec::new(), pages: Vec::new(), searched };
        // Callers start from an empty directory that was never stored.
        static EMPTY: LazyLock<Digest> = LazyLock::new(|| Digest::of(&[ENTRIES_V1]));
        if dir.listing == *EMPTY {
            return Ok(listing);
        }
        let (bytes, mut entries) = (source.get(&dir.listing)?, Vec::new());
        match bytes.strip_prefix(&[PAGES_V1]) {
            Some(list) => digest_list(list).map(|pages| Self { pages, ..listing }),
            None => decode_page(&bytes, &mut entries).map(|()| Self { entries, ..listing }),
        }
        .ok_or_else(|| malformed(digest))
    }

    /// A binary search, which reads no page twice however often it is called.
    pub(crate) fn find(&mut self, source: &dyn ObjectSource, name: &[u8]) -> Result<Option<Node>> {
        let mut pages = &self.pages[..];
        while let Some((before, [page, after @ ..])) = pages.split_at_checked(pages.len() / 2) {
            let entries = match self.searched.entry(*page) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(place) => {
                    let (bytes, mut entries) = (source.get(page)?, Vec::new());
                    decode_page(&bytes, &mut entries).ok_or_else(|| malformed(self.digest))?;
                    place.insert(entries)
                }
            };
            pages = match (entries.first(), entries.last()) {
                (Some(first), _) if name < &*first.name => before,
                (_, Some(last)) if name <= &*last.name => return Ok(find(entries, name).cloned()),
                _ => after,
            };
        }
        Ok(find(&self.entries, name).cloned())
    }

    pub(crate) fn all(mut self, source: &dyn ObjectSource) -> Result<Vec<Entry>> {
        let pages = std::mem::take(&mut self.pages);
        self.with(source, &pages)
    }

    fn with(self, source: &dyn ObjectSource, pages: &[Digest]) -> Result<Vec<Entry>> {
        let mut entries = self.entries;
        for page in pages {
            decode_page(&source.get(page)?, &mut entries).ok_or_else(|| malformed(self.digest))?;
        }
        Ok(entries)
    }
}

fn malformed(listing: Digest) -> Error {
    Error::damaged(format!("the directory listing {listing} cannot be read"))
        .hint("if a newer Sandkeep wrote it, upgrade; otherwise run `sandkeep snapshot verify`")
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
fn decode_page(page: &[u8], entries: &mut Vec<Entry>) -> Option<()> {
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
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::{Draft, Editor, FoundEntry};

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
    fn one_change_in_a_large_directory_stores_one_page() {
        let objects = Draft::default();
        let mut entries: Vec<_> = (0..20_000)
            .map(|n| entry(format!("f{n:05}"), Node::Fifo { mode: 0, attributes: None }))
            .collect();
        let pages = |entries: &[Entry]| {
            let dir = write_dir(&objects, 0, entries).unwrap();
            let (back, pages) = read_listing(&objects, &dir).unwrap();
            assert_eq!(back, entries);
            pages
        };
        let before = pages(&entries);
        entries.remove(10);
        let new = pages(&entries).into_iter().filter(|page| !before.contains(page)).count();
        assert!(before.len() > 10);
        assert_eq!(new, 1);
    }

    #[test]
    fn a_lookup_and_a_diff_in_a_large_directory_read_a_few_pages() {
        struct Counting<'a>(&'a Draft<'a>, AtomicUsize);
        impl ObjectSource for Counting<'_> {
            fn get(&self, digest: &Digest) -> Result<Vec<u8>> {
                self.1.fetch_add(1, Relaxed);
                self.0.get(digest)
            }
        }
        let (objects, fifo) = (Draft::default(), |mode| Node::Fifo { mode, attributes: None });
        let mut entries: Vec<_> = (0..50_000).map(|n| entry(format!("f{n:05}"), fifo(n))).collect();
        let before = write_dir(&objects, 0, &entries).unwrap();
        entries.remove(30_000);
        entries[5].node = fifo(0);
        let after = write_dir(&objects, 0, &entries).unwrap();

        let counting = Counting(&objects, AtomicUsize::new(0));
        let changes = crate::changes(&counting, [&before, &after], &crate::PathSet::ALL).unwrap();
        assert_eq!(
            Vec::from_iter(changes.iter().map(|one| one.path.name())),
            [b"f00005", b"f30000"]
        );
        assert_eq!(counting.1.swap(0, Relaxed), 6);
        for number in (0..50_000).step_by(999).chain([49_999]) {
            let name = format!("f{number:05}");
            assert_eq!(
                read_entry(&counting, &before, name.as_bytes()).unwrap(),
                Some(fifo(number))
            );
            assert!(counting.1.swap(0, Relaxed) <= 9);
        }
        for absent in ["a", "f30000", "z"] {
            assert_eq!(read_entry(&objects, &after, absent.as_bytes()).unwrap(), None);
        }

        let draft = Draft::over(&counting);
        let mut editor = Editor::new(&draft, before);
        let mut find = |name: &str| editor.find(&RelPath::new(name).unwrap()).unwrap();
        for _ in 0..20 {
            assert_eq!(find("f00007"), FoundEntry::Leaf(fifo(7)));
            assert_eq!(find("HEAD"), FoundEntry::Nothing);
        }
        assert!(counting.1.swap(0, Relaxed) <= 9);
        editor.set(&RelPath::new("f00005").unwrap(), Some(fifo(0))).unwrap();
        editor.set(&RelPath::new("f30000").unwrap(), None).unwrap();
        assert_eq!(editor.tree().unwrap().listing, after.listing);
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
