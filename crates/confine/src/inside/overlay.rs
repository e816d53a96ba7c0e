//! Makes overlays, one for all the mounts that name the same layers.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandkeep_types::{Digest, RelPath};

use super::mount::{self, HiddenTmpfs, WRITABLE};
use super::place;
use crate::sys;

#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub lower: &'a Path,
    pub upper: &'a Path,
    pub work: &'a Path,
}

/// By their upper directory. `None` where the kernel refused.
#[derive(Default)]
pub struct Overlays(HashMap<PathBuf, Option<OwnedFd>>);

impl Overlays {
    /// A mount of `part`, not yet attached. The whole stays in the hidden tmpfs, where no path leads.
    pub fn part(
        &mut self,
        layers: Layers<'_>,
        part: &RelPath,
        hidden_tmpfs: &mut HiddenTmpfs,
    ) -> io::Result<OwnedFd> {
        let upper = part.under(layers.upper);
        place::make_usable(&mount::open_source(&upper)?)?;
        if part.is_root() {
            return create(layers);
        }
        let whole = self.0.entry(layers.upper.to_owned()).or_insert_with(|| {
            create(layers).ok().filter(|whole| hidden_tmpfs.keep(whole).is_ok())
        });
        match whole {
            Some(whole) => {
                mount::bind(mount::open_from(whole, &part.under(".".as_ref()))?, WRITABLE)
            }
            // As when the host has mounted something elsewhere beneath `lower`.
            None => {
                let work = own_directory(layers, part, "work")?;
                create(Layers { lower: &part.under(layers.lower), upper: &upper, work: &work })
            }
        }
    }
}

/// A directory for this part alone, beside what the kernel keeps in `work`.
pub fn own_directory(layers: Layers<'_>, part: &RelPath, purpose: &str) -> io::Result<PathBuf> {
    let path = layers.work.join(format!("{purpose}-{:.12}", Digest::of(part.as_bytes())));
    fs::create_dir_all(&path)?;
    Ok(path)
}

fn create(Layers { lower, upper, work }: Layers<'_>) -> io::Result<OwnedFd> {
    // Without `volatile`, each unmount syncs the whole disk. With it, the kernel leaves this mark
    // against reuse; but a cache that was not synced is what package managers leave anyway.
    let mark = work.join("work/incompat/volatile");
    let _ = fs::remove_file(mark.join("dirty")).and_then(|()| fs::remove_dir(&mark));
    // By descriptor, which also spares us the escaping of `:` and `,`.
    let [lower, upper, work] = [lower, upper, work].map(mount::open_source);
    let layers = [lower?, upper?, work?];
    let [lower, upper, work] = layers.each_ref().map(sys::path_of);
    let options = [
        ("lowerdir", lower.as_str()),
        ("upperdir", &upper),
        ("workdir", &work),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    mount::create("overlay", &options, WRITABLE)
}
