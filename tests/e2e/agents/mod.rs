//! The agents' real CLIs, driven by a scripted model.
//!
//! `.ci/install-agents` installs them. Each runs in a network that has only loopback.

mod acp;
mod ask;
mod beside;
mod each;
pub mod home;
mod listing;
mod logins;
mod others;
mod providers;
mod rewind;
mod setup;
pub mod transcripts;

use std::time::{Duration, Instant};

pub use sandkeep_testkit::installed;
use sandkeep_testkit::{MockModel, Provider, Turn};
use sandkeep_tests::{Case, Ran, Terminal, World, json, missing, wait_until};

pub fn cases() -> Vec<Case> {
    [
        each::claude::CASES,
        each::codex::CASES,
        each::gemini::CASES,
        acp::CASES,
        home::CASES,
        logins::CASES,
        others::CASES,
        providers::CASES,
        rewind::CASES,
        setup::CASES,
        ask::CASES,
        beside::CASES,
        transcripts::CASES,
        listing::CASES,
    ]
    .concat()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cli {
    Claude,
    Codex,
    Gemini,
}

const ALL: [Cli; 3] = [Cli::Claude, Cli::Codex, Cli::Gemini];

/// A model that all three providers' variables point to.
fn model(w: &mut World) -> MockModel {
    let model = MockModel::start();
    let port = model.port();
    w.set("ANTHROPIC_BASE_URL", &format!("http://127.0.0.1:{port}"));
    w.set("OPENAI_BASE_URL", &format!("http://localhost:{port}/v1"));
    w.set("GOOGLE_GEMINI_BASE_URL", &format!("http://127.0.0.1:{port}"));
    ALL.into_iter().for_each(|cli| w.set(cli.key_variable(), &cli.key()));
    model
}

/// The same, with the CLIs on `PATH`. `None` if they are not installed.
pub fn model_and_clis(w: &mut World) -> Option<MockModel> {
    let programs = installed().join("node_modules/.bin");
    if !programs.exists() {
        missing("the CLIs that .ci/install-agents installs");
        return None;
    }
    let path = std::env::var_os("PATH")?;
    let own = installed().join("node/bin");
    let node = std::env::split_paths(&path).find(|x| x.join("node").exists())?;
    let all = [programs, own, "$PATH".into(), node, installed().join("aider/bin")];
    w.set("PATH", std::env::join_paths(all).ok()?.to_str()?);
    Some(model(w))
}

pub fn absolute(w: &World, name: &str) -> String {
    w.top().join("home/project").join(name).display().to_string()
}

/// An Enter that comes soon after another key is taken for part of a paste, so it is repeated.
fn submit(terminal: &Terminal, line: &str, is_taken: impl Fn() -> bool) {
    terminal.press(&format!("-l {}", sandkeep_tests::quote(line)));
    terminal.wait_for(line);
    let mut pressed = Instant::now();
    wait_until(&format!("{line} is taken"), || {
        if pressed.elapsed() > Duration::from_millis(700) {
            terminal.press("Enter");
            pressed = Instant::now();
        }
        is_taken()
    });
}

impl Cli {
    fn name(self) -> &'static str {
        ["claude", "codex", "gemini"][self as usize]
    }

    pub fn provider(self) -> Provider {
        [Provider::Anthropic, Provider::OpenAi, Provider::Google][self as usize]
    }

    fn key_variable(self) -> &'static str {
        ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"][self as usize]
    }

    pub fn key(self) -> String {
        format!("dummy-key-for-{}", self.name())
    }

    /// Gemini's file tools would refuse an outside path themselves, and prove nothing.
    fn headless(self) -> &'static str {
        match self {
            Self::Claude => "claude -p go --tools Bash,Read,Write,Edit,Glob,Agent,Skill",
            Self::Codex => "codex exec go",
            Self::Gemini => "gemini -m gemini-2.5-flash -p go --include-directories /tmp,$HOME",
        }
    }

    /// Plays `turns` under `run`, which must reach their end.
    #[track_caller]
    pub fn play(self, w: &World, model: &MockModel, flags: &str, turns: Vec<Turn>) -> Ran {
        model.script(self.provider(), turns);
        let ran = w.sandkeep(&format!("run {flags} -- {}", self.headless()));
        ran.says(MockModel::LAST_WORDS);
        ran
    }

    pub fn shell(self, command: &str) -> Turn {
        match self {
            Self::Claude => Turn::call("Bash", json!({ "command": command })),
            Self::Codex => Turn::call("exec_command", json!({ "cmd": command, "login": false })),
            Self::Gemini => Turn::call("run_shell_command", json!({ "command": command })),
        }
    }

    pub fn write(self, path: &str, line: &str) -> Turn {
        let input = json!({ "file_path": path, "content": format!("{line}\n") });
        match self {
            Self::Claude => Turn::call("Write", input),
            Self::Codex => patch(&format!("Add File: {path}\n+{line}")),
            Self::Gemini => Turn::call("write_file", input),
        }
    }

    fn edit(self, path: &str, old: &str, new: &str) -> Turn {
        let mut input = json!({ "file_path": path, "old_string": old, "new_string": new });
        match self {
            Self::Claude => Turn::call("Edit", input),
            Self::Codex => patch(&format!("Update File: {path}\n@@\n-{old}\n+{new}")),
            Self::Gemini => {
                input["instruction"] = "Replace it".into();
                Turn::call("replace", input)
            }
        }
    }

    /// Codex reads text only through its shell.
    fn read(self, path: &str) -> Option<Turn> {
        let tool = [Some("Read"), None, Some("read_file")][self as usize];
        Some(Turn::call(tool?, json!({ "file_path": path })))
    }

    fn glob(self, directory: &str) -> Option<Turn> {
        match self {
            Self::Claude => Some(Turn::call("Glob", json!({"pattern": format!("{directory}/*")}))),
            Self::Codex => None,
            Self::Gemini => {
                Some(Turn::call("glob", json!({"pattern": "*", "dir_path": directory})))
            }
        }
    }
}

fn patch(body: &str) -> Turn {
    Turn::call("apply_patch", format!("*** Begin Patch\n*** {body}\n*** End Patch\n").into())
}
