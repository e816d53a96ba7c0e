//! What to run, and what it is given for this once.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandkeep_agents::{Agent, Invocation, ProviderAccess};
use sandkeep_confine::Limits;
use sandkeep_egress::{Pin, Publish};
use sandkeep_hostview::RunGrants;
use sandkeep_policy::{Credential, Layer};
use sandkeep_protocol::event;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{AgentName, Error, HostPath, Result, RunId, printable};

use crate::{Sources, find_agent, known_agents};

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Job {
    pub sandbox: Sandbox,
    pub argv: Vec<OsString>,
    pub cwd: HostPath,
    pub grants: RunGrants,
    pub layers: Vec<Layer>,
    pub secrets: Vec<Credential>,
    pub pins: Vec<Pin>,
    pub publish: Vec<Publish>,
    pub limits: Limits,
    pub service: bool,
    /// A connection that no rule allows waits for the user.
    pub asks: bool,
    /// A known agent gets its hosts and settings, but the kernel alone confines it, in one step.
    pub no_hooks: bool,
    /// The command gets nothing of an agent's, whatever its name. A run can give that name to any file.
    pub is_untrusted: bool,
    /// The agents that the command may start, with all that each would get as the command.
    pub agents: Vec<AgentName>,
    /// The command is one of Sandkeep's own, which may start this agent as a shell would.
    pub helps: Option<AgentName>,
    /// The providers that a caller on another machine has chosen for its agents.
    pub providers: Vec<(AgentName, ProviderAccess)>,
    /// First run a devcontainer's commands for a new container.
    pub set_up: bool,
    /// What replaces or unsets variables of the supervisor's, for a caller on another machine.
    pub variables: Vec<(OsString, Option<OsString>)>,
    /// The names of all the variables that such a caller has.
    pub callers_names: Vec<OsString>,
    /// Such a caller's git identity: keys of the section `user`, with their values.
    pub git_user: Vec<(String, String)>,
    /// The command is the server of a hosted sandbox's commands and files.
    pub is_envd: bool,
    /// For a caller that must know it beforehand.
    pub id: Option<RunId>,
}

pub fn check_cwd(cwd: &Path) -> Result<()> {
    let shown = printable(cwd.as_os_str().as_encoded_bytes());
    let error = || {
        Error::usage(format!("{shown} is not a directory to start in"))
            .hint("name another with `--cwd`")
    };
    cwd.is_dir().then_some(()).ok_or_else(error)
}

/// No rule or flag passes these variables on.
pub(crate) fn is_for_the_bus(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"SANDKEEP_NATS_") || name == sandkeep_config::GATEWAY_TOKEN
}

impl Job {
    /// At the top of the workspace, with nothing beyond the sandbox's policy.
    pub fn new(sandbox: Sandbox, argv: Vec<OsString>) -> Self {
        Self {
            cwd: sandbox.workspace.clone(),
            sandbox,
            argv,
            grants: RunGrants::default(),
            layers: Vec::new(),
            secrets: Vec::new(),
            pins: Vec::new(),
            publish: Vec::new(),
            limits: Limits::default(),
            service: false,
            asks: false,
            no_hooks: false,
            is_untrusted: false,
            agents: Vec::new(),
            helps: None,
            providers: Vec::new(),
            set_up: false,
            variables: Vec::new(),
            callers_names: Vec::new(),
            git_user: Vec::new(),
            is_envd: false,
            id: None,
        }
    }

    /// The agent that the command is.
    pub fn agent(&self) -> Option<Invocation<'static>> {
        Invocation::of(&self.argv, known_agents().ok()?).filter(|_| !self.is_untrusted)
    }

    /// That one first, and then those that the command may start.
    pub fn granted_agents(&self) -> Result<Vec<&'static Agent>> {
        let mut all = Vec::from_iter(self.agent().map(|it| it.agent));
        for name in self.agents.iter().filter(|_| !self.is_untrusted) {
            let agent = find_agent(name.as_str())?;
            all.extend(all.iter().all(|it| it.name != agent.name).then_some(agent));
        }
        Ok(all)
    }

    /// The caller's environment, from which the policy picks the command's.
    pub(crate) fn environment(&self) -> BTreeMap<OsString, OsString> {
        let mut all = if self.sandbox.owner.is_some() {
            crate::hosted::environment()
        } else {
            std::env::vars_os().collect()
        };
        for (name, value) in &self.variables {
            match value {
                Some(value) => all.insert(name.clone(), value.clone()),
                None => all.remove(name),
            };
        }
        all.retain(|name, _| !is_for_the_bus(name));
        all
    }

    /// Runtime cuts it shorter still; this only keeps it within a message. A secret that the
    /// caller's shell put in an argument stays out of the log.
    pub(crate) fn command_on_record(&self, secrets: &[Credential]) -> Vec<String> {
        let environment = self.environment();
        let values = secrets.iter().filter_map(|one| {
            Some((
                &one.variable,
                environment.get(OsStr::new(one.variable.as_str()))?.to_str()?.to_owned(),
            ))
        });
        let values: Vec<_> = values.filter(|(_, value)| !value.trim().is_empty()).collect();
        let word = |word: &OsString| {
            let hide = |text: String, (name, value): &(_, String)| {
                text.replace(&printable(value.trim()), &format!("${name}"))
            };
            values.iter().fold(printable(word.as_bytes()), hide).chars().take(1024).collect()
        };
        self.argv.iter().take(100).map(word).collect()
    }

    pub(crate) fn grants_on_record(&self, sources: &Sources) -> event::Grants {
        let absolute = |paths: &[PathBuf]| {
            paths.iter().filter_map(|path| HostPath::new(self.cwd.join(path)).ok()).collect()
        };
        let RunGrants { read, write, write_uncovered, sockets, env } = &self.grants;
        let trusted = sources.project.iter().filter(|file| file.trusted).map(|f| &f.loaded.layer);
        event::Grants {
            read: absolute(read),
            write: absolute(&[&write[..], write_uncovered].concat()),
            sockets: absolute(sockets),
            env: env.iter().map(|(name, _)| printable(name.as_bytes())).collect(),
            layers: sources.this_run.iter().chain(trusted).map(|one| one.name.clone()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use sandkeep_protocol::runtime::{BackendKind, Strategy};
    use sandkeep_types::{SandboxId, Timestamp};

    use super::*;

    fn job(argv: &[&str], variables: &[(&str, Option<&str>)]) -> Job {
        let sandbox = Sandbox {
            id: SandboxId([1; 12]),
            name: "box".parse().unwrap(),
            workspace: HostPath::new("/project").unwrap(),
            backend: BackendKind::Native,
            strategy: Strategy::Snapshot,
            node: "test".parse().unwrap(),
            created_at: Timestamp::now(),
            destroyed: false,
            owner: None,
            moves: 0,
            settings: Default::default(),
        };
        let variables =
            variables.iter().map(|(name, value)| (name.into(), value.map(Into::into))).collect();
        Job { variables, ..Job::new(sandbox, argv.iter().map(Into::into).collect()) }
    }

    #[test]
    fn a_callers_variables_replace_or_unset_the_supervisors_but_never_open_the_bus() {
        let value = |variables: &[_], name: &str| {
            job(&[], variables).environment().remove(OsStr::new(name))
        };
        assert_eq!(value(&[], "PATH"), std::env::var_os("PATH"));
        assert_eq!(value(&[("PATH", Some("/callers"))], "PATH"), Some("/callers".into()));
        assert_eq!(value(&[("PATH", None)], "PATH"), None);
        assert_eq!(value(&[("SANDKEEP_NATS_URL", Some("nats://a"))], "SANDKEEP_NATS_URL"), None);
    }

    #[test]
    fn a_secret_in_an_argument_stays_out_of_the_log() {
        let job = job(
            &["curl", "Bearer the-value", "other-value"],
            &[("TOKEN", Some("the-value\n")), ("OTHER", Some("other-value"))],
        );
        let secrets = ["TOKEN@a.test".parse().unwrap()];
        assert_eq!(job.command_on_record(&secrets), ["curl", "Bearer $TOKEN", "other-value"]);
    }
}
