//! One run from start to end: the sandbox, the two checkpoints, and the command between them.
//!
//! It lives in the process that has the user's terminal. It must not know the command line, and
//! prints nothing.

mod copies;
mod view;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use sandkeep_client::Client;
use sandkeep_confine::{self as confine, End, Launcher, Limits, Outcome, Plan, ProcessId};
pub use sandkeep_hostview::{Grants, Uncovered, View, Why};
use sandkeep_protocol::runtime::{FinishRun, Finished, Sandbox, StartRun, Started};
use sandkeep_protocol::snapshot::Staged;
use sandkeep_protocol::{GuardKind, event};
use sandkeep_types::{Error, ErrorKind, HostPath, Result, printable};

use crate::copies::Copy;
pub use crate::view::describe;

/// How long a finished run waits for services that are restarting.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Job {
    pub sandbox: Sandbox,
    pub argv: Vec<OsString>,
    pub cwd: HostPath,
    pub grants: Grants,
    pub limits: Limits,
    pub service: bool,
}

/// The command has run.
pub struct Report {
    pub started: Started,
    pub end: End,
    /// After an error, runtime takes the closing checkpoint when it can.
    pub finished: Result<Finished>,
    /// Things that the user should hear.
    pub notes: Vec<String>,
}

pub struct Supervisor(Launcher);

impl Supervisor {
    /// Call it with one thread, which must live as long as the run.
    pub fn fork() -> Result<Self> {
        Launcher::fork().map(Self)
    }

    /// It blocks its thread while the command runs. `starting` is called just before that.
    pub async fn run(self, client: &Client, job: Job, starting: impl FnOnce()) -> Result<Report> {
        let (mut view, policy_digest) = view::build(client, &job).await?;
        let start = StartRun {
            sandbox: job.sandbox.id,
            command: job.argv.iter().take(500).map(shortened).collect(),
            cwd: job.cwd.clone(),
            service: job.service,
            policy_digest,
            keep_absent: view.keep_absent.clone(),
            grants: on_record(&job),
            supervisor: ProcessId::current()?,
            init: self.0.init()?,
        };
        let started = client.call(start).await?;
        let guards = started.guards.iter().map(|guard| {
            let kind = match guard.kind {
                GuardKind::Copy => confine::GuardKind::Scratch,
                GuardKind::Writable => confine::GuardKind::Writable,
                GuardKind::ReadOnly => confine::GuardKind::ReadOnly,
            };
            HostPath::new(guard.path.under(&job.sandbox.workspace))
                .map(|path| confine::Guard { path, kind })
        });
        view.plan.guards.extend(guards.collect::<Result<Vec<_>>>()?);

        let mut notes = Vec::new();
        let ran = self.confine(view.plan.clone(), &job, &started, &mut notes, starting);
        let (outcome, staged) = match ran {
            Ok((outcome, staged)) => (Ok(outcome), staged),
            Err(error) => (Err(error), Vec::new()),
        };
        let finish = FinishRun {
            sandbox: job.sandbox.id,
            run: started.run,
            end: outcome.as_ref().ok().map(|outcome| outcome.end.clone()),
            full_scan: outcome.as_ref().map_or(true, |outcome| outcome.made_links),
            staged,
        };
        let finished = finish_patiently(client, finish).await;
        let outcome = outcome?;
        notes.extend(outcome.refused_rewrites.iter().map(|path| {
            format!(
                "{path} is read-only in the sandbox, because it can make the host run code; change \
                 that setting from outside"
            )
        }));
        Ok(Report { started, end: outcome.end, finished, notes })
    }

    fn confine(
        self,
        plan: Plan,
        job: &Job,
        started: &Started,
        notes: &mut Vec<String>,
        starting: impl FnOnce(),
    ) -> Result<(Outcome, Vec<Staged>)> {
        let prepared = self.0.prepare(plan)?;
        notes.extend_from_slice(prepared.notes());
        let mut copies = Vec::new();
        for guard in started.guards.iter().filter(|guard| guard.kind == GuardKind::Copy) {
            let original = guard.path.under(&job.sandbox.workspace);
            if let Some(scratch) = prepared.scratch(&original) {
                copies.push(Copy::fill(guard.path.clone(), &original, scratch)?);
            }
        }
        starting();
        let outcome = prepared.run()?;
        Ok((outcome, copies::changed(&copies, notes)))
    }
}

async fn finish_patiently(client: &Client, finish: FinishRun) -> Result<Finished> {
    let since = Instant::now();
    loop {
        match client.call(finish.clone()).await {
            Err(Error { kind: ErrorKind::Unavailable, .. }) if since.elapsed() < PATIENCE => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            finished => return finished,
        }
    }
}

/// Runtime cuts the command shorter still. This only keeps it within a message.
fn shortened(word: &OsString) -> String {
    printable(word.as_bytes().get(..1024).unwrap_or(word.as_bytes()))
}

fn on_record(job: &Job) -> event::Grants {
    let absolute = |paths: &[std::path::PathBuf]| {
        paths.iter().filter_map(|path| HostPath::new(job.cwd.join(path)).ok()).collect()
    };
    let Grants { read, write, sockets, env } = &job.grants;
    event::Grants {
        read: absolute(read),
        write: absolute(write),
        sockets: absolute(sockets),
        env: env.iter().map(|(name, _)| printable(name.as_bytes())).collect(),
    }
}
