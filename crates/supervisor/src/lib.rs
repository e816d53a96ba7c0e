//! One run from start to end: the sandbox, its proxy, and the command between two checkpoints.
//!
//! It lives in the process that has the user's terminal. It must not know the command line, and
//! prints nothing.

mod access_map;
mod agent;
mod asking;
mod backend;
mod calls;
mod commits;
mod console;
mod container;
mod disk;
mod guard_watcher;
mod hooks;
mod hosted;
mod job;
mod keys;
mod live;
mod native;
mod reminders;
mod sources;
mod stored;
mod view;

pub use sandkeep_egress::{Pin, Publish};
pub use sandkeep_hostview::{PRIVATE_HOME, RunGrants, Uncovered, View, Why};

pub use crate::agent::{
    AgentReport, chosen_provider, describe_agent, find_agent, find_program, known_agents,
    mcp_servers,
};
pub use crate::asking::{allow_always, attend};

pub use crate::hooks::{HookReply, ask_guard};
pub use crate::hosted::ENVD_COMMAND;
pub use crate::job::{Job, check_cwd};
pub use crate::keys::SIGN_COMMAND;
pub use crate::reminders::put_back_note;

use std::cell::Cell;
use std::fs;
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandkeep_agents::GUARD_VARIABLE;
use sandkeep_client::Client;
use sandkeep_confine::{
    self as confine, End, Launcher, Network, Outcome, Process, ProcessId, Questions,
};
use sandkeep_console::Console;
use sandkeep_egress::{Proxy, ProxySetup, Site};
use sandkeep_journal::Directory;
use sandkeep_protocol::runtime::{FinishRun, Finished, StartRun, Started};
use sandkeep_types::{Error, HostPath, Result, RunId, count, some_of};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinHandle;

use crate::access_map::AccessMap;
use crate::agent::Agents;
use crate::backend::Starting;
use crate::hosted::PortsSocket;
use crate::keys::Keys;
use crate::live::Live;
use crate::reminders::Reminders;
use crate::view::ViewInputs;

pub use crate::sources::{
    Project, Sources, main_checkout, read_ceiling, read_limited, read_preset, read_presets,
};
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

    /// A port of the sandbox can now be reached at `address`.
    fn published(&self, port: u16, address: SocketAddr) {
        self.note(&format!("port {port} is at http://{address}"));
    }

    /// From here on the terminal is the command's.
    fn starting(&self) {}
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
    site: Site,
    console: Option<Arc<Console>>,
    observer: &'a dyn RunObserver,
    has_hook_after_call: bool,
    /// Until the sandbox has been made.
    keys: Cell<Keys>,
    ports: Cell<Option<PortsSocket>>,
}

/// What the proxy and the guard need of a sandbox that has been made.
struct Connections {
    network: Network,
    feed: Option<OwnedFd>,
    egress: ProxySetup,
    access_map: AccessMap,
}

struct Ran {
    outcome: Outcome,
    had_tool_denied: bool,
    /// It has talked to a server, and no hook has called.
    are_hooks_silent: bool,
}

impl Supervisor {
    /// Call it with one thread, which must live as long as the run.
    pub fn fork() -> Self {
        Self { launcher: Launcher::fork(), console: None }
    }

    /// For a detached run, whose streams `console` took over before [`Self::fork`].
    #[must_use]
    pub fn with_console(self, console: Option<Arc<Console>>) -> Self {
        Self { console, ..self }
    }

    /// It blocks its thread while the command runs, so the runtime needs another.
    pub async fn run(
        self,
        client: &Client,
        job: &Job,
        observer: &dyn RunObserver,
    ) -> Result<Report> {
        // A hosted sandbox's view refuses it without telling what the node has there.
        if job.sandbox.workspace.is_dir() && job.sandbox.owner.is_none() {
            check_cwd(&job.cwd)?;
        }
        let job = &agent::continued(client, &hosted::bounded(job.clone())).await?;
        let mut agents = Agents::of(client, job)?;
        let job = &agents.widen(job)?;
        let (mut inputs, mut backend) = ViewInputs::of(client, job).await?;
        // Only these runs have programs started outside the sandbox.
        if !agents.is_empty() || !inputs.policy.keys().is_empty() {
            inputs.find_other_workspaces(client, job).await?;
        }
        let mut keys = Keys::gather(job, &mut inputs, observer).await?;
        let site = backend.site();
        let mut spec = inputs.spec(client, job);
        spec.env.extend(agents.secrets(job, &inputs)?);
        spec.env.extend(keys.secrets());
        let renewables = agents.renewables(|| inputs.helpers(job))?;
        let policy = Arc::new(inputs.policy.clone());
        let nodes = job.sandbox.owner.as_ref().map(|_| std::env::vars_os().collect());
        if nodes.is_some() {
            spec.grants.env.splice(..0, hosted::variables(&inputs.private.path)?);
        }
        let env = [&spec.env, nodes.as_ref().unwrap_or(&spec.env)];
        let mut egress = ProxySetup::with_renewables(policy, env, &renewables, &job.pins, site)?;
        egress.is_interactive = job.asks
            || job.service
            || self.console.is_some() && !job.is_envd
            || std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        for name in egress.unset_secrets() {
            if job.secrets.iter().any(|secret| secret.variable == *name) {
                return Err(Error::not_found(format!("--secret {name}: that variable is not set"))
                    .hint("export it; its value stays outside the sandbox"));
            } else if job.callers_names.iter().any(|own| own == name.as_str()) {
                observer.note(&format!("the policy's secret {name} is not set on the node; `--secret {name}@HOST` sends yours"));
            }
        }
        let mut plan_additions = egress.plan_additions()?;
        let mut view = match agents.is_empty() {
            true => sandkeep_hostview::build(&spec)?,
            false => agents.view(job, &spec, &plan_additions, site.spare(), &*backend, observer)?,
        };
        plan_additions.env.push((GUARD_VARIABLE.into(), site.spare().to_string().into()));
        keys.fit(&mut view, &mut plan_additions, &*backend).await?;
        let head_log = keys.leaves_unsigned.then(|| commits::HeadLog::of(&job.sandbox.workspace));
        view.fit(plan_additions)?;
        let ports = job
            .is_envd
            .then(|| PortsSocket::for_envd(job, &inputs.private.path, &mut view))
            .transpose()?;
        let run = job.id.map_or_else(RunId::random, Ok)?;
        let (sandbox, workspace) = (job.sandbox.id, &job.sandbox.workspace);
        // Within the workspace they are set aside, where `accept` finds them.
        view.keep_absent.retain(|path| !path.starts_with(workspace));
        let prepared = backend
            .prepare(Starting { client, job, run, inputs: &inputs, view: &view }, self.launcher)?;
        let start = StartRun {
            brokered: prepared.records.is_some(),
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
            init: prepared.init,
            container: prepared.needs,
        };
        let started = match client.call(start).await {
            Ok(started) => started,
            Err(error) => {
                let cause = backend.abandon();
                prepared.records.inspect(|records| _ = fs::remove_dir_all(&records.0));
                return Err(cause.unwrap_or(error));
            }
        };
        let no_broker = backend.why_no_broker();
        tell_of_shortcomings(&started, no_broker, &inputs.private.path, observer);
        // A write through a new hard link raises no event in the directory of its first name.
        let full_scan = no_broker.is_some();
        let opened = Opened {
            client,
            job,
            run,
            inputs: &inputs,
            started: &started,
            records: prepared.records,
            site,
            console: self.console,
            observer,
            has_hook_after_call: agents.has_hook_after_call,
            keys: keys.into(),
            ports: ports.into(),
        };
        let ran = backend.run(&opened, &view, egress).await;
        agents.settle().await;
        let Ran { outcome, had_tool_denied, are_hooks_silent } = match ran {
            Ok(ran) => ran,
            Err(error) => {
                let (end, full_scan, had_tool_denied) = (None, true, false);
                let finish = FinishRun { sandbox, run, end, full_scan, had_tool_denied };
                let _ = client.insist(finish, PATIENCE).await;
                return Err(error);
            }
        };
        let end = Some(outcome.end.clone());
        let finish = FinishRun { sandbox, run, end, full_scan, had_tool_denied };
        let finished = client.insist(finish, PATIENCE).await;
        let is_unsigned = finished.as_ref().is_ok_and(|it| it.event.git_files > 0)
            && head_log.is_some_and(|log| log.may_have_new_commit());
        if (is_unsigned || finished.as_ref().is_ok_and(|it| !it.denied.is_empty()))
            && !inputs.policy.summary().untrusted.is_empty()
        {
            observer.note(
                "sandkeep.yaml has grants that you have not trusted; `sandkeep trust` shows them",
            );
        }
        if is_unsigned {
            observer.note("your git signs its commits, but any that this run made are unsigned; `--sign` lets a run sign, and keeps your key outside");
        }
        let mut report = Report { started, end: outcome.end, finished };
        agents.edit(job, &mut report);
        if are_hooks_silent {
            agents.tell_of_silent_hooks(job, observer);
        }
        Ok(report)
    }
}

impl Opened<'_> {
    /// Keeps the proxy and the guard's line open while `command` runs.
    async fn serve(
        &self,
        connections: Connections,
        command: impl FnOnce(&Proxy, Questions) -> Result<Outcome>,
    ) -> Result<Ran> {
        let Self { client, job, run, inputs, observer, .. } = *self;
        let Connections { network, feed, mut egress, access_map } = connections;
        let (asker, waiting) = asking::asker(job.asks, inputs.private.path.to_path_buf());
        // A script is refused at once, whether or not a ui is open.
        egress.asker = egress.is_interactive.then_some(asker);
        let (keys, questions) = (self.keys.take().open(feed.as_ref())?, Questions::new()?);
        let (sink, queue) = mpsc::channel(VERDICT_QUEUE);
        let proxy = egress.start(network.clone(), feed, sink, &Handle::current())?;
        for publish in &job.publish {
            observer.published(publish.port, proxy.publish(*publish)?);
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
            withdrawn: Mutex::default(),
            open_question: Mutex::default(),
            closing_notes: Mutex::default(),
            has_heard_hook: false.into(),
            lingering: self.has_hook_after_call.then(Mutex::default),
        });
        let listener = hooks::listen(&network, self.site.spare())?;
        let (attend, answer) =
            (Arc::clone(&live).attend(), Arc::clone(&live).answer_hooks(listener));
        let (ask, serve_keys) = (
            Arc::clone(&live).ask_about(waiting, questions.clone()),
            Arc::clone(&live).serve_keys(keys),
        );
        let attending = tokio::spawn({
            let live = Arc::clone(&live);
            async move { tokio::join!(attend, answer, ask, serve_keys, live.close_idle_steps()) }
        });

        let own_ports = [self.site.proxy().port(), self.site.spare().port()];
        let relaying =
            self.ports.take().map(|ports| tokio::spawn(ports.serve(proxy.clone(), own_ports)));
        let measuring = job
            .limits
            .disk
            .map(|limit| (limit, tokio::spawn(Arc::clone(&live).stop_at_disk_limit(limit))));

        let mut outcome = command(&proxy, questions);
        relaying.inspect(JoinHandle::abort);
        if let Some((limit, measuring)) = measuring {
            measuring.abort();
            if let (Ok(outcome), Ok(())) = (&mut outcome, measuring.await) {
                outcome.end = End::DiskLimit(limit);
            }
        }
        proxy.stop().await;
        attending.abort();
        live.withdraw_question().await;
        live.closing_notes.lock().await.iter().for_each(|note| observer.note(note));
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
        let are_hooks_silent =
            proxy.has_admitted_any() && !live.has_heard_hook.load(Ordering::Relaxed);
        Ok(Ran { outcome: outcome?, had_tool_denied, are_hooks_silent })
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
