//! Reads git's index, as `gitformat-index` describes it.

use sandkeep_types::Digest;

use crate::delta;

const STAT_BEFORE_MODE: usize = 24;
const STAT_AFTER_MODE: usize = 12;
const EXTENDED: u16 = 0x4000;
/// Assume-valid and the stage.
const STAGED_FLAGS: u16 = 0xb000;
/// Skip-worktree and intent-to-add, in the extended flags.
const STAGED_EXTENDED_FLAGS: u16 = 0x6000;
const NAME_LENGTH: u16 = 0x0fff;
/// The type in an entry's mode.
const GITLINK: u8 = 0o16;
const MAX_GITLINKS: usize = 4096;
/// Version 4 repeats a path in a few bytes, so the work is bounded only if the path is.
const MAX_PATH: usize = 16 << 10;

/// A digest of what `index` stages: each entry's path, mode, object id, stage and flags.
///
/// Stat data, caches and the file's version do not count, so a refresh by `git status` leaves it
/// equal. `None` if the file is damaged, or does not tell by itself, as a split index does not.
pub fn staged_digest(index: &[u8]) -> Option<Digest> {
    read(index).map(|staged| staged.digest)
}

/// The paths of the submodules that `index` stages. `None` as for [`staged_digest`].
pub fn gitlinks(index: &[u8]) -> Option<Vec<Vec<u8>>> {
    read(index).map(|staged| staged.gitlinks)
}

struct Staged {
    digest: Digest,
    gitlinks: Vec<Vec<u8>>,
}

fn read(index: &[u8]) -> Option<Staged> {
    // The file does not name its hash. Only the right one fits the layout and the checksum.
    read_with::<sha1::Sha1>(index).or_else(|| read_with::<sha2::Sha256>(index))
}

fn read_with<Hash: sha2::Digest>(index: &[u8]) -> Option<Staged> {
    let id_length = <Hash as sha2::Digest>::output_size();
    let (body, checksum) = index.split_at_checked(index.len().checked_sub(id_length)?)?;
    let staged = read_body(Reader(body), id_length)?;
    // `index.skipHash` leaves the checksum zero.
    let intact = checksum.iter().all(|byte| *byte == 0) || Hash::digest(body)[..] == *checksum;
    intact.then_some(staged)
}

fn read_body(mut reader: Reader<'_>, id_length: usize) -> Option<Staged> {
    let (signature, version, count) = (reader.take(4)?, reader.u32()?, reader.u32()?);
    if signature != b"DIRC" || !(2..=4).contains(&version) {
        return None;
    }
    let mut hasher = blake3::Hasher::new();
    let (mut path, mut gitlinks) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let start = reader.0.len();
        reader.take(STAT_BEFORE_MODE)?;
        let mode = reader.take(4)?;
        reader.take(STAT_AFTER_MODE)?;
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
        if mode[2] >> 4 == GITLINK {
            gitlinks.push(path.clone());
        }
        (gitlinks.len() <= MAX_GITLINKS).then_some(())?;
        hasher.update(mode).update(id);
        hasher.update(&(flags & STAGED_FLAGS).to_be_bytes()).update(&extended.to_be_bytes());
        hasher.update(&path).update(&[0]);
    }
    while !reader.0.is_empty() {
        let (signature, length) = (reader.take(4)?, reader.u32()?);
        reader.take(length.try_into().ok()?)?;
        // An extension in upper case is optional. Any other changes what the entries mean, except
        // `sdir`, which only announces that some of them are directories.
        if !signature.first()?.is_ascii_uppercase() && signature != b"sdir" {
            return None;
        }
    }
    Some(Staged { digest: Digest(*hasher.finalize().as_bytes()), gitlinks })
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
