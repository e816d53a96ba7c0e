//! Which variables enter the sandbox, and which stay outside as credentials.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::str::FromStr;

use sandkeep_types::{Error, Result, printable};
use serde::{Deserialize, Serialize};

use crate::policy::Member;
use crate::verdict::quoted;
use crate::{Denial, Destination, Host, Policy, Role, Verdict, WordPattern};

#[derive(Clone, Debug, Default)]
pub struct EnvRules {
    pub allow: Vec<WordPattern>,
    pub deny: Vec<WordPattern>,
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EnvName(String);

impl EnvName {
    /// What a sandbox has in place of this variable's secret. It is the same in every run, so that one
    /// which a tool has saved goes on working.
    pub fn placeholder(&self) -> String {
        format!("sandkeep-{}-placeholder", self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for EnvName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if is_word && text.starts_with(|c: char| !c.is_ascii_digit()) {
            return Ok(Self(text.to_owned()));
        }
        // The text is not shown, since the likely mistake is to give the secret for its name.
        Err(Error::usage("a variable's name has letters, digits and `_`, and no digit first")
            .hint("give the name alone, as in GITHUB_TOKEN, and never its value"))
    }
}

impl fmt::Display for EnvName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

crate::serde_as_text!(EnvName);

/// A variable whose value stays outside, and where the proxy may send it. It allows no traffic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub variable: EnvName,
    pub endpoints: Vec<Destination>,
}

impl Credential {
    pub fn is_bound_to(&self, host: &Host, port: u16) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.matches(host, port))
    }

    /// One for each variable that a layer binds and none denies.
    pub(crate) fn of(members: &[Member]) -> Vec<Self> {
        let mut bound: BTreeMap<&EnvName, Vec<Destination>> = BTreeMap::new();
        for own in members.iter().filter(|x| x.role.grants()).flat_map(|x| &x.rules.credentials) {
            bound.entry(&own.variable).or_default().extend_from_slice(&own.endpoints);
        }
        let denies = || members.iter().flat_map(|member| &member.rules.env.deny);
        bound
            .into_iter()
            .filter(|(name, to)| !to.is_empty() && !denies().any(|x| x.matches(name.as_str())))
            .map(|(name, endpoints)| Self { variable: name.clone(), endpoints })
            .collect()
    }
}

/// Parses `VAR@HOST[:PORT]`. The port is 443 unless given.
impl FromStr for Credential {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (variable, to) = text.rsplit_once('@').ok_or_else(|| {
            Error::usage("a secret is given as VAR@HOST[:PORT]")
                .hint("for example GITHUB_TOKEN@api.github.com")
        })?;
        let endpoints = vec![to.parse::<Destination>()?.or_https()];
        Ok(Self { variable: variable.parse()?, endpoints })
    }
}

/// Whether the ceiling leaves room to bind `variable` to `to`.
pub(crate) fn is_within_ceiling(members: &[Member], variable: &EnvName, to: &Destination) -> bool {
    let ceilings = || members.iter().filter(|x| x.role == Role::Ceiling).map(|x| &x.rules);
    let mut bounds = ceilings()
        .flat_map(|rules| &rules.credentials)
        .filter(|bound| bound.variable == *variable)
        .flat_map(|bound| &bound.endpoints);
    !ceilings().any(|rules| rules.stated.credentials) || bounds.any(|bound| bound.covers(to))
}

/// The rule that settles a variable, before any message is made of it.
enum Ruling<'a> {
    Allowed(&'a Member, &'a WordPattern),
    Denied(&'a Member, &'a WordPattern),
    Secret(&'a Member),
    PastCeiling,
    Unlisted,
}

impl Policy {
    /// The variables for which the sandbox gets a placeholder.
    pub fn credentials(&self) -> &[Credential] {
        &self.credentials
    }

    /// Whether the host's value of a variable may enter. A credential's never does.
    pub fn allows_env(&self, name: &OsStr) -> bool {
        matches!(self.rule_on(name.as_encoded_bytes()), Ruling::Allowed(..))
    }

    /// [`allows_env`](Self::allows_env), with the reason.
    pub fn check_env(&self, name: &OsStr) -> Verdict {
        let shown = printable(name.as_encoded_bytes());
        let what = format!("the variable {shown}");
        let unlisted = || {
            let hint = format!("run with `--env {}`", quoted(&shown));
            Denial::ungranted(None, format!("no rule allows {what}"), hint)
        };
        Verdict::Deny(match self.rule_on(name.as_encoded_bytes()) {
            Ruling::Allowed(member, by) => {
                return Verdict::Allow(member.rule(format_args!("env.allow: {by}")));
            }
            Ruling::Denied(member, by) => {
                Denial::by(member.rule(format_args!("env.deny: {by}")), member.role, &what)
            }
            Ruling::Secret(member) => {
                let rule = member.rule(format_args!("credentials: {shown}"));
                Denial::by(rule, member.role, format_args!("the real value of {shown}"))
            }
            Ruling::PastCeiling => unlisted().at_ceiling(),
            Ruling::Unlisted => unlisted(),
        })
    }

    fn rule_on(&self, name: &[u8]) -> Ruling<'_> {
        for member in &self.members {
            if let Some(by) = member.rules.env.deny.iter().find(|by| by.matches(name)) {
                return Ruling::Denied(member, by);
            }
            if member.rules.credentials.iter().any(|x| x.variable.as_str().as_bytes() == name) {
                return Ruling::Secret(member);
            }
        }
        let of = |role| self.members.iter().filter(move |member| member.role == role);
        let allowed = |role| {
            of(role).find_map(|member| {
                let by = member.rules.env.allow.iter().find(|by| by.matches(name))?;
                Some(Ruling::Allowed(member, by))
            })
        };
        allowed(Role::Base).unwrap_or_else(|| {
            let is_bounded = of(Role::Ceiling).any(|member| member.rules.stated.env);
            if is_bounded && allowed(Role::Ceiling).is_none() {
                return Ruling::PastCeiling;
            }
            allowed(Role::Applied).unwrap_or(Ruling::Unlisted)
        })
    }
}
