//! The agent that holds the user's SSH keys.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use sandkeep_types::{Error, IoContext, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Child;

use crate::SshHost;
use crate::program::Programs;
use crate::wire::{self, KEY_LIST, LIST_KEYS};

/// It ends with its input, and so with this process, and the agent ends with it.
const LOAD_KEYS: &str = r#"SSH_ASKPASS=false ssh-add -q "$@" </dev/null; echo "$SSH_AUTH_SOCK"; read -r _; kill "$SSH_AGENT_PID""#;

pub struct UserAgent {
    pub(crate) socket: PathBuf,
    _own: Option<Child>,
}

async fn has_keys(socket: &Path) -> bool {
    let list =
        async { wire::exchange(&mut UnixStream::connect(socket).await?, &[LIST_KEYS]).await };
    matches!(list.await.as_deref(), Ok([KEY_LIST, count @ ..]) if !count.starts_with(&[0; 4]))
}

impl UserAgent {
    /// The user's own, if it has keys. Otherwise one for this run, with their keys that have no passphrase.
    pub async fn for_hosts(programs: &Programs, hosts: &[SshHost]) -> Result<Self> {
        let configured = hosts.iter().filter_map(|host| host.agent.clone());
        for socket in configured.chain(std::env::var_os("SSH_AUTH_SOCK").map(Into::into)) {
            if has_keys(&socket).await {
                return Ok(Self { socket, _own: None });
            }
        }
        let none =
            || Error::not_found("no SSH agent of yours has a key").hint("load one with `ssh-add`");
        let files = Vec::from_iter(
            hosts.iter().flat_map(|host| &host.key_files).filter(|file| file.is_file()),
        );
        files.first().ok_or_else(none)?;
        let mut agent = programs.command("ssh-agent");
        agent
            .args(["sh", "-c", LOAD_KEYS, "sh"])
            .args(files)
            .stderr(Stdio::null())
            .process_group(0)
            .kill_on_drop(false);
        let mut own = agent.spawn().cannot(|| "start ssh-agent")?;
        let mut lines = BufReader::new(own.stdout.take().ok_or_else(none)?).lines();
        let socket = PathBuf::from(lines.next_line().await.ok().flatten().ok_or_else(none)?);
        has_keys(&socket).await.then_some(Self { socket, _own: Some(own) }).ok_or_else(none)
    }
}
