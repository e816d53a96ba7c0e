//! The command's environment: what the policy allows of the caller's, and what was granted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use sandkeep_policy::Verdict;
use sandkeep_types::{Error, Result, printable};

use crate::Spec;

/// For a caller that has none, as the C library assumes.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub fn build(spec: &Spec, home: &Path, cwd: &Path) -> Result<BTreeMap<OsString, OsString>> {
    let allowed = spec.env.iter().filter(|(name, _)| spec.policy.allows_env(name));
    let mut env: BTreeMap<_, _> =
        allowed.map(|(name, value)| (name.clone(), value.clone())).collect();
    env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    env.insert("HOME".into(), home.into());
    env.insert("PWD".into(), cwd.into());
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
            Error::not_found(format!("--env {shown}: that variable is not set"))
                .hint(format!("export it, or give a value with `--env {shown}=VALUE`"))
        })?;
        env.insert(name.clone(), value.clone());
    }
    Ok(env)
}
