//! What one layer says, whichever format it was written in.

use crate::{
    Credential, EnvRules, Filesystem, KeyRules, LayerName, NetworkRules, PathPattern, ToolRules,
};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub description: String,
    pub network: NetworkRules,
    pub filesystem: Filesystem,
    pub env: EnvRules,
    pub tools: ToolRules,
    pub credentials: Vec<Credential>,
    pub keys: KeyRules,
    /// Built-in presets that count as parts of it.
    pub presets: Vec<LayerName>,
    pub stated: Stated,
}

/// Which lists of grants the file has, even if empty. In a ceiling, those are the bounds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stated {
    pub network: bool,
    pub read: bool,
    pub write: bool,
    pub env: bool,
    pub credentials: bool,
    pub ssh: bool,
    pub sign: bool,
    pub git_credentials: bool,
}

impl Rules {
    /// Each pattern in its `binaries` lists, once. They often suit another machine's image.
    pub fn binaries(&self) -> Vec<&PathPattern> {
        let mut lists: Vec<_> = self.network.endpoints.iter().flat_map(|x| &x.binaries).collect();
        lists.dedup_by(|a, b| std::sync::Arc::ptr_eq(a, b));
        let mut all: Vec<_> = lists.into_iter().flat_map(|list| list.iter()).collect();
        all.sort_by_key(|binary| binary.as_str());
        all.dedup();
        all
    }
}
