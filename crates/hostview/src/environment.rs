//! The command's environment: what the policy allows of the caller's, and what was granted.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use sandkeep_policy::{LayerName, Verdict};
use sandkeep_types::{Error, Result, printable};

use crate::Spec;

/// For a caller that has none, as the C library assumes.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// For an image that has none, as Docker assumes.
const CONTAINER_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The rest of what the base layer allows describes the host's tools and locales.
const PORTABLE: [&str; 12] = [
    "CI",
    "CLICOLOR",
    "COLORTERM",
    "COLUMNS",
    "FORCE_COLOR",
    "GIT_",
    "LINES",
    "NO_COLOR",
    "RUST_BACKTRACE",
    "SOURCE_DATE_EPOCH",
    "TERM",
    "TZ",
];

fn suits_a_container(spec: &Spec, name: &OsStr) -> bool {
    let is_named = matches!(spec.policy.check_env(name), Verdict::Allow(rule) if rule.layer != LayerName::base());
    is_named || PORTABLE.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

pub fn build(spec: &Spec, home: &Path, cwd: &Path) -> Result<BTreeMap<OsString, OsString>> {
    let allowed = spec.env.iter().filter(|(name, _)| spec.policy.allows_env(name));
    let allowed = allowed.map(|(name, value)| (name.clone(), value.clone()));
    let mut env = BTreeMap::new();
    if let Some(container) = &spec.container {
        env.insert("PATH".into(), CONTAINER_PATH.into());
        env.extend(container.env.iter().cloned());
        env.extend(allowed.filter(|(name, _)| suits_a_container(spec, name)));
    } else {
        env.insert("PATH".into(), DEFAULT_PATH.into());
        env.extend(allowed.chain([("HOME".into(), home.into()), ("PWD".into(), cwd.into())]));
    }
    for (name, value) in &spec.grants.env {
        let shown = printable(name.as_encoded_bytes());
        if name.is_empty() || name.as_encoded_bytes().iter().any(|byte| b"=\0".contains(byte)) {
            return Err(Error::usage(format!("--env: {shown:?} is not the name of a variable")));
        }
        if let Verdict::Deny(denial) = spec.policy.check_env(name)
            && !denial.grantable
        {
            return Err(Error::from(denial).context(format!("--env {shown}")));
        }
        let value = value.as_ref().or_else(|| spec.env.get(name)).ok_or_else(|| {
            Error::not_found(format!("--env {shown}: that variable is not set")).hint(format!(
                "set it on the sandbox's machine, or give a value with `--env {shown}=VALUE`"
            ))
        })?;
        env.insert(name.clone(), value.clone());
    }
    Ok(env)
}
