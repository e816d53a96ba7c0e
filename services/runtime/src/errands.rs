//! Commands that this node runs for a client elsewhere, who feeds them and listens.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, kill_process};
use sandkeep_config::{FORWARDED, TRACE};
use sandkeep_protocol::node::{Feed, Listen, Output, Signal, Spawn};
use sandkeep_rpc::Link;
use sandkeep_types::{ErrandId, Error, IoContext, Result, some_of};
use serde_bytes::ByteBuf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::{Mutex, Notify, mpsc, watch};
use tokio::time::timeout;

use crate::Runtime;

const POLL: Duration = Duration::from_secs(1);
/// A client that is silent for this long is taken for dead. It outlasts a NATS election.
const LEASE: Duration = Duration::from_secs(20);
/// What has been written by the time that the command ends comes within this.
const LAST_BYTES: Duration = Duration::from_millis(200);
const PART: usize = 256 << 10;

#[derive(Default)]
pub struct Errands(parking_lot::Mutex<HashMap<ErrandId, Arc<Errand>>>);

struct Errand {
    /// With the number of the next part.
    input: Mutex<(u64, Option<ChildStdin>)>,
    output: Mutex<Outputs>,
    signals: mpsc::UnboundedSender<rustix::process::Signal>,
    heard: Notify,
}

struct Outputs {
    stdout: Option<ChildStdout>,
    stderr: Option<ChildStderr>,
    end: watch::Receiver<Option<u8>>,
    last: Option<(u64, Output)>,
}

impl Errands {
    fn get(&self, id: ErrandId) -> Result<Arc<Errand>> {
        self.0.lock().get(&id).cloned().ok_or_else(|| {
            Error::failed(
                "the node has ended the command: it lost touch with this one, or was restarted",
            )
            .hint("`sandkeep -n NAME log` shows how far it came")
        })
    }
}

impl Runtime {
    pub async fn spawn(self: Arc<Self>, link: Link, call: Spawn) -> Result<()> {
        let mut errands = self.errands.0.lock();
        if errands.contains_key(&call.errand) {
            return Ok(());
        }
        let beside = std::env::current_exe().map(|own| own.with_file_name("sandkeep"));
        let mut command =
            Command::new(beside.ok().filter(|path| path.is_file()).unwrap_or("sandkeep".into()));
        command.args(call.arguments.into_iter().map(|word| OsString::from_vec(word.into_vec())));
        command.current_dir(call.directories.iter().find(|one| one.is_dir()).ok_or_else(|| {
            Error::not_found(format!(
                "the node {} has no {}",
                link.node(),
                some_of(&call.directories)
            ))
            .hint("name a sandbox with `-n`, or start from a directory that it has")
        })?);
        command.envs(self.environment.variables()).env(FORWARDED, "1");
        command.envs(link.trace().map(|trace| (TRACE, trace.to_string())));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command
            .kill_on_drop(true)
            .process_group(0)
            .spawn()
            .cannot(|| format!("start `sandkeep` on the node {}", link.node()))?;

        let ((ended, end), (signals, signalled)) =
            (watch::channel(None), mpsc::unbounded_channel());
        let outputs =
            Outputs { stdout: child.stdout.take(), stderr: child.stderr.take(), end, last: None };
        let (input, output) = (Mutex::new((0, child.stdin.take())), Mutex::new(outputs));
        let errand = Arc::new(Errand { input, output, signals, heard: Notify::new() });
        errands.insert(call.errand, Arc::clone(&errand));
        let runtime = Arc::clone(&self);
        tokio::spawn(async move {
            let lease = async { while timeout(LEASE, errand.heard.notified()).await.is_ok() {} };
            tokio::select! {
                () = lease => {}
                () = tend(child, signalled, ended) => {}
            }
            runtime.errands.0.lock().remove(&call.errand);
        });
        Ok(())
    }

    pub async fn feed(self: Arc<Self>, _: Link, call: Feed) -> Result<()> {
        let errand = self.errands.get(call.errand)?;
        let (next, stdin) = &mut *errand.input.lock().await;
        if call.part == *next
            && let Some(pipe) = stdin
        {
            *next += 1;
            if call.bytes.is_empty() || pipe.write_all(&call.bytes).await.is_err() {
                *stdin = None;
            }
        }
        stdin.as_ref().map(drop).ok_or_else(|| Error::refused("the command's input is closed"))
    }

    pub async fn listen(self: Arc<Self>, _: Link, call: Listen) -> Result<Output> {
        let errand = self.errands.get(call.errand)?;
        errand.heard.notify_one();
        let mut outputs = errand.output.lock().await;
        if let Some((_, output)) = outputs.last.as_ref().filter(|(part, _)| *part == call.part) {
            return Ok(output.clone());
        }
        let output = outputs.next().await;
        outputs.last = Some((call.part, output.clone()));
        Ok(output)
    }

    pub async fn signal(self: Arc<Self>, _: Link, call: Signal) -> Result<()> {
        let errand = self.errands.get(call.errand)?;
        errand.heard.notify_one();
        if let Some(signal) = rustix::process::Signal::from_named_raw(call.signal) {
            let _ = errand.signals.send(signal);
        }
        Ok(())
    }
}

/// Goes on after the command's end, while its last output is fetched.
async fn tend(
    mut child: Child,
    mut signals: mpsc::UnboundedReceiver<rustix::process::Signal>,
    ended: watch::Sender<Option<u8>>,
) {
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.ok(),
            Some(signal) = signals.recv() => {
                let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
                let _ = pid.map(|pid| kill_process(pid, signal));
            }
        }
    };
    let code = status.and_then(|end| end.code().or(end.signal().map(|signal| 128 + signal)));
    ended.send_replace(Some(code.unwrap_or(125) as u8));
    std::future::pending().await
}

impl Outputs {
    async fn next(&mut self) -> Output {
        let (mut output, end) = (
            Output { stdout: ByteBuf::new(), stderr: ByteBuf::new(), exit_code: None },
            *self.end.borrow(),
        );
        let is_open = self.stdout.is_some() || self.stderr.is_some();
        let wait = if end.is_none() {
            POLL
        } else if is_open {
            LAST_BYTES
        } else {
            Duration::ZERO
        };
        tokio::select! {
            bytes = read(&mut self.stdout) => output.stdout = bytes,
            bytes = read(&mut self.stderr) => output.stderr = bytes,
            _ = self.end.changed(), if end.is_none() => {}
            () = tokio::time::sleep(wait) => output.exit_code = end,
        }
        output
    }
}

/// Gives nothing once, at the end of the stream, and from then on waits for ever.
async fn read(stream: &mut Option<impl AsyncRead + Unpin>) -> ByteBuf {
    let Some(pipe) = stream else { return std::future::pending().await };
    let mut bytes = Vec::with_capacity(PART);
    if !matches!(pipe.read_buf(&mut bytes).await, Ok(1..)) {
        *stream = None;
    }
    bytes.into()
}
