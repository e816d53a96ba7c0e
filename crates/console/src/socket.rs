//! Unix sockets in directories whose paths are too long for a socket's address.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use sandkeep_types::{IoContext, Result};
use tokio::net::{UnixListener, UnixStream};

/// The address is valid while the file is open.
fn short(directory: &Path, name: &str) -> io::Result<(File, String)> {
    let directory = File::open(directory)?;
    let address = format!("/proc/self/fd/{}/{name}", directory.as_raw_fd());
    Ok((directory, address))
}

/// It takes the place of an older socket.
pub fn listen_in(directory: &Path, name: &str) -> Result<UnixListener> {
    let _ = std::fs::remove_file(directory.join(name));
    let listener = short(directory, name).and_then(|(_open, address)| UnixListener::bind(address));
    listener.cannot(|| format!("listen in {}", directory.display()))
}

pub async fn connect_in(directory: &Path, name: &str) -> Result<UnixStream> {
    let connect = async {
        let (_open, address) = short(directory, name)?;
        UnixStream::connect(address).await
    };
    connect.await.cannot(|| "reach the sandbox")
}
