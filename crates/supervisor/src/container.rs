//! A run in a container: what it needs of runtime, and its commands there.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;

use async_trait::async_trait;
use sandkeep_client::Client;
use sandkeep_confine::container_init::{self, ControlDir, Entry, Program, Stay};
use sandkeep_confine::{
    ConfinementPlan, End, Launcher, Mount, MountAccess, MountKind, Outcome, Process, ProcessId,
};
use sandkeep_devcontainer::{Command, Definition, Stage, Text};
use sandkeep_egress::{Proxy, ProxySetup, Publish, Site};
use sandkeep_hostview::{self as hostview, Staged, View};
use sandkeep_policy::{Policy, Verdict};
use sandkeep_protocol::container::{Bind, Describe, Needs, ReadyContainer, RenewGuards};
use sandkeep_protocol::runtime::Private;
use sandkeep_types::{Error, HostPath, Result};

use crate::access_map::AccessMap;
use crate::backend::{AgentPlace, Backend, Prepared, Starting, add_guards};
use crate::guard_watcher::GuardWatcher;
use crate::{Connections, Job, Opened, Ran, RunObserver};

pub struct Container {
    definition: Definition,
    /// Tells this run from the others that are live in the container.
    slot: u8,
    _slot_lock: Option<File>,
    /// The run's own files, once they are in place.
    staged: Option<Staged>,
}

/// The caller's variable, which trust has opened unless the policy forbids it.
fn local(job: &Job, policy: &Policy, name: &str) -> Option<String> {
    match policy.check_env(name.as_ref()) {
        Verdict::Deny(denial) if !denial.grantable => None,
        _ => job.environment().remove(OsStr::new(name))?.into_string().ok(),
    }
}

#[async_trait(?Send)]
impl Backend for Container {
    fn site(&self) -> Site {
        let network = self.definition.privileges.network.as_deref();
        Site::Container { slot: self.slot, has_network: network.is_some_and(|it| it != "none") }
    }

    fn own_view(&self, job: &Job, policy: &Policy) -> Option<hostview::ContainerView> {
        let mut env = BTreeMap::<String, String>::new();
        for (name, value) in &self.definition.env {
            let value =
                value.fill(&|name| local(job, policy, name), &|name| env.get(name).cloned());
            env.insert(name.clone(), value);
        }
        Some(hostview::ContainerView {
            workspace_at: self.definition.workspace_at.clone(),
            folder: self.definition.folder.clone(),
            env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            slot: self.slot,
        })
    }

    fn has_broker(&self) -> bool {
        false
    }

    fn why_no_broker(&self) -> Option<&'static str> {
        None
    }

    fn agent_place(&self) -> Result<AgentPlace> {
        Ok(AgentPlace {
            hook_program: Program::find()?.argv.join(" "),
            hook_mount: None,
            scratch: Some(container_init::TEMPORARY.as_ref()),
            has_host_tools: false,
        })
    }

    fn prepare(&mut self, starting: Starting, _: Result<Launcher>) -> Result<Prepared> {
        let plan = &starting.view.plan;
        let temporary =
            Mount { target: HostPath::new(container_init::TEMPORARY)?, kind: MountKind::Tmpfs };
        let mounts = [&plan.mounts[..], &[temporary]].concat();
        self.staged = Some(hostview::stage(&starting.inputs.private.path, self.slot, &mounts)?);
        Ok(Prepared { init: ProcessId::current()?, records: None, needs: Some(self.needs(plan)?) })
    }

    fn abandon(&mut self) -> Option<Error> {
        None
    }

    async fn run(&mut self, opened: &Opened, view: &View, egress: ProxySetup) -> Result<Ran> {
        let Opened { client, job, started, observer, .. } = *opened;
        let ready = started
            .container
            .as_ref()
            .ok_or_else(|| Error::failed("runtime did not start the container"))?;
        let (plan, control_dir) = (&view.plan, self.control_dir(ready)?);
        let mut guarded = plan.clone();
        add_guards(&mut guarded, &job.sandbox.workspace, &started.guards)?;
        let renewal = RenewGuards {
            sandbox: job.sandbox.id,
            needs: self.needs(plan)?,
            protected: started.guards.clone(),
        };
        let connections = Connections {
            network: control_dir.network()?,
            feed: self.staged.as_mut().and_then(|staged| staged.feed.take()),
            egress,
            access_map: AccessMap::in_container(plan),
        };
        let guard_watcher = GuardWatcher::over(&guarded.guards, client, control_dir, renewal);
        let commands = |proxy: &Proxy, questions| {
            self.forward_ports(job, proxy, observer)?;
            self.run_commands(opened, ready, plan, &guard_watcher, questions)
        };
        opened.serve(connections, commands).await
    }
}

impl Container {
    /// A job that has a command takes a slot. One without is only looked at.
    pub async fn new(client: &Client, job: &Job, private: &Private) -> Result<Self> {
        let state = client.call(Describe { sandbox: job.sandbox.id }).await?;
        let state = state.ok_or_else(|| Error::damaged("the container's definition is missing"))?;
        let container =
            Self { definition: state.creation.definition, slot: 0, _slot_lock: None, staged: None };
        if job.argv.is_empty() {
            return Ok(container);
        }
        // Its ports must differ from those of every run that shares its network.
        let among = if container.has_hosts_network() { &private.state_dir } else { &private.path };
        let (slot, lock) = hostview::take_slot(among)?;
        Ok(Self { slot, _slot_lock: Some(lock), ..container })
    }

    fn has_hosts_network(&self) -> bool {
        self.definition.privileges.network.as_deref() == Some("host")
    }

    fn staged(&self) -> Result<&Staged> {
        self.staged.as_ref().ok_or_else(|| Error::failed("the sandbox was never prepared"))
    }

    fn control_dir(&self, ready: &ReadyContainer) -> Result<ControlDir> {
        Ok(ControlDir {
            directory: self.staged()?.control_dir.clone(),
            container_init: ready.container_init,
        })
    }

    fn needs(&self, plan: &ConfinementPlan) -> Result<Needs> {
        let (mut binds, mut tmpfs) = (Vec::new(), Vec::new());
        for Mount { target, kind } in self.staged()?.mounts.iter().cloned() {
            match kind {
                // Runtime mounts the workspace.
                MountKind::Bind { access: MountAccess::Write, .. }
                    if target == self.definition.workspace_at => {}
                MountKind::Bind { source, access } => {
                    binds.push(Bind { source, target, writable: access == MountAccess::Write });
                }
                _ => tmpfs.push(target),
            }
        }
        let (Program { argv: program, mounts }, guards) = (Program::find()?, plan.guards.clone());
        let program_at = mounts
            .into_iter()
            .map(|mount| mount.target)
            .chain([HostPath::new(container_init::OWN_DIRECTORY)?]);
        Ok(Needs {
            program,
            program_at: program_at.collect(),
            binds,
            tmpfs,
            guards,
            memory: plan.limits.memory,
            pids: plan.limits.pids,
            cpus: plan.limits.cpus,
        })
    }

    /// Each on the same port of the host, if that is free.
    fn forward_ports(&self, job: &Job, proxy: &Proxy, observer: &dyn RunObserver) -> Result<()> {
        let ports = self.definition.ports.iter().copied();
        let is_due = |port: &u16| job.publish.iter().all(|given| given.port != *port);
        for port in ports
            .filter(|_| !job.set_up && !job.is_envd && !self.has_hosts_network())
            .filter(is_due)
        {
            let at = |host_port| proxy.publish(Publish { host_port, port });
            let address = at(Some(port)).or_else(|_| at(None))?;
            observer.published(port, address);
        }
        Ok(())
    }

    /// The lifecycle commands that are due, and then the plan's.
    fn run_commands(
        &self,
        opened: &Opened,
        ready_container: &ReadyContainer,
        plan: &ConfinementPlan,
        guard_watcher: &GuardWatcher,
        questions: sandkeep_confine::Questions,
    ) -> Result<Outcome> {
        let Opened { job, inputs, observer, .. } = *opened;
        let (definition, control_dir) = (&self.definition, self.control_dir(ready_container)?);
        let own = Entry {
            commands: vec![plan.argv.clone()],
            env: plan.env.clone(),
            cwd: plan.cwd.clone(),
            user: definition.user.clone(),
            adopt_ids: definition.adopt_ids,
            timeout: plan.limits.timeout,
            stay: Stay::Run,
        };
        let inside = |name: &str| {
            let (_, value) = plan.env.iter().rfind(|(known, _)| known == OsStr::new(name))?;
            value.to_str().map(str::to_owned)
        };
        let words = |command: &Command| -> Vec<OsString> {
            let fill =
                |word: &Text| word.fill(&|name| local(job, &inputs.policy, name), &inside).into();
            command.argv.iter().map(fill).collect()
        };
        let other = |commands, stay| Entry {
            commands,
            stay,
            cwd: definition.folder.clone(),
            ..own.clone()
        };
        let container_command =
            |entry| guard_watcher.watch_over(control_dir.prepare(entry)?, questions.clone());

        for daemon in definition.daemons.iter().filter(|_| ready_container.fresh) {
            let (user, entry) = (daemon.user.clone(), other(vec![words(daemon)], Stay::Daemon));
            let adopt_ids = entry.adopt_ids && user == entry.user;
            let end = container_command(Entry { user, adopt_ids, ..entry })?.end;
            end.explanation().iter().for_each(|why| observer.note(&why.message));
        }
        let on_create = definition.on_create.iter().filter(|_| job.set_up);
        let on_start = definition.on_start.iter().filter(|_| ready_container.fresh);
        for Stage { name, commands } in on_create.chain(on_start) {
            observer.note(&format!("running {name}"));
            let outcome =
                container_command(other(commands.iter().map(words).collect(), Stay::Prelude))?;
            if outcome.end != End::Exited(0) {
                observer.note(&format!("{name} failed with status {}", outcome.end.exit_code()));
                // Otherwise nobody could get in to mend it.
                if job.set_up || matches!(outcome.end, End::Signalled(_) | End::TimedOut(_)) {
                    return Ok(outcome);
                }
                break;
            }
        }
        observer.starting();
        container_command(own)
    }
}
