//! What a container is made from: an image, or a `devcontainer.json` and the image that it names.
//!
//! It does no I/O, and must not know the engine's API.

mod definition;

pub use definition::{
    Command, Definition, Image, Mount, Origin, Piece, Privileges, Source, Stage, Text,
};
