//! A child process that stays outside the user namespace of [`crate::gain_owner_access`].
//!
//! Within that namespace other users and groups have no ids, and the user's other processes are
//! closed. What needs either is asked of the helper. Where there is none, it is done in place.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, OnceLock, PoisonError};

use sandkeep_types::Attributes;
use serde::{Deserialize, Serialize};

use crate::channel::Channel;
use crate::open_files::{self, FileId, Writer};
use crate::signals::Blocked;
use crate::{attributes, sys};

static HELPER: OnceLock<Mutex<Channel>> = OnceLock::new();

/// The first two come with the file's descriptor.
#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    ReadAccess,
    WriteAccess(Attributes),
    FindWriters(Vec<FileId>),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Done {
    Read(Attributes),
    Written { has_group: bool },
    Found(Vec<Writer>),
}

/// Call it while there is one thread. The helper ends when this process does.
pub(crate) fn start() -> io::Result<()> {
    let (ours, theirs) = Channel::pair()?;
    let serve = || {
        sys::close_all_but(0, [theirs.as_fd()]);
        while let Ok((task, fds)) = theirs.receive() {
            let done = perform(&task, fds.first().map(AsFd::as_fd));
            let _ = theirs.send(&done.map_err(|cause| cause.raw_os_error()), &[]);
        }
        0
    };
    // They stay blocked in the helper, which a service needs until it has stopped.
    let blocked = Blocked::all();
    // SAFETY: there is one thread.
    let forked = unsafe { sys::fork_thread(serve) };
    blocked.restore();
    forked.map(|_| drop(HELPER.set(Mutex::new(ours))))
}

pub(crate) fn ask(task: &Task, file: Option<BorrowedFd<'_>>) -> io::Result<Done> {
    let Some(helper) = HELPER.get() else { return perform(task, file) };
    let helper = helper.lock().unwrap_or_else(PoisonError::into_inner);
    let answer = helper.send(task, file.as_slice()).and_then(|()| helper.receive());
    let gone =
        |_| io::Error::other("a helper process has ended; `sandkeep daemon stop` starts anew");
    let (done, _): (Result<Done, Option<i32>>, _) = answer.map_err(gone)?;
    done.map_err(|errno| io::Error::from_raw_os_error(errno.unwrap_or(libc::EIO)))
}

fn perform(task: &Task, file: Option<BorrowedFd<'_>>) -> io::Result<Done> {
    let file = file.ok_or(io::ErrorKind::InvalidInput);
    Ok(match task {
        Task::ReadAccess => Done::Read(attributes::read_access(file?)?),
        Task::WriteAccess(wanted) => {
            Done::Written { has_group: attributes::write_access(file?, wanted)? }
        }
        Task::FindWriters(files) => Done::Found(open_files::search(files)),
    })
}
