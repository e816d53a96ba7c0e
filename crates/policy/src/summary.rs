//! A policy in words, one rule to a line.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Endpoint, LayerName, Member, PathPattern, Policy, Role, RuleEnforcement, ToolAction, Traffic,
    joined,
};

/// How many bytes of a `binaries` list are spelt out.
const MAX_PROGRAMS: usize = 1024;
pub(crate) const SIGNING: &str = "your signing key, for git's commits and tags";

/// One rule of one layer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Statement {
    pub section: Section,
    pub effect: Effect,
    pub what: String,
    pub layer: LayerName,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    Network,
    Credentials,
    Read,
    Write,
    Env,
    Tools,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    /// A ceiling's bound on what other layers can allow.
    Limit,
    Ask,
    Protect,
    Deny,
}

impl Section {
    /// Whether a change holds at once for a live run, and not only from the next.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Network | Self::Tools)
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.effect, self.section, self.what)
    }
}

/// What `policy show` prints.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The rules in force, by section.
    pub rules: Vec<Statement>,
    /// What trusting the workspace's `sandkeep.yaml` would grant.
    pub untrusted: Vec<Statement>,
    /// See [`Policy::withheld`].
    pub withheld: Vec<Statement>,
}

impl Policy {
    pub fn summary(&self) -> Summary {
        let mut all: Vec<_> = self.members.iter().flat_map(Member::statements).collect();
        all.sort();
        all.dedup();
        let (untrusted, rules) =
            all.into_iter().partition(|x| x.role == Role::Untrusted && x.effect == Effect::Allow);
        Summary { rules, untrusted, withheld: self.withheld.clone() }
    }
}

impl Member {
    pub fn statements(&self) -> Vec<Statement> {
        use Effect::{Ask, Deny, Protect};
        use Section::{Credentials, Env, Network, Read, Tools, Write};

        let rules = &self.rules;
        let grant = if self.role == Role::Ceiling { Effect::Limit } else { Effect::Allow };
        let mut all = Vec::new();
        let mut say = |section, effect, what: String| {
            let layer = self.name.clone();
            all.push(Statement { section, effect, what, layer, role: self.role });
        };
        for endpoint in &rules.network.endpoints {
            say(Network, grant, describe(endpoint, true));
            if endpoint.http().is_some_and(|http| !http.deny.is_empty()) {
                say(Network, Deny, describe(endpoint, false));
            }
        }
        rules.network.deny.iter().for_each(|x| say(Network, Deny, x.to_string()));
        for own in &rules.credentials {
            let bindings = own.endpoints.iter().map(|to| format!("{} to {to}", own.variable));
            bindings.for_each(|what| say(Credentials, grant, what));
        }
        let keys = &rules.keys;
        keys.ssh.iter().for_each(|to| say(Credentials, grant, format!("your SSH keys to {to}")));
        keys.git_credentials
            .iter()
            .for_each(|to| say(Credentials, grant, format!("your git login to {to}")));
        if keys.sign {
            say(Credentials, grant, SIGNING.into());
        }
        let files = &rules.filesystem;
        for (section, effect, list) in [
            (Read, grant, &files.read),
            (Write, grant, &files.write),
            (Read, Deny, &files.deny_read),
            (Write, Deny, &files.deny_write),
        ] {
            list.iter().for_each(|x| say(section, effect, x.describe()));
        }
        files.protect.iter().for_each(|x| say(Write, Protect, x.to_string()));
        for (effect, list) in [(grant, &rules.env.allow), (Deny, &rules.env.deny)] {
            list.iter().for_each(|x| say(Env, effect, x.to_string()));
        }
        let tools = &rules.tools;
        for (effect, list) in [(grant, &tools.allow), (Ask, &tools.ask), (Deny, &tools.deny)] {
            list.iter().for_each(|x| say(Tools, effect, x.to_string()));
        }
        match tools.default {
            ToolAction::Allow => {}
            ToolAction::Ask => say(Tools, Ask, "any other call".to_owned()),
            ToolAction::Deny => say(Tools, Deny, "any other call".to_owned()),
        }
        for (section, is_stated, is_empty) in [
            (Network, rules.stated.network, rules.network.endpoints.is_empty()),
            (Credentials, rules.stated.credentials, rules.credentials.is_empty()),
            (Read, rules.stated.read, files.read.is_empty()),
            (Write, rules.stated.write, files.write.is_empty()),
            (Env, rules.stated.env, rules.env.allow.is_empty()),
        ] {
            if self.role == Role::Ceiling && is_stated && is_empty {
                say(section, grant, "nothing".to_owned());
            }
        }
        all
    }
}

/// The endpoint with what it allows, or else with what it denies.
fn describe(endpoint: &Endpoint, allows: bool) -> String {
    let mut notes = Vec::new();
    match &endpoint.traffic {
        Traffic::Any => {}
        Traffic::Raw => notes.push("raw".to_owned()),
        Traffic::Http(http) => {
            notes.push(match if allows { &http.allow[..] } else { &http.deny[..] } {
                [] => "no request".to_owned(),
                list => joined(list, ", "),
            });
            if http.allow_encoded_slash && allows {
                notes.push("with %2F".to_owned());
            }
            if http.enforcement == RuleEnforcement::Audit {
                notes.push("audited, not enforced".to_owned());
            }
        }
    }
    let ranges = endpoint.allowed_ips.as_ref().filter(|_| allows);
    notes.extend(ranges.map(|ranges| format!("at {}", joined(ranges, ", "))));
    notes.extend(endpoint.binaries.as_deref().map(|binaries| match binaries {
        [] => "from no program".to_owned(),
        list => format!("from {}", programs(list)),
    }));
    if notes.is_empty() {
        endpoint.to_string()
    } else {
        format!("{endpoint} ({})", notes.join("; "))
    }
}

/// All endpoints of a rule repeat its list, so a long one is cut short.
pub(crate) fn programs(binaries: &[PathPattern]) -> String {
    let mut length = 0;
    let fits = |binary: &&PathPattern| {
        length += binary.as_str().len();
        length <= MAX_PROGRAMS
    };
    let mut shown: Vec<_> = binaries.iter().take_while(fits).map(PathPattern::describe).collect();
    if shown.len() < binaries.len() {
        shown.push(format!("{} more", binaries.len() - shown.len()));
    }
    shown.join(", ")
}
