//! A user's SSH config, git config and agent, all in a scratch home.
#![cfg(test)]

mod config;
mod server;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::signature::{Ed25519KeyPair, KeyPair};
use sandkeep_keys::{Programs, SshHost};
use sandkeep_types::Result;

/// Set in a test's own child process.
const CHILD: &str = "SANDKEEP_TEST_CHILD";

struct Home(PathBuf);

impl Home {
    /// The crate's programs get this process's variables. So the calling test is run again, in a
    /// child that has none but those of a scratch home, and only there is this `Some`.
    fn enter() -> Option<Self> {
        if let Some(home) = env::var_os(CHILD) {
            let home = Self(home.into());
            home.sh("mkdir .ssh bin; git init -q project");
            return Some(home);
        }
        if let Some(program) =
            ["git", "ssh", "ssh-keygen"].iter().find(|it| !Path::new("/usr/bin").join(it).exists())
        {
            sandkeep_testkit::missing(program);
            return None;
        }
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().canonicalize().unwrap();
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .env_clear()
            .envs([(CHILD, &home), ("HOME", &home)])
            .env("PATH", format!("{}/bin:/usr/bin:/bin", home.display()))
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(said.contains("1 passed"), "{said}");
        None
    }

    fn sh(&self, script: &str) {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn project(&self) -> PathBuf {
        self.0.join("project")
    }

    fn programs(&self) -> Programs {
        Programs::outside(vec![self.project()])
    }

    /// `name`, which is `git.test` with `settings`. Its key is [`HOST_KEY`], and `user.pub` has [`USER_KEY`].
    async fn host(&self, name: &str, settings: &str) -> Result<SshHost> {
        let line = |seed| format!("ssh-ed25519 {}\n", STANDARD.encode(public(seed)));
        let home = self.0.display();
        let config = format!(
            "HostName git.test\nUser git\nGlobalKnownHostsFile /dev/null\nUserKnownHostsFile {home}/.ssh/known_hosts\nIdentityAgent {home}/agent\n{settings}"
        );
        fs::write(self.0.join(".ssh/config"), config).unwrap();
        fs::write(self.0.join(".ssh/known_hosts"), format!("git.test {}", line(HOST_KEY))).unwrap();
        fs::write(self.0.join(".ssh/user.pub"), line(USER_KEY)).unwrap();
        SshHost::resolve(&self.programs(), &name.parse()?, &self.0).await
    }
}

const HOST_KEY: u8 = 1;
const USER_KEY: u8 = 2;
const ONLY_USER_KEY: &str = "IdentityFile ~/.ssh/user.pub\nIdentitiesOnly yes\n";

fn pair(seed: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap()
}

fn public(seed: u8) -> Vec<u8> {
    strings(&[b"ssh-ed25519", pair(seed).public_key().as_ref()])
}

/// In SSH's encoding.
fn strings(all: &[&[u8]]) -> Vec<u8> {
    all.iter().flat_map(|one| [&(one.len() as u32).to_be_bytes(), *one].concat()).collect()
}
