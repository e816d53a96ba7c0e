//! A run in a container: what it needs of runtime, and its commands there.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;

use sandkeep_confine::container_init::{self, ControlDir, Entry, Program, Stay};
use sandkeep_confine::{Access, End, Mount, MountKind, Outcome, Plan};
use sandkeep_devcontainer::{Command, Definition, Stage, Text};
use sandkeep_egress::{Proxy, Publish, Site};
use sandkeep_hostview::{self as hostview, Staged};
use sandkeep_policy::{Policy, Verdict};
use sandkeep_protocol::container::{Bind, Needs, ReadyContainer};
use sandkeep_protocol::runtime::Private;
use sandkeep_types::{HostPath, Result};

use crate::guard_watcher::GuardWatcher;
use crate::view::opens_the_bus;
use crate::{Job, RunObserver};

/// A place in the sandbox's container, for one run.
pub struct RunSlot {
    definition: Definition,
    number: u8,
    _lock: Option<File>,
}

/// A slot whose files are in place.
pub struct StagedSlot<'a> {
    slot: &'a RunSlot,
    staged: Staged,
}

/// The caller's variable, which trust has opened unless the policy forbids it.
fn local(policy: &Policy, name: &str) -> Option<String> {
    match policy.check_env(name.as_ref()) {
        Verdict::Deny(denial) if !denial.grantable => None,
        _ if opens_the_bus(name.as_ref()) => None,
        _ => std::env::var(name).ok(),
    }
}

impl RunSlot {
    /// One that is only looked at.
    pub fn unlocked(definition: Definition) -> Self {
        Self { definition, number: 0, _lock: None }
    }

    pub fn take(definition: Definition, private: &Private) -> Result<Self> {
        let slot = Self::unlocked(definition);
        // Its ports must differ from those of every run that shares its network.
        let among = if slot.has_hosts_network() { &private.state_dir } else { &private.path };
        let (number, lock) = hostview::take_slot(among)?;
        Ok(Self { number, _lock: Some(lock), ..slot })
    }

    fn has_hosts_network(&self) -> bool {
        self.definition.privileges.network.as_deref() == Some("host")
    }

    pub fn site(&self) -> Site {
        let network = self.definition.privileges.network.as_deref();
        Site::Container { slot: self.number, has_network: network.is_some_and(|it| it != "none") }
    }

    pub fn spec(&self, policy: &Policy) -> hostview::Container {
        let mut env = BTreeMap::<String, String>::new();
        for (name, value) in &self.definition.env {
            let value = value.fill(&|name| local(policy, name), &|name| env.get(name).cloned());
            env.insert(name.clone(), value);
        }
        hostview::Container {
            workspace_at: self.definition.workspace_at.clone(),
            folder: self.definition.folder.clone(),
            env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            slot: self.number,
        }
    }

    pub fn stage(&self, private: &Path, plan: &Plan) -> Result<StagedSlot<'_>> {
        let temporary =
            Mount { target: HostPath::new(container_init::TEMPORARY)?, kind: MountKind::Tmpfs };
        let mounts = [&plan.mounts[..], &[temporary]].concat();
        Ok(StagedSlot { slot: self, staged: hostview::stage(private, self.number, &mounts)? })
    }
}

impl StagedSlot<'_> {
    pub fn needs(&self, plan: &Plan) -> Result<Needs> {
        let (mut binds, mut tmpfs) = (Vec::new(), Vec::new());
        for Mount { target, kind } in self.staged.mounts.iter().cloned() {
            match kind {
                // Runtime mounts the workspace.
                MountKind::Bind { access: Access::Write, .. }
                    if target == self.slot.definition.workspace_at => {}
                MountKind::Bind { source, access } => {
                    binds.push(Bind { source, target, writable: access == Access::Write });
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
        })
    }

    pub fn control_dir(&self, ready_container: &ReadyContainer) -> ControlDir {
        ControlDir {
            directory: self.staged.control_dir.clone(),
            container_init: ready_container.container_init,
        }
    }

    pub fn feed(&mut self) -> Option<OwnedFd> {
        self.staged.feed.take()
    }

    /// Each on the same port of the host, if that is free.
    pub fn forward_ports(
        &self,
        job: &Job,
        proxy: &Proxy,
        observer: &dyn RunObserver,
    ) -> Result<()> {
        let ports = self.slot.definition.ports.iter().copied();
        let is_due = |port: &u16| job.publish.iter().all(|given| given.port != *port);
        for port in ports.filter(|_| !job.set_up && !self.slot.has_hosts_network()).filter(is_due) {
            let at = |host_port| proxy.publish(Publish { host_port, port });
            let address = at(Some(port)).or_else(|_| at(None))?;
            observer.note(&format!("port {port} is at http://{address}"));
        }
        Ok(())
    }

    /// The lifecycle commands that are due, and then the plan's.
    pub fn run(
        &self,
        ready_container: &ReadyContainer,
        plan: &Plan,
        (job, policy, guard_watcher): (&Job, &Policy, &GuardWatcher),
        observer: &dyn RunObserver,
    ) -> Result<Outcome> {
        let (definition, control_dir) = (&self.slot.definition, self.control_dir(ready_container));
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
            let fill = |word: &Text| word.fill(&|name| local(policy, name), &inside).into();
            command.argv.iter().map(fill).collect()
        };
        let other = |commands, stay| Entry {
            commands,
            stay,
            cwd: definition.folder.clone(),
            ..own.clone()
        };
        let container_command = |entry| guard_watcher.watch_over(control_dir.prepare(entry)?);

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
