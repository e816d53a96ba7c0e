//! One run from start to end: the sandbox, its proxy, and the command between two checkpoints.
//!
//! It lives in the process that has the user's terminal. It must not know the command line, and
//! prints nothing.

mod access_map;
mod agent;
mod calls;
mod console;
mod container;
mod guard_watcher;
mod hooks;
mod job;
mod live;
mod reminders;
mod stored;
mod view;

pub use sandkeep_egress::{Pin, Publish};
pub use sandkeep_hostview::{Grants, Uncovered, View, Why};

pub use crate::agent::{find_program, login_directory};
pub use crate::hooks::{GUARD_VARIABLE, HookReply, ask_guard};
pub use crate::job::Job;

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sandkeep_client::Client;
use sandkeep_confine::{
    self as confine, Building, End, Launcher, Mount, MountKind, Network, Outcome, Plan, ProcessId,
    Protection,
};
use sandkeep_console::Console;
use sandkeep_egress::{Egress, Proxy, Site};
use sandkeep_journal::Directory;
use sandkeep_protocol::container::{ReadyContainer, RenewGuards};
use sandkeep_protocol::runtime::{FinishRun, Finished, StartRun, Started};
use sandkeep_protocol::{Guard, GuardKind};
use sandkeep_types::{Error, ErrorKind, HostPath, RelPath, Result, RunId, count, some_of};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc};

use crate::access_map::AccessMap;
use crate::agent::AgentRun;
use crate::container::StagedSlot;
use crate::guard_watcher::GuardWatcher;
use crate::live::Live;
use crate::reminders::Reminders;
use crate::view::ViewInputs;
pub use crate::view::{describe, roots_of, shows};

/// How long a finished run waits for services that are restarting.
const PATIENCE: Duration = Duration::from_secs(30);
/// How many verdicts may wait to go on record. Past that, nothing new is let out.
const VERDICT_QUEUE: usize = 32_768;

/// The command has run.
pub struct Report {
    pub started: Started,
    pub end: End,
    /// After an error, runtime takes the closing checkpoint when it can.
    pub finished: Result<Finished>,
}

/// Whoever tells the user how the run is going.
pub trait RunObserver {
    fn note(&self, text: &str);

    /// From here on the terminal is the command's.
    fn starting(&self);
}

/// A container needs no launcher, so a failure to make one waits until it matters.
pub struct Supervisor {
    launcher: Result<Launcher>,
    console: Option<Arc<Console>>,
}

/// A run whose opening checkpoint has been taken.
struct Opened<'a> {
    client: &'a Client,
    job: &'a Job,
    run: RunId,
    inputs: &'a ViewInputs,
    started: &'a Started,
    /// The write broker's, if the run has one.
    records: Option<Directory>,
    console: Option<Arc<Console>>,
    observer: &'a dyn RunObserver,
}

/// A sandbox's way out.
struct Line {
    network: Network,
    feed: Option<OwnedFd>,
    egress: Egress,
    access_map: AccessMap,
}

struct Ran {
    outcome: Outcome,

    had_tool_denied: bool,
}

impl Supervisor {
    /// Call it with one thread, which must live as long as the run.
    pub fn fork() -> Self {
        Self { launcher: Launcher::fork(), console: None }
    }

    /// For a detached run, whose streams `console` took over before [`Self::fork`].
    #[must_use]
    pub fn with_console(self, console: Arc<Console>) -> Self {
        Self { console: Some(console), ..self }
    }

    /// It blocks its thread while the command runs, so the runtime needs another.
    pub async fn run(
        self,
        client: &Client,
        job: &Job,
        observer: &dyn RunObserver,
    ) -> Result<Report> {
        let agent = AgentRun::of(client, job)?;
        let job = &agent.as_ref().map_or_else(|| Ok(job.clone()), |agent| agent.widen(job))?;
        let inputs = ViewInputs::of(client, job).await?;
        let site = inputs.site();
        let mut launcher = if inputs.slot.is_some() { None } else { Some(self.launcher?) };
        let mut spec = inputs.spec(client, job);
        spec.env.extend(agent.iter().flat_map(AgentRun::keys));
        let egress = Egress::new(Arc::new(inputs.policy.clone()), &spec.env, &job.pins, site)?;
        let is_asked_for = |name: &_| job.secrets.iter().any(|secret| secret.variable == *name);
        if let Some(name) = egress.unset_secrets().into_iter().find(|name| is_asked_for(name)) {
            return Err(Error::not_found(format!("--secret {name}: that variable is not set"))
                .hint("export it; its value stays outside the sandbox"));
        }
        let mut plan_additions = egress.plan_additions()?;
        let mut view = match &agent {
            Some(agent) => agent.view(&spec, &plan_additions, site.spare(), observer)?,
            None => sandkeep_hostview::build(&spec)?,
        };
        plan_additions.env.push((GUARD_VARIABLE.into(), site.spare().to_string().into()));
        view.fit(plan_additions)?;
        let staged_slot =
            inputs.slot.as_ref().map(|slot| slot.stage(&inputs.private.path, &view.plan));
        let staged_slot = staged_slot.transpose()?;

        let run = job.id.map_or_else(RunId::random, Ok)?;
        let (sandbox, workspace) = (job.sandbox.id, &job.sandbox.workspace);
        // Within the workspace they are set aside, where `accept` finds them.
        view.keep_absent.retain(|path| !path.starts_with(workspace));
        let no_broker = inputs.no_broker;
        let mut records = None;
        if let (Some(launcher), None) = (&mut launcher, no_broker) {
            let records = records.insert(Directory::of(&inputs.private.path, run));
            let questions = launcher.record_writes(workspace, view.roots.clone(), records)?;
            tokio::spawn(stored::answer_questions(client.clone(), sandbox, run, questions));
        }
        let start = StartRun {
            brokered: records.is_some(),
            roots: view.roots.clone(),
            sandbox,
            run,
            rules: inputs.workspace_rules(&view),
            command: job.command_on_record(inputs.policy.credentials()),
            cwd: job.cwd.clone(),
            service: job.service,
            detached: self.console.is_some(),
            policy_digest: inputs.sources.revision.digest,
            keep_absent: view.keep_absent.clone(),
            grants: job.grants_on_record(&inputs.sources),
            supervisor: ProcessId::current()?,
            init: launcher.as_ref().map_or_else(ProcessId::current, Launcher::init)?,
            container: staged_slot
                .as_ref()
                .map(|staged_slot| staged_slot.needs(&view.plan))
                .transpose()?,
        };
        // The mounts are made while the opening checkpoint is taken.
        let mut outside = view.plan.clone();
        outside.guards.retain(|guard| !guard.path.starts_with(workspace));
        let building = launcher.map(|launcher| launcher.build(outside));
        let started = match client.call(start).await {
            Ok(started) => started,
            Err(error) => {
                // If the mounts failed, runtime has seen only that pid 1 is gone.
                let built =
                    building.map(|building| building?.guard(Vec::new(), Protection::default()));
                records.inspect(|records| _ = fs::remove_dir_all(&records.0));
                return Err(built.and_then(Result::err).unwrap_or(error));
            }
        };
        tell_of_shortcomings(&started, no_broker, &inputs.private.path, observer);
        // A write through a new hard link raises no event in the directory of its first name.
        let full_scan = no_broker.is_some();
        let opened = Opened {
            client,
            job,
            run,
            inputs: &inputs,
            started: &started,
            records,
            console: self.console,
            observer,
        };
        let ran = match (building, staged_slot.zip(started.container.as_ref())) {
            (Some(Ok(building)), _) => opened.confine(building, &view, egress).await,
            (Some(Err(error)), _) => Err(error),
            (None, Some((staged_slot, ready_container))) => {
                opened.container_command(staged_slot, ready_container, &view.plan, egress).await
            }
            (None, None) => Err(Error::failed("runtime did not start the container")),
        };

        let Ran { outcome, had_tool_denied } = match ran {
            Ok(ran) => ran,
            Err(error) => {
                let (end, full_scan, had_tool_denied) = (None, true, false);
                let finish = FinishRun { sandbox, run, end, full_scan, had_tool_denied };
                let _ = finish_patiently(client, finish).await;
                return Err(error);
            }
        };
        let end = Some(outcome.end.clone());
        let finish = FinishRun { sandbox, run, end, full_scan, had_tool_denied };
        let finished = finish_patiently(client, finish).await;
        let mut report = Report { started, end: outcome.end, finished };
        agent.inspect(|agent| agent.edit(job, &mut report));
        Ok(report)
    }
}

impl Opened<'_> {
    async fn confine(&self, building: Building, view: &View, egress: Egress) -> Result<Ran> {
        let mut plan = view.plan.clone();
        let Self { job, inputs, started, observer, .. } = *self;
        let workspace = &job.sandbox.workspace;
        // They were mounted before the run was on record, when nothing kept a rebuild away.
        let is_gone = |mount: &Mount| matches!(&mount.kind, MountKind::Overlay { upper, .. } if !upper.exists());
        if plan.mounts.iter().any(is_gone) {
            return Err(Error::conflict("the sandbox was rebuilt while the run was starting")
                .hint("run the command again"));
        }
        add_guards(&mut plan, workspace, &started.guards)?;
        let access_map = AccessMap::native(&plan);
        let mut rules = started.rules.clone();
        let mounted =
            plan.guards.iter().map(|it| &it.path).chain(plan.mounts.iter().map(|it| &it.target));
        let mounted = mounted.filter(|path| !view.roots.contains(path));
        rules.split_around(
            mounted
                .filter_map(|path| RelPath::covered(path, workspace, &view.roots))
                .filter(|path| !path.is_root()),
        );
        plan.guards.retain(|guard| guard.path.starts_with(workspace));
        rules.allow_hosts(inputs.policy.granted_hosts());
        let prepared = building
            .guard(plan.guards, Protection { rules, left_out: started.left_out.clone() })?;
        prepared.notes().iter().for_each(|note| observer.note(note));
        let line = Line {
            network: prepared.network(),
            feed: prepared.feed(&Site::Native.feed()),
            egress,
            access_map,
        };
        let ran = self.serve(line, |_| {
            observer.starting();
            prepared.run()
        });
        let ran = ran.await?;
        for path in &ran.outcome.refused_rewrites {
            observer.note(&format!(
                "{path} is read-only in the sandbox, so that setting was not saved; make it from outside"
            ));
        }
        Ok(ran)
    }

    async fn container_command(
        &self,
        mut staged_slot: StagedSlot<'_>,
        ready_container: &ReadyContainer,
        plan: &Plan,
        egress: Egress,
    ) -> Result<Ran> {
        let Self { job, inputs, started, observer, .. } = *self;
        let mut guarded = plan.clone();
        add_guards(&mut guarded, &job.sandbox.workspace, &started.guards)?;
        let renewal = RenewGuards {
            sandbox: job.sandbox.id,
            needs: staged_slot.needs(plan)?,
            protected: started.guards.clone(),
        };
        let guard_watcher = GuardWatcher::over(
            &guarded.guards,
            self.client,
            staged_slot.control_dir(ready_container),
            renewal,
        );
        let (network, access_map) =
            (staged_slot.control_dir(ready_container).network()?, AccessMap::in_container(plan));
        let line = Line { network, feed: staged_slot.feed(), egress, access_map };
        let ran = self.serve(line, |proxy| {
            staged_slot.forward_ports(job, proxy, observer)?;
            staged_slot.run(ready_container, plan, (job, &inputs.policy, &guard_watcher), observer)
        });
        ran.await
    }

    /// Keeps the proxy and the guard's line open while `command` runs.
    async fn serve(
        &self,
        line: Line,
        command: impl FnOnce(&Proxy) -> Result<Outcome>,
    ) -> Result<Ran> {
        let Self { client, job, run, inputs, observer, .. } = *self;
        let Line { network, feed, egress, access_map } = line;
        let (sink, queue) = mpsc::channel(VERDICT_QUEUE);
        let proxy = egress.start(network.clone(), feed, sink, &Handle::current())?;
        for publish in &job.publish {
            observer.note(&format!(
                "port {} is at http://{}",
                publish.port,
                proxy.publish(*publish)?
            ));
        }
        let reporting = tokio::spawn(live::report(client.clone(), job.sandbox.id, run, queue));
        let (client, sandbox, sources) =
            (client.clone(), job.sandbox.clone(), Mutex::new(inputs.sources.clone()));
        let live = Arc::new(Live {
            client,
            sandbox,
            run,
            sources,
            proxy: proxy.clone(),
            access_map,
            reminders: Reminders::new(self.started.rules.clone()),
            had_tool_denied: false.into(),
            broker: self.records.clone(),
            console: self.console.clone(),
            open_calls: Mutex::default(),
        });
        let listener = hooks::listen(&network, inputs.site().spare())?;
        let (attend, answer) =
            (Arc::clone(&live).attend(), Arc::clone(&live).answer_hooks(listener));
        let attending = tokio::spawn({
            let live = Arc::clone(&live);
            async move { tokio::join!(attend, answer, live.close_idle_steps()) }
        });

        let outcome = command(&proxy);
        proxy.stop().await;
        attending.abort();
        if tokio::time::timeout(PATIENCE, reporting).await.is_err() {
            observer
                .note("some of the run's traffic is not on record: the services did not take it");
        }
        if let lost @ 1.. = proxy.unrecorded() {
            let lost = count(lost, "attempt");
            observer
                .note(&format!("refused {lost} to reach the network that could not be recorded"));
        }
        let had_tool_denied = live.had_tool_denied.load(Ordering::Relaxed);
        Ok(Ran { outcome: outcome?, had_tool_denied })
    }
}

/// Each is said again only after it has not held for a while.
fn tell_of_shortcomings(
    started: &Started,
    no_broker: Option<&str>,
    private: &HostPath,
    observer: &dyn RunObserver,
) {
    let unwatched = started.unwatched.then(|| format!(
            "this workspace cannot be watched, so each checkpoint looks at every file. Unless it is \
             on a network, {}",
            confine::MORE_WATCHES
    ));
    let no_broker = no_broker.map(|why| {
        format!(
            "runs have no write broker here: {why}. So `undo` cannot tell your edits from theirs \
             and will ask, and protected files are read-only"
        )
    });
    if !started.unstored.is_empty() {
        observer.note(&format!("the disk of Sandkeep's state has no room for {}, which the run therefore cannot change", some_of(&started.unstored)));
    }
    for (name, note) in [("told-unwatched", unwatched), ("told-no-broker", no_broker)] {
        match note {
            None => drop(fs::remove_file(private.join(name))),
            Some(note) if fs::File::create_new(private.join(name)).is_ok() => observer.note(&note),
            Some(_) => {}
        }
    }
}

/// The plan's own guards are the policy's denies, which no exception may open.
fn add_guards(plan: &mut Plan, workspace: &HostPath, guards: &[Guard]) -> Result<()> {
    let denies = plan.guards.len();
    for guard in guards {
        let path = HostPath::new(guard.path.under(workspace))?;
        let denies = || plan.guards[..denies].iter();
        let kind = match guard.kind {
            _ if denies().any(|deny| path.starts_with(&deny.path)) => continue,
            GuardKind::Writable => confine::GuardKind::Writable,
            _ => confine::GuardKind::ReadOnly,
        };
        plan.guards.push(confine::Guard { path, kind });
    }
    Ok(())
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
