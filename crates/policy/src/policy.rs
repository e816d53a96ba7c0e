//! The effective policy.

use std::ffi::OsStr;

use sandkeep_types::RelPath;
use serde::{Deserialize, Serialize};

use crate::{PathPattern, WordPattern};

/// What may be read and written. A deny beats every grant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filesystem {
    pub read: Vec<PathPattern>,
    pub write: Vec<PathPattern>,
    pub deny_read: Vec<PathPattern>,
    pub deny_write: Vec<PathPattern>,
    pub protect: Vec<RelPath>,
}

#[derive(Clone, Debug, Default)]
pub struct EnvRules {
    pub allow: Vec<WordPattern>,
    pub deny: Vec<WordPattern>,
}

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub filesystem: Filesystem,
    pub env: EnvRules,
}

#[derive(Clone, Debug)]
pub struct Policy(pub Rules);

impl Policy {
    pub fn filesystem(&self) -> &Filesystem {
        &self.0.filesystem
    }

    pub fn allows_env(&self, name: &OsStr) -> bool {
        let any = |list: &[WordPattern]| list.iter().any(|x| x.matches(name.as_encoded_bytes()));
        any(&self.0.env.allow) && !any(&self.0.env.deny)
    }
}
