//! Containers, images and volumes in a Docker engine.
//!
//! What it makes is known by its name alone, since labels pass on to the images and containers that
//! other people derive from ours. It must not know the bus, snapshots or policy.

mod container;
mod engine;
mod images;
pub mod volumes;

pub use container::{Attach, Attachment, Blueprint, Container, ContainerPhase, FoundContainer};
pub use engine::Engine;
pub use images::Repository;
