//! Answers runtime and the supervisor on the broker's socket.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};

use sandkeep_journal::{BrokerRequest, Reply, read_frame, write_frame};

use super::{Broker, lock};
use crate::recording::FileTime;

impl Broker {
    /// Call it when `socket` is readable.
    pub fn accept(&'static self, socket: &UnixListener) {
        let Ok((stream, _)) = socket.accept() else { return };
        let Ok(spare) = stream.try_clone() else { return };
        // With no answer, runtime would take the run for ended.
        if super::spawn(move || drop(self.answer(stream))).is_err() {
            let _ = self.answer(spare);
        }
    }

    fn answer(&self, mut stream: UnixStream) -> io::Result<()> {
        let reply = match read_frame(&mut stream)? {
            Some(BrokerRequest::Freeze { checkpoint }) => return self.freeze(stream, checkpoint),
            Some(BrokerRequest::Begin { call, command, paths }) => {
                lock(&self.tool_calls).begin(call, command.as_bytes(), paths);
                Reply::Done
            }
            Some(BrokerRequest::End { call }) => {
                lock(&self.tool_calls).end(call);
                Reply::Done
            }
            Some(BrokerRequest::Busy) => Reply::Busy(lock(&self.tool_calls).busy()),
            Some(BrokerRequest::Commit) | None => return Ok(()),
        };
        write_frame(&mut stream, &reply)
    }

    fn freeze(&self, mut stream: UnixStream, checkpoint: bool) -> io::Result<()> {
        let mut workspace = self.workspace();
        let since = FileTime::now();
        let reply = match workspace.freeze() {
            Ok(length) => Reply::Frozen(length),
            Err(error) => return write_frame(&mut stream, &Reply::Failed(error.raw_os_error())),
        };
        write_frame(&mut stream, &reply)?;
        let is_committed = matches!(read_frame(&mut stream), Ok(Some(BrokerRequest::Commit)));
        if checkpoint {
            workspace.journal.pass_checkpoint(is_committed.then_some(since));
        }
        Ok(())
    }
}
