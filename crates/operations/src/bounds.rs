//! What a run could read and write. A diff and an undo are not confined, so they are held to it.

use std::path::PathBuf;

use sandkeep_client::Client;
use sandkeep_confine::{MountGuard, MountGuardKind};
use sandkeep_policy::{Effect, Policy, Roots, Statement};
use sandkeep_policy_formats::{Stack, compile_stack};
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::{Restored, Sandbox};
use sandkeep_protocol::snapshot::Vet;
use sandkeep_supervisor::{Sources, describe};
use sandkeep_types::{Error, HostPath, RelPath, Result, some_of};
use serde::{Deserialize, Serialize};

use crate::Session;
use crate::paths::resolve;

#[derive(Serialize, Deserialize)]
pub struct Bounds {
    stack: Stack,
    workspace: HostPath,
    home: PathBuf,
    /// The policy goes by spelling. These also cover what a denied link leads to.
    guards: Vec<MountGuard>,
    /// What every run may write beside the workspace. Another run may have been granted more.
    other_roots: Vec<HostPath>,
}

pub async fn of(Session { client, .. }: Session<'_>, sandbox: Sandbox) -> Result<Bounds> {
    let (sources, view) = (Sources::of(client, &sandbox).await?, describe(client, &sandbox).await?);
    let home = sources.home.as_deref().map_or("/".into(), resolve);
    Ok(Bounds {
        stack: sources.stack(),
        workspace: sources.workspace,
        home,
        guards: view.plan.guards,
        other_roots: view.roots,
    })
}

impl Bounds {
    pub fn policy(&self) -> Result<Policy> {
        compile_stack(&self.stack)
    }

    fn roots(&self) -> Roots<'_> {
        Roots { workspace: &self.workspace, home: &self.home }
    }

    fn guards_over(&self, path: &RelPath) -> impl Iterator<Item = &MountGuard> {
        let path = path.under(&self.workspace);
        self.guards.iter().filter(move |guard| path.starts_with(&guard.path))
    }

    /// `verdict` is the policy's, which does not know of a git directory outside the workspace.
    fn reaches(&self, path: &RelPath, verdict: &sandkeep_policy::Verdict) -> bool {
        match path.is_outside() {
            true => {
                self.other_roots.iter().any(|root| path.under(&self.workspace).starts_with(root))
                    && (verdict.passes() || sandkeep_protocol::git_dir_of(path).is_some())
            }
            false => verdict.passes(),
        }
    }

    pub fn can_read(&self, policy: &Policy, path: &RelPath) -> bool {
        self.reaches(path, &policy.check_read(&path.under(&self.workspace), self.roots()))
            && self.guards_over(path).all(|guard| guard.kind != MountGuardKind::Hidden)
    }

    fn can_write(&self, policy: &Policy, path: &RelPath) -> bool {
        let nearest = self.guards_over(path).max_by_key(|guard| guard.path.as_bytes().len());
        let whole = path.under(&self.workspace);
        self.reaches(path, &policy.check_write(&whole, self.roots()))
            && sandkeep_protect::policy_denial(policy, &self.workspace, &whole).is_none()
            && nearest.is_none_or(|guard| guard.kind == MountGuardKind::Writable)
    }

    /// A step may hold the user's edit of `sandkeep.yaml`, and an undo may have taken away a hook
    /// that a live run had planted. Neither is the client's to reverse.
    pub async fn check(&self, client: &Client, planned: &Restored) -> Result<()> {
        let ([present, wanted], policy) = (planned.trees, &self.policy()?);
        let vet = Vet {
            workspace: self.workspace.clone(),
            protected: policy.filesystem().protect.clone(),
            baselines: vec![present],
            accepted: Vec::new(),
            present,
            wanted,
        };
        let mut barred = client.call(vet).await?.withheld;
        let mut changes = client.changes(planned.trees, PathSet::ALL, false);
        while let Some(change) = changes.next().await? {
            barred.extend(Some(change.path).filter(|path| !self.can_write(policy, path)));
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

/// A grant that has gone since `then`, or a restriction that has come.
pub fn narrowing(then: &[Statement], now: &[Statement]) -> Option<String> {
    let lost = then.iter().find(|rule| rule.effect == Effect::Allow && !now.contains(rule));
    let gained = now.iter().find(|rule| rule.effect != Effect::Allow && !then.contains(rule));
    lost.map(|rule| format!("lost `{rule}`")).or(gained.map(|rule| format!("gained `{rule}`")))
}
