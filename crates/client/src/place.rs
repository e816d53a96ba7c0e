//! Which sandbox a directory belongs to.

use std::path::Path;

use sandkeep_protocol::runtime::{Locate, NewWorkspace, Sandbox};
use sandkeep_types::{Error, HostPath, IoContext, Result};

use crate::Client;

/// The caller's home directory.
pub fn home() -> Option<HostPath> {
    HostPath::new(std::env::home_dir()?).ok()
}

/// `path` may be relative, and need not exist.
pub fn new_workspace(path: &Path) -> Result<NewWorkspace> {
    let path = std::path::absolute(path).cannot(|| format!("use {}", path.display()))?;
    Ok(NewWorkspace { path: HostPath::new(path)?, home: home() })
}

/// The directories whose sandbox `directory` would use, nearest first, and where to make one.
fn candidates(directory: &Path) -> Result<(Vec<HostPath>, NewWorkspace)> {
    let here = directory.canonicalize().cannot(|| format!("use {}", directory.display()))?;
    let home = home().and_then(|home| home.canonicalize().ok());
    let checkout = here.ancestors().find(|dir| dir.join(".git").symlink_metadata().is_ok());
    // A home directory that is kept in git is no project.
    let top = checkout.filter(|top| top.parent().is_some() && Some(*top) != home.as_deref());
    let within = here.ancestors().take_while(|dir| top.is_none_or(|top| dir.starts_with(top)));
    Ok((within.map(HostPath::new).collect::<Result<_>>()?, new_workspace(top.unwrap_or(&here))?))
}

impl Client {
    /// The sandbox of `directory`, or of its nearest parent within the same git checkout.
    pub async fn find_sandbox(&self, directory: &Path) -> Result<Option<Sandbox>> {
        self.call(Locate { directories: candidates(directory)?.0, or_create: None }).await
    }

    /// The same, but one is made if there is none.
    pub async fn sandbox_for(&self, directory: &Path) -> Result<Sandbox> {
        let (directories, new) = candidates(directory)?;
        let sandbox = self.call(Locate { directories, or_create: Some(new) }).await?;
        sandbox.ok_or_else(|| Error::failed("runtime made no sandbox"))
    }

    /// The top of the git checkout that holds `directory`, or else `directory`.
    pub fn default_workspace(directory: &Path) -> Result<NewWorkspace> {
        Ok(candidates(directory)?.1)
    }
}
