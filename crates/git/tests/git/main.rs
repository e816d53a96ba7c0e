//! The crate beside the real git.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod compare;
mod config;
mod index;
mod risk;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

/// A directory in which git knows no config but a repository's own.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Option<Self> {
        let scratch = Self(tempfile::tempdir().unwrap());
        if !scratch.try_sh("git --version").status.success() {
            sandkeep_testkit::missing("git on PATH");
            return None;
        }
        Some(scratch)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn try_sh(&self, script: &str) -> Output {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.0).env_clear();
        shell.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.0.path());
        for role in ["AUTHOR", "COMMITTER"] {
            shell
                .env(format!("GIT_{role}_NAME"), "Tester")
                .env(format!("GIT_{role}_EMAIL"), "a@a.test");
        }
        shell.env("GIT_CONFIG_NOSYSTEM", "1").output().unwrap()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> Vec<u8> {
        let output = self.try_sh(script);
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}
