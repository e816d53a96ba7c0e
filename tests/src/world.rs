//! A scratch machine: a user with a home, a project and Sandkeep's state, and a shell to type in.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};

use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Signal, geteuid};
use sandkeep_testkit::{Docker, NatsServer, ORDINARY_ID, missing};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, Ran, Setup, Tree};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Scripts on the host start in the project, `$TOP/home/project`, with `sandkeep` on `PATH` and
/// its state in `$TOP/state`. Everything that a world started ends when it is dropped.
pub struct World {
    pub setup: Setup,
    /// With [`Setup::Nats`].
    pub nats: Option<NatsServer>,
    pub(crate) services: Vec<Process>,
    /// Holds the namespaces that all commands enter, if there is a small disk.
    namespaces: Option<Process>,
    environment: BTreeMap<String, String>,
    user: Option<u32>,
    top: TempDir,
}

/// As one word for the shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl World {
    /// `None` if the setup needs a program that is not installed.
    pub(crate) fn new(setup: Setup, binaries: &Path) -> Option<Self> {
        let nats = if setup == Setup::Nats { Some(NatsServer::as_shipped()?) } else { None };
        let temporary = std::env::temp_dir().canonicalize().unwrap();
        let top = tempfile::Builder::new().prefix("sandkeep-").tempdir_in(temporary).unwrap();
        let user = (geteuid().is_root() && setup != Setup::Root).then_some(ORDINARY_ID);
        for directory in ["", "state", "home", "home/project"].map(|name| top.path().join(name)) {
            fs::create_dir_all(&directory).unwrap();
            fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
            chown(directory, user, user).unwrap();
        }
        let environment = BTreeMap::from([("TOP".to_owned(), top.path().display().to_string())]);
        let (services, namespaces) = (Vec::new(), None);
        let mut world = Self { setup, nats, services, namespaces, environment, user, top };
        world.set("PATH", &format!("{}:{SYSTEM_PATH}", binaries.display()));
        world.set("HOME", "$TOP/home");
        world.set("SANDKEEP_HOME", "$TOP/state");
        world.set("SANDKEEP_NODE", "test");
        // Always set, or else the machine's own engine would be used.
        let docker = Docker::given().unwrap_or_else(|| Docker::at("$TOP/no-engine".as_ref()));
        world.set("DOCKER_HOST", docker.host());
        if let Some(url) = world.nats.as_ref().map(|nats| nats.url_for("client")) {
            world.set("SANDKEEP_NATS_URL", &url);
        }
        let identity =
            "[user]\nname = Tester\nemail = tester@home.test\n[init]\ndefaultBranch = main\n";
        world.write("../.gitconfig", identity);
        world.start_services();
        Some(world)
    }

    /// Sets a variable for later commands. `$TOP` and `$PATH` in `value` are expanded.
    pub fn set(&mut self, name: &str, value: &str) {
        let known = |name| self.environment.get(name).map_or("", String::as_str);
        let value = value.replace("$TOP", known("TOP")).replace("$PATH", known("PATH"));
        self.environment.insert(name.to_owned(), value);
    }

    pub fn top(&self) -> &Path {
        self.top.path()
    }

    /// Where the test's own process finds `name`, which starts at the project.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.top().join("home/project").join(name);
        let through = |holder: &Process| format!("/proc/{}/root{}", holder.id(), path.display());
        self.namespaces.as_ref().map(through).map_or(path, PathBuf::from)
    }

    /// Writes a file as the user, in a directory that exists.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
        chown(self.path(name), self.user, self.user).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).expect(name).trim_end_matches('\n').to_owned()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    pub fn tree(&self, name: &str) -> Tree {
        Tree::read(&self.path(name))
    }

    #[track_caller]
    pub fn assert_tree(&self, name: &str, expected: &Tree) {
        let differences = self.tree(name).differences(expected);
        assert!(differences.is_empty(), "{name} differs:\n{:.4000}", differences.join("\n"));
    }

    /// Whether all `programs` are installed. If not, the test counts as skipped and should return.
    pub fn has(&self, programs: &str) -> bool {
        let lacks = |program: &&str| self.try_host(&format!("command -v {program}")).code != 0;
        programs.split(' ').find(lacks).inspect(|program| missing(program)).is_none()
    }

    /// Starts `script` on the host, under `sh -e`.
    pub fn spawn(&self, script: &str) -> Process {
        let mut command = Command::new("/usr/bin/env");
        if let Some(id) = self.user {
            // `Command::uid` would fork this large process, which took a twentieth of the suite's time.
            command.args([
                "/usr/bin/setpriv",
                "--clear-groups",
                &format!("--reuid={id}"),
                &format!("--regid={id}"),
            ]);
        }
        if let Some(holder) = &self.namespaces {
            let target = format!("--target={}", holder.id());
            command.args(["nsenter", &target, "--mount"]);
            if self.setup != Setup::Root {
                command.args(["--user", "--preserve-credentials"]);
            }
        }
        command.args(["sh", "-ec", &format!("umask 022; cd $TOP/home/project\n{script}")]);
        command.env_clear().envs(&self.environment).current_dir("/");
        Process::start(script, command)
    }

    #[track_caller]
    pub fn try_host(&self, script: &str) -> Ran {
        self.spawn(script).finish()
    }

    /// The output of `script` on the host, which must succeed.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        self.try_host(script).ok()
    }

    /// `arguments` are shell words.
    #[track_caller]
    pub fn sandkeep(&self, arguments: &str) -> Ran {
        self.try_host(&format!("exec sandkeep {arguments}"))
    }

    /// What `sandkeep --json ARGUMENTS` prints. It must succeed.
    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.sandkeep(&format!("--json {arguments}")).exits(0).json()
    }

    /// What `sandkeep events ARGUMENTS` prints, as a list.
    #[track_caller]
    pub fn events(&self, arguments: &str) -> Vec<Value> {
        let lines = self.sandkeep(&format!("events --json {arguments}")).ok();
        lines.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    #[track_caller]
    pub fn try_run(&self, flags: &str, script: &str) -> Ran {
        self.sandkeep(&format!("run {flags} -- sh -ec {}", quote(script)))
    }

    /// The output of `script` in the sandbox, which must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run("", script).ok()
    }

    /// A live run that has done `first`, and does `last` when it is told to finish.
    #[track_caller]
    pub fn start_run(&self, flags: &str, first: &str, last: &str) -> Process {
        let script = quote(&format!("{first}\necho is-waiting; read -r _ || true\n{last}"));
        let mut run = self.spawn(&format!("exec sandkeep run {flags} -- sh -ec {script}"));
        run.wait_for("is-waiting");
        run
    }

    /// Replaces `config.yaml`.
    pub fn configure(&self, yaml: &str) {
        self.write("../../state/config.yaml", yaml);
    }

    /// Mounts an empty tmpfs of `size` on a directory, for this world's commands alone.
    pub fn small_disk(&mut self, name: &str, size: &str) {
        self.mount(&format!("-t tmpfs -o size={size},mode=755 disk {name}"));
    }

    /// Adds the files of `name` to a system directory, for this world's commands alone.
    pub fn overlay(&mut self, directory: &str, name: &str) {
        self.mount(&format!("-t overlay -o lowerdir={name}:{directory} overlay {directory}"));
    }

    /// For this world's commands alone. Root's may mount and unmount more afterwards.
    pub fn mount(&mut self, arguments: &str) {
        self.halt_services(Signal::TERM);
        let mount = quote(&format!("mount {arguments}; echo mounted; exec cat"));
        let user =
            if self.setup == Setup::Root { "" } else { "--user --map-current-user --keep-caps" };
        let mut holder = self.spawn(&format!("exec unshare {user} --mount sh -ec {mount}"));
        holder.wait_for("mounted\n");
        self.namespaces = Some(holder);
        self.start_services();
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path("../../state/daemon/log")).unwrap_or_default();
            let logs = self.services.iter().map(Process::output).collect::<String>()
                + &log
                + &self.nats.as_ref().map(NatsServer::log).unwrap_or_default();
            logs.lines().filter(|line| !line.contains("INF")).for_each(|line| eprintln!("{line}"));
        }
        self.services.clear();
        self.end_workers();
        // A second panic would abort the suite.
        let world = &*self;
        std::thread::scope(|scope| drop(scope.spawn(|| world.end_daemon(Signal::KILL)).join()));
        self.remove_containers();
        if !geteuid().is_root() {
            let _ = Command::new("chmod").args(["-Rf", "u+rwX"]).arg(self.top()).status();
        }
    }
}
