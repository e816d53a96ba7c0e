//! What to run, and what it is given for this once.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use sandkeep_client::Sources;
use sandkeep_confine::Limits;
use sandkeep_egress::{Pin, Publish};
use sandkeep_hostview::Grants;
use sandkeep_policy::{Credential, Layer};
use sandkeep_protocol::event;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{HostPath, RunId, printable};

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Job {
    pub sandbox: Sandbox,
    pub argv: Vec<OsString>,
    pub cwd: HostPath,
    pub grants: Grants,
    pub layers: Vec<Layer>,
    pub secrets: Vec<Credential>,
    pub pins: Vec<Pin>,
    pub publish: Vec<Publish>,
    pub limits: Limits,
    pub service: bool,
    /// A known agent gets its hosts and settings, but the kernel alone confines it, in one step.
    pub no_hooks: bool,
    /// First run a devcontainer's commands for a new container.
    pub set_up: bool,
    /// For a caller that must know it beforehand.
    pub id: Option<RunId>,
}

impl Job {
    /// At the top of the workspace, with nothing beyond the sandbox's policy.
    pub fn new(sandbox: Sandbox, argv: Vec<OsString>) -> Self {
        let cwd = sandbox.workspace.clone();
        let (grants, layers, secrets, pins, publish, limits, service) = Default::default();
        let (no_hooks, set_up, id) = Default::default();
        Self {
            sandbox,
            argv,
            cwd,
            grants,
            layers,
            secrets,
            pins,
            publish,
            limits,
            service,
            no_hooks,
            set_up,
            id,
        }
    }

    /// Runtime cuts it shorter still; this only keeps it within a message. A secret that the
    /// caller's shell put in an argument stays out of the log.
    pub(crate) fn command_on_record(&self, secrets: &[Credential]) -> Vec<String> {
        let values = secrets
            .iter()
            .filter_map(|one| Some((&one.variable, std::env::var(one.variable.as_str()).ok()?)));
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
        let Grants { read, write, write_uncovered, sockets, env } = &self.grants;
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
