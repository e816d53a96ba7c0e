//! The thread that made a trapped call: its memory, its descriptors and what `/proc` says of it.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags, fcntl_getfl, openat, readlinkat};
use rustix::io::{Errno, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::CapabilitySet;

use super::lock;
use crate::process::{field, to_pid};

/// With the NUL that ends it.
const PATH_MAX: usize = libc::PATH_MAX as usize;
/// No architecture has smaller pages, so a read that stays within one is whole or fails.
const PAGE: u64 = 4096;

/// Few threads write at one time.
const MAX_STATUS_FILES: usize = 8;

/// The sandbox's `/proc`.
pub struct Processes {
    directory: OwnedFd,
    /// Those of the latest callers, since to open one takes as long as to read it. One that has outlived
    /// its thread cannot be read, whoever has that id now.
    status_files: Mutex<VecDeque<(u32, Arc<OwnedFd>)>>,
}

impl Processes {
    pub fn open() -> Result<Self> {
        let directory = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { directory, status_files: Mutex::default() })
    }
}

pub struct Caller<'a> {
    processes: &'a Processes,
    pub thread: u32,
    status: OnceCell<String>,
}

impl<'a> Caller<'a> {
    pub fn new(processes: &'a Processes, thread: u32) -> Self {
        Self { processes, thread, status: OnceCell::new() }
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<()> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: into.len() };
        // SAFETY: the kernel writes at most `into`. The remote address is never used here.
        match unsafe { libc::process_vm_readv(self.thread.cast_signed(), &local, 1, &remote, 1, 0) }
        {
            -1 => Err(super::last_error()),
            length if length.cast_unsigned() == into.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let local =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let remote = libc::iovec { iov_base: address as *mut libc::c_void, iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`. The remote address is never used here.
        match unsafe {
            libc::process_vm_writev(self.thread.cast_signed(), &local, 1, &remote, 1, 0)
        } {
            -1 => Err(super::last_error()),
            _ => Ok(()),
        }
    }

    /// The name of the file that it runs.
    pub fn program(&self) -> Result<Vec<u8>> {
        let path =
            readlinkat(&self.processes.directory, format!("{}/exe", self.thread), Vec::new())?;
        Ok(path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default().into())
    }

    /// A C string, without its NUL.
    pub fn text(&self, address: u64) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < PATH_MAX {
            let (known, at) = (text.len(), address.wrapping_add(text.len() as u64));
            // Most paths are short.
            let wanted = if known == 0 { 256 } else { PATH_MAX - known };
            text.resize(known + wanted.min((PAGE - at % PAGE) as usize), 0);
            self.read(at, &mut text[known..])?;
            if let Some(end) = text[known..].iter().position(|byte| *byte == 0) {
                text.truncate(known + end);
                return Ok(text);
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    fn open(&self, name: &str, flags: OFlags) -> Result<OwnedFd> {
        let path = format!("{}/{name}", self.thread);
        openat(&self.processes.directory, path, flags | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn root(&self) -> Result<OwnedFd> {
        self.open("root", OFlags::PATH)
    }

    /// What one of its descriptors, or `AT_FDCWD`, stands for.
    pub fn place_of(&self, fd: i32) -> Result<OwnedFd> {
        if fd == libc::AT_FDCWD {
            return self.open("cwd", OFlags::PATH);
        }
        match self.open(&format!("fd/{fd}"), OFlags::PATH) {
            Err(Errno::NOENT) => Err(Errno::BADF),
            // A process that cannot be dumped has its descriptors' directory closed.
            Err(Errno::ACCESS) => self.duplicate(fd),
            opened => opened,
        }
    }

    /// As [`Self::place_of`], for a call that needs the file to be really open.
    pub fn open_file(&self, fd: i32) -> Result<OwnedFd> {
        let place = if fd < 0 { Err(Errno::BADF) } else { self.place_of(fd) }?;
        match self.duplicate(fd).and_then(fcntl_getfl) {
            Ok(flags) if flags.contains(OFlags::PATH) => Err(Errno::BADF),
            _ => Ok(place),
        }
    }

    fn duplicate(&self, fd: i32) -> Result<OwnedFd> {
        let process = pidfd_open(to_pid(self.process()?).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        pidfd_getfd(process.as_fd(), fd, PidfdGetfdFlags::empty())
    }

    fn read_file(&self, name: &str) -> String {
        self.open(name, OFlags::RDONLY).and_then(|file| text_of(&file)).unwrap_or_default()
    }

    fn read_status(&self) -> String {
        let files = &self.processes.status_files;
        let kept = lock(files)
            .iter()
            .rfind(|(thread, _)| *thread == self.thread)
            .map(|(_, file)| Arc::clone(file));
        let open_anew = || {
            let file = Arc::new(self.open("status", OFlags::RDONLY)?);
            let mut all = lock(files);
            if all.len() == MAX_STATUS_FILES {
                all.pop_front();
            }
            all.push_back((self.thread, Arc::clone(&file)));
            drop(all);
            text_of(&file)
        };
        kept.ok_or(Errno::SRCH)
            .and_then(|file| text_of(&file))
            .or_else(|_| open_anew())
            .unwrap_or_default()
    }

    fn status(&self, key: &str, radix: u32) -> Result<u64> {
        number(self.status.get_or_init(|| self.read_status()), key, radix).ok_or(Errno::SRCH)
    }

    pub fn process(&self) -> Result<u32> {
        self.status("Tgid", 10).map(|id| id as u32)
    }

    pub fn umask(&self) -> Result<Mode> {
        self.status("Umask", 8).map(|mask| Mode::from_raw_mode(mask as u32))
    }

    /// Those that it has over the user's files, from a user namespace of its own.
    pub fn capabilities(&self) -> CapabilitySet {
        let held = CapabilitySet::from_bits_truncate(self.status("CapEff", 16).unwrap_or(0));
        // The sandbox has one user and one group, so any map names those.
        let is_mapped = || ["uid_map", "gid_map"].iter().all(|map| self.mapped_id(map).is_some());
        if !held.is_empty() && is_mapped() { held } else { CapabilitySet::empty() }
    }

    /// What the sandbox's one user or group is called in the caller's user namespace.
    pub fn mapped_id(&self, map: &str) -> Option<u32> {
        self.read_file(map).split_whitespace().next()?.parse().ok()
    }

    /// Whether a signal waits that would have interrupted a call of the kernel's own.
    pub fn is_signalled(&self) -> bool {
        let status = self.read_status();
        let [own, shared, blocked] =
            ["SigPnd", "ShdPnd", "SigBlk"].map(|key| number(&status, key, 16).unwrap_or(0));
        // A signal for the whole process goes to its first thread, if that takes it.
        let is_first = self.process() == Ok(self.thread);
        (own | if is_first { shared } else { 0 }) & !blocked != 0
    }

    /// Refuses a size past its limit for files, and signals it as the kernel does.
    pub fn check_file_size(&self, size: u64) -> Result<()> {
        let limits = self.read_file("limits");
        let limit = limits.lines().find_map(|line| line.strip_prefix("Max file size"));
        let limit = limit.and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        if limit.is_none_or(|limit| size <= limit) {
            return Ok(());
        }
        // SAFETY: takes no pointer.
        unsafe { libc::syscall(libc::SYS_tgkill, self.process()?, self.thread, libc::SIGXFSZ) };
        Err(Errno::FBIG)
    }
}

fn text_of(file: &OwnedFd) -> Result<String> {
    // Only a long list of groups makes one longer, and that is never needed whole.
    let mut text = Vec::with_capacity(4096);
    rustix::io::pread(file, rustix::buffer::spare_capacity(&mut text), 0)?;
    Ok(String::from_utf8(text)
        .unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned()))
}

fn number(status: &str, key: &str, radix: u32) -> Option<u64> {
    u64::from_str_radix(field(status, key)?, radix).ok()
}
