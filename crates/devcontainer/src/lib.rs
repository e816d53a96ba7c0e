//! What a container is made from: an image, or a `devcontainer.json` and the image that it names.
//!
//! It does no I/O, and must not know the engine's API.

mod ask;
mod build;
mod definition;
mod file;
mod json;
mod merge;
mod mount;
mod run_args;
mod settings;
mod variables;

pub use ask::Ask;
pub use build::{Base, Build, Features, local_dependencies};
pub use definition::{
    Command, ContainerMount, Definition, Image, MountSource, Origin, Privileges, Stage, Text,
    TextPiece,
};
pub use file::Devcontainer;
pub use json::MAX_FILE;
pub use merge::Merged;
pub use variables::HostFacts;
