//! A child process that cannot hang or outlive its test, and what it printed.

use std::fmt;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use sandkeep_testkit::wait_until;
use serde_json::Value;

/// Its stdin stays open until [`Process::finish`]. It is killed when dropped.
pub struct Process {
    what: String,
    child: Child,
    stdout: Capture,
    stderr: Capture,
}

/// How a process ended. A signal shows as in a shell.
#[must_use]
pub struct Ran {
    what: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

struct Capture(Arc<Mutex<Vec<u8>>>, JoinHandle<()>);

impl Capture {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self(bytes, reader)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }
}

impl Process {
    pub(crate) fn start(what: &str, mut command: Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn().expect(what);
        let stdout = Capture::of(child.stdout.take().unwrap());
        let stderr = Capture::of(child.stderr.take().unwrap());
        Self { what: what.to_owned(), child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Stdout and stderr so far.
    pub fn output(&self) -> String {
        self.stdout.text() + &self.stderr.text()
    }

    /// Blocks until it has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        wait_until(&format!("`{}` prints {text:?}", self.what), || {
            self.is_over() || self.output().contains(text)
        });
        assert!(self.output().contains(text), "`{}` ended early:\n{}", self.what, self.output());
    }

    /// Writes a line to its stdin.
    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").expect(&self.what);
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Closes its stdin, and waits until it has ended and nobody holds its output open.
    #[track_caller]
    pub fn finish(mut self) -> Ran {
        self.child.stdin = None;
        wait_until(&format!("`{}` ends", self.what), || self.is_over());
        let status = self.child.wait().unwrap();
        let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap();
        let (stdout, stderr) = (self.stdout.text(), self.stderr.text());
        Ran { what: self.what.clone(), code, stdout, stderr }
    }

    fn is_over(&mut self) -> bool {
        self.stdout.1.is_finished() && self.stderr.1.is_finished() && self.has_ended()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Until it is reaped its number, and so its group's, cannot be anybody else's.
        if !self.has_ended() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

/// A zombie whose threads have all gone is not running.
pub fn is_running(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

impl Ran {
    /// Its stdout without the last newline, if it succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        self.exits(0).stdout.trim_end_matches('\n').to_owned()
    }

    #[track_caller]
    pub fn exits(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected status {code} from {self}");
        self
    }

    /// On stdout or stderr.
    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        let said = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(said, "expected {text:?} from {self}");
        self
    }

    /// It failed with one message that names `cause`, and a cure.
    #[track_caller]
    pub fn refuses(&self, code: i32, cause: &str) -> &Self {
        assert!(self.stderr.matches("hint:").count() == 1, "expected one cure from {self}");
        self.exits(code).says(cause)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("expected JSON from {self}"))
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { what, code, stdout, stderr } = self;
        write!(f, "`{what}`\nstatus {code}\nstdout: {stdout:.3000}\nstderr: {stderr:.3000}")
    }
}
