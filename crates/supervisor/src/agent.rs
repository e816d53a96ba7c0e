//! What a run gains when it starts a known agent: by its command, by `--agent`, or in a shell.

mod catalog;
mod choice;
mod files;
mod report;

pub use self::catalog::{find_agent, find_program, known_agents, obeyed_paths};
pub use self::choice::{chosen_provider, mcp_servers};
pub use self::report::{AgentReport, describe_agent};

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandkeep_agents::{
    Agent, Dialect, Hooks, Invocation, Key, KeySource, SHIM_DIRECTORY, amend, hosts, may_start,
};
use sandkeep_client::Client;
use sandkeep_confine::{End, Mount, MountAccess, MountKind, PlanAdditions};
use sandkeep_credentials::{Helpers, Renewable, Source};
use sandkeep_hostview::{AgentFiles, Spec, View, amend_home, build_for_agent};
use sandkeep_policy::{Credential, EnvName};
use sandkeep_policy_formats::{allow, allow_requests};
use sandkeep_protocol::runtime::BackendKind;
use sandkeep_protocol::turns::FindConversation;
use sandkeep_types::{Error, HostPath, RelPath, Result, printable, some_of};

use self::choice::AgentChoice;
use self::files::Place;
use crate::backend::Backend;
use crate::view::ViewInputs;
use crate::{Job, Report, RunObserver};

/// How many of the things that an agent lacks fit in one line.
const LACKS_SHOWN: usize = 3;

enum Role {
    /// It is the run's command.
    Command(Invocation<'static>),
    /// The command may start it, and it has all that it would have as the command.
    Granted,
    /// A shell may start it. It has its hooks and settings, but no host or key.
    InShell,
}

/// The agents of one run.
#[derive(Default)]
pub struct Agents {
    all: Vec<(Role, AgentChoice)>,
    /// Those that a shell could start, if it were not for this error.
    unfit: Vec<(&'static Agent, Error)>,
    /// How long an ask may wait, if there are to be hooks.
    approval: Option<Duration>,
    renewables: Vec<(EnvName, Arc<Renewable>)>,
    /// One of the user's hooks runs after each call.
    pub has_hook_after_call: bool,
}

impl Agents {
    pub fn of(client: &Client, job: &Job) -> Result<Self> {
        let (known, mut agents) = (known_agents()?, Self::default());
        let state_dir = &client.environment().state_dir;
        if let Some(invocation) = job.agent() {
            let choice = AgentChoice::of(invocation.agent, Some(job), Some(state_dir))?;
            agents.all.push((Role::Command(invocation), choice));
        }
        for agent in job.granted_agents()?.into_iter().skip(agents.all.len()) {
            agents.all.push((Role::Granted, AgentChoice::of(agent, Some(job), Some(state_dir))?));
        }
        // In a container, mounts that differ from run to run would keep runs from sharing it.
        let has_shims =
            !job.is_untrusted && !job.no_hooks && job.sandbox.backend == BackendKind::Native;
        for agent in known.iter().filter(|it| {
            has_shims && may_start(&job.argv, it) || job.helps.as_ref() == Some(&it.name)
        }) {
            let is_new = agents.all.iter().all(|(_, it)| it.agent.program() != agent.program());
            if is_new
                && (job.helps.is_some()
                    || find_program(agent.program().as_ref(), &job.cwd).is_some())
            {
                match AgentChoice::of(agent, Some(job), None) {
                    Ok(choice) => agents.all.push((Role::InShell, choice)),
                    Err(error) => agents.unfit.push((agent, error)),
                }
            }
        }
        if !agents.is_empty() && !job.no_hooks {
            agents.approval = Some(client.config()?.guard.approval);
        }
        Ok(agents)
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.unfit.is_empty()
    }

    fn granted(&self) -> impl Iterator<Item = &AgentChoice> {
        self.all.iter().filter(|(role, _)| !matches!(role, Role::InShell)).map(|(_, choice)| choice)
    }

    /// The job with the providers' hosts and keys, for this run only.
    pub fn widen(&self, job: &Job) -> Result<Job> {
        let mut wider = job.clone();
        for AgentChoice { provider, login, .. } in self.granted() {
            for host in hosts(&provider.traffic) {
                let there = provider.traffic.iter().filter(|one| one.to == host);
                let layer = match there.map(|one| one.requests.clone()).collect::<Option<Vec<_>>>()
                {
                    Some(requests) => allow_requests(&host, &requests)?,
                    None => allow(&host)?,
                };
                if wider.layers.iter().all(|given| given.name != layer.name) {
                    wider.layers.push(layer);
                }
            }
            let keys = provider.keys.iter().map(|key| (&key.variable, &key.to));
            for (variable, all) in keys.chain(login.iter().map(|it| (&it.variable, &it.to))) {
                // A key that the user has bound themselves goes nowhere else.
                for to in all
                    .iter()
                    .filter(|_| job.secrets.iter().all(|given| given.variable != *variable))
                {
                    let secret =
                        Credential { variable: variable.clone(), endpoints: vec![to.clone()] };
                    wider.secrets.extend((!wider.secrets.contains(&secret)).then_some(secret));
                }
            }
        }
        Ok(wider)
    }

    /// Finds which MCP servers the policy grants. Returns the values of all plain secrets, for the proxy.
    pub fn secrets(
        &mut self,
        job: &Job,
        inputs: &ViewInputs,
    ) -> Result<BTreeMap<OsString, OsString>> {
        let keys = Vec::from_iter(self.granted().flat_map(|it| &it.provider.keys));
        let text = |key: &Key| {
            if let KeySource::Text(value) = &key.source { Some(value.clone()) } else { None }
        };
        if let Some(key) = keys
            .iter()
            .find(|a| keys.iter().any(|b| a.variable == b.variable && text(a) != text(b)))
        {
            return Err(Error::refused(format!("two of this run's providers have different keys in {}", key.variable))
                .hint("give each agent a run of its own, so that neither key goes to the other's provider"));
        }
        let mut values = BTreeMap::new();
        for (role, choice) in &mut self.all {
            choice.read_mcp_servers(Some(&inputs.sources), &job.sandbox.workspace)?;
            let servers = choice.mcp_servers.iter().filter(|it| it.is_granted);
            values.extend(
                servers
                    .flat_map(|it| &it.secrets)
                    .map(|(name, value)| (name.as_str().into(), value.into())),
            );
            for Key { variable, source, .. } in &choice.provider.keys {
                if let (KeySource::Text(value), Role::Command(_) | Role::Granted) = (source, &role)
                {
                    values.insert(variable.as_str().into(), value.into());
                }
            }
        }
        Ok(values)
    }

    /// The secrets that the proxy must get anew from time to time. A run can write all of `writable`.
    pub fn renewables(
        &mut self,
        helpers: impl FnOnce() -> Helpers,
    ) -> Result<Vec<(EnvName, Arc<Renewable>)>> {
        let helpers = if self.all.is_empty() { Helpers::default() } else { helpers() };
        for (_, choice) in self.all.iter_mut().filter(|(role, _)| !matches!(role, Role::InShell)) {
            let mut last: Option<(&KeySource, Arc<Renewable>)> = None;
            for Key { variable, source, .. } in &choice.provider.keys {
                let renewable = match (source, last.take()) {
                    (KeySource::Text(_), _) => continue,
                    (KeySource::Command(line), Some((KeySource::Command(same), known)))
                        if line == same =>
                    {
                        known
                    }
                    _ => Renewable::new(Source::Key(source.clone(), helpers.clone())),
                };
                if let KeySource::Command(line) = source {
                    helpers.check(line)?;
                }
                self.renewables
                    .push((variable.clone(), Arc::clone(&last.insert((source, renewable)).1)));
            }
            self.renewables.extend(
                choice.login.iter().map(|it| (it.variable.clone(), Arc::clone(&it.renewable))),
            );
        }
        Ok(self.renewables.clone())
    }

    /// Returns once no login is being renewed.
    pub async fn settle(&self) {
        for (_, renewable) in &self.renewables {
            renewable.settle().await;
        }
    }

    /// Words the report for the command's agent. The log keeps what is taken out of it.
    pub fn edit(&self, job: &Job, report: &mut Report) {
        let Some((Role::Command(invocation), choice)) = self.all.first() else { return };
        if let End::NotFound(error) = &mut report.end
            && choice.program.is_none()
            && !invocation.is_fetched()
        {
            *error = invocation.agent.not_installed();
        }
        let futile = invocation.agent.futile_host(&job.argv[invocation.arguments..]);
        if let Ok(finished) = &mut report.finished {
            finished.denied.retain(|one| one.count > 1 || Some(&*one.egress.host) != futile);
        }
    }

    /// For a run that has talked to a server, and whose hooks have never called.
    pub fn tell_of_silent_hooks(&self, job: &Job, observer: &dyn RunObserver) {
        if let Some((Role::Command(Invocation { agent, arguments, .. }), _)) = self.all.first()
            && self.approval.is_some()
            && agent.dialect != Dialect::None
            && agent.holds_conversation(&job.argv[*arguments..])
        {
            let cause = agent.weakness.as_ref().map(|it| format!(". Note that {}", printable(it)));
            observer.note(&format!(
                "the hooks of {} gave no sign of life, so none of its calls was checked and the run is one step{}",
                agent.name,
                cause.unwrap_or_default()
            ));
        }
    }

    /// `proxy` has the placeholders.
    pub fn view(
        &mut self,
        job: &Job,
        spec: &Spec,
        proxy: &PlanAdditions,
        guard: SocketAddrV4,
        backend: &dyn Backend,
        observer: &dyn RunObserver,
    ) -> Result<View> {
        let place = backend.agent_place()?;
        let program = &place.hook_program;
        let hooks = self.approval.map(|approval| Hooks { program, guard: guard.into(), approval });
        let shim_path = |agent: &Agent| PathBuf::from(SHIM_DIRECTORY).join(agent.program());
        let mut setups = Vec::new();
        let mut view = build_for_agent(spec, &mut |seen| {
            let (mut all, mut unfit) = (AgentFiles::default(), self.unfit.clone());
            for (role, choice) in &self.all {
                let (agent, name) = (choice.agent, &choice.agent.name);
                let is_set =
                    |key: &&EnvName| proxy.env.iter().any(|(name, _)| name == key.as_str());
                let key = agent.keys().find(is_set).filter(|_| choice.provider.takes_vendors_key);
                let placeholder = key.map(EnvName::placeholder);
                let found = Place {
                    seen,
                    apart: place.scratch,
                    hooks,
                    placeholder: placeholder.as_deref(),
                };
                let found = choice.files(&found).and_then(|(setup, files)| {
                    let covered = files
                        .files
                        .iter()
                        .find_map(|(path, _)| RelPath::within(path, seen.workspace));
                    match (covered, role) {
                        (Some(path), Role::InShell) => Err(Error::refused(format!(
                            "{name} must be shown {path} without its hooks"
                        ))
                        .hint(format!("start the shell with `sandkeep run --agent {name}`"))),
                        (covered, _) => Ok((setup, files, covered)),
                    }
                });
                let (setup, mut files, covered) = match (found, role) {
                    (Err(error), Role::InShell) => {
                        unfit.push((agent, error));
                        continue;
                    }
                    (found, _) => found?,
                };
                let mut notes = Vec::from_iter(covered.map(|path| format!(
                    "{name} is shown {path} without its hooks, so git inside takes that file for modified; \
                     do not let it be committed, or use `--no-hooks`"
                )));
                notes.extend(lacks_line(agent, &setup.left_out));
                let no_key = match role {
                    Role::InShell => Some(format!(
                        "{name} has no key or provider in this run; start it with `sandkeep run --agent {name} -- …`"
                    )),
                    _ => choice
                        .how_to_get_key()
                        .filter(|_| key.is_none() && choice.program.is_some()),
                };
                match role {
                    Role::Command(invocation) => {
                        no_key.iter().chain(&notes).for_each(|note| observer.note(note));
                        files.programs.retain(|it| {
                            place.has_host_tools
                                || !invocation.is_fetched()
                                || Some(it) != choice.program.as_ref()
                        });
                    }
                    _ => all
                        .files
                        .push((shim_path(agent), agent.shim(&setup, &notes, no_key.as_deref()))),
                }
                all.append(files);
                setups.push((role, setup));
            }
            let refusal = |error: &Error| {
                format!(
                    "{error}{}",
                    error.hint.as_ref().map(|it| format!("; {it}")).unwrap_or_default()
                )
            };
            all.files.extend(
                unfit.iter().map(|(agent, error)| {
                    (shim_path(agent), Agent::refusing_shim(&refusal(error)))
                }),
            );
            Ok(all)
        })?;
        let (mut has_shims, mut has_hook_after_call) =
            (!self.unfit.is_empty() || setups.len() < self.all.len(), false);
        for (role, setup) in setups {
            for (path, additions) in &setup.state {
                amend_home(spec, path, |content| amend(content, additions));
            }
            has_hook_after_call |= setup.has_hook_after_call;
            match role {
                Role::Command(Invocation { arguments: at, .. }) => {
                    drop(view.plan.argv.splice(at..at, setup.arguments.iter().map(Into::into)))
                }
                _ => has_shims = true,
            }
            // A program may start an agent by another name than its shim's.
            for (name, value) in setup.env.into_iter().filter(|_| !matches!(role, Role::InShell)) {
                if spec.grants.env.iter().all(|(given, _)| *given != *name) {
                    view.plan.env.retain(|(passed, _)| *passed != *name);
                    view.plan.env.push((name.into(), value));
                }
            }
        }
        for (_, path) in view.plan.env.iter_mut().filter(|(name, _)| has_shims && name == "PATH") {
            *path = OsString::from_iter([SHIM_DIRECTORY.as_ref(), ":".as_ref(), path.as_os_str()]);
        }
        if job.helps.is_some() {
            view.plan.argv.splice(..0, place.hook_program.split(' ').map(Into::into));
        }
        view.plan.mounts.extend(place.hook_mount.filter(|_| hooks.is_some()));
        self.has_hook_after_call = has_hook_after_call;
        Ok(view)
    }
}

/// `job`, going on with the conversation that a rewind or its redo has chosen, if it asks for the newest.
pub async fn continued(client: &Client, job: &Job) -> Result<Job> {
    let mut job = job.clone();
    if let Some(Invocation { agent, arguments, .. }) = job.agent()
        && let Some(conversations) =
            agent.conversations.as_ref().filter(|it| it.continues_newest(&job.argv[arguments..]))
        && let Some(chosen) = client
            .call(FindConversation { sandbox: job.sandbox.id, agent: agent.name.clone() })
            .await?
    {
        let own = job.argv.split_off(arguments);
        job.argv.extend(conversations.resuming(&own, chosen.conversation.as_ref()));
    }
    Ok(job)
}

fn lacks_line(agent: &Agent, left_out: &[String]) -> Option<String> {
    let more = if left_out.len() > LACKS_SHOWN {
        " and more; `sandkeep agents` lists them all"
    } else {
        ""
    };
    (!left_out.is_empty()).then(|| {
        format!(
            "{} runs without {}{more}",
            agent.name,
            some_of(&left_out[..left_out.len().min(LACKS_SHOWN)])
        )
    })
}

pub fn bind(source: PathBuf, target: PathBuf, access: MountAccess) -> Result<Mount> {
    let kind = MountKind::Bind { source: HostPath::new(source)?, access };
    Ok(Mount { target: HostPath::new(target)?, kind })
}
