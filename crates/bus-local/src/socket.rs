//! The socket as a file: who may reach it, and paths too long for a socket address.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags};
use sandkeep_types::{Error, IoContext, Result};
use tokio::net::{UnixListener, UnixStream};

/// `sun_path` has 108 bytes, the final NUL included.
const MAX_ADDRESS: usize = 107;
const STICKY: u32 = 0o1000;

/// A path to the socket that fits in a socket address, for as long as this value lives.
struct Address {
    path: PathBuf,
    _directory: Option<OwnedFd>,
}

impl Address {
    fn of(socket: &Path) -> io::Result<Self> {
        match socket.file_name() {
            Some(name) if socket.as_os_str().len() > MAX_ADDRESS => {
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                let directory = rustix::fs::open(directory_of(socket), flags, Mode::empty())?;
                let path =
                    Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
                Ok(Self { path, _directory: Some(directory) })
            }
            _ => Ok(Self { path: socket.to_owned(), _directory: None }),
        }
    }
}

/// A socket's file, which is removed on drop unless another has taken its place.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path).is_ok_and(|identity| identity == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub(crate) async fn connect(socket: &Path) -> io::Result<UnixStream> {
    let address = Address::of(socket)?;
    UnixStream::connect(&address.path).await
}

pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
}

pub(crate) fn listen(socket: &Path) -> Result<(UnixListener, SocketFile)> {
    let action = || format!("listen on {}", socket.display());
    let path = std::path::absolute(socket).cannot(action)?;
    make_private(directory_of(&path))?;
    let address = Address::of(&path).cannot(action)?;
    if fs::symlink_metadata(&path).is_ok_and(|file| file.file_type().is_socket()) {
        if std::os::unix::net::UnixStream::connect(&address.path).is_ok() {
            return Err(Error::conflict(format!("cannot {}: it is in use", action()))
                .hint("stop the other Sandkeep daemon that listens there"));
        }
        fs::remove_file(&path).cannot(action)?;
    }
    let listener = UnixListener::bind(&address.path).cannot(action)?;
    Ok((listener, SocketFile { identity: identity(&path).cannot(action)?, path }))
}

fn make_private(directory: &Path) -> Result<()> {
    let action = || format!("make the private directory {}", directory.display());
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory).cannot(action)?;
    let found = fs::metadata(directory).cannot(action)?;
    // A sticky directory, such as /tmp, is meant to be shared even when it is ours.
    if found.uid() != rustix::process::geteuid().as_raw() || found.mode() & STICKY != 0 {
        return Err(Error::refused(format!(
            "{} is shared or belongs to another user, so the daemon's socket cannot be there",
            directory.display()
        ))
        .hint("give Sandkeep a directory of its own"));
    }
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700)).cannot(action)
}

fn directory_of(socket: &Path) -> &Path {
    socket.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}
