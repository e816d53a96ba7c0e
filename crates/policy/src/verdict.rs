//! What a decision says.

use std::fmt;

use sandkeep_types::Error;
use serde::{Deserialize, Serialize};

use crate::{LayerName, Role};

/// The rule that decided.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleRef {
    pub layer: LayerName,
    /// A key of `network_policies`, or a list and its entry, as in `deny_read: .env`.
    pub rule: String,
}

impl fmt::Display for RuleRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule `{}` of layer {}", self.rule, self.layer)
    }
}

/// Why something is not allowed. It holds no query, so an event may carry it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    /// Absent when no rule speaks of it at all.
    pub rule: Option<RuleRef>,
    /// A clause that names what was asked and the rule.
    pub reason: String,
    /// How to change the verdict.
    pub hint: String,
    /// Whether one more layer could allow it. None can beat a deny or the ceiling.
    pub grantable: bool,
}

pub(crate) const ASK_ADMINISTRATOR: &str =
    "only an administrator can change that, in /etc/sandkeep/policy.d";

impl Denial {
    /// For want of a grant. `rule` is the one that came nearest.
    pub(crate) fn ungranted(rule: Option<&RuleRef>, reason: String, hint: String) -> Self {
        Self { rule: rule.cloned(), reason, hint, grantable: true }
    }

    /// By a rule that denies.
    pub(crate) fn by(rule: RuleRef, role: Role, what: impl fmt::Display) -> Self {
        let layer = &rule.layer;
        let hint = match role {
            Role::Base => "no layer can lift a deny of the base".to_owned(),
            Role::Applied if layer.as_str() == "inherited" => {
                "it comes from the sandbox around this one, or the one that this is a fork of"
                    .to_owned()
            }
            Role::Applied if layer.as_str() == "sandkeep.yaml" => {
                "take the rule out of the workspace's sandkeep.yaml, and trust that again"
                    .to_owned()
            }
            Role::Applied => format!(
                "a deny beats every grant: take it out of the preset and add that again, or run \
                 `sandkeep policy remove {layer}`"
            ),
            Role::Untrusted => "take the rule out of the workspace's sandkeep.yaml".to_owned(),
            Role::Ceiling => ASK_ADMINISTRATOR.to_owned(),
        };
        let reason = format!("{what} is denied by {rule}");
        Self { rule: Some(rule), reason, hint, grantable: false }
    }

    /// The same denial, where it is the ceiling that lacks the grant.
    pub(crate) fn at_ceiling(self) -> Self {
        let reason = format!("under the system's ceiling, {}", self.reason);
        Self { reason, hint: ASK_ADMINISTRATOR.to_owned(), grantable: false, ..self }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl From<Denial> for Error {
    fn from(denial: Denial) -> Self {
        Self::refused(denial.reason).hint(denial.hint)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Allow(RuleRef),
    /// It breaks a rule whose enforcement is `audit`: record that, and let it pass.
    Audit(Denial),
    Deny(Denial),
}

impl Verdict {
    /// Whether it may go ahead, audited or not.
    pub fn passes(&self) -> bool {
        !matches!(self, Self::Deny(_))
    }
}

impl From<Result<RuleRef, Denial>> for Verdict {
    fn from(result: Result<RuleRef, Denial>) -> Self {
        result.map_or_else(Self::Deny, Self::Allow)
    }
}

/// `word` as a shell reads it back.
pub(crate) fn quoted(word: impl fmt::Display) -> String {
    let word = word.to_string();
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:@+".contains(c)) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
