//! This very program in a container, whose image need have no C library.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkeep_types::{HostPath, IoContext, Result};

use crate::container_init::OWN_DIRECTORY;
use crate::{Mount, MountAccess, MountKind};

pub struct Program {
    /// The command that starts it. No word needs quoting.
    pub argv: Vec<String>,
    pub mounts: Vec<Mount>,
}

impl Program {
    pub fn find() -> Result<Self> {
        Self::at("/proc/self/exe".as_ref())
    }

    /// Another one, of the same build.
    pub fn at(path: &Path) -> Result<Self> {
        let (own, lib) = (format!("{OWN_DIRECTORY}/sandkeep"), format!("{OWN_DIRECTORY}/lib"));
        let bind = |source: &Path, target: PathBuf| -> Result<Mount> {
            let source = source.canonicalize().cannot(|| "find Sandkeep's own program")?;
            let kind =
                MountKind::Bind { source: HostPath::new(source)?, access: MountAccess::Read };
            Ok(Mount { target: HostPath::new(target)?, kind })
        };
        let mut mounts = vec![bind(path, own.clone().into())?];
        let mut argv = vec![own];
        for library in libraries() {
            let mut name = library.file_name().unwrap_or_default();
            if name.as_bytes().starts_with(b"ld-") {
                name = "loader".as_ref();
                let loader = [&format!("{lib}/loader"), "--inhibit-cache", "--library-path", &lib];
                argv.splice(..0, loader.map(Into::into));
                // The loader would run what this names, in a process that has more than a run has.
                let kind = MountKind::File { content: Vec::new() };
                mounts.push(Mount { target: HostPath::new("/etc/ld.so.preload")?, kind });
            }
            mounts.push(bind(&library, Path::new(&lib).join(name))?);
        }
        Ok(Self { argv, mounts })
    }
}

/// The shared libraries of this program, by the names under which they were loaded.
fn libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: libc::size_t,
        found: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: the C library passes a valid object with a valid name, and the list from below.
        let (name, found) =
            unsafe { (CStr::from_ptr((*object).dlpi_name), &mut *found.cast::<Vec<PathBuf>>()) };
        found.push(OsStr::from_bytes(name.to_bytes()).into());
        0
    }
    let mut found = Vec::<PathBuf>::new();
    // SAFETY: the list outlives the call, and only `note` uses it meanwhile.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut found).cast()) };
    found.retain(|path| path.is_absolute());
    found
}
