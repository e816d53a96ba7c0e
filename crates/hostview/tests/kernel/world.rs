//! A scratch host with a home and a project in it, and supervisors that run commands there.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use rustix::process::{DumpableBehavior, Gid, Uid, geteuid};
use sandkeep_confine::{Launcher, Limits};
use sandkeep_hostview::{RunGrants, Spec, View};
use sandkeep_policy::{Layer, LayerName};
use sandkeep_policy_formats::{Stack, compile_stack, load_unnamed};
use sandkeep_types::{HostPath, Result};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// Names the file that holds the wishes, and makes this program a supervisor.
const SUPERVISE: &str = "SANDKEEP_TEST_SUPERVISE";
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

/// Relative paths start at the top of the scratch host, but those of grants at the workspace.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wishes {
    top: PathBuf,
    switch_user: bool,
    pub home: Option<PathBuf>,
    pub workspace: PathBuf,
    pub env: BTreeMap<String, String>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub sockets: Vec<PathBuf>,
    pub passed: Vec<(String, Option<String>)>,
    /// The sections of a layer beside the base.
    pub policy: String,
    pub ceiling: String,
}

impl Wishes {
    fn view(&self, script: &str, make: impl FnOnce(Spec) -> Result<View>) -> Result<View> {
        let base = sandkeep_policy_formats::base();
        let content = format!("preset: {{name: test}}\n{}", self.policy);
        let layer = Layer { name: LayerName::derive("test"), content, ..base.clone() };
        let ceiling = vec![load_unnamed("ceiling.yaml", self.ceiling.as_bytes())?.layer];
        let path = |name: &Path| HostPath::new(self.top.join(name)).unwrap();
        let passed =
            self.passed.iter().map(|(name, value)| (name.into(), value.clone().map(Into::into)));
        make(Spec {
            seen_at: None,
            container: None,
            workspace: path(&self.workspace),
            cwd: path(&self.workspace),
            argv: ["sh", "-ec", script].map(Into::into).into(),
            env: self.env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            home: self.home.as_deref().map(path),
            private_dir: path("state/private".as_ref()),
            hidden: ["state", "home/.config/sandkeep"].map(|name| path(name.as_ref())).into(),
            policy: &compile_stack(&Stack {
                layers: vec![base, layer],
                ceiling,
                ..Stack::default()
            })?,
            grants: RunGrants {
                read: self.read.clone(),
                write: self.write.clone(),
                sockets: self.sockets.clone(),
                env: passed.collect(),
                write_uncovered: Vec::new(),
            },
            limits: Limits::default(),
            has_broker: false,
            git_user: Vec::new(),
            obeyed: Vec::new(),
            hosted_at: None,
            other_workspaces: Vec::new(),
        })
    }
}

pub fn supervise_if_asked() {
    let Some(file) = std::env::var_os(SUPERVISE) else { return };
    let (wishes, script): (Wishes, String) =
        rmp_serde::from_slice(&fs::read(file).unwrap()).unwrap();
    if wishes.switch_user {
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_gid(Gid::from_raw(ORDINARY_ID)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(ORDINARY_ID)).unwrap();
        // An `exec` would do this. Without it our own files in /proc stay root's.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    let outcome = Launcher::fork().and_then(|launcher| {
        let view = wishes.view(&script, |spec| sandkeep_hostview::build(&spec))?;
        let prepared = launcher.prepare(view.plan.clone())?;
        assert_eq!(prepared.notes(), [""; 0]);
        prepared.run()
    });
    let code = outcome.inspect_err(|error| eprintln!("{error:?}"));
    std::process::exit(code.map_or(125, |outcome| outcome.end.exit_code().into()));
}

pub struct World {
    pub user: User,
    pub wishes: Wishes,
    _top: TempDir,
}

impl World {
    /// The workspace is `home/project`. Scripts on both sides have the top in `$TOP`.
    pub fn new(user: User) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let top = fs::canonicalize(&directory).unwrap();
        let switch_user = user == User::Ordinary && geteuid().is_root();
        if switch_user {
            std::os::unix::fs::chown(&top, Some(ORDINARY_ID), Some(ORDINARY_ID)).unwrap();
        }
        let passed = vec![("TOP".into(), Some(top.display().to_string()))];
        let (home, workspace) = (Some("home".into()), "home/project".into());
        let wishes = Wishes { top, switch_user, home, workspace, passed, ..Wishes::default() };
        let mut world = Self { user, wishes, _top: directory };
        world.set("PATH", "/usr/bin:/bin");
        world.set("USER", "tester");
        world.host("mkdir -p home/project state");
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.wishes.top.join(name)
    }

    /// Sets a variable of the caller. `$TOP` is expanded.
    pub fn set(&mut self, name: &str, value: &str) {
        let value = value.replace("$TOP", self.wishes.top.to_str().unwrap());
        self.wishes.env.insert(name.into(), value);
    }

    /// Whether the system has the program. If not, the test is reported as skipped.
    pub fn has(&self, program: &str) -> bool {
        let found = Path::new("/usr/bin").join(program).exists();
        if !found {
            sandkeep_testkit::missing(program);
        }
        found
    }

    /// Runs a script unconfined at the top, as the test's user. `put FILE TEXT` writes a file and
    /// `program FILE TEXT` a script, with their directories.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        let helpers = r##"put() { mkdir -p "$(dirname "$1")"; printf '%b\n' "$2" > "$1"; }
            program() { put "$1" "#!/bin/sh\n$2"; chmod +x "$1"; }"##;
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("{helpers}\n{script}")]).current_dir(&self.wishes.top);
        command.env_clear().envs(&self.wishes.env);
        command.env("TOP", &self.wishes.top).env("HOME", self.path("home"));
        if self.wishes.switch_user {
            command.uid(ORDINARY_ID).gid(ORDINARY_ID);
        }
        succeeded(script, command.output().unwrap())
    }

    /// Every name, time and size beneath these paths.
    pub fn fingerprint(&self, paths: &str) -> String {
        self.host(&format!("find {paths} -printf '%p %T@ %s\\n' | sort"))
    }

    pub fn describe(&self) -> Result<View> {
        self.view(|spec| sandkeep_hostview::describe(&spec))
    }

    /// For a view that takes more than the wishes say. No command runs in it.
    pub fn view(&self, make: impl FnOnce(Spec) -> Result<View>) -> Result<View> {
        self.wishes.view("true", make)
    }

    pub fn supervisor(&self, script: &str) -> Command {
        let (_, file) =
            tempfile::NamedTempFile::new_in(self.path("state")).unwrap().keep().unwrap();
        fs::write(&file, rmp_serde::to_vec(&(&self.wishes, script)).unwrap()).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(SUPERVISE, file);
        command
    }

    /// The output of a script, each of whose commands must succeed.
    #[track_caller]
    pub fn allows(&self, script: &str) -> String {
        succeeded(script, self.supervisor(script).output().unwrap())
    }

    #[track_caller]
    pub fn denies(&self, script: &str) {
        let output = self.supervisor(script).output().unwrap();
        assert!(
            !matches!(output.status.code(), None | Some(0 | 101 | 125)),
            "{script}: {output:?}"
        );
    }
}

#[track_caller]
fn succeeded(script: &str, output: Output) -> String {
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{script}: {}\n{out}{errors}", output.status);
    out.into_owned()
}
