//! What a run could read and write. A diff and an undo are not confined, so they are held to it.

use std::path::PathBuf;

use sandkeep_client::Client;
use sandkeep_client::protocol::PathSet;
use sandkeep_client::protocol::runtime::{Backend, Restored, Sandbox};
use sandkeep_client::protocol::snapshot::Vet;
use sandkeep_confine::{Guard, GuardKind};
use sandkeep_policy::{Effect, Policy, Roots, Statement};
use sandkeep_supervisor::describe;
use sandkeep_types::{Error, HostPath, RelPath, Result, some_of};

use crate::paths::resolve;

pub struct Bounds {
    policy: Policy,
    workspace: HostPath,
    home: PathBuf,
    /// The policy goes by spelling. These also cover what a denied link leads to.
    guards: Vec<Guard>,
    /// What every run may write beside the workspace. Another run may have been granted more.
    other_roots: Vec<HostPath>,
}

impl Bounds {
    pub async fn of(client: &Client, sandbox: &Sandbox) -> Result<Self> {
        let sources = client.policy_sources(sandbox).await?;
        let (guards, other_roots) = match sandbox.backend {
            Backend::Native => {
                describe(client, sandbox).await.map(|view| (view.plan.guards, view.roots))?
            }
            _ => (Vec::new(), sandkeep_supervisor::roots_of(client, sandbox).await),
        };
        let home = sources.home.as_deref().map_or("/".into(), resolve);
        Ok(Self {
            policy: sources.compile()?,
            workspace: sources.workspace,
            home,
            guards,
            other_roots,
        })
    }

    fn roots(&self) -> Roots<'_> {
        Roots { workspace: &self.workspace, home: &self.home }
    }

    fn guards_over(&self, path: &RelPath) -> impl Iterator<Item = &Guard> {
        let path = path.under(&self.workspace);
        self.guards.iter().filter(move |guard| path.starts_with(&guard.path))
    }

    /// `verdict` is the policy's, which does not know of a git directory outside the workspace.
    fn reaches(&self, path: &RelPath, verdict: &sandkeep_policy::Verdict) -> bool {
        match path.is_outside() {
            true => {
                self.other_roots.iter().any(|root| path.under(&self.workspace).starts_with(root))
                    && (verdict.passes() || sandkeep_client::protocol::git_dir_of(path).is_some())
            }
            false => verdict.passes(),
        }
    }

    pub fn can_read(&self, path: &RelPath) -> bool {
        self.reaches(path, &self.policy.check_read(&path.under(&self.workspace), self.roots()))
            && self.guards_over(path).all(|guard| guard.kind != GuardKind::Hidden)
    }

    fn can_write(&self, path: &RelPath) -> bool {
        let nearest = self.guards_over(path).max_by_key(|guard| guard.path.as_bytes().len());
        let whole = path.under(&self.workspace);
        self.reaches(path, &self.policy.check_write(&whole, self.roots()))
            && sandkeep_protect::policy_denial(&self.policy, &self.workspace, &whole).is_none()
            && nearest.is_none_or(|guard| guard.kind == GuardKind::Writable)
    }

    /// A step may hold the user's edit of `sandkeep.yaml`, and an undo may have taken away a hook
    /// that a live run had planted. Neither is the client's to reverse.
    pub async fn check(&self, client: &Client, planned: &Restored) -> Result<()> {
        let [present, wanted] = planned.trees;
        let vet = Vet {
            workspace: self.workspace.clone(),
            protected: self.policy.filesystem().protect.clone(),
            baselines: vec![present],
            accepted: Vec::new(),
            present,
            wanted,
        };
        let mut barred = client.call(vet).await?.withheld;
        let mut changes = client.changes(planned.trees, PathSet::ALL, false);
        while let Some(change) = changes.next().await? {
            barred.extend(Some(change.path).filter(|path| !self.can_write(path)));
        }
        barred.sort();
        barred.dedup();
        if barred.is_empty() {
            return Ok(());
        }
        Err(Error::refused(format!(
            "nothing was changed: this would change {}, which a run may not write",
            some_of(&barred)
        ))
        .hint("ask the user to do it; or, for an undo, name the other files in `paths`"))
    }
}

pub async fn rules_of(client: &Client, sandbox: &Sandbox) -> Result<Vec<Statement>> {
    Ok(client.policy_sources(sandbox).await?.compile()?.summary().rules)
}

/// A grant that has gone since `then`, or a restriction that has come.
pub fn narrowing(then: &[Statement], now: &[Statement]) -> Option<String> {
    let lost = then.iter().find(|rule| rule.effect == Effect::Allow && !now.contains(rule));
    let gained = now.iter().find(|rule| rule.effect != Effect::Allow && !then.contains(rule));
    lost.map(|rule| format!("lost `{rule}`")).or(gained.map(|rule| format!("gained `{rule}`")))
}
