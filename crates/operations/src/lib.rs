//! What a user can do with runs and plans, as typed functions with serialisable results.
//!
//! A front end parses, calls these and prints. This crate must not know the command line, and prints
//! nothing.

pub mod launch;
pub mod plan;
pub mod runs;
