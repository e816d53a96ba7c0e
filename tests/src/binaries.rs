//! Building the binaries, and putting them where an ordinary user can reach them.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use tempfile::TempDir;

const PREBUILT: &str = "SANDKEEP_TEST_BINARIES";

/// The top of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Runs cargo at the top of the checkout, and returns its stdout.
pub fn cargo(arguments: &[&str]) -> Vec<u8> {
    let mut cargo = Command::new(env!("CARGO"));
    // Some build scripts watch what cargo sets for a test, and would build everything again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    let output = cargo.args(arguments).current_dir(repository()).stderr(Stdio::inherit()).output();
    let output = output.expect("starting cargo");
    assert!(output.status.success(), "cargo {arguments:?} failed");
    output.stdout
}

pub struct Binaries(TempDir);

impl Binaries {
    pub fn new() -> Self {
        let mut builder = tempfile::Builder::new();
        let builder = builder.prefix("sandkeep-bin").permissions(fs::Permissions::from_mode(0o755));
        Self(builder.tempdir().expect("a directory for the binaries"))
    }

    pub fn directory(&self) -> &Path {
        self.0.path()
    }

    /// Call it with one thread: a file that a forked child holds open for writing cannot be run.
    pub fn install(&self) {
        for program in env::var_os(PREBUILT).map_or_else(build, |path| prebuilt(path.as_ref())) {
            let name = program.file_name().unwrap();
            if name.to_string_lossy().starts_with("sandkeep") {
                fs::copy(&program, self.directory().join(name)).expect("copying a binary");
            }
        }
        let own = env::current_exe().unwrap();
        for tool in
            ["xtask", "examples/audit"].map(|name| own.ancestors().nth(2).unwrap().join(name))
        {
            // With prebuilt binaries it may be absent, and the tests that need it then say so.
            let _ = fs::copy(&tool, self.directory().join(tool.file_name().unwrap()));
        }
        assert!(self.directory().join("sandkeep").exists(), "there is no `sandkeep` to test");
    }
}

fn prebuilt(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(repository().join(directory)).expect(PREBUILT);
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_file() && path.extension().is_none()).collect()
}

/// Naming a test makes cargo pick the features that `cargo test --workspace` has built with.
fn build() -> Vec<PathBuf> {
    let format = "--message-format=json-render-diagnostics";
    let mut arguments =
        vec!["build", "--quiet", "--workspace", "--bins", "--examples", "--test", "e2e", format];
    arguments.extend((!cfg!(debug_assertions)).then_some("--release"));
    let output = cargo(&arguments);
    let messages = serde_json::Deserializer::from_slice(&output).into_iter::<Value>();
    messages.filter_map(|message| message.ok()?["executable"].as_str().map(Into::into)).collect()
}
