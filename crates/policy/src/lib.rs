//! Layers, the effective policy and its decisions, with the product's only host and path matchers.
//!
//! This crate does no I/O. It must not know how a layer is written, where it is stored, or what
//! enforces a verdict.

mod address;
mod env;
mod files;
mod glob;
mod host;
mod keys;
mod layer;
pub mod network;
mod path;
mod policy;
mod request;
mod rules;
mod summary;
mod tools;
mod verdict;

pub use address::{Address, IpRange};
pub use env::{Credential, EnvName, EnvRules};
pub use files::Filesystem;
pub use glob::{WordPattern, escape};
pub use host::{Destination, Host, HostPattern, parse_port};
pub use keys::KeyRules;
pub use layer::{Format, Layer, LayerName, LayerOrigin, digest};
pub use network::{
    Blocked, Connection, Endpoint, HttpRules, Mode, NetworkRules, Ports, Protocol, RequestRule,
    Requester, Route, RuleEnforcement, Traffic, UrlPattern,
};
pub use path::{Anchor, PathPattern, Roots};
pub use policy::{Member, Policy, Role};
pub use request::{HttpRequest, Method, Query, RequestPath, Url};
pub use rules::{Rules, Stated};
use sandkeep_types::serde_as_text;
pub use summary::{Effect, Section, Statement, Summary};
pub use tools::{ToolAction, ToolRule, ToolRules, ToolVerdict};
pub use verdict::{Denial, RuleRef, Verdict};

fn joined(items: impl IntoIterator<Item: ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
