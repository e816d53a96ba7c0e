//! A container's volume to a tar file, with its owners, from inside a second container.
//!
//! Every process that could write to the volume is stopped meanwhile.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

pub use sandkeep_container::volumes::PACK_COMMAND as COMMAND;
use sandkeep_container::volumes::PLACE;
use sandkeep_types::{IoContext, Result};
use tar::{Builder, EntryType, Header};

/// The one attribute that Docker keeps in a volume's tar file too.
const CAPABILITY: &str = "security.capability";

pub fn pack(to: &Path) -> Result<()> {
    let write = || {
        std::env::set_current_dir("/")?;
        let mut tar = Builder::new(BufWriter::with_capacity(super::BUFFER, File::create(to)?));
        tar.follow_symlinks(false);
        tar.sparse(false);
        add_all(&mut tar, PLACE.trim_start_matches('/').into())?;
        tar.into_inner()?.flush()
    };
    write().cannot(|| "copy the volume")
}

fn add_all(tar: &mut Builder<impl Write>, top: PathBuf) -> io::Result<()> {
    let (mut pending, mut first_names) = (vec![top], HashMap::new());
    while let Some(path) = pending.pop() {
        let about = fs::symlink_metadata(&path)?;
        if about.is_dir() {
            let entries = fs::read_dir(&path)?.map(|entry| Ok(entry?.path()));
            let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
            // In one order, so that an unchanged volume gives the same file.
            entries.sort_by(|a, b| b.cmp(a));
            pending.extend(entries);
        } else if about.file_type().is_socket() {
            continue;
        } else if about.nlink() > 1 {
            let first = first_names.entry(about.ino()).or_insert_with(|| path.clone());
            if *first != path {
                let mut header = Header::new_gnu();
                header.set_metadata(&about);
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                tar.append_link(&mut header, path, first)?;
                continue;
            }
        }
        let mut value = [0; 64];
        if let Ok(length) = rustix::fs::lgetxattr(&path, CAPABILITY, &mut value) {
            let key = format!("SCHILY.xattr.{CAPABILITY}");
            tar.append_pax_extensions([(&*key, &value[..length])])?;
        }
        tar.append_path(&path)?;
    }
    Ok(())
}
