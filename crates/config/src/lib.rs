//! The user's settings: the `SANDKEEP_*` variables and `config.yaml`.
//!
//! It only parses. It must not read a file or the process's environment.

mod environment;
mod file;

pub use environment::Environment;
pub use file::{Config, MAX_FILE};
