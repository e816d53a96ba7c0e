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
    let socket = format!("socket:[{inode}]");
    let holds = |pid: &u32| {
        numbers(proc, &format!("{pid}/fd")).into_iter().any(|fd| {
            let link = readlinkat(proc, format!("{pid}/fd/{fd}"), Vec::new());
            link.is_ok_and(|link| link.as_bytes() == socket.as_bytes())
        })
    };
    let lineages = numbers(proc, ".").into_iter().filter(holds).map(|pid| lineage(proc, pid));
    let shared = lineages.reduce(|mut shared, other| {
        shared.retain(|program| other.contains(program));
        shared
    });
    shared.filter(|programs| !programs.is_empty())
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
    table.lines().find_map(|line| {
        let mut fields = line.split_whitespace().skip(1);
        let found = (address(fields.next()?)?, address(fields.next()?)?);
        let inode = fields.nth(6)?.parse().ok()?;
        (found == ends && inode != 0).then_some(inode)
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
