//! What is particular to each coding agent's CLI. A file describes each agent, and code exists for each
//! dialect of hooks and settings.
//!
//! This crate does no I/O. It must not know the bus, or how a call is judged.

pub mod acp;
mod answer;
mod call;
mod claude;
mod cloud;
mod codex;
pub mod conversation;
mod definition;
mod described;
mod gemini;
mod glob;
mod hook;
mod imports;
mod invocation;
mod launch;
mod login;
mod mcp;
mod named_files;
mod other_hook;
mod provider;
mod redact;
mod resolve;
mod settings;
mod shell;
mod shim;
mod tools;
mod user_hooks;

pub use answer::{Completion, Heard, Vendor};
pub use call::{CallEffect, CallOutcome, CallTarget, PathUse, ToolCall};
pub use conversation::{Position, Prompt};
pub use definition::{Agent, Dialect, unknown};
pub use hook::{HookEvent, MAX_PAYLOAD, Surroundings};
pub use invocation::{Invocation, may_start, speaks_acp};
pub use launch::{AgentSetup, GUARD_VARIABLE, Hooks, Situation, Variables};
pub use login::{ClientConstants, LoginFormat};
pub use mcp::{McpServer, McpSettings};
pub use other_hook::OtherHook;
pub use provider::{
    AwsKeys, GoogleCredentials, Key, KeySource, ProviderAccess, Traffic, UserChoices, hosts,
};
pub use redact::{may_hold_token, redact};
pub use resolve::{AgentMode, Candidate, Resolution, Selector, Way, WishSource, Wishes, resolve};
pub use settings::amend;
pub use shell::Script;
pub use shim::SHIM_DIRECTORY;
