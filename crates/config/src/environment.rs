//! Where state lives, and which bus and node to use.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use sandkeep_types::{Error, HostPath, NodeName, Partition, Result, SandboxName};

/// The trace id for a command's requests, in place of a new one.
pub const TRACE: &str = "SANDKEEP_TRACE";

/// The gateway's user for whom a worker works.
pub const CALLER: &str = "SANDKEEP_CALLER";
/// Set if a worker's task comes from that user, and so must be checked: `read` or `write`, as their token allows.
pub const CALLER_ACCESS: &str = "SANDKEEP_CALLER_ACCESS";
pub const GATEWAY_URL: &str = "SANDKEEP_URL";
pub const GATEWAY_TOKEN: &str = "SANDKEEP_TOKEN";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Environment {
    pub state_dir: HostPath,
    pub config_dir: HostPath,
    /// Absent: the embedded bus.
    pub nats_url: Option<String>,
    pub nats: NatsAccess,
    pub node: NodeName,
    /// With it, neither bus is used directly.
    pub gateway: Option<GatewayAccess>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct GatewayAccess {
    pub url: String,
    pub token: String,
}

impl std::fmt::Debug for GatewayAccess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}

/// What it takes to use NATS, beside its URL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NatsAccess {
    /// A `.creds` file.
    pub credentials: Option<PathBuf>,
    /// The roots that the server's certificate is checked against, in place of the system's.
    pub ca: Option<PathBuf>,
    /// A client's certificate and its key.
    pub identity: Option<[PathBuf; 2]>,
    /// How many servers hold a stream that this process has to make.
    pub replicas: u8,
    /// Over how many streams the policy service has the log split, at least.
    pub streams: u8,
}

impl Environment {
    /// A variable that is empty counts as unset. A relative `SANDKEEP_HOME` starts at `cwd`.
    pub fn parse(
        variable: &dyn Fn(&str) -> Option<OsString>,
        cwd: &Path,
        host_name: &str,
    ) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| variable(name).map(|value| value.to_string_lossy().into_owned());
        let absolute = |name: &str| variable(name).map(PathBuf::from).filter(|p| p.is_absolute());
        let directory = |xdg: &str, usual: &str| match variable("SANDKEEP_HOME") {
            Some(home) => HostPath::new(cwd.join(home)),
            None => {
                let base = absolute(xdg).or_else(|| Some(absolute("HOME")?.join(usual)));
                let base = base.ok_or_else(|| {
                    Error::usage("cannot tell where to keep state: HOME is not set")
                        .hint("set HOME, or SANDKEEP_HOME")
                })?;
                HostPath::new(base.join("sandkeep"))
            }
        };
        let node = match text("SANDKEEP_NODE") {
            Some(name) => name.parse().map_err(|error: Error| error.context("SANDKEEP_NODE"))?,
            None => (host_name.parse())
                .or_else(|_| SandboxName::derive(host_name, 1).as_str().parse())?,
        };
        let file = |name: &str| variable(name).map(|path| cwd.join(path));
        let identity = match (file("SANDKEEP_NATS_CERT"), file("SANDKEEP_NATS_KEY")) {
            (Some(certificate), Some(key)) => Some([certificate, key]),
            (None, None) => None,
            _ => return Err(Error::usage("set both of SANDKEEP_NATS_CERT and SANDKEEP_NATS_KEY")),
        };
        let replicas = text("SANDKEEP_NATS_REPLICAS").map_or(Some(1), |text| text.parse().ok());
        let replicas = replicas.filter(|count| (1..=5).contains(count));
        let replicas =
            replicas.ok_or_else(|| Error::usage("SANDKEEP_NATS_REPLICAS must be 1 to 5"))?;
        let streams = text("SANDKEEP_NATS_STREAMS").map_or(Some(1), |text| text.parse().ok());
        let streams = streams.filter(|count| (1..=Partition::MAX_COUNT).contains(count));
        let streams = streams.ok_or_else(|| {
            Error::usage(format!("SANDKEEP_NATS_STREAMS must be 1 to {}", Partition::MAX_COUNT))
        })?;
        let (credentials, ca) = (file("SANDKEEP_NATS_CREDS"), file("SANDKEEP_NATS_CA"));
        let gateway = match (text(GATEWAY_URL), text(GATEWAY_TOKEN)) {
            (Some(url), Some(token)) => {
                Some(GatewayAccess { url: url.trim().into(), token: token.trim().into() })
            }
            (Some(_), None) => {
                return Err(Error::usage(format!("{GATEWAY_URL} is set, but not {GATEWAY_TOKEN}"))
                    .hint("the gateway's operator makes one with `sandkeep token create USER`"));
            }
            (None, _) => None,
        };
        Ok(Self {
            gateway,
            nats: NatsAccess { credentials, ca, identity, replicas, streams },
            state_dir: directory("XDG_DATA_HOME", ".local/share")?,
            config_dir: directory("XDG_CONFIG_HOME", ".config")?,
            nats_url: text("SANDKEEP_NATS_URL"),
            node,
        })
    }

    pub fn config_file(&self) -> PathBuf {
        self.config_dir.join("config.yaml")
    }

    pub fn daemon_dir(&self) -> PathBuf {
        self.state_dir.join("daemon")
    }

    pub fn socket(&self) -> PathBuf {
        self.daemon_dir().join("socket")
    }

    /// What the daemon has to tell the next command's user.
    pub fn daemon_notice(&self) -> PathBuf {
        self.daemon_dir().join("notice")
    }

    pub fn daemon_log(&self) -> PathBuf {
        self.daemon_dir().join("log")
    }

    /// The variables that give another process these directories, these files and this node.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let parent = |dir: &Path| dir.parent().unwrap_or(dir).into();
        let mut variables = vec![("SANDKEEP_NODE", self.node.as_str().into())];
        if self.state_dir == self.config_dir {
            variables.push(("SANDKEEP_HOME", self.state_dir.as_os_str().into()));
        } else {
            variables.push(("XDG_DATA_HOME", parent(&self.state_dir)));
            variables.push(("XDG_CONFIG_HOME", parent(&self.config_dir)));
        }
        let NatsAccess { credentials, ca, identity, .. } = self.nats.clone();
        let [certificate, key] = identity.map_or([None, None], |both| both.map(Some));
        let files = [
            ("SANDKEEP_NATS_CREDS", credentials),
            ("SANDKEEP_NATS_CA", ca),
            ("SANDKEEP_NATS_CERT", certificate),
            ("SANDKEEP_NATS_KEY", key),
        ];
        variables.extend(files.into_iter().filter_map(|(name, path)| Some((name, path?.into()))));
        variables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(variables: &[(&str, &str)]) -> Result<Environment> {
        let get = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.into());
        Environment::parse(&get, Path::new("/cwd"), "my laptop")
    }

    #[test]
    fn state_follows_sandkeep_home_then_xdg_then_the_home() {
        let state = |variables: &[_]| parse(variables).unwrap().state_dir.to_string();
        assert_eq!(state(&[("SANDKEEP_HOME", "s"), ("XDG_DATA_HOME", "/x")]), "/cwd/s");
        assert_eq!(state(&[("HOME", "/h"), ("XDG_DATA_HOME", "/x")]), "/x/sandkeep");
        assert_eq!(state(&[("HOME", "/h"), ("SANDKEEP_HOME", "")]), "/h/.local/share/sandkeep");
        assert!(parse(&[]).unwrap_err().hint.unwrap().contains("SANDKEEP_HOME"));
    }

    #[test]
    fn any_host_name_names_a_node() {
        assert_eq!(parse(&[("HOME", "/h")]).unwrap().node.as_str(), "my-laptop");
    }
}
