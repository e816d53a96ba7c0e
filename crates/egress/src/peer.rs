//! Finds the program behind a connection, in the sandbox's own `/proc`.

use std::ffi::OsString;
use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Dir, Mode, OFlags, openat, readlinkat};
use sandkeep_confine::Network;

const MAX_ANCESTORS: usize = 128;

/// The executable of the process that holds the client's end, then those of its ancestors. Where
/// several hold it, only what they all share counts.
pub fn programs(network: &Network, ends: (SocketAddr, SocketAddr)) -> Option<Vec<PathBuf>> {
    let proc = network.processes().ok()?;
    let proc = proc.as_fd();
    let inode = ["1/net/tcp", "1/net/tcp6"]
        .into_iter()
        .find_map(|table| inode_of(&read(proc, table)?, ends))?;
    let lineages = holders(proc, inode).map(|pid| lineage(proc, pid));
    let shared = lineages.reduce(|mut shared, other| {
        shared.retain(|program| other.contains(program));
        shared
    });
    shared.filter(|programs| !programs.is_empty())
}

fn holders(proc: BorrowedFd<'_>, inode: u64) -> impl Iterator<Item = u32> {
    let socket = format!("socket:[{inode}]");
    numbers(proc, ".").into_iter().filter(move |pid| {
        numbers(proc, &format!("{pid}/fd")).into_iter().any(|fd| {
            let link = readlinkat(proc, format!("{pid}/fd/{fd}"), Vec::new());
            link.is_ok_and(|link| link.as_bytes() == socket.as_bytes())
        })
    })
}

/// The command line of the process that has sent a datagram from `port`.
pub fn command_at(network: &Network, port: u16) -> Option<Vec<String>> {
    let proc = network.processes().ok()?;
    let table = read(proc.as_fd(), "1/net/udp")?;
    let (.., inode) = sockets(&table).find(|(own, ..)| own.port() == port)?;
    let pid = holders(proc.as_fd(), inode).next()?;
    Some(
        read(proc.as_fd(), &format!("{pid}/cmdline"))?
            .split_terminator('\0')
            .map(Into::into)
            .collect(),
    )
}

/// The ports at which a server listens on this machine's loopback, outside the sandbox.
pub fn local_servers() -> std::collections::HashSet<u16> {
    let table = String::from_iter(
        ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(std::fs::read_to_string),
    );
    let listeners = sockets(&table).filter(|(own, peer, _)| {
        peer.port() == 0 && (own.ip().is_loopback() || own.ip().is_unspecified())
    });
    listeners.map(|(own, ..)| own.port()).collect()
}

fn read(proc: BorrowedFd<'_>, path: &str) -> Option<String> {
    let file = openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut File::from(file), &mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn numbers(proc: BorrowedFd<'_>, directory: &str) -> Vec<u32> {
    let opened = openat(proc, directory, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let entries = opened.and_then(Dir::new).into_iter().flatten().map_while(Result::ok);
    entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect()
}

fn lineage(proc: BorrowedFd<'_>, pid: u32) -> Vec<PathBuf> {
    // A process chooses its own name, so the fields are counted from its end.
    let parent = |pid: &u32| {
        let stat = read(proc, &format!("{pid}/stat"))?;
        stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    // Pid 1 is Sandkeep.
    let pids = std::iter::successors(Some(pid), parent).take_while(|pid| *pid > 1);
    let executables =
        pids.take(MAX_ANCESTORS).map(|pid| readlinkat(proc, format!("{pid}/exe"), Vec::new()));
    executables
        .map_while(Result::ok)
        .map(|path| OsString::from_vec(path.into_bytes()).into())
        .collect()
}

fn inode_of(table: &str, ends: (SocketAddr, SocketAddr)) -> Option<u64> {
    sockets(table)
        .find(|(own, peer, inode)| (*own, *peer) == ends && *inode != 0)
        .map(|(.., inode)| inode)
}

/// The two addresses and the inode of each.
fn sockets(table: &str) -> impl Iterator<Item = (SocketAddr, SocketAddr, u64)> {
    table.lines().filter_map(|line| {
        let mut fields = line.split_whitespace().skip(1);
        Some((address(fields.next()?)?, address(fields.next()?)?, fields.nth(6)?.parse().ok()?))
    })
}

/// The kernel prints an address as words in the machine's byte order.
fn address(field: &str) -> Option<SocketAddr> {
    let (ip, port) = field.split_once(':')?;
    let mut bytes = Vec::new();
    for word in ip.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    let ip = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = ip.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
