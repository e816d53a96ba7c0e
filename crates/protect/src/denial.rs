//! Why a protected path may not be written, for a caller that has only the policy.

use std::path::Path;

use sandkeep_policy::{Denial, LayerName, Policy, RuleRef};
use sandkeep_types::{HostPath, RelPath};

use crate::{PathVerdict, ProtectionRules, Shape};

fn verdict(workspace: &HostPath, named: &[RelPath], path: &RelPath, shape: Shape) -> PathVerdict {
    ProtectionRules::new(workspace, named).verdict(path, shape, &|_| false)
}

/// The denial of writing the host's `path` itself, if the policy or git makes it a protected one.
pub fn denial(policy: &Policy, workspace: &HostPath, path: &Path) -> Option<Denial> {
    policy_denial(policy, workspace, path).or_else(|| {
        let path = RelPath::within(path, workspace)?;
        let is_gits = path.names().any(|name| name == b".git")
            && verdict(workspace, &[], &path, Shape::File) != PathVerdict::Ordinary;
        let rule = RuleRef { layer: LayerName::base(), rule: "git's hooks and config".into() };
        is_gits.then(|| Denial {
            rule: Some(rule),
            reason: format!("{path} is protected, since git on the host would obey it"),
            hint: "the user can make this change outside the sandbox".into(),
            grantable: false,
        })
    })
}

/// The same for the policy's `protect` rules alone.
pub fn policy_denial(policy: &Policy, workspace: &HostPath, path: &Path) -> Option<Denial> {
    let inside = RelPath::within(path, workspace)?;
    let of = |named: &[RelPath]| verdict(workspace, named, &inside, Shape::Directory);
    let without = of(&[]);
    policy.protection(path, |named| *named == inside || of(std::slice::from_ref(named)) != without)
}
