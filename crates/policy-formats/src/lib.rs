//! Reads presets and other tools' policies into rules, and holds the built-in presets.
//!
//! This crate does no I/O. It must not know where a file came from or how a rule is matched.

mod builtin;
mod compile;
mod difference;
mod endpoint;
mod generate;
mod load;
mod node;
mod openshell;
mod preset;
mod project;
mod srt;
mod yaml;

pub use builtin::{base, builtin, builtins};
pub use compile::{MAX_LAYERS_BYTES, Stack, check_hosted, compile, compile_stack, rules};
pub use difference::{Difference, LayerChange, difference};
pub use generate::{
    DeniedRequest, allow, allow_at, allow_requests, builtins_allowing, inherited, key_grants,
    mcp_server, run_grants, secret, suggest, web,
};
pub use load::{
    Loaded, MAX_FILE_BYTES, PROJECT_FILE, is_preset_file, load, load_all, load_unnamed,
};
pub use project::ProjectGrants;
