//! The process that supervises a run which another front end has started.

use std::cell::RefCell;
use std::io::Read;
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, getpid, kill_process};
use sandkeep_console::Console;
use sandkeep_journal::write_frame;
use sandkeep_operations::launch::{self, Progress, Request};
use sandkeep_supervisor::{RunObserver, Supervisor};
use sandkeep_types::{Error, IoContext, Result};

use super::block_on;
use super::run::OWN_FAILURE;
use super::summary::{self, Stderr};
use crate::Global;
use crate::context::Context;
use crate::output::{explain, say};

/// Whoever has started a detached run, until its command has started.
struct Caller(RefCell<Option<UnixStream>>);

impl Caller {
    /// Returns whether they are still there.
    fn tell(&self, progress: &Progress) -> bool {
        self.0.borrow_mut().as_mut().is_some_and(|line| write_frame(line, progress).is_ok())
    }
}

impl RunObserver for Caller {
    fn note(&self, text: &str) {
        if !self.tell(&Progress::Note(text.into())) {
            say(text);
        }
    }

    fn starting(&self) {
        self.tell(&Progress::Started);
        self.0.take();
    }
}

pub fn execute(socket: &str) -> Result<u8> {
    sandkeep_confine::close_inherited_descriptors();
    let (request, mut line) = launch::receive(socket)?;
    let Some(detached) = &request.detached else {
        let supervisor = Supervisor::fork();
        let end_with_the_caller = move || {
            let _ = line.read(&mut [0]);
            let _ = kill_process(getpid(), Signal::KILL);
        };
        std::thread::Builder::new().spawn(end_with_the_caller).cannot(|| "start a thread")?;
        return supervise(supervisor, &request, &Stderr);
    };
    let caller = Caller(RefCell::new(Some(line)));
    let fail = |error: &Error| _ = caller.tell(&Progress::Failed(error.clone()));
    let console = Console::take_over(&detached.output, detached.terminal).inspect_err(fail)?;
    let supervisor = Supervisor::fork().with_console(console.clone());
    let status = console.start().and_then(|()| supervise(supervisor, &request, &caller));
    let status = status.inspect_err(fail).inspect_err(explain).unwrap_or(OWN_FAILURE);
    console.flush();
    Ok(status)
}

fn supervise(supervisor: Supervisor, request: &Request, observer: &dyn RunObserver) -> Result<u8> {
    block_on(async {
        let name = request.is_named.then(|| request.job.sandbox.name.clone());
        let context = Context::connect(Global { name, node: None, json: false }).await?;
        let report = supervisor.run(&context.client, &request.job, observer).await?;
        summary::tell(&context, &request.job, request.purpose, &report)?;
        Ok(report.end.exit_code())
    })
}
