//! The seccomp filter: closes what no namespace covers, and what a nested user namespace reopens.
//!
//! It is assembled here because seccompiler 0.5 has no action for user notification, allows one
//! action for all the rules of a filter, and cannot test a range of call numbers, as x32 needs. The
//! libseccomp 0.4 crate does not bring its C library, so every build would need that installed, and
//! the static binary would need it as an archive.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::{c_long, seccomp_data, sock_filter};

use super::broker::call::{ALWAYS_TRAPPED, OLDER_FORMS};
use crate::sys;

#[cfg(target_arch = "x86_64")]
const ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCH: u32 = 0xc000_00b7;
/// x32 calls come with the native architecture and this bit in their number.
const X32: u32 = 0x4000_0000;

// Too new for `libc` on some targets. From 424 on, every architecture has the same numbers.
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_OPEN_TREE_ATTR: c_long = 467;
#[cfg(target_arch = "x86_64")]
const SYS_KEXEC_FILE_LOAD: c_long = 320;
#[cfg(target_arch = "aarch64")]
const SYS_KEXEC_FILE_LOAD: c_long = 294;

const DENIED: &[c_long] = &[
    // The guards are mounts.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    SYS_OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_setns,
    // Opens a file with no path, and so past every mount.
    libc::SYS_open_by_handle_at,
    // The user's keyrings are shared with the host.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // Wide doors into the kernel that everyday tools do without.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    // The machine's, not the sandbox's.
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    SYS_KEXEC_FILE_LOAD,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_syslog,
];

/// These hide their arguments from the filter. Programs fall back when they seem not to exist.
const ABSENT: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

/// With a write broker, these would get past it, or hide their arguments from the filter.
const ABSENT_WITH_BROKER: &[c_long] = &[libc::SYS_openat2, SYS_SETXATTRAT, SYS_REMOVEXATTRAT];

/// A network namespace confines these. It does not confine vsock, for one.
const FAMILIES: [i32; 3] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6];
/// Enough to list interfaces, sockets and devices; not netfilter, audit and the rest.
const NETLINK_PROTOCOLS: [i32; 3] =
    [libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG, libc::NETLINK_KOBJECT_UEVENT];

type Program = Vec<sock_filter>;

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn load(offset: usize) -> Program {
    vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0, 0)]
}

/// The low half, which is all that the kernel reads of the arguments that we test.
fn argument(index: usize) -> Program {
    load(offset_of!(seccomp_data, args) + 8 * index)
}

fn verdict(action: u32) -> Program {
    vec![instruction(libc::BPF_RET | libc::BPF_K, action, 0, 0)]
}

fn fail(errno: i32) -> Program {
    verdict(libc::SECCOMP_RET_ERRNO | errno.cast_unsigned())
}

/// Runs `then` if the loaded word passes `test` against any of the values.
fn when(test: u32, values: impl IntoIterator<Item = u32>, then: Program) -> Program {
    let values: Vec<_> = values.into_iter().collect();
    let jumps = values.iter().enumerate().map(|(index, value)| {
        let later = (values.len() - index - 1) as u8;
        let otherwise = if later == 0 { then.len() as u8 } else { 0 };
        instruction(libc::BPF_JMP | test | libc::BPF_K, *value, later, otherwise)
    });
    jumps.collect::<Vec<_>>().into_iter().chain(then).collect()
}

fn on_calls(calls: &[c_long], then: Program) -> Program {
    when(libc::BPF_JEQ, calls.iter().map(|call| *call as u32), then)
}

fn program() -> Program {
    let allow = || verdict(libc::SECCOMP_RET_ALLOW);
    let kill = || verdict(libc::SECCOMP_RET_KILL_PROCESS);
    let one_of = |values: &[i32], then| when(libc::BPF_JEQ, values.iter().map(|v| *v as u32), then);

    // Both type into a terminal.
    let typing = [libc::TIOCSTI as i32, libc::TIOCLINUX as i32];
    let ioctl = [argument(1), one_of(&typing, fail(libc::EPERM)), allow()];
    // A copy of the mount namespace would miss the guards that are put back later.
    let new_mounts = when(libc::BPF_JSET, [libc::CLONE_NEWNS as u32], fail(libc::EPERM));
    let clone = [argument(0), new_mounts, allow()];
    let netlink = [argument(2), one_of(&NETLINK_PROTOCOLS, allow()), fail(libc::EPROTONOSUPPORT)];
    let socket = [
        argument(0),
        one_of(&FAMILIES, allow()),
        one_of(&[libc::AF_NETLINK], netlink.concat()),
        fail(libc::EAFNOSUPPORT),
    ];
    let native = [
        load(offset_of!(seccomp_data, nr)),
        on_calls(&[libc::SYS_ioctl], ioctl.concat()),
        on_calls(&[libc::SYS_clone, libc::SYS_unshare], clone.concat()),
        on_calls(&[libc::SYS_socket, libc::SYS_socketpair], socket.concat()),
        on_calls(ABSENT, fail(libc::ENOSYS)),
        on_calls(DENIED, fail(libc::EPERM)),
        // Not fatal, since tracers cancel a call by setting its number to -1.
        when(libc::BPF_JGE, [X32], fail(libc::ENOSYS)),
        allow(),
    ];
    // Another ABI numbers its calls differently, and would walk past all of the above.
    let arch = load(offset_of!(seccomp_data, arch));
    [arch, when(libc::BPF_JEQ, [ARCH], native.concat()), kill()].concat()
}

/// Calls through another ABI are left to the main filter, which is fatal to them.
fn program_for_writes(kernel_restarts: bool) -> Program {
    let allow = || verdict(libc::SECCOMP_RET_ALLOW);
    let trap = || verdict(libc::SECCOMP_RET_USER_NOTIF);
    let any_of = |bits: i32, then| when(libc::BPF_JSET, [bits.cast_unsigned()], then);
    let open = |flags: usize| {
        let writing = libc::O_WRONLY | libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC;
        [argument(flags), any_of(libc::O_PATH, allow()), any_of(writing, trap()), allow()].concat()
    };
    // With no path it sets the times of an open file, as archivers do for each that they write.
    let high_half = load(offset_of!(seccomp_data, args) + 12);
    let times = [argument(1), any_of(-1, trap()), high_half, any_of(-1, trap()), allow()];
    let new_handler = [argument(1), any_of(-1, trap()), allow()].concat();
    let signals = [argument(0), when(libc::BPF_JEQ, [libc::SIGCHLD as u32], new_handler), allow()];
    [
        load(offset_of!(seccomp_data, nr)),
        on_calls(&[libc::SYS_openat], open(2)),
        #[cfg(target_arch = "x86_64")]
        on_calls(&[libc::SYS_open], open(1)),
        on_calls(&[libc::SYS_utimensat], times.concat()),
        on_calls(&[ALWAYS_TRAPPED, OLDER_FORMS].concat(), trap()),
        on_calls(
            &[libc::SYS_rt_sigaction],
            if kernel_restarts { allow() } else { signals.concat() },
        ),
        on_calls(ABSENT_WITH_BROKER, fail(libc::ENOSYS)),
        // The broker would not be bound by a program's own rules. This is how the kernel says that
        // Landlock is turned off, so the program does not rely on it.
        on_calls(&[libc::SYS_landlock_create_ruleset], fail(libc::EOPNOTSUPP)),
        allow(),
    ]
    .concat()
}

pub fn enforce() -> io::Result<()> {
    install(&mut program(), 0).map(drop)
}

/// Makes one more call fail with `errno`.
pub fn refuse(call: c_long, errno: i32) -> io::Result<()> {
    rustix::thread::set_no_new_privs(true)?;
    let (refusal, allow) = (on_calls(&[call], fail(errno)), verdict(libc::SECCOMP_RET_ALLOW));
    install(&mut [load(offset_of!(seccomp_data, nr)), refusal, allow].concat(), 0).map(drop)
}

/// Once the listener has taken a call, only a fatal signal interrupts it.
const LISTENING: libc::c_ulong =
    libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;

/// From Linux 7.4: a call that a signal interrupts before it is taken is always made again.
const RESTART_BEFORE_RECV: libc::c_ulong = 1 << 6;

pub fn has_killable_waits() -> bool {
    knows(LISTENING)
}

fn knows(flags: libc::c_ulong) -> bool {
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel checks the flags, and then refuses the null pointer.
    let tried = sys::check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, 0usize) });
    tried.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

pub struct Filter {
    program: Program,
    flags: libc::c_ulong,
}

impl Filter {
    pub fn for_writes() -> Self {
        let restarts = knows(LISTENING | RESTART_BEFORE_RECV);
        let flags = if restarts { LISTENING | RESTART_BEFORE_RECV } else { LISTENING };
        Self { program: program_for_writes(restarts), flags }
    }

    /// From here on, a trapped call waits for an answer on the descriptor. Does not allocate.
    pub fn listen(&mut self) -> io::Result<OwnedFd> {
        let listener = install(&mut self.program, self.flags)?;
        // SAFETY: with these flags the result is a new descriptor, so nothing else owns it.
        Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) })
    }
}

fn install(program: &mut Program, flags: libc::c_ulong) -> io::Result<i64> {
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the filter and the instructions that it counts outlive the call, which copies them.
    sys::check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const filter) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(arch: u32, call: c_long, arguments: [i32; 3]) -> u32 {
        run(program(), arch, call, arguments)
    }

    fn run(program: Program, arch: u32, call: c_long, arguments: [i32; 3]) -> u32 {
        let mut data = [0; 16];
        (data[0], data[1]) = (call as u32, arch);
        [data[4], data[6], data[8]] = arguments.map(i32::cast_unsigned);
        let (mut at, mut word) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            let passes = match (u32::from(code) & 0x07, u32::from(code) & 0xf0) {
                (libc::BPF_RET, _) => return k,
                (libc::BPF_LD, _) => {
                    word = data[k as usize / 4];
                    true
                }
                (_, libc::BPF_JEQ) => word == k,
                (_, libc::BPF_JGE) => word >= k,
                _ => word & k != 0,
            };
            at += 1 + usize::from(if passes { jt } else { jf });
        }
    }

    #[test]
    fn every_jump_fits_its_eight_bits() {
        assert!(program().len() < 256 && program_for_writes(false).len() < 256);
    }

    #[test]
    fn only_what_may_write_is_trapped() {
        for (call, arguments, is_trapped) in [
            (libc::SYS_write, [0; 3], false),
            (libc::SYS_openat, [0, 1, libc::O_RDONLY | libc::O_DIRECTORY], false),
            (libc::SYS_openat, [0, 1, libc::O_PATH | libc::O_RDWR], false),
            (libc::SYS_openat, [0, 1, libc::O_WRONLY], true),
            (libc::SYS_openat, [0, 1, libc::O_RDONLY | libc::O_TRUNC], true),
            (libc::SYS_openat, [0, 1, libc::O_RDONLY | libc::O_CREAT], true),
            (libc::SYS_utimensat, [3, 0, 0], false),
            (libc::SYS_utimensat, [3, 1, 0], true),
            (libc::SYS_fchmod, [0; 3], true),
            (libc::SYS_rt_sigaction, [libc::SIGCHLD, 1, 0], true),
            (libc::SYS_rt_sigaction, [libc::SIGCHLD, 0, 1], false),
            (libc::SYS_rt_sigaction, [libc::SIGINT, 1, 0], false),
        ] {
            let action = run(program_for_writes(false), ARCH, call, arguments);
            assert_eq!(action == libc::SECCOMP_RET_USER_NOTIF, is_trapped, "{call} {arguments:?}");
        }
    }

    #[test]
    fn calls_are_judged_by_number_and_by_argument() {
        let nested = libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWNET;
        let mut cases = vec![
            (libc::SYS_read, [0; 3], 0),
            (libc::SYS_ptrace, [0; 3], 0),
            (libc::SYS_ioctl, [0, libc::TCGETS as i32, 0], 0),
            (libc::SYS_ioctl, [0, libc::TIOCSTI as i32, 0], libc::EPERM),
            (libc::SYS_ioctl, [0, libc::TIOCLINUX as i32, 0], libc::EPERM),
            (libc::SYS_clone, [nested, 0, 0], 0),
            (libc::SYS_clone, [nested | libc::CLONE_NEWNS, 0, 0], libc::EPERM),
            (libc::SYS_unshare, [libc::CLONE_NEWNS, 0, 0], libc::EPERM),
            (libc::SYS_socket, [libc::AF_INET6, 0, 0], 0),
            (libc::SYS_socket, [libc::AF_VSOCK, 0, 0], libc::EAFNOSUPPORT),
            (libc::SYS_socketpair, [libc::AF_TIPC, 0, 0], libc::EAFNOSUPPORT),
            (libc::SYS_socket, [libc::AF_NETLINK, 0, libc::NETLINK_ROUTE], 0),
            (
                libc::SYS_socket,
                [libc::AF_NETLINK, 0, libc::NETLINK_NETFILTER],
                libc::EPROTONOSUPPORT,
            ),
            (libc::SYS_mount | c_long::from(X32), [0; 3], libc::ENOSYS),
        ];
        cases.extend(DENIED.iter().map(|call| (*call, [0; 3], libc::EPERM)));
        cases.extend(ABSENT.iter().map(|call| (*call, [0; 3], libc::ENOSYS)));
        for (call, arguments, errno) in cases {
            let expected = if errno == 0 { libc::SECCOMP_RET_ALLOW } else { fail(errno)[0].k };
            assert_eq!(decide(ARCH, call, arguments), expected, "{call} {arguments:?}");
        }
    }

    #[test]
    fn a_call_through_another_abi_is_fatal() {
        const I386: u32 = 0x4000_0003;
        assert_eq!(decide(I386, libc::SYS_read, [0; 3]), libc::SECCOMP_RET_KILL_PROCESS);
    }
}
