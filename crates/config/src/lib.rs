//! The user's settings: the `SANDKEEP_*` variables, `config.yaml` and prompt files.
//!
//! It only parses. It must not read a file or the process's environment.

mod environment;
mod file;
mod prompt;

pub use environment::{Environment, FORWARDED, NatsAccess, TRACE};
pub use file::{Config, MAX_FILE, Push, Snapshot};
pub use prompt::{MAX_PROMPT, Prompt};
