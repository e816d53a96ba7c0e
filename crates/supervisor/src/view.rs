//! Putting together a run's policy, and what it will see.

use std::path::Path;

use sandkeep_client::Client;
use sandkeep_confine::{MountGuardKind, MountKind};
use sandkeep_credentials::Helpers;
use sandkeep_hostview::{Spec, View};
use sandkeep_policy::{Credential, PathPattern, Policy, Roots, Verdict};
use sandkeep_policy_formats::{compile, run_grants, secret};
use sandkeep_protocol::event::WorkspaceRules;
use sandkeep_protocol::runtime::{Private, PrivateDir, Sandbox};
use sandkeep_protocol::users::HOSTED_WORKSPACE;
use sandkeep_types::{Error, HostPath, Result, printable, some_of};

use crate::agent::obeyed_paths;
use crate::backend::{self, Backend};
use crate::job::is_for_the_bus;
use crate::{Job, Sources};

/// What a view is made from.
pub struct ViewInputs {
    pub sources: Sources,
    pub policy: Policy,
    pub private: Private,
    /// The part of the view that a container has of its own.
    container: Option<sandkeep_hostview::ContainerView>,
    has_broker: bool,
    other_workspaces: Vec<HostPath>,
}

impl ViewInputs {
    pub async fn of(client: &Client, job: &Job) -> Result<(Self, Box<dyn Backend>)> {
        let private = client.call(PrivateDir { sandbox: job.sandbox.id });
        let (mut sources, private) = tokio::try_join!(Sources::of(client, &job.sandbox), private)?;
        if private.waited {
            sources = Sources::of(client, &job.sandbox).await?;
        }
        sources.this_run.clone_from(&job.layers);
        let mut policy = sources.compile()?;
        if !job.secrets.is_empty() {
            let layers = job.secrets.iter().map(|credential| secret(credential, &policy));
            sources.this_run.extend(layers.collect::<Result<Vec<_>>>()?);
            policy = sources.compile()?;
        }
        check_grants(job, &sources)?;
        check_sent_secrets(job, &sources, &policy)?;
        let backend = backend::of(client, job, &private).await?;
        let (container, has_broker) = (backend.own_view(job, &policy), backend.has_broker());
        Ok((
            Self { sources, policy, private, container, has_broker, other_workspaces: Vec::new() },
            backend,
        ))
    }

    pub fn spec(&self, client: &Client, job: &Job) -> Spec<'_> {
        let (environment, Private { path, state_dir, seen_at, .. }) =
            (client.environment(), self.private.clone());
        let env = job.environment();
        let obeyed =
            self.sources.home.as_ref().map(|home| obeyed_paths(&env, home)).unwrap_or_default();
        Spec {
            workspace: job.sandbox.workspace.clone(),
            seen_at,
            cwd: job.cwd.clone(),
            argv: job.argv.clone(),
            env,
            home: self.sources.home.clone(),
            hidden: vec![environment.state_dir.clone(), environment.config_dir.clone(), state_dir],
            private_dir: path,
            policy: &self.policy,
            grants: job.grants.clone(),
            limits: job.limits,
            has_broker: self.has_broker,
            git_user: job.git_user.clone(),
            obeyed,
            other_workspaces: self.other_workspaces.clone(),
            container: self.container.clone(),
            hosted_at: job
                .sandbox
                .owner
                .as_ref()
                .and_then(|_| HostPath::new(HOSTED_WORKSPACE).ok()),
        }
    }

    /// Makes known the node's other workspaces, which runs have written too.
    pub async fn find_other_workspaces(&mut self, client: &Client, job: &Job) -> Result<()> {
        let here = client.sandboxes().await?.into_iter().filter(|it| it.node == job.sandbox.node);
        self.other_workspaces = here.map(|it| it.workspace).collect();
        Ok(())
    }

    /// Where a program that is started outside for this run must not come from.
    pub fn helpers(&self, job: &Job) -> Helpers {
        let Sources { workspace, home, .. } = &self.sources;
        let roots = Roots { workspace, home: home.as_ref().unwrap_or(workspace) };
        let by_policy = self.policy.filesystem().write.iter().map(|pattern| pattern.base(roots));
        let by_flag = job
            .grants
            .write
            .iter()
            .chain(&job.grants.write_uncovered)
            .map(|path| job.cwd.join(path));
        let all = by_policy.chain(by_flag).chain([workspace.to_path_buf()]);
        Helpers {
            writable: all.map(|path| path.canonicalize().unwrap_or(path)).collect(),
            other_workspaces: self.other_workspaces.iter().map(|it| it.to_path_buf()).collect(),
        }
    }

    pub fn workspace_rules(&self, view: &View) -> WorkspaceRules {
        let (Sources { workspace, home, .. }, rules) = (&self.sources, self.policy.filesystem());
        let home = home.as_ref().and_then(|home| HostPath::new(home.canonicalize().ok()?).ok());
        let roots = Roots { workspace, home: home.as_ref().unwrap_or(workspace) };
        let denies = rules.deny_read.iter().chain(&rules.deny_write);
        let denied = denies.filter(|deny| deny.could_match_beneath(workspace, roots)).cloned();
        WorkspaceRules {
            protected: if self.sources.hosted.is_some() {
                Vec::new()
            } else {
                [&*rules.protect, &view.user_settings.paths].concat()
            },
            denied: denied.collect(),
            home,
            hooks_paths: view.user_settings.hooks_paths.clone(),
        }
    }
}

/// A stored layer binds the node's variable. The caller's value of that name must not go there too.
fn check_sent_secrets(job: &Job, sources: &Sources, policy: &Policy) -> Result<()> {
    let is_sent = |one: &&Credential| {
        job.variables.iter().any(|(name, value)| name == one.variable.as_str() && value.is_some())
    };
    for Credential { variable, endpoints } in policy.credentials().iter().filter(is_sent) {
        let own = compile(&sources.this_run)?;
        let named = own.credentials().iter().find(|one| one.variable == *variable);
        if let Some(to) =
            endpoints.iter().find(|to| named.is_none_or(|it| !it.endpoints.contains(to)))
        {
            return Err(Error::refused(format!("the sandbox's policy would also send your {variable} to {to}"))
                .hint(format!("add `--secret {variable}@{to}` to agree, or use the node's own with `node:{variable}`")));
        }
    }
    Ok(())
}

/// A flag can lift neither a deny nor the ceiling, and one that tries is an error.
fn check_grants(job: &Job, sources: &Sources) -> Result<()> {
    let grants = &job.grants;
    if let Some((name, _)) = grants.env.iter().find(|(name, _)| is_for_the_bus(name)) {
        let name = printable(name.as_encoded_bytes());
        return Err(Error::refused(format!(
            "--env {name}: no run is given the way into the cluster"
        ))
        .hint("if it needs a server of its own, pass that under another name"));
    }
    if sources.ceiling.is_empty() && grants.env.is_empty() {
        return Ok(());
    }
    let patterns = |paths: &mut dyn Iterator<Item = &std::path::PathBuf>| -> Result<Vec<_>> {
        let real = paths.filter_map(|path| job.cwd.join(path).canonicalize().ok());
        real.map(|path| PathPattern::literal(&path)).collect()
    };
    let read = patterns(&mut grants.read.iter())?;
    let write =
        patterns(&mut grants.write.iter().chain(&grants.write_uncovered).chain(&grants.sockets))?;
    let names: Vec<_> = grants.env.iter().map(|(name, _)| name.to_string_lossy()).collect();
    let mut sources = sources.clone();
    sources.this_run.push(run_grants(&read, &write, &names)?);
    let policy = sources.compile()?;

    let is_ours = |name| sources.this_run.iter().any(|layer| layer.name == name);
    let withheld: Vec<_> =
        policy.withheld().iter().filter(|one| is_ours(one.layer.clone())).collect();
    if !withheld.is_empty() {
        return Err(Error::refused(format!(
            "this machine's ceiling does not {}",
            some_of(&withheld)
        ))
        .hint("only an administrator can change that, in /etc/sandkeep/policy.d"));
    }
    grants.env.iter().try_for_each(|(name, _)| match policy.check_env(name) {
        Verdict::Deny(denial) => Err(Error::from(denial).context("--env")),
        _ => Ok(()),
    })
}

/// What a run with no grants would see. It creates nothing.
pub async fn describe(client: &Client, sandbox: &Sandbox) -> Result<View> {
    let job = Job::new(sandbox.clone(), Vec::new());
    sandkeep_hostview::describe(&ViewInputs::of(client, &job).await?.0.spec(client, &job))
}

/// What every run may write beside the workspace, and so a snapshot must hold. Where no run could
/// start, that is nothing.
pub async fn roots_of(client: &Client, sandbox: &Sandbox) -> Vec<HostPath> {
    describe(client, sandbox).await.map(|view| view.roots).unwrap_or_default()
}

/// Whether the host's `path`, which has no link in it, can be read in `view`.
pub fn shows(view: &View, path: &Path) -> bool {
    let holder = view.plan.mounts.iter().rfind(|mount| path.starts_with(&mount.target));
    let mut hidden = view.plan.guards.iter().filter(|guard| guard.kind == MountGuardKind::Hidden);
    holder.is_some_and(|mount| {
        matches!(
            mount.kind,
            MountKind::Bind { .. } | MountKind::Followed { .. } | MountKind::Overlay { .. }
        )
    }) && !hidden.any(|guard| path.starts_with(&guard.path))
}
