//! A node for services that run in the test's own process.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use sandkeep_bus_local::LocalBus;
use sandkeep_config::Environment;
use sandkeep_rpc::Link;
use tempfile::TempDir;

/// An empty log and state directory. Give `link` and `environment` to a service's `start`.
pub struct TestNode {
    pub link: Link,
    pub environment: Environment,
    top: TempDir,
}

impl TestNode {
    pub fn start() -> Self {
        let top = tempfile::tempdir().unwrap();
        let variable = |name: &str| (name == "SANDKEEP_HOME").then(|| "state".into());
        let environment = Environment::parse(&variable, top.path(), "test").unwrap();
        let bus = LocalBus::open(&top.path().join("log")).unwrap();
        Self { link: Link::new(Arc::new(bus), environment.node.clone()), environment, top }
    }

    /// A new directory beside the state.
    pub fn directory(&self, name: &str) -> PathBuf {
        let path = self.top.path().canonicalize().unwrap().join(name);
        fs::create_dir(&path).unwrap();
        path
    }
}
