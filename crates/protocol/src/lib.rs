//! What crosses the bus: subjects, requests with their replies, and events.
//!
//! Events are public and are stored for good, so their fields and types are only ever added, and a
//! reader passes over those that it does not know. Requests are internal. But a live run outlasts an
//! upgrade, so what its supervisor sends and serves must keep working with the next release.
//!
//! This crate must not know any transport, service or operating system.

pub mod access;
pub mod backup;
pub mod container;
pub mod event;
pub mod guard;
pub mod keys;
pub mod log;
pub mod moves;
pub mod node;
pub mod ocsf;
pub mod plan;
pub mod policy;
#[cfg(test)]
mod reference;
pub mod review;
pub mod runs;
pub mod runtime;
pub mod settings;
pub mod snapshot;
pub mod streams;
pub mod subject;
pub mod supervisor;
pub mod transfer;
pub mod turns;
pub mod users;
mod wire;

pub use sandkeep_agents::CallOutcome;
pub use sandkeep_git as git;
pub use sandkeep_protect::{Concern, Guard, GuardKind};
pub use sandkeep_timeline::{Action, Piece, Rewind, Scope, SnapshotKind, Undone, git_dir_of};
pub use sandkeep_tree::{Dir, Holds, PathSet, Skip};
pub use wire::{
    Call, Cause, Doing, Greeting, Progress, Service, Traced, capped, covering, decode, encode,
};

/// Declares requests of one service: each with its subject's last token and its reply.
macro_rules! calls {
    ($service:ident: $($request:ty = $name:literal -> $reply:ty;)*) => {
        $(
        impl crate::Call for $request {
            const SERVICE: crate::Service = crate::Service::$service;
            const NAME: &'static str = $name;
            type Reply = $reply;
        }
    )*};
}
pub(crate) use calls;

/// Declares plain data with named fields, all public.
macro_rules! messages {
    ($($(#[$meta:meta])* $name:ident { $($(#[$about:meta])* $field:ident: $type:ty),* $(,)? })*) => {
        #[cfg(test)]
        #[allow(dead_code, reason = "the reference reads only the modules that events use")]
        pub(crate) const MESSAGES: &[crate::reference::Message] = &[$(crate::reference::Message {
            name: stringify!($name),
            attributes: &[$(stringify!($meta)),*],
            fields: &[$((stringify!($field), stringify!($type), &[$(stringify!($about)),*])),*],
        }),*];
    $(
        $(#[$meta])*
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        pub struct $name { $($(#[$about])* pub $field: $type),* }
    )*};
}
pub(crate) use messages;
