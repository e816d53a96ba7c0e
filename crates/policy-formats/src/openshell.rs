//! A whole OpenShell policy.

use std::path::Path;

use sandkeep_policy::{Anchor, PathPattern, Rules};

use crate::node::{Fault, Fields, Node, Parsed, Warnings};
use crate::{endpoint, preset};

pub(crate) const KEYS: &[&str] = &[
    "version",
    "filesystem_policy",
    "landlock",
    "process",
    "network_policies",
    "network_middlewares",
];
/// Each is met, since a run that Landlock cannot confine does not start.
const COMPATIBILITY: &[(&str, ())] =
    &[("best_effort", ()), ("hard_requirement", ()), ("strict", ())];
/// The home and working directory of OpenShell's images.
const WORKDIR: &str = "/sandbox";

pub(crate) fn read(root: &Node, warnings: &mut Warnings) -> Parsed<Rules> {
    let top = root.fields(KEYS)?;
    top.require("version")?;
    top.choice("version", &[("1", ())])?;
    if let Some(node) = top.get("network_middlewares")
        && let Some((name, _)) = node.entries()?.first()
    {
        let reason = format!(
            "`network_middlewares` has the middleware {:?}, which restricts traffic and which \
             Sandkeep cannot run",
            name.text()?
        );
        return Err(Fault::refused(top.key("network_middlewares").unwrap_or(name).line, reason)
            .hint("take the section out if the endpoints are safe without it"));
    }
    let mut rules = Rules { description: "An OpenShell policy".to_owned(), ..Rules::default() };
    let keys = &["include_workdir", "read_only", "read_write"];
    if let Some(files) = top.section("filesystem_policy", keys)? {
        filesystem(files, &mut rules, warnings)?;
    }
    if let Some(landlock) = top.section("landlock", &["compatibility"])? {
        landlock.choice("compatibility", COMPATIBILITY)?;
    }
    if let Some(process) = top.section("process", &["run_as_user", "run_as_group"])?
        && !process.node.entries()?.is_empty()
    {
        let reason = "`process` names an account of another image; the command runs as you, \
                      with no privileges";
        warnings.add(top.key("process").unwrap_or(process.node), reason);
    }
    // A whole policy with no rule for the network means no network.
    rules.stated.network = true;
    if let Some(node) = top.get("network_policies") {
        rules.network.endpoints = endpoint::policies(node, warnings)?;
    }
    Ok(rules)
}

fn filesystem(files: Fields<'_>, rules: &mut Rules, warnings: &mut Warnings) -> Parsed<()> {
    let absolute = |node: &Node| match preset::path(node)? {
        path if path.anchor() == Anchor::Root => Ok(path),
        path => Err(node.fault(format!("the path {path} does not start with `/`"))),
    };
    let mut read = files.list("read_only", absolute)?;
    let mut write = files.list("read_write", absolute)?;
    if files.flag("include_workdir")? == Some(false) && !write.iter().any(|x| x.as_str() == WORKDIR)
    {
        let workspace = files.node.locate(PathPattern::parse("."))?;
        rules.filesystem.deny_write.push(workspace.except(write.iter().cloned()));
        warnings.add(files.node, "`include_workdir: false` makes the workspace read-only");
    }
    let mut own = Vec::new();
    for list in [&mut read, &mut write] {
        own.extend(list.extract_if(.., |path| is_private(path)).map(|path| path.to_string()));
    }
    if !own.is_empty() {
        let own = own.join(", ");
        warnings.add(files.node, format!("the sandbox gets its own, not the host's: {own}"));
    }
    (rules.filesystem.read, rules.filesystem.write) = (read, write);
    (rules.stated.read, rules.stated.write) = (true, true);
    Ok(())
}

/// There these are the container's own. Granting the host's would give far more than was meant.
fn is_private(path: &PathPattern) -> bool {
    let base = Path::new("/").join(path.prefix());
    ["/tmp", "/var/tmp", "/run"].contains(&path.as_str())
        || ["/proc", "/sys", "/dev", WORKDIR].iter().any(|own| base.starts_with(own))
}
