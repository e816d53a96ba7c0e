//! Plans: steps over several resources, and which sandbox contains each resource's changes.
//!
//! This crate does no I/O. It must not know how a sandbox is made or a step is run.

mod boundary;
mod file;
mod resource;

pub use boundary::{Placed, boundaries};
pub use file::{MAX_FILE, Phase, Plan, PlanStep, Work};
pub use resource::{Resource, ResourceName, ResourceType, Strategy};
