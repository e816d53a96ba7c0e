//! The messages between the supervisor and the sandbox's pid 1, and the socket that carries them.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use sandkeep_types::{Error, HostPath, IoContext, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::container_init::Entry;
use crate::recording::{BrokerRules, Recording};
use crate::{ConfinementPlan, MountGuard, Outcome};

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Carries each standard stream that is not a terminal, then the write broker's two sockets and the
    /// cgroup, where there are those.
    Prepare {
        plan: Box<ConfinementPlan>,
        is_terminal: [bool; 3],
        recording: Option<Recording>,
    },
    /// In a container. The answer carries our end of each pipe, then of the terminal.
    Enter {
        entry: Box<Entry>,
        streams: [Stream; 3],
    },
    /// `foreground`: the supervisor is relaying the keyboard, so the command may read it.
    Start {
        foreground: bool,
    },
    Continue {
        foreground: bool,
    },
    Signal(i32),
    HangUp,
    /// Follows `Prepare`, whose plan's own guards do not count.
    Guard {
        guards: Vec<MountGuard>,
        protection: Box<BrokerRules>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stream {
    Terminal,
    Pipe,
    Null,
    /// The same as stdout.
    Stdout,
}

/// From pid 1.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// Carries the directory.
    Feed(HostPath),
    /// Carries the master side of the terminal, if one was asked for.
    Ready {
        notes: Vec<String>,
    },
    /// The command was stopped by this signal.
    Stopped(i32),
    /// Every other process in the sandbox is dead, as it is before `Failed`.
    Finished(Outcome),
    Failed(Error),
}

const MAX_FDS: usize = 6;
const MAX_MESSAGE: usize = 256 << 20;

pub(crate) struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(one, other)| (Self(one), Self(other)))
    }

    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = rmp_serde::to_vec(message).map_err(io::Error::other)?;
        let frame = [&body.len().to_ne_bytes(), &body[..]].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut rest = &frame[..];
        while !rest.is_empty() {
            let data = [IoSlice::new(rest)];
            let sent = retry_on_intr(|| sendmsg(self, &data, &mut control, SendFlags::NOSIGNAL))?;
            control.clear();
            rest = &rest[sent..];
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let mut length = [0; size_of::<usize>()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = retry_on_intr(|| {
            let data = &mut [IoSliceMut::new(&mut length)];
            recvmsg(self, data, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        (&self.0).read_exact(&mut length[got.bytes..])?;
        let length = Some(usize::from_ne_bytes(length)).filter(|length| *length <= MAX_MESSAGE);
        let mut body = vec![0; length.ok_or(io::ErrorKind::InvalidData)?];
        (&self.0).read_exact(&mut body)?;
        Ok((rmp_serde::from_slice(&body).map_err(io::Error::other)?, fds))
    }
}

/// The supervisor's end.
impl Channel {
    pub fn order(&self, order: &Order, fds: &[BorrowedFd<'_>]) -> Result<()> {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.send(order, fds) {
            // Pid 1 has left, and its last report says why.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(()),
            sent => sent.cannot(|| "reach the sandbox's first process"),
        }
    }

    pub fn report(&self) -> Result<(Report, Vec<OwnedFd>)> {
        match self.receive() {
            Ok((Report::Failed(error), _)) => Err(error),
            Ok(received) => Ok(received),
            Err(_) => Err(Error::failed("the sandbox's first process died, and the run with it")
                .hint(
                    "something killed it or its container; the kernel's log says if memory ran out",
                )),
        }
    }
}

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(stream)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
