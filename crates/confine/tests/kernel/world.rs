//! A scratch host with a workspace in it, and supervisors that run plans there.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{DumpableBehavior, Gid, Pid, Signal, Uid, geteuid, kill_process};
use sandkeep_confine::{
    ConfinementPlan, Launcher, Limits, Mount, MountAccess, MountGuard, MountGuardKind, MountKind,
    Outcome, ProcessId,
};
use sandkeep_types::{HostPath, Result};
use tempfile::TempDir;

/// Names the directory that holds the plan, and makes this program a supervisor.
pub const SUPERVISE: &str = "SANDKEEP_TEST_SUPERVISE";
const ORDINARY_ID: u32 = 54321;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Root,
    Ordinary,
}

impl User {
    pub fn available() -> Vec<Self> {
        if geteuid().is_root() { vec![Self::Root, Self::Ordinary] } else { vec![Self::Ordinary] }
    }
}

pub fn supervise_if_asked() {
    let Some(control) = std::env::var_os(SUPERVISE).map(PathBuf::from) else { return };
    let (plan, switch_user): (ConfinementPlan, bool) = load(&control.join("plan"));
    if switch_user {
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_gid(Gid::from_raw(ORDINARY_ID)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(ORDINARY_ID)).unwrap();
        // An `exec` would do this. Without it our own files in /proc stay root's.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    let outcome = Launcher::fork().and_then(|launcher| {
        save(&control.join("init"), &launcher.init()?);
        let prepared = launcher.prepare(plan)?;
        save(&control.join("notes"), &prepared.notes());
        prepared.run()
    });
    save(&control.join("outcome"), &outcome);
    std::process::exit(outcome.map_or(125, |outcome| outcome.end.exit_code().into()));
}

pub fn save(path: &Path, value: &impl serde::Serialize) {
    fs::write(path, rmp_serde::to_vec(value).unwrap()).unwrap();
}

pub fn load<T: serde::de::DeserializeOwned>(path: &Path) -> T {
    rmp_serde::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct World {
    pub user: User,
    pub plan: ConfinementPlan,
    /// For the supervisor, not the command.
    pub env: Vec<(&'static str, String)>,
    top: TempDir,
}

impl World {
    /// The command starts in `work`, which it may write, and sees the system's programs.
    pub fn new(user: User) -> Self {
        let top = tempfile::tempdir_in(fs::canonicalize(std::env::temp_dir()).unwrap()).unwrap();
        let system = ["/usr", "/etc", "/bin", "/lib", "/lib64"].into_iter();
        let system = system.filter(|path| Path::new(path).exists()).map(|path| {
            let target = HostPath::new(path).unwrap();
            let kind = match fs::read_link(path) {
                Ok(to) => MountKind::Symlink { to: to.into() },
                Err(_) => MountKind::Bind { source: target.clone(), access: MountAccess::Read },
            };
            Mount { target, kind }
        });
        let tmp = Mount { target: HostPath::new("/tmp").unwrap(), kind: MountKind::Tmpfs };
        let plan = ConfinementPlan {
            mounts: system.chain([tmp]).collect(),
            guards: Vec::new(),
            env: vec![("PATH".into(), "/usr/bin:/bin".into())],
            cwd: HostPath::new(top.path().join("work")).unwrap(),
            argv: Vec::new(),
            limits: Limits::default(),
        };
        let mut world = Self { user, plan, env: Vec::new(), top };
        world.host("mkdir control work");
        world.bind("work", MountAccess::Write);
        world
    }

    pub fn path(&self, name: &str) -> HostPath {
        HostPath::new(self.top.path().join(name)).unwrap()
    }

    pub fn mount(&mut self, name: &str, kind: MountKind) {
        self.plan.mounts.push(Mount { target: self.path(name), kind });
    }

    pub fn bind(&mut self, name: &str, access: MountAccess) {
        self.mount(name, MountKind::Bind { source: self.path(name), access });
    }

    pub fn guard(&mut self, name: &str, kind: MountGuardKind) {
        self.plan.guards.push(MountGuard { path: self.path(name), kind, shown: None });
    }

    pub fn switches_user(&self) -> bool {
        self.user == User::Ordinary && geteuid().is_root()
    }

    /// Runs a script unconfined, above `work`. What it leaves belongs to the test's user.
    pub fn host(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(&self.top).output();
        let output = output.unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        if self.switches_user() {
            hand_over(self.top.path());
        }
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn supervisor(&self, argv: &[&str]) -> Command {
        let plan =
            ConfinementPlan { argv: argv.iter().map(Into::into).collect(), ..self.plan.clone() };
        save(&self.path("control/plan"), &(plan, self.switches_user()));
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(SUPERVISE, &*self.path("control")).envs(self.env.iter().cloned());
        command
    }

    pub fn outcome(&self) -> Result<Outcome> {
        load(&self.path("control/outcome"))
    }

    pub fn notes(&self) -> Vec<String> {
        load(&self.path("control/notes"))
    }

    pub fn init(&self) -> ProcessId {
        load(&self.path("control/init"))
    }

    pub fn exec(&self, argv: &[&str]) -> Result<Outcome> {
        self.supervisor(argv).output().unwrap();
        self.outcome()
    }

    pub fn run(&self, script: &str) -> Outcome {
        self.exec(&["sh", "-c", script]).unwrap()
    }

    /// The output of a script, each of whose commands must succeed.
    #[track_caller]
    pub fn allows(&self, script: &str) -> String {
        let output = self.supervisor(&["sh", "-ec", script]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {errors} {:?}", self.outcome());
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn denies(&self, script: &str) {
        let code = self.run(script).end.exit_code();
        assert!((1..124).contains(&code), "{script} ended with {code}");
    }

    /// Returns once the script has printed its first line.
    pub fn start(&self, script: &str) -> Running {
        let mut command = self.supervisor(&["sh", "-c", script]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        assert_ne!(output.read_line(&mut String::new()).unwrap(), 0, "{:?}", self.outcome());
        Running { child, output }
    }
}

fn hand_over(path: &Path) {
    let _ = lchown(path, Some(ORDINARY_ID), Some(ORDINARY_ID));
    if !path.is_symlink() {
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|e| hand_over(&e.path()));
    }
}

pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn send_line(&self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// The rest of the output, which ends only when every process that could add to it has.
    pub fn finish(mut self) -> String {
        let mut rest = String::new();
        self.output.read_to_string(&mut rest).unwrap();
        self.child.wait().unwrap();
        rest
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
