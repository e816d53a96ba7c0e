//! Rules for an agent's tool calls. They give an early answer; the kernel is the boundary.

use std::fmt;

use sandkeep_types::printable;
use serde::{Deserialize, Serialize};

use crate::policy::Member;
use crate::{Denial, Policy, Role, RuleRef, WordPattern, joined};

#[derive(Clone, Debug, Default)]
pub struct ToolRules {
    /// What happens to a call that no `allow` matches.
    pub default: ToolAction,
    pub allow: Vec<ToolRule>,
    pub ask: Vec<ToolRule>,
    pub deny: Vec<ToolRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ToolAction {
    #[default]
    Allow,
    Ask,
    Deny,
}

/// Matches a call by its tool, its command, or both.
#[derive(Clone, Debug)]
pub struct ToolRule {
    /// In lower case, as the tool's name is when it is matched.
    pub tool: Option<WordPattern>,
    /// The program, then arguments. Empty matches a call with any command or none.
    pub command: Vec<WordPattern>,
    /// What the model or the approver is told.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolVerdict {
    /// With the rule, if one speaks of the call.
    Allow(Option<RuleRef>),
    Ask {
        rule: RuleRef,
        reason: Option<String>,
    },
    Deny(Denial),
}

impl ToolRule {
    fn matches_tool(&self, tool: &str) -> bool {
        self.tool.as_ref().is_none_or(|pattern| pattern.matches(tool))
    }

    /// A grant is read narrowly: the command starts with these words, as they are spelt.
    fn allows(&self, tool: &str, words: &[&str]) -> bool {
        self.matches_tool(tool)
            && self.command.len() <= words.len()
            && self.command.iter().zip(words).all(|(pattern, word)| pattern.matches(word))
    }

    /// A deny is read widely: the program in any directory, the arguments anywhere, so that
    /// `git push --force` also stops `/usr/bin/git -C x push origin --force`.
    fn stops(&self, tool: &str, words: &[&str]) -> bool {
        self.matches_tool(tool)
            && match (&self.command[..], words) {
                ([], _) => true,
                (_, []) => false,
                ([program, wanted @ ..], [first, arguments @ ..]) => {
                    let name = first.rsplit('/').next().unwrap_or(first);
                    (program.matches(first) || program.matches(name))
                        && wanted.iter().all(|x| arguments.iter().any(|word| x.matches(word)))
                }
            }
    }
}

impl fmt::Display for ToolRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.tool, joined(&self.command, " ")) {
            (Some(tool), command) if command.is_empty() => write!(f, "tool {tool}"),
            (Some(tool), command) => write!(f, "{command} by tool {tool}"),
            (None, command) => f.write_str(&command),
        }
    }
}

impl Policy {
    /// Judges a call of `tool`. For a shell, ask about each simple command with its `words`; for
    /// other tools there are none. A deny beats an ask, which beats an allow.
    pub fn check_tool(&self, tool: &str, words: &[impl AsRef<str>]) -> ToolVerdict {
        let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
        let name = tool.to_lowercase();
        let allow = |member: &Member| {
            let found = member.rules.tools.allow.iter().find(|rule| rule.allows(&name, &words));
            found.map(|rule| member.rule(format_args!("tools.allow: {rule}")))
        };
        let allowing: Vec<_> = self.members.iter().filter(|x| allow(x).is_some()).collect();
        // An allow excuses a call only from the default of a layer that is trusted no more.
        let is_excused = |member: &Member| {
            allowing.iter().any(|by| match member.role {
                Role::Ceiling => by.role == Role::Ceiling,
                Role::Base | Role::Applied => by.role.grants(),
                Role::Untrusted => by.role != Role::Ceiling,
            })
        };
        let stop = |action: ToolAction| {
            self.members.iter().find_map(|member| {
                let own = &member.rules.tools;
                let (key, list) = if action == ToolAction::Deny {
                    ("deny", &own.deny)
                } else {
                    ("ask", &own.ask)
                };
                let (rule, reason) = match list.iter().find(|rule| rule.stops(&name, &words)) {
                    Some(rule) => (format!("tools.{key}: {rule}"), rule.reason.clone()),
                    None if own.default == action && !is_excused(member) => {
                        (format!("tools.default: {key}"), None)
                    }
                    None => return None,
                };
                Some((member.rule(rule), member.role, reason))
            })
        };
        if let Some((rule, role, reason)) = stop(ToolAction::Deny) {
            let what = match words.first() {
                Some(program) => format!("this call of {}", printable(program)),
                None => format!("the tool {}", printable(tool)),
            };
            let mut denial = Denial::by(rule, role, what);
            denial.reason.extend(reason.map(|reason| format!(": {reason}")));
            return ToolVerdict::Deny(denial);
        }
        match stop(ToolAction::Ask) {
            Some((rule, _, reason)) => ToolVerdict::Ask { rule, reason },
            None => {
                ToolVerdict::Allow(allowing.into_iter().filter(|x| x.role.grants()).find_map(allow))
            }
        }
    }
}
