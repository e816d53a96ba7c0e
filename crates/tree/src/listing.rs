//! Reading and changing a stored directory. Of a large one, only the pages that matter are read.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use sandkeep_types::{Digest, Error, Result};

use crate::codec::{
    ENTRIES_V1, PAGES_V1, PageWriter, UNPAGED_ENTRIES, decode_page, digest_list, first_name,
};
use crate::{Dir, Entry, Holds, Node, ObjectSource, Sink, find, write_dir};

/// The new node for each of some names in one directory. `None` removes the name.
pub type Amendments = BTreeMap<Box<[u8]>, Option<Node>>;

/// A directory's entries, sorted by name.
pub fn read_dir(source: &dyn ObjectSource, dir: &Dir) -> Result<Vec<Entry>> {
    Listing::open(source, dir)?.into_entries(source)
}

/// Stores the directory that [`write_dir`] would give for the amended entries, by rewriting only
/// their pages. `None` if that takes all the entries, as it does for a small directory.
pub fn amend_pages(
    source: &dyn ObjectSource,
    sink: &dyn Sink,
    dir: &Dir,
    amendments: &Amendments,
) -> Result<Option<Dir>> {
    Listing::open(source, dir)?.amend_pages(source, sink, amendments)
}

/// The entries, and the pages that they came from.
pub(crate) fn read_listing(
    source: &dyn ObjectSource,
    dir: &Dir,
) -> Result<(Vec<Entry>, Vec<Digest>)> {
    let listing = Listing::open(source, dir)?;
    let pages = listing.pages.iter().map(|page| page.digest).collect();
    Ok((listing.into_entries(source)?, pages))
}

/// The entries of two directories, less the pages that both have.
pub(crate) fn read_unshared(
    source: &dyn ObjectSource,
    [a, b]: [&Dir; 2],
) -> Result<[Vec<Entry>; 2]> {
    let (mut a, mut b) = (Listing::open(source, a)?, Listing::open(source, b)?);
    let [in_a, in_b] =
        [&a, &b].map(|one| one.pages.iter().map(|page| page.digest).collect::<HashSet<_>>());
    a.pages.retain(|page| !in_b.contains(&page.digest));
    b.pages.retain(|page| !in_a.contains(&page.digest));
    Ok([a.into_entries(source)?, b.into_entries(source)?])
}

/// A directory's first object, which has either its entries or the digests of its pages.
pub(crate) struct Listing {
    dir: Dir,
    entries: Vec<Entry>,
    pages: Vec<Page>,
}

/// A page, with as much of it as has been needed so far.
struct Page {
    digest: Digest,
    first_name: Option<Box<[u8]>>,
    entries: Option<Vec<Entry>>,
}

impl Listing {
    pub(crate) fn open(source: &dyn ObjectSource, dir: &Dir) -> Result<Self> {
        let mut listing = Self { dir: *dir, entries: Vec::new(), pages: Vec::new() };
        // Callers start from an empty directory that was never stored.
        static EMPTY: LazyLock<Digest> = LazyLock::new(|| Digest::of(&[ENTRIES_V1]));
        if dir.listing == *EMPTY {
            return Ok(listing);
        }
        let bytes = source.get(&dir.listing)?;
        let unread = |digest| Page { digest, first_name: None, entries: None };
        match bytes.strip_prefix(&[PAGES_V1]) {
            Some(list) => {
                digest_list(list).map(|all| listing.pages.extend(all.into_iter().map(unread)))
            }
            None => decode_page(&bytes, &mut listing.entries),
        }
        .ok_or_else(|| malformed(dir))?;
        Ok(listing)
    }

    pub(crate) fn find(&mut self, source: &dyn ObjectSource, name: &[u8]) -> Result<Option<Node>> {
        if self.pages.is_empty() {
            return Ok(find(&self.entries, name).cloned());
        }
        let index = self.page_for(source, name)?;
        Ok(find(self.page(source, index)?, name).cloned())
    }

    pub(crate) fn into_entries(mut self, source: &dyn ObjectSource) -> Result<Vec<Entry>> {
        let mut entries = std::mem::take(&mut self.entries);
        self.append_pages(source, &mut entries)?;
        Ok(entries)
    }

    /// Stores the amended directory, by its pages if that can be done.
    pub(crate) fn amend(
        &mut self,
        source: &dyn ObjectSource,
        sink: &dyn Sink,
        amendments: Amendments,
    ) -> Result<Dir> {
        if let Some(dir) = self.amend_pages(source, sink, &amendments)? {
            return Ok(dir);
        }
        let mut entries = self.entries.clone();
        self.append_pages(source, &mut entries)?;
        Ok(write_dir(sink, 0, &amended(entries, amendments))?.with(self.dir.metadata()))
    }

    fn amend_pages(
        &mut self,
        source: &dyn ObjectSource,
        sink: &dyn Sink,
        amendments: &Amendments,
    ) -> Result<Option<Dir>> {
        let removals = amendments.values().filter(|node| node.is_none()).count();
        if !self.stays_paged(source, removals)? {
            return Ok(None);
        }
        let Some(holds) = self.holds_after(source, amendments)? else { return Ok(None) };
        let mut by_page = BTreeMap::<usize, Amendments>::new();
        for (name, node) in amendments {
            let index = self.page_for(source, name)?;
            by_page.entry(index).or_default().insert(name.clone(), node.clone());
        }
        let mut writer = PageWriter::new(sink);
        for index in 0..self.pages.len() {
            let amendments = by_page.remove(&index).unwrap_or_default();
            if amendments.is_empty() && writer.reuse(&self.pages[index].digest) {
                continue;
            }
            let entries = amended(self.page(source, index)?.to_vec(), amendments);
            entries.iter().try_for_each(|entry| writer.push(entry))?;
        }
        Ok(Some(Dir { listing: writer.finish()?, holds, ..self.dir }))
    }

    fn stays_paged(&mut self, source: &dyn ObjectSource, removals: usize) -> Result<bool> {
        let mut count = 0;
        for index in 0..self.pages.len() {
            if removals > 0 {
                count += self.page(source, index)?.len();
            }
            if removals == 0 || count > UNPAGED_ENTRIES + removals {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` if only the other entries can tell, since an amendment takes something away.
    fn holds_after(
        &mut self,
        source: &dyn ObjectSource,
        amendments: &Amendments,
    ) -> Result<Option<Holds>> {
        let [mut before, mut after] = [Holds::NOTHING; 2];
        for (name, new) in amendments {
            let holds = |node: &Option<Node>| {
                node.as_ref().map_or(Holds::NOTHING, |node| Holds::of(name, node))
            };
            before = before | holds(&self.find(source, name)?);
            after = after | holds(new);
        }
        Ok(after.has(before).then_some(self.dir.holds | after))
    }

    /// The last page that does not begin after `name`, or else the first.
    fn page_for(&mut self, source: &dyn ObjectSource, name: &[u8]) -> Result<usize> {
        let (mut low, mut high) = (0, self.pages.len());
        while high - low > 1 {
            let middle = low.midpoint(high);
            let page = &mut self.pages[middle];
            if page.first_name.is_none() {
                page.first_name = first_name(&source.get(&page.digest)?);
            }
            match **page.first_name.as_ref().ok_or_else(|| malformed(&self.dir))? <= *name {
                true => low = middle,
                false => high = middle,
            }
        }
        Ok(low)
    }

    fn page(&mut self, source: &dyn ObjectSource, index: usize) -> Result<&[Entry]> {
        let Page { digest, entries, .. } = &mut self.pages[index];
        if entries.is_none() {
            let mut read = Vec::new();
            decode_page(&source.get(digest)?, &mut read).ok_or_else(|| malformed(&self.dir))?;
            *entries = Some(read);
        }
        Ok(entries.as_deref().unwrap_or_default())
    }

    fn append_pages(&self, source: &dyn ObjectSource, entries: &mut Vec<Entry>) -> Result<()> {
        self.pages.iter().try_for_each(|page| {
            decode_page(&source.get(&page.digest)?, entries).ok_or_else(|| malformed(&self.dir))
        })
    }
}

fn amended(entries: Vec<Entry>, amendments: Amendments) -> Vec<Entry> {
    let mut result = Vec::with_capacity(entries.len() + amendments.len());
    let mut entries = entries.into_iter().peekable();
    for (name, node) in amendments {
        result.extend(std::iter::from_fn(|| entries.next_if(|entry| entry.name < name)));
        entries.next_if(|entry| entry.name == name);
        result.extend(node.map(|node| Entry { name, node }));
    }
    result.extend(entries);
    result
}

fn malformed(dir: &Dir) -> Error {
    Error::damaged(format!("the directory listing {} cannot be read", dir.listing))
        .hint("if a newer Sandkeep wrote it, upgrade; otherwise run `sandkeep snapshot verify`")
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use sandkeep_types::RelPath;

    use super::*;
    use crate::{Draft, Editor, FoundEntry, Skip};

    fn entry(name: impl AsRef<[u8]>, node: Node) -> Entry {
        Entry { name: name.as_ref().into(), node }
    }

    fn read_entry(source: &dyn ObjectSource, dir: &Dir, name: &[u8]) -> Result<Option<Node>> {
        Listing::open(source, dir)?.find(source, name)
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
    fn a_lookup_a_diff_and_an_edit_in_a_large_directory_read_a_few_pages() {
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
        assert!(counting.1.swap(0, Relaxed) <= 16);
    }

    #[test]
    fn an_amended_directory_is_the_one_that_its_entries_give() {
        let (objects, mut random) = (Draft::default(), fastrand::Rng::with_seed(2));
        let name = |number: usize| Box::from(format!("{number:05}").as_bytes());
        let fifo = |mode| Node::Fifo { mode, attributes: None };
        let write = |all: &BTreeMap<Box<[u8]>, Node>| {
            let entries = Vec::from_iter(all.iter().map(|(name, node)| entry(name, node.clone())));
            write_dir(&objects, 0o700, &entries).unwrap()
        };
        let first_names = |dir: &Dir| {
            let pages = read_listing(&objects, dir).unwrap().1;
            Vec::from_iter(pages.iter().flat_map(|page| first_name(&objects.get(page).unwrap())))
        };
        let cuts = first_names(&write(&(0..12_000).map(|n| (name(n), fifo(0))).collect()));
        let cuts = cuts[1..].iter().map(|it| str::from_utf8(it).unwrap().parse::<usize>().unwrap());
        let cuts = Vec::from_iter(cuts.map(|first| first - 1));
        // About the size where paging begins, with many cuts, and with pages that are full.
        for (count, has_cuts) in [(1030, true), (4000, true), (9000, false)] {
            let numbers = (1..count).filter(|n| has_cuts || !cuts.contains(n));
            let mut all: BTreeMap<_, _> = numbers.map(|n| (name(n), fifo(0))).collect();
            let (mut dir, mut marked) = (write(&all), name(0));
            for _ in 0..60 {
                let mut amendments = Amendments::new();
                for _ in 0..random.usize(..6) {
                    let near_a_cut = cuts[random.usize(..cuts.len().min(count / 400))];
                    let number =
                        [0, count + 1, near_a_cut + random.usize(..2), random.usize(..count)];
                    let number = number[random.usize(..4)];
                    amendments.insert(name(number), random.bool().then(|| fifo(random.u16(..))));
                }
                match random.u8(..10) {
                    0 => {
                        marked = name(random.usize(..count));
                        amendments.insert(marked.clone(), Some(Node::Skipped(Skip::Cache)));
                    }
                    1 | 2 => drop(amendments.insert(marked.clone(), Some(fifo(1)))),
                    3 if count > 2000 => {
                        let from = random.usize(..count);
                        amendments.extend((from..from + 700).map(|n| (name(n), None)));
                    }
                    _ => {}
                }
                for (name, node) in amendments.clone() {
                    match node {
                        Some(node) => all.insert(name, node),
                        None => all.remove(&name),
                    };
                }
                let mut listing = Listing::open(&objects, &dir).unwrap();
                dir = listing.amend(&objects, &objects, amendments).unwrap();
                assert_eq!(dir, write(&all));
            }
        }
    }
}
