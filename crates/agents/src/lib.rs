//! What is particular to each coding agent's CLI, with one module for each.
//!
//! This crate does no I/O. It must not know the bus, or how a call is judged.

pub mod acp;
mod answer;
mod call;
mod claude;
mod codex;
mod gemini;
mod hook;
mod invocation;
mod launch;
mod other_hook;
mod provider;
mod resolve;
mod settings;
mod shell;
mod user_hooks;

pub use answer::{Completion, Heard};
pub use call::{CallEffect, CallTarget, PathUse, ToolCall};
pub use hook::{HookEvent, MAX_PAYLOAD, Surroundings};
pub use invocation::{Invocation, speaks_acp};
pub use launch::{AgentSetup, GUARD_VARIABLE, Hooks, SharedLogin, Situation, Variables, Vendor};
pub use other_hook::OtherHook;
pub use provider::{ProviderAccess, UserChoices};
pub use resolve::{AgentMode, Candidate, Resolution, Selector, Way, WishSource, Wishes, resolve};

use std::fmt;
use std::str::FromStr;

use sandkeep_types::{Error, Result, printable};
use serde::{Deserialize, Serialize};
pub use settings::amend;
pub use shell::Script;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Agent {
    Claude,
    Codex,
    Gemini,
}

impl Agent {
    pub const ALL: [Self; 3] = [Self::Claude, Self::Codex, Self::Gemini];

    /// Also the name of its program.
    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
            Self::Gemini => "gemini",
        }
    }
}

impl fmt::Display for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Agent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|agent| agent.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            let known = Self::ALL.map(Self::name).join(", ");
            Error::usage(format!("`{}` is no known provider; those are {known}", printable(text)))
        })
    }
}
