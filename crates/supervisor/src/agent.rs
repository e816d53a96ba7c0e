//! What a run gains when its command is a known agent.

use std::collections::{BTreeMap, HashSet};
use std::env;
use std::ffi::{OsStr, OsString};
use std::net::SocketAddrV4;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::OFlags;
use sandkeep_agents::{
    Agent, AgentSetup, Hooks, Invocation, ProviderAccess, SharedLogin, Situation, UserChoices,
    Vendor, amend,
};
use sandkeep_client::{Client, home};
use sandkeep_confine::{End, Mount, MountAccess, MountKind, PlanAdditions};
use sandkeep_hostview::{AgentFiles, Seen, Spec, View, amend_home, build_for_agent};
use sandkeep_policy::Credential;
use sandkeep_policy_formats::allow;
use sandkeep_types::{Error, HostPath, RelPath, Result, some_of};

use crate::backend::Backend;
use crate::{Job, Report, RunObserver, read_limited};

/// Skills that are not for one CLI alone.
const COMMON_SKILLS: &str = ".agents/skills/*";

pub struct AgentRun {
    invocation: Invocation,
    program: Option<PathBuf>,
    variables: BTreeMap<OsString, OsString>,
    provider: ProviderAccess,
    /// The directory that holds the user's login, if they have one.
    login: Option<PathBuf>,
    /// How long an ask may wait, if there are to be hooks.
    approval: Option<Duration>,
}

/// Where `sandkeep login` keeps the login that serves every sandbox.
pub fn login_directory(state_dir: &Path, agent: Agent) -> PathBuf {
    state_dir.join("logins").join(agent.name())
}

/// The file that a shell in `cwd` would run for `name`.
pub fn find_program(name: &OsStr, cwd: &Path) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories: Vec<_> = match name.as_encoded_bytes().contains(&b'/') {
        true => vec![PathBuf::new()],
        false => env::split_paths(&path).collect(),
    };
    directories.into_iter().map(|directory| cwd.join(directory).join(name)).find(|path| {
        path.metadata()
            .is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
    })
}

fn lookup(variables: &BTreeMap<OsString, OsString>, name: &str) -> Option<String> {
    let value = variables.get(OsStr::new(name))?.to_str()?.trim();
    (!value.is_empty()).then(|| value.to_owned())
}

/// The agent's variables: the caller's, over them those that `--env` sets, and last those of `env`.
fn variables(job: &Job, invocation: &Invocation) -> BTreeMap<OsString, OsString> {
    let set = job.grants.env.iter().filter_map(|(name, to)| Some((name.clone(), to.clone()?)));
    let mut all: BTreeMap<_, _> = job.environment().into_iter().chain(set).collect();
    for (name, value) in &invocation.variables {
        all.insert(name.into(), value.clone().unwrap_or_default().into());
    }
    // Settings in another directory than the usual one are not protected from runs, so they choose nothing.
    let moved_by = OsStr::new(invocation.agent.vendor().moved_by.0);
    all.remove(moved_by);
    all.extend(job.environment().remove_entry(moved_by));
    all
}

fn is_passed(job: &Job, invocation: &Invocation, name: &str) -> bool {
    job.grants.env.iter().any(|(given, _)| given == name)
        || invocation.variables.iter().any(|(given, _)| given == name)
}

/// By the variables and settings of this machine. With no job, by this process's variables alone.
pub fn chosen_provider(agent: Agent, job: Option<&Job>) -> Result<ProviderAccess> {
    let started = job.and_then(|job| Some((job, job.agent()?)));
    let all =
        started.as_ref().map_or_else(|| env::vars_os().collect(), |(job, it)| variables(job, it));
    agent.provider(&UserChoices {
        arguments: started.as_ref().map_or(&[], |(job, it)| &job.argv[it.arguments..]),
        variables: &|name| lookup(&all, name),
        is_passed: &|name| started.as_ref().is_some_and(|(job, it)| is_passed(job, it, name)),
        read: &|path| read_limited(path, OFlags::NONBLOCK).ok(),
        home: home().as_deref().unwrap_or(Path::new("/nonexistent")),
    })
}

impl AgentRun {
    pub fn of(client: &Client, job: &Job) -> Result<Option<Self>> {
        let Some(invocation) = job.agent() else { return Ok(None) };
        let agent = invocation.agent;
        let provider =
            job.provider.clone().map_or_else(|| chosen_provider(agent, Some(job)), Ok)?;
        let is_typed = |name: &str| invocation.variables.iter().any(|(given, _)| given == name);
        if let Some((name, _)) = provider.keys.iter().find(|(name, _)| is_typed(name.as_str())) {
            return Err(Error::refused(format!(
                "the sandbox would see the value that `env` gives {name}"
            ))
            .hint(format!("put `{name}=…` before `sandkeep`, and it stays outside")));
        }
        // This node's login is not for a provider that a caller elsewhere has chosen.
        let takes_login = provider.takes_vendors_key && job.provider.is_none();
        let login = login_directory(&client.environment().state_dir, agent).canonicalize().ok();
        let login = login.filter(|_| takes_login).filter(|login| {
            login.join(agent.vendor().login.1).symlink_metadata().is_ok_and(|file| file.is_file())
        });
        Ok(Some(Self {
            program: find_program(&job.argv[invocation.program], &job.cwd),
            variables: variables(job, &invocation),
            invocation,
            provider,
            login,
            approval: (!job.no_hooks).then_some(client.config()?.guard.approval),
        }))
    }

    /// The job with the provider's hosts and keys, for this run only.
    pub fn widen(&self, job: &Job) -> Result<Job> {
        let (mut job, ProviderAccess { api, keys, .. }) = (job.clone(), &self.provider);
        let login_hosts = self.provider.login_hosts(self.invocation.agent, self.login.is_some())?;
        for host in api.iter().chain(&login_hosts) {
            let layer = allow(host)?;
            if job.layers.iter().all(|given| given.name != layer.name) {
                job.layers.push(layer);
            }
        }
        // A key that the user has bound themselves goes nowhere else.
        for (variable, _) in keys {
            if job.secrets.iter().all(|given| given.variable != *variable) {
                let endpoints = Vec::from_iter(api.clone());
                job.secrets.push(Credential { variable: variable.clone(), endpoints });
            }
        }
        Ok(job)
    }

    /// With their values, for the proxy.
    pub fn keys(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.provider.keys.iter().map(|(name, value)| (name.as_str().into(), value.into()))
    }

    /// Words the report for this agent. The log keeps what is taken out of it.
    pub fn edit(&self, job: &Job, report: &mut Report) {
        if let End::NotFound(error) = &mut report.end
            && self.program.is_none()
            && !self.invocation.is_fetched()
        {
            *error = self.invocation.agent.not_installed();
        }
        let futile = self.invocation.agent.futile_host(&job.argv[self.invocation.arguments..]);
        if let Ok(finished) = &mut report.finished {
            finished.denied.retain(|one| one.count > 1 || Some(&*one.egress.host) != futile);
        }
    }

    /// `proxy` has the placeholders.
    pub fn view(
        &self,
        job: &Job,
        spec: &Spec,
        proxy: &PlanAdditions,
        guard: SocketAddrV4,
        backend: &dyn Backend,
        observer: &dyn RunObserver,
    ) -> Result<View> {
        let Invocation { agent, arguments, .. } = self.invocation;
        let vendor = agent.vendor();
        let placeholder = self.provider.vendors_key(agent).and_then(|key| {
            proxy.env.iter().find(|(name, _)| name == key.as_str()).and_then(|(_, to)| to.to_str())
        });
        if self.provider.takes_vendors_key
            && placeholder.is_none()
            && self.login.is_none()
            && self.program.is_some()
        {
            observer.note(&format!(
                "{agent} has no key here: export {}, or run `sandkeep login {agent}` once",
                vendor.keys.first().unwrap_or(&"one")
            ));
        }
        let place = backend.agent_place()?;
        let program = &place.hook_program;
        let hooks = self.approval.map(|approval| Hooks { program, guard: guard.into(), approval });
        let mut agent_setup = AgentSetup::default();
        let mut view = build_for_agent(spec, &mut |seen| {
            let variables = &|name: &str| lookup(&self.variables, name);
            let Seen { home, workspace, cwd, on_host, read, own_file } = *seen;
            agent_setup = agent.agent_setup(&Situation {
                arguments: &spec.argv[arguments..],
                provider: &self.provider,
                is_passed: &|name| is_passed(job, &self.invocation, name),
                own_file: &|path| own_file(&on_host(path)),
                has_login: self.login.is_some() && placeholder.is_none(),
                hooks,
                variables,
                read: &|path| read(&on_host(path)),
                is_there: &|path| {
                    let path = on_host(path);
                    path.exists() || path.ancestors().any(Path::is_symlink)
                },
                apart: place.scratch,
                home,
                workspace,
                cwd,
                placeholder,
            })?;
            if let Some(SharedLogin::File(at)) = &agent_setup.login {
                // So that the view knows of its mount point, and takes it away afterwards.
                agent_setup.files.push((at.clone(), Vec::new()));
            }
            for path in
                agent_setup.files.iter().filter_map(|(path, _)| RelPath::within(path, workspace))
            {
                observer.note(&format!(
                    "{agent} is shown {path} without its hooks, so git inside takes that file for modified; \
                     do not let it be committed, or use `--no-hooks`"
                ));
            }
            let Vendor { directory, belongings, .. } = vendor;
            let (from, to) =
                (on_host(&agent.host_directory(variables, home)), home.join(directory));
            let shared = belongings.iter().map(|name| (from.join(name), to.join(name)));
            let common = (on_host(&home.join(COMMON_SKILLS)), home.join(COMMON_SKILLS));
            let named = agent_setup.shared.iter().map(|path| (on_host(path), resolve_dots(path)));
            let is_shown = place.has_host_tools || !self.invocation.is_fetched();
            Ok(AgentFiles {
                program: self.program.clone().filter(|_| is_shown),
                shared: shared.chain([common]).chain(named).collect(),
                files: std::mem::take(&mut agent_setup.files),
            })
        })?;
        for (path, additions) in &agent_setup.state {
            amend_home(spec, path.as_ref(), |content| amend(content, additions));
        }
        let mut named = HashSet::new();
        agent_setup.left_out.retain(|what| named.insert(what.clone()));
        if !agent_setup.left_out.is_empty() {
            observer.note(&format!("{agent} runs without {}", some_of(&agent_setup.left_out)));
        }
        let plan = &mut view.plan;
        plan.argv.splice(arguments..arguments, agent_setup.arguments.iter().map(Into::into));
        let of_provider = self.provider.env.iter().map(|(name, value)| (&**name, value.into()));
        for (name, value) in agent_setup.env.into_iter().chain(of_provider) {
            if spec.grants.env.iter().all(|(given, _)| given != name) {
                plan.env.retain(|(passed, _)| passed != name);
                plan.env.push((name.into(), value));
            }
        }
        plan.mounts.extend(place.hook_mount.filter(|_| hooks.is_some()));
        if let Some((login, shared)) = self.login.as_ref().zip(agent_setup.login) {
            plan.mounts.push(match shared {
                SharedLogin::File(at) => bind(login.join(vendor.login.1), at, MountAccess::Write),
                SharedLogin::Directory(at) => bind(login.clone(), at, MountAccess::Write),
            }?);
        }
        Ok(view)
    }
}

/// `path` with no `..` in it, by its spelling.
fn resolve_dots(path: &Path) -> PathBuf {
    let inner = RelPath::root().resolve(path.as_os_str().as_encoded_bytes(), "/".as_ref());
    inner.unwrap_or_default().under("/".as_ref())
}

pub fn bind(source: PathBuf, target: PathBuf, access: MountAccess) -> Result<Mount> {
    let kind = MountKind::Bind { source: HostPath::new(source)?, access };
    Ok(Mount { target: HostPath::new(target)?, kind })
}
