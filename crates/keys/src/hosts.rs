//! A host that a run may log in to, as the user's own `ssh` sees it.

use std::path::{Path, PathBuf};

use sandkeep_policy::{Destination, Host};
use sandkeep_types::{Error, Result, printable};

use crate::host_key::{KnownKeys, decode};
use crate::program::{Programs, text};

const SYSTEM_CONFIG: &str = "/etc/ssh/ssh_config";

const LOCAL_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub struct SshHost {
    /// As it was granted, which may be an alias.
    pub name: String,
    pub host: Host,
    pub port: u16,
    user: String,
    /// The name that its certificate must have.
    pub(crate) principal: String,
    /// The name that `known_hosts` has for it, and those lines.
    known_as: String,
    pub known_hosts: String,
    pub(crate) known_keys: KnownKeys,
    /// The user's keys for it, and the public half of each that has a `.pub` file.
    pub(crate) key_files: Vec<PathBuf>,
    pub public_keys: Vec<String>,
    /// No other key is for it.
    is_strict: bool,
    pub(crate) agent: Option<PathBuf>,
}

/// A line of `known_hosts`, with `names` in place of its own.
fn for_hosts(line: &str, names: &[String]) -> String {
    let (names, mut words) = (names.join(","), Vec::from_iter(line.split_whitespace()));
    // A marker such as `@revoked` comes first.
    let place = usize::from(line.trim_start().starts_with('@'));
    words.get_mut(place).into_iter().for_each(|own| *own = &names);
    words.join(" ") + "\n"
}

impl SshHost {
    pub async fn resolve(programs: &Programs, granted: &Destination, home: &Path) -> Result<Self> {
        let name = granted.host.exact().map(ToString::to_string).unwrap_or_default();
        // Left to itself, ssh goes by the home in the user database, and not by `HOME`.
        let config =
            [home.join(".ssh/config"), SYSTEM_CONFIG.into()].into_iter().find(|it| it.is_file());
        let mut ssh = programs.command("ssh");
        ssh.arg("-GF")
            .arg(config.unwrap_or("none".into()))
            .args(granted.port.map(|port| format!("-p{port}")));
        let settings = text(ssh.args(["--", &name]), b"").await?;
        let all = |key: &'static str| {
            settings.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '))
        };
        let one = |key| all(key).next().filter(|value| *value != "none");
        let path = |value: &str| match value.strip_prefix("~/") {
            Some(rest) => home.join(rest),
            None => value.into(),
        };
        if one("proxyjump").or(one("proxycommand")).is_some() {
            return Err(Error::refused(
                "your SSH config reaches it through another host or a program",
            )
            .hint("a run cannot do that; give it an alias that connects directly"));
        }
        let (address, port) = (
            one("hostname").unwrap_or(&name),
            sandkeep_policy::parse_port(one("port").unwrap_or("22"))?,
        );
        let principal = one("hostkeyalias").unwrap_or(address).to_owned();
        let spelt =
            |name: &str| if port == 22 { name.to_owned() } else { format!("[{name}]:{port}") };
        let known_as = one("hostkeyalias").map_or_else(|| spelt(address), Into::into);
        // A rule for one name of this machine holds for all, and a hint cannot tell which one was typed.
        let is_local = LOCAL_NAMES.contains(&address) && one("hostkeyalias").is_none();
        let names = if is_local { LOCAL_NAMES.map(spelt).into() } else { vec![known_as.clone()] };
        let mut known_hosts = String::new();
        for file in all("userknownhostsfile")
            .chain(all("globalknownhostsfile"))
            .flat_map(str::split_whitespace)
        {
            let file = file
                .rfind("/.ssh/known_hosts")
                .map_or_else(|| path(file), |at| home.join(&file[at + 1..]));
            for name in names.iter().filter(|_| file.is_file()) {
                let found =
                    text(programs.command("ssh-keygen").args(["-F", name, "-f"]).arg(&file), b"")
                        .await
                        .unwrap_or_default();
                let lines = found.split_inclusive('\n').filter(|line| !line.starts_with('#'));
                known_hosts.extend(
                    lines.map(|line| if is_local { for_hosts(line, &names) } else { line.into() }),
                );
            }
        }
        let known_keys = KnownKeys::parse(&known_hosts);
        if known_keys.is_empty() {
            let port = granted.port.map(|port| format!("-p {port} ")).unwrap_or_default();
            return Err(Error::not_found(format!(
                "your known_hosts has no key for {}",
                printable(&known_as)
            ))
            .hint(format!(
                "check its fingerprint once, outside the sandbox, with `ssh {port}{name}`"
            )));
        }
        let key_files = Vec::from_iter(all("identityfile").map(path));
        let public = |file: &PathBuf| {
            std::fs::read_to_string(match file.extension() {
                Some(end) if end == "pub" => file.clone(),
                _ => file.with_added_extension("pub"),
            })
            .ok()
            .filter(|line| line.lines().count() == 1 && decode(line).is_some())
        };
        let public_keys = Vec::from_iter(key_files.iter().filter_map(public));
        Ok(Self {
            host: address.parse()?,
            port,
            user: one("user").unwrap_or_default().into(),
            principal,
            known_as,
            known_hosts,
            known_keys,
            is_strict: one("identitiesonly") == Some("yes") && !public_keys.is_empty(),
            key_files,
            public_keys,
            agent: one("identityagent")
                .filter(|it| *it != "SSH_AUTH_SOCK" && !it.starts_with('$'))
                .map(path),
            name,
        })
    }

    pub(crate) fn may_get(&self, key: &[u8]) -> bool {
        !self.is_strict
            || self.public_keys.iter().any(|line| decode(line).is_some_and(|it| it == key))
    }

    /// Its parts of the SSH config inside, where its `public_keys` are in these files: the one for its name, and
    /// the one for its addresses, but for those that one of `all` has as its name.
    pub fn config(&self, known_hosts: &Path, public_keys: &[PathBuf], all: &[Self]) -> [String; 2] {
        let Self { name, host, port, user, known_as, .. } = self;
        let keys = String::from_iter(
            public_keys.iter().map(|file| format!("  IdentityFile {}\n", file.display())),
        );
        let alias = if known_as.starts_with('[') {
            String::new()
        } else {
            format!("  HostKeyAlias {known_as}\n")
        };
        let common = format!(
            "{keys}  IdentitiesOnly {}\n  GlobalKnownHostsFile {}\n  UpdateHostKeys no\n  CheckHostIP no\n",
            if self.is_strict { "yes" } else { "no" },
            known_hosts.display()
        );
        // A URL may name the same server by its address.
        let mut addresses = if host.is_local() {
            LOCAL_NAMES.map(String::from).into()
        } else {
            vec![host.to_string()]
        };
        addresses.retain(|address| all.iter().all(|other| other.name != *address));
        [
            format!(
                "Host {name}\n  HostName {host}\n  Port {port}\n  User \"{user}\"\n{alias}{common}"
            ),
            if addresses.is_empty() {
                String::new()
            } else {
                format!("Host {}\n{common}", addresses.join(" "))
            },
        ]
    }
}
