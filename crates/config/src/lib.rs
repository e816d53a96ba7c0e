//! The user's settings: the `SANDKEEP_*` variables, `config.yaml` and prompt files.
//!
//! It only parses. It must not read a file or the process's environment.

mod environment;
mod file;
mod images;
mod prompt;

pub use environment::{
    CALLER, CALLER_ACCESS, Environment, GATEWAY_TOKEN, GATEWAY_URL, GatewayAccess, NatsAccess,
    TRACE,
};
pub use file::{Config, MAX_FILE, Push, SnapshotSettings};
pub use images::check_image;
pub use prompt::{MAX_PROMPT, Prompt};
