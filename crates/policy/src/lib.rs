//! Layers, the effective policy and its decisions, with the product's only host and path matchers.
//!
//! This crate does no I/O. It must not know how a layer is written, where it is stored, or what
//! enforces a verdict.

mod glob;
mod layer;
mod path;
mod policy;

pub use glob::{WordPattern, escape};
pub use layer::{Format, Layer, LayerName, Origin, digest};
pub use path::{Anchor, PathPattern, Roots};
pub use policy::{EnvRules, Filesystem, Policy, Rules};

/// Serialises a type as the text of its `Display`, and reads it back through its `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;
