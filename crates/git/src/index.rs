//! Reads git's index, as `gitformat-index` describes it.
//!
//! gix-index 0.59 is not safe on a hostile file, even with its allocation limit at 16 MiB. A 700 kB
//! index of nested cache trees overflows an 8 MiB stack, and a 584 kB one of version 4 takes over
//! 500 MB, where this reader stays under 3 MB on both. It would also add 35 crates to the build.

use std::collections::BTreeMap;
use std::ops::Range;

use sandkeep_types::Digest;

use crate::delta;

const STAT: usize = 40;
const MODIFIED: usize = 8;
const MODE: Range<usize> = 24..28;
const SIZE: usize = 36;
const EXTENDED: u16 = 0x4000;
/// Assume-valid and the stage.
const STAGED_FLAGS: u16 = 0xb000;
/// Skip-worktree and intent-to-add, in the extended flags.
const STAGED_EXTENDED_FLAGS: u16 = 0x6000;
const NAME_LENGTH: u16 = 0x0fff;
/// The type in an entry's mode.
const GITLINK: u8 = 0o16;
const REGULAR: u32 = 0o10;
const MAX_GITLINKS: usize = 4096;
/// Version 4 repeats a path in a few bytes, so the work is bounded only if the path is.
const MAX_PATH: usize = 16 << 10;
const MAX_PATH_BYTES: usize = 64 << 20;

/// A digest of what `index` stages: each entry's path, mode, object id, stage and flags.
///
/// Stat data, caches and the file's version do not count, so a refresh by `git status` leaves it
/// equal. `None` if the file is damaged, or does not tell by itself, as a split index does not.
pub fn staged_digest(index: &[u8]) -> Option<Digest> {
    let (hasher, _) = read(index, |hasher: &mut blake3::Hasher, path, entry| {
        let (mode, id, flags, extended) = entry.staged();
        hasher.update(mode).update(id).update(&flags.to_be_bytes()).update(&extended.to_be_bytes());
        hasher.update(path).update(&[0]);
    })?;
    Some(Digest(*hasher.finalize().as_bytes()))
}

/// The paths of the submodules that `index` stages. `None` as for [`staged_digest`].
pub fn gitlinks(index: &[u8]) -> Option<Vec<Vec<u8>>> {
    let note = |all: &mut Vec<_>, path: &[u8], entry: Entry| {
        all.extend(entry.is_gitlink().then(|| path.to_vec()))
    };
    read(index, note).map(|(paths, _)| paths)
}

/// The object that an index has for each path.
#[derive(Default)]
pub struct Staged(BTreeMap<Vec<u8>, Vec<u8>>);

impl Staged {
    /// `None` as for [`staged_digest`], or if the index is sparse.
    pub fn read(index: &[u8]) -> Option<Self> {
        let ((staged, bytes), layout) =
            read(index, |(staged, bytes): &mut (Self, usize), path, entry| {
                *bytes += path.len();
                staged
                    .0
                    .extend((*bytes <= MAX_PATH_BYTES).then(|| (path.to_vec(), entry.id.to_vec())));
            })?;
        (!layout.is_sparse && bytes <= MAX_PATH_BYTES).then_some(staged)
    }

    pub fn has(&self, path: &[u8]) -> bool {
        self.0.contains_key(path)
    }

    pub fn has_beneath(&self, directory: &[u8]) -> bool {
        let start = [directory, b"/"].concat();
        self.0.range(start.clone()..).next().is_some_and(|(path, _)| path.starts_with(&start))
    }

    /// Whether git could bring back exactly `content`, at `path`.
    pub fn has_content(&self, path: &[u8], content: &[u8]) -> bool {
        self.0.get(path).is_some_and(|id| is_id_of(id, content))
    }
}

fn is_id_of(id: &[u8], content: &[u8]) -> bool {
    let blob = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    *id == <sha1::Sha1 as sha2::Digest>::digest(&blob)[..]
        || *id == <sha2::Sha256 as sha2::Digest>::digest(&blob)[..]
}

/// A regular file, as git last saw it. Git reads it again only if it now looks otherwise, or if it
/// is *racily clean*: no older than the index, to the second.
pub struct IndexedFile {
    pub path: Vec<u8>,
    /// Seconds and nanoseconds.
    pub modified: (u32, u32),
    /// Its lower 32 bits.
    pub size: u32,
    pub is_executable: bool,
    id: Vec<u8>,
}

impl IndexedFile {
    pub fn has_content(&self, content: &[u8]) -> bool {
        is_id_of(&self.id, content)
    }
}

/// The files that `wanted` chooses by path and second of modification. `None` as for [`staged_digest`].
pub fn indexed_files(
    index: &[u8],
    wanted: impl Fn(&[u8], u32) -> bool,
) -> Option<Vec<IndexedFile>> {
    let note = |(all, bytes): &mut (Vec<_>, usize), path: &[u8], entry: Entry| {
        let word = |at: usize| Reader(&entry.stat[at..]).u32().unwrap_or(0);
        let (modified, mode) = ((word(MODIFIED), word(MODIFIED + 4)), word(MODE.start));
        if mode >> 12 == REGULAR && wanted(path, modified.0) {
            *bytes += path.len();
            all.extend((*bytes <= MAX_PATH_BYTES).then(|| IndexedFile {
                path: path.into(),
                modified,
                size: word(SIZE),
                is_executable: mode & 0o100 != 0,
                id: entry.id.into(),
            }));
        }
    };
    let ((all, bytes), _) = read(index, note)?;
    (bytes <= MAX_PATH_BYTES).then_some(all)
}

/// The second index with the changes that lead from the first to the third, path by path. An empty
/// file stages nothing. `None` if both changed one path, or if one is split, sparse or damaged.
pub fn merge_indexes(indexes: [&[u8]; 3]) -> Option<Vec<u8>> {
    let (mut sides, mut id_length) = (<[BTreeMap<Vec<u8>, Vec<Entry>>; 3]>::default(), None);
    for (side, index) in sides.iter_mut().zip(indexes).filter(|(_, index)| !index.is_empty()) {
        // A version 4 index can repeat long paths at no cost to itself.
        let ((paths, bytes), layout) =
            read(index, |(all, bytes): &mut (BTreeMap<_, Vec<_>>, usize), path, entry| {
                *bytes += path.len();
                if *bytes <= MAX_PATH_BYTES {
                    all.entry(path.to_vec()).or_default().push(entry);
                }
            })?;
        let is_same_hash = *id_length.get_or_insert(layout.id_length) == layout.id_length;
        *side = (is_same_hash && !layout.is_sparse && bytes <= MAX_PATH_BYTES).then_some(paths)?;
    }
    let mut merged = BTreeMap::new();
    for path in sides.iter().flat_map(BTreeMap::keys) {
        let [base, ours, theirs] =
            sides.each_ref().map(|side| side.get(path).map_or(&[][..], |it| it));
        let agree =
            |a: &[Entry], b: &[Entry]| a.iter().map(Entry::staged).eq(b.iter().map(Entry::staged));
        let entries = match agree(base, theirs) || agree(ours, theirs) {
            true => ours,
            false => agree(base, ours).then_some(theirs)?,
        };
        merged.extend((!entries.is_empty()).then_some((&path[..], entries)));
    }
    let is_beneath_a_file = |path: &&[u8]| {
        (0..path.len()).any(|at| path[at] == b'/' && merged.contains_key(&path[..at]))
    };
    if merged.keys().any(is_beneath_a_file) {
        return None;
    }
    let mut index = encode(&merged)?;
    match id_length? == <sha1::Sha1 as sha2::Digest>::output_size() {
        true => index.extend(<sha1::Sha1 as sha2::Digest>::digest(&index)),
        false => index.extend(<sha2::Sha256 as sha2::Digest>::digest(&index)),
    }
    Some(index)
}

/// In version 2 or 3, without a checksum, and without the caches that git makes again.
fn encode(paths: &BTreeMap<&[u8], &[Entry]>) -> Option<Vec<u8>> {
    let all = || paths.iter().flat_map(|(path, entries)| entries.iter().map(move |it| (*path, it)));
    let version: u32 = if all().any(|(_, entry)| entry.flags & EXTENDED != 0) { 3 } else { 2 };
    let count = u32::try_from(all().count()).ok()?;
    let mut index = [*b"DIRC", version.to_be_bytes(), count.to_be_bytes()].concat();
    for (path, Entry { stat, id, flags, extended }) in all() {
        let start = index.len();
        index.extend([stat, id, &flags.to_be_bytes()[..]].concat());
        index.extend(extended.to_be_bytes().iter().filter(|_| flags & EXTENDED != 0));
        index.extend(path);
        index.resize(start + (index.len() - start + 1).next_multiple_of(8), 0);
    }
    Some(index)
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    /// With the mode.
    stat: &'a [u8],
    id: &'a [u8],
    flags: u16,
    extended: u16,
}

struct Layout {
    id_length: usize,
    /// Some entries are directories.
    is_sparse: bool,
}

impl<'a> Entry<'a> {
    fn staged(&self) -> (&'a [u8], &'a [u8], u16, u16) {
        (&self.stat[MODE], self.id, self.flags & STAGED_FLAGS, self.extended)
    }

    fn is_gitlink(&self) -> bool {
        self.stat[MODE][2] >> 4 == GITLINK
    }
}

/// Folds each entry and its path into a `T`.
fn read<'a, T: Default>(
    index: &'a [u8],
    add: impl Fn(&mut T, &[u8], Entry<'a>),
) -> Option<(T, Layout)> {
    // The file does not name its hash. Only the right one fits the layout and the checksum.
    read_with::<sha1::Sha1, T>(index, &add).or_else(|| read_with::<sha2::Sha256, T>(index, &add))
}

fn read_with<'a, Hash: sha2::Digest, T: Default>(
    index: &'a [u8],
    add: &impl Fn(&mut T, &[u8], Entry<'a>),
) -> Option<(T, Layout)> {
    let (id_length, mut folded) = (<Hash as sha2::Digest>::output_size(), T::default());
    let (body, checksum) = index.split_at_checked(index.len().checked_sub(id_length)?)?;
    let layout = read_body(Reader(body), id_length, |path, entry| add(&mut folded, path, entry))?;
    // `index.skipHash` leaves the checksum zero.
    let intact = checksum.iter().all(|byte| *byte == 0) || Hash::digest(body)[..] == *checksum;
    intact.then_some((folded, layout))
}

fn read_body<'a>(
    mut reader: Reader<'a>,
    id_length: usize,
    mut visit: impl FnMut(&[u8], Entry<'a>),
) -> Option<Layout> {
    let (signature, version, count) = (reader.take(4)?, reader.u32()?, reader.u32()?);
    if signature != b"DIRC" || !(2..=4).contains(&version) {
        return None;
    }
    let (mut path, mut gitlinks, mut is_sparse) = (Vec::new(), 0, false);
    for _ in 0..count {
        let start = reader.0.len();
        let stat = reader.take(STAT)?;
        let id = reader.take(id_length)?;
        let flags = reader.u16()?;
        let extended = if flags & EXTENDED == 0 { 0 } else { reader.u16()? };
        let kept =
            if version == 4 { path.len().checked_sub(delta::offset(&mut reader.0)?)? } else { 0 };
        path.truncate(kept);
        path.extend(reader.until_nul()?);
        if version < 4 {
            let length = start - reader.0.len();
            reader.take(length.next_multiple_of(8) - length)?;
        }
        let length_agrees = usize::from(flags & NAME_LENGTH) == path.len().min(NAME_LENGTH.into());
        if !length_agrees || path.len() > MAX_PATH || extended & !STAGED_EXTENDED_FLAGS != 0 {
            return None;
        }
        let entry = Entry { stat, id, flags, extended };
        gitlinks += usize::from(entry.is_gitlink());
        (gitlinks <= MAX_GITLINKS).then(|| visit(&path, entry))?;
    }
    while !reader.0.is_empty() {
        let (signature, length) = (reader.take(4)?, reader.u32()?);
        reader.take(length.try_into().ok()?)?;
        // An extension in upper case is optional. Any other changes what the entries mean, except
        // `sdir`, which only announces that some of them are directories.
        if !signature.first()?.is_ascii_uppercase() && signature != b"sdir" {
            return None;
        }
        is_sparse |= signature == b"sdir";
    }
    Some(Layout { id_length, is_sparse })
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn u16(&mut self) -> Option<u16> {
        self.take(2)?.try_into().ok().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn until_nul(&mut self) -> Option<&'a [u8]> {
        let text = self.take(self.0.iter().position(|byte| *byte == 0)?)?;
        self.take(1)?;
        Some(text)
    }
}
