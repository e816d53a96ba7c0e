//! Lets git pass over a tracked file that the run may not read.
//!
//! Git reads no file that has the size and time in its index. So what covers such a file gets
//! those, and git takes it for unchanged, whatever the user has done to it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use sandkeep_confine::{MountGuard, MountGuardKind, ShownStat};
use sandkeep_git::{IndexedFile, gitfile_target, indexed_files};

use sandkeep_types::RelPath;

use crate::host::read_small;

/// Of an index, and of a file whose content is compared with it.
const MAX_READ: u64 = 256 << 20;
const NANOSECONDS: u32 = 1_000_000_000;
/// The longest tick of the clock that stamps files.
const TICK: Duration = Duration::from_millis(10);

/// Says in each guard of a tracked file what it is to show. Returns whether there is one.
pub fn disguise(workspace: &Path, git_dir: &Path, guards: &mut [MountGuard]) -> bool {
    let hidden = guards.iter().filter(|guard| guard.kind == MountGuardKind::Hidden);
    let hidden: Vec<_> = hidden
        .map(|guard| guard.path.to_path_buf())
        .filter(|path| path.starts_with(workspace))
        .collect();
    let mut by_checkout = BTreeMap::<_, Vec<_>>::new();
    for guard in guards.iter_mut().filter(|guard| guard.kind == MountGuardKind::Hidden) {
        let is_checkout = |at: &&Path| *at == workspace || at.join(".git").exists();
        if guard.path.starts_with(workspace) && guard.path.is_file() {
            let top = guard.path.ancestors().skip(1).find(is_checkout).unwrap_or(workspace);
            by_checkout.entry(top.to_owned()).or_default().push(guard);
        }
    }
    for (top, guards) in by_checkout {
        let own = if top == workspace { Some(git_dir.into()) } else { nested_git_dir(&top) };
        let is_visible = |own: &PathBuf| own.starts_with(workspace) || own.starts_with(git_dir);
        own.filter(is_visible)
            .and_then(|own| disguise_in(&top, &own.join("index"), guards, &hidden));
    }
    guards.iter().any(|guard| guard.shown.is_some())
}

fn nested_git_dir(top: &Path) -> Option<PathBuf> {
    let pointer = top.join(".git");
    let target = read_small(&pointer)
        .and_then(|text| Some(top.join(OsStr::from_bytes(gitfile_target(&text)?))));
    target.unwrap_or(pointer).canonicalize().ok()
}

fn disguise_in(
    top: &Path,
    index: &Path,
    guards: Vec<&mut MountGuard>,
    hidden: &[PathBuf],
) -> Option<()> {
    let index = open(index, OFlags::RDONLY)?;
    let about = index.metadata().ok()?;
    let written: (u32, u32) = (about.mtime().try_into().ok()?, about.mtime_nsec().try_into().ok()?);
    let name = |guard: &MountGuard| {
        Some(guard.path.strip_prefix(top).ok()?.as_os_str().as_bytes().to_vec())
    };
    let denied: BTreeSet<_> = guards.iter().filter_map(|guard| name(guard)).collect();
    let files = indexed_files(&content(&index)?, |path, second| {
        second >= written.0 || denied.contains(path)
    });
    let Some(files) = files else {
        // As for a split index. The file's own size and time do while it is unchanged.
        guards.into_iter().for_each(|guard| guard.shown = own_stat(&guard.path));
        return None;
    };
    let tracked = files.iter().filter(|file| denied.contains(&file.path));
    let tracked: BTreeMap<_, _> = tracked.map(|file| (&file.path, file)).collect();
    for guard in guards {
        guard.shown = name(guard).and_then(|name| tracked.get(&name)).map(|file| ShownStat {
            size: file.size,
            modified: (file.modified.0, file.modified.1 % NANOSECONDS),
            is_executable: file.is_executable,
        });
    }
    if tracked.values().any(|file| file.modified.0 == written.0) {
        let racy = files.iter().filter(|file| file.modified.0 >= written.0);
        advance(top, &index, written, racy, hidden)?;
    }
    Some(())
}

fn own_stat(path: &Path) -> Option<ShownStat> {
    let about = path.symlink_metadata().ok()?;
    let modified = (about.mtime() as u32, about.mtime_nsec() as u32);
    Some(ShownStat { size: about.len() as u32, modified, is_executable: about.mode() & 0o100 != 0 })
}

/// Git does read a file that was changed in the same second as the index, as all are in a fresh
/// clone. This does what `git status` would: it moves the index to the next second, if that hides
/// no change.
fn advance<'a>(
    top: &Path,
    index: &File,
    written: (u32, u32),
    mut racy: impl Iterator<Item = &'a IndexedFile>,
    hidden: &[PathBuf],
) -> Option<()> {
    let next = SystemTime::UNIX_EPOCH + Duration::from_secs(u64::from(written.0) + 1);
    let wait = (next + TICK).duration_since(SystemTime::now()).unwrap_or_default();
    // From then on, any change gives a file another second.
    (wait <= Duration::from_secs(1) + TICK).then(|| std::thread::sleep(wait))?;
    let hides_change = |file: &IndexedFile| {
        let Some(path) = RelPath::new(&*file.path).ok().filter(|path| !path.is_outside()) else {
            return true;
        };
        let path = path.under(top);
        // A run can write an index, and must not have a guess at a denied file's content tested.
        let may_read = !hidden.iter().any(|denied| path.starts_with(denied));
        let about = open(&path, OFlags::PATH).and_then(|now| now.metadata().ok());
        let looks_unchanged = |now: &std::fs::Metadata| {
            now.mtime() == i64::from(file.modified.0) && now.len() as u32 == file.size
        };
        about.filter(looks_unchanged).is_some_and(|now| {
            let has_content = || Some(file.has_content(&content(&open(&path, OFlags::RDONLY)?)?));
            let has_same_time = now.mtime_nsec() == i64::from(file.modified.1);
            match may_read {
                true => !(has_same_time && file.modified < written) && has_content() != Some(true),
                false => !has_same_time,
            }
        })
    };
    (!racy.any(hides_change)).then(|| index.set_modified(next).ok())?
}

/// A regular file, by a path with no link in it.
fn open(path: &Path, access: OFlags) -> Option<File> {
    let waits = if access == OFlags::PATH { OFlags::empty() } else { OFlags::NONBLOCK };
    let flags = access | waits | OFlags::CLOEXEC;
    let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    Some(File::from(file.ok()?)).filter(|file| file.metadata().is_ok_and(|about| about.is_file()))
}

fn content(file: &File) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    (file.metadata().ok()?.len() <= MAX_READ).then_some(())?;
    file.take(MAX_READ).read_to_end(&mut content).ok().map(|_| content)
}
