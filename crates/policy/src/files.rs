//! What may be read and written.

use std::path::Path;

use sandkeep_types::{RelPath, printable};
use serde::{Deserialize, Serialize};

use crate::policy::Member;
use crate::verdict::quoted;
use crate::{Anchor, Denial, LayerName, PathPattern, Policy, Role, Roots, RuleRef, Verdict};

/// Paths beside the workspace, which is always granted. A deny beats every grant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filesystem {
    pub read: Vec<PathPattern>,
    /// What may be written may be read.
    pub write: Vec<PathPattern>,
    /// What may not be read may not be written.
    pub deny_read: Vec<PathPattern>,
    pub deny_write: Vec<PathPattern>,
    /// Workspace paths that make the host run code.
    pub protect: Vec<RelPath>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Whether the ceiling leaves room for a grant.
pub(crate) fn is_within_ceiling(
    members: &[Member],
    grant: &PathPattern,
    access: Access,
    roots: Roots<'_>,
) -> bool {
    let ceilings = || members.iter().filter(|x| x.role == Role::Ceiling).map(|x| &x.rules);
    let within = |is_stated: bool, bounds: &mut dyn Iterator<Item = &PathPattern>| {
        let base = grant.base(roots);
        let mut bounds = bounds.filter(|bound| *bound == grant || bound.matches(&base, roots));
        !is_stated || bounds.next().is_some()
    };
    let writable = || ceilings().flat_map(|rules| &rules.filesystem.write);
    let mut readable = ceilings().flat_map(|rules| &rules.filesystem.read).chain(writable());
    grant.anchor() == Anchor::Workspace
        || grant.base(roots).starts_with(roots.workspace)
        || (within(ceilings().any(|rules| rules.stated.read), &mut readable)
            && (access == Access::Read
                || within(ceilings().any(|rules| rules.stated.write), &mut writable())))
}

impl Filesystem {
    pub(crate) fn of(members: &[Member]) -> Self {
        let mut all = Self::default();
        for Member { role, rules, .. } in members {
            let own = &rules.filesystem;
            if role.grants() {
                all.read.extend_from_slice(&own.read);
                all.write.extend_from_slice(&own.write);
            }
            all.deny_read.extend_from_slice(&own.deny_read);
            all.deny_write.extend_from_slice(&own.deny_write);
            all.protect.extend_from_slice(&own.protect);
        }
        for list in [&mut all.read, &mut all.write, &mut all.deny_read, &mut all.deny_write] {
            list.sort_by(|a, b| a.as_str().cmp(b.as_str()));
            list.dedup();
        }
        all.protect.sort();
        all.protect.dedup();
        all
    }
}

impl Policy {
    /// The rules of all layers together, less the grants that the ceiling withholds.
    pub fn filesystem(&self) -> &Filesystem {
        &self.filesystem
    }

    /// May the host's `path` be read? It is absolute, with its links and `..` resolved.
    ///
    /// What a run adds by looking at the machine, such as toolchains, is not known here. It is
    /// subject to every denial that is not [`grantable`](Denial::grantable).
    pub fn check_read(&self, path: &Path, roots: Roots<'_>) -> Verdict {
        self.check_path(path, Access::Read, roots).into()
    }

    /// May the host's `path` be written? See [`check_read`](Self::check_read).
    ///
    /// A protected path passes, since a run may have its own version of one.
    pub fn check_write(&self, path: &Path, roots: Roots<'_>) -> Verdict {
        self.check_path(path, Access::Write, roots).into()
    }

    /// The denial of writing `path`, by the first `protect` rule whose path `applies`.
    pub fn protection(&self, path: &Path, applies: impl Fn(&RelPath) -> bool) -> Option<Denial> {
        self.members.iter().find_map(|member| {
            let named = member.rules.filesystem.protect.iter().find(|named| applies(named))?;
            let what = format!("writing {}", printable(path.as_os_str().as_encoded_bytes()));
            Some(Denial::by(member.rule(format_args!("protect: {named}")), member.role, what))
        })
    }

    fn check_path(&self, path: &Path, access: Access, roots: Roots<'_>) -> Result<RuleRef, Denial> {
        let writes = access == Access::Write;
        let (doing, key) = if writes { ("writing", "write") } else { ("reading", "read") };
        let shown = printable(path.as_os_str().as_encoded_bytes());
        let what = format!("{doing} {shown}");
        if !path.is_absolute() || path.components().any(|x| x == std::path::Component::ParentDir) {
            let reason = format!("{what} cannot be judged by its spelling");
            let hint = "give the whole path, with no `..`".to_owned();
            return Err(Denial { rule: None, reason, hint, grantable: false });
        }
        let find = |member: &Member, key: &str, list: &[PathPattern]| {
            let found = list.iter().find(|pattern| pattern.matches(path, roots));
            found.map(|pattern| member.rule(format_args!("{key}: {}", pattern.describe())))
        };
        for member in &self.members {
            let own = &member.rules.filesystem;
            let unwritable = || find(member, "deny_write", &own.deny_write);
            let unreadable = find(member, "deny_read", &own.deny_read);
            if let Some(rule) = unreadable.or_else(|| writes.then(unwritable).flatten()) {
                return Err(Denial::by(rule, member.role, what));
            }
        }
        if path.starts_with(roots.workspace) {
            return Ok(RuleRef { layer: LayerName::base(), rule: "the workspace".to_owned() });
        }
        let granted =
            self.members.iter().filter(|member| member.role.grants()).find_map(|member| {
                let own = &member.rules.filesystem;
                let readable = || find(member, "read", &own.read).filter(|_| !writes);
                find(member, "write", &own.write).or_else(readable)
            });
        granted.ok_or_else(|| {
            let hint = format!(
                "run with `--{key} {}`, or add a preset that has it under `filesystem.{key}`",
                quoted(&shown)
            );
            let denial = Denial::ungranted(None, format!("no rule allows {what}"), hint);
            let grant = PathPattern::literal(path);
            match grant.map(|grant| is_within_ceiling(&self.members, &grant, access, roots)) {
                Ok(false) => denial.at_ceiling(),
                _ => denial,
            }
        })
    }
}
