//! Sets up the network namespace, and makes sockets in it for the supervisor.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with};

use crate::channel::Channel;
use crate::network::{Answer, Request, SocketKind};
use crate::sys;

/// The C library answers no query with `AI_ADDRCONFIG` while 127.0.0.1 is the only address.
const SECOND_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

pub fn raise_loopback() -> io::Result<()> {
    let socket = socket(SocketKind::Udp)?;
    let mut request = request_for("lo");
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    configure(&socket, libc::SIOCSIFFLAGS, &request)?;
    // This namespace's own setting. Nobody inside has the capability that low ports would take.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    // Without it, such a connection fails all the same.
    let _ = route_everything_to_loopback();
    add_second_address()
}

pub fn add_second_address() -> io::Result<()> {
    set_address(&socket(SocketKind::Udp)?, libc::SIOCSIFADDR, "lo:0", SECOND_ADDRESS)
}

fn request_for(interface: &str) -> libc::ifreq {
    // SAFETY: all zeros is a valid request.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *to = byte as libc::c_char;
    }
    request
}

fn configure(socket: &OwnedFd, command: libc::c_ulong, request: &libc::ifreq) -> io::Result<()> {
    // SAFETY: each command that we use reads one `ifreq`, which outlives the call.
    sys::check(unsafe { libc::ioctl(socket.as_raw_fd(), command as _, request) }).map(drop)
}

fn set_address(
    socket: &OwnedFd,
    command: libc::c_ulong,
    label: &str,
    address: Ipv4Addr,
) -> io::Result<()> {
    // A `sockaddr_in` has two bytes of port, then the address.
    let mut sa_data = [0; 14];
    sa_data[2..6].copy_from_slice(&address.octets().map(|byte| byte as libc::c_char));
    let mut request = request_for(label);
    request.ifr_ifru.ifru_addr = libc::sockaddr { sa_family: libc::AF_INET as _, sa_data };
    configure(socket, command, &request)
}

fn add_address(address: Ipv4Addr) -> io::Result<()> {
    let (socket, label) = (socket(SocketKind::Udp)?, format!("lo:{:x}", address.to_bits()));
    set_address(&socket, libc::SIOCSIFADDR, &label, address)?;
    // On loopback, the whole subnet of an address would be local.
    set_address(&socket, libc::SIOCSIFNETMASK, &label, Ipv4Addr::BROADCAST)
}

fn socket(kind: SocketKind) -> io::Result<OwnedFd> {
    let (family, kind) = match kind {
        SocketKind::Tcp => (AddressFamily::INET, SocketType::STREAM),
        SocketKind::Tcp6 => (AddressFamily::INET6, SocketType::STREAM),
        SocketKind::Udp => (AddressFamily::INET, SocketType::DGRAM),
        SocketKind::Refusals => return refusals(AddressFamily::INET, 20),
        SocketKind::Refusals6 => return refusals(AddressFamily::INET6, 0),
    };
    Ok(socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// The kernel refuses a connection with a reset whose sequence number is 0. `header` is where TCP starts.
fn refusals(family: AddressFamily, header: u32) -> io::Result<OwnedFd> {
    const RESET: u32 = 0x04;
    let socket = socket_with(
        family,
        SocketType::RAW,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        Some(ipproto::TCP),
    )?;
    let step = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, header + 13, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JSET, RESET, 0, 3),
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, header + 4, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 0, 0, 1),
        step(libc::BPF_RET, header + 2, 0, 0),
        step(libc::BPF_RET, 0, 0, 0),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (fd, size) = (socket.as_raw_fd(), size_of_val(&filter) as u32);
    // SAFETY: the filter and its steps outlive the call, which copies them, and `size` is the filter's.
    sys::check(unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_ATTACH_FILTER,
            (&raw const filter).cast(),
            size,
        )
    })?;
    Ok(socket)
}

/// Makes every address the sandbox's own. A connection to one is then refused by a packet, which the supervisor
/// can see, where it would otherwise fail for want of a route.
fn route_everything_to_loopback() -> io::Result<()> {
    const LOOPBACK_INDEX: u32 = 1;
    let attribute =
        |kind: u16, value: [u8; 4]| [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat();
    let request = |family: i32, source: &[u8]| {
        // A `rtmsg`, for a prefix of length 0.
        let route = [
            family as u8,
            0,
            0,
            0,
            libc::RT_TABLE_LOCAL,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
            0,
            0,
            0,
            0,
        ];
        let body =
            [&route[..], &attribute(libc::RTA_OIF, LOOPBACK_INDEX.to_ne_bytes()), source].concat();
        let (length, flags) =
            (16 + body.len() as u32, (libc::NLM_F_REQUEST | libc::NLM_F_CREATE) as u16);
        [
            &length.to_ne_bytes()[..],
            &libc::RTM_NEWROUTE.to_ne_bytes(),
            &flags.to_ne_bytes(),
            &[0; 8],
            &body,
        ]
        .concat()
    };
    let both = [
        request(libc::AF_INET, &attribute(libc::RTA_PREFSRC, Ipv4Addr::LOCALHOST.octets())),
        request(libc::AF_INET6, &[]),
    ];
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    Ok(rustix::io::write(socket, &both.concat()).map(drop)?)
}

/// Pid 1's end of [`crate::Network`].
pub struct SocketServer {
    /// `None` once the supervisor has dropped its end.
    channel: Option<Channel>,
    /// Requests wait until this is known.
    processes: Option<OwnedFd>,
}

impl SocketServer {
    pub fn new(channel: Channel) -> Self {
        Self { channel: Some(channel), processes: None }
    }

    pub fn open(&mut self, processes: OwnedFd) {
        self.processes = Some(processes);
    }

    /// Readable when [`Self::answer`] has work.
    pub fn requests(&self) -> Option<BorrowedFd<'_>> {
        self.processes.as_ref().and(self.channel.as_ref()).map(AsFd::as_fd)
    }

    pub fn answer(&mut self) {
        if self.try_answer().is_err()
            && let Some(channel) = self.channel.take()
        {
            // To close it would not do: until its start, the command's process has a copy.
            let _ = rustix::net::shutdown(channel, rustix::net::Shutdown::Both);
        }
    }

    fn try_answer(&self) -> io::Result<()> {
        let (Some(channel), Some(processes)) = (&self.channel, &self.processes) else {
            return Ok(());
        };
        let made = match channel.receive()?.0 {
            Request::Socket(kind) => socket(kind).map(Some),
            Request::Processes => processes.try_clone().map(Some),
            Request::Address(address) => add_address(address).map(|()| None),
        };
        match made {
            Ok(fd) => channel.send(&Answer::Ok(()), fd.as_ref().map(AsFd::as_fd).as_slice()),
            Err(error) => {
                channel.send(&Answer::Err(error.raw_os_error().unwrap_or(libc::EIO)), &[])
            }
        }
    }
}
