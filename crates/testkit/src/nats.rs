use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use tempfile::TempDir;

use crate::{missing, wait_until};

const SHIPPED_CONFIG: &str = include_str!("../../../deploy/nats-server.conf");
const ACCOUNTS: &str = include_str!("../../../deploy/nats-accounts.conf");
const RESTORE_ACCOUNTS: &str = include_str!("../../../deploy/nats-restore-accounts.conf");
const PASSWORD: &str = "only-for-tests";
const ONE_USER: &str = "authorization { user: sandkeep, password: only-for-tests }
jetstream { sync_interval: always }";

/// A real `nats-server` on a free loopback port, with a temporary store. It ends when dropped.
pub struct NatsServer {
    program: PathBuf,
    directory: TempDir,
    child: Option<Child>,
    port: Option<u16>,
}

impl NatsServer {
    /// Those of `deploy/nats-accounts.conf`.
    pub const USERS: [&str; 6] = ["policy", "guard", "snapshot", "runtime", "client", "auditor"];

    /// Starts one whose only user may do anything. `None`, after [`missing`], if none is installed.
    pub fn start() -> Option<Self> {
        Self::start_with(ONE_USER)
    }

    /// The same with `deploy/nats-server.conf`.
    pub fn as_shipped() -> Option<Self> {
        Self::start_with(SHIPPED_CONFIG)
    }

    /// The same with another configuration. The address and the store are still the fixture's.
    pub fn start_with(config: &str) -> Option<Self> {
        let path = env::var_os("PATH").unwrap_or_default();
        let mut candidates = env::split_paths(&path).map(|directory| directory.join("nats-server"));
        let Some(program) = candidates.find(|program| program.is_file()) else {
            missing("nats-server on PATH (.ci/install-nats installs it)");
            return None;
        };
        let directory = tempfile::tempdir().expect("a directory for nats-server");
        fs::write(directory.path().join("config"), config).expect("writing the configuration");
        fs::write(directory.path().join("nats-accounts.conf"), ACCOUNTS)
            .expect("writing the accounts");
        let mut server = Self { program, directory, child: None, port: None };
        server.restart();
        Some(server)
    }

    pub fn url(&self) -> String {
        self.url_for("sandkeep")
    }

    pub fn url_for(&self, user: &str) -> String {
        format!("nats://{user}:{PASSWORD}@{}", self.address())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port.expect("the server has started"))
    }

    /// Ends the server as a crash would.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Kills the server if it runs, and starts it again on the same port and store.
    pub fn restart(&mut self) {
        self.kill();
        let directory = self.directory.path();
        // With -1 the server picks the port itself, so no other test can take it first.
        let port = self.port.map_or("-1".to_owned(), |port| port.to_string());
        let child = Command::new(&self.program)
            .args(["--config", "config", "--addr", "127.0.0.1", "--port", &port])
            .args(["--store_dir", "store", "--ports_file_dir", "."])
            .current_dir(directory)
            .env_clear()
            .envs(
                Self::USERS
                    .map(|user| (format!("SANDKEEP_{}_PASSWORD", user.to_uppercase()), PASSWORD)),
            )
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(fs::File::create(directory.join("log")).expect("a log for nats-server"))
            .spawn()
            .expect("starting nats-server");
        let child = self.child.insert(child);
        let ports_file = directory.join(format!("nats-server_{}.ports", child.id()));
        wait_until("nats-server is ready", || {
            let log = fs::read_to_string(directory.join("log")).unwrap_or_default();
            assert!(matches!(child.try_wait(), Ok(None)), "nats-server has exited:\n{log}");
            self.port = listed_port(&ports_file);
            self.port.is_some() && log.contains("Server is ready")
        });
    }

    /// From its next start, those for restoring a backup or the usual ones.
    pub fn use_accounts(&self, restores: bool) {
        let accounts = if restores { RESTORE_ACCOUNTS } else { ACCOUNTS };
        fs::write(self.directory.path().join("nats-accounts.conf"), accounts)
            .expect("writing the accounts");
    }

    /// It may be copied or replaced while the server is killed.
    pub fn store(&self) -> PathBuf {
        self.directory.path().join("store")
    }

    /// Restarts the server with another configuration.
    pub fn reconfigure(&mut self, config: &str) {
        fs::write(self.directory.path().join("config"), config).expect("writing the configuration");
        self.restart();
    }

    /// Restarts the server with an empty store.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.store()).expect("removing the store");
        self.restart();
    }
}

impl Drop for NatsServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn listed_port(ports_file: &Path) -> Option<u16> {
    let ports: serde_json::Value = serde_json::from_slice(&fs::read(ports_file).ok()?).ok()?;
    ports["nats"][0].as_str()?.rsplit_once(':')?.1.parse().ok()
}
