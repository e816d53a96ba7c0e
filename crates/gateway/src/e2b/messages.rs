//! The JSON of E2B's control plane, and what it means here.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkeep_operations::hosted::{NetworkRules, SavedSnapshot, Variables};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::settings::{Ending, PortAccess, Settings};
use sandkeep_types::{Error, Label, NodeName, Result, SandboxId, SandboxName, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::keys::Purpose;
use crate::user::User;

/// The SDKs turn features on by it. It is the oldest version of E2B's envd that has all that ours does.
const ENVD_VERSION: &str = "0.6.4";
const USUAL_TIMEOUT: u32 = 300;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template_id: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_resume: Option<AutoResume>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<Variables>,
    /// Every sandbox is secure, whatever this says.
    secure: Option<bool>,
    #[serde(flatten)]
    others: Unsupported,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    allow_public_traffic: Option<bool>,
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    /// Servers that listen on loopback alone are always reached.
    expose_localhost_ports: Option<Value>,
    #[serde(flatten)]
    others: Unsupported,
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

/// The fields that mean nothing here. None is ignored, unless it asks for nothing.
#[derive(Default, Deserialize)]
pub struct Unsupported(BTreeMap<String, Value>);

/// What all the requests about one sandbox may have.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wishes {
    pub timeout: Option<u32>,
    pub memory: Option<bool>,
    pub name: Option<Label>,
    pub count: Option<u32>,
    /// A pause here depends on nothing inside.
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    pub others: Unsupported,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    #[serde(rename = "sandboxID")]
    sandbox_id: SandboxId,
    #[serde(rename = "templateID")]
    pub template_id: String,
    #[serde(rename = "clientID")]
    client_id: NodeName,
    /// Its name on the command line.
    sandkeep_name: SandboxName,
    envd_version: &'static str,
    started_at: Timestamp,
    end_at: Timestamp,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u64,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u64,
    pub state: &'static str,
    metadata: BTreeMap<String, String>,
    lifecycle: Lifecycle,
    paused_retention_seconds: Option<u32>,
    expires_at: Option<Timestamp>,
    #[serde(flatten)]
    access: Option<Access>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Lifecycle {
    auto_resume: bool,
    on_timeout: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    envd_access_token: String,
    traffic_access_token: String,
    domain: String,
}

#[derive(Serialize)]
pub struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    snapshot_id: String,
    names: Vec<Label>,
}

pub fn expiry(timeout: Option<u32>) -> Option<Timestamp> {
    Some(Timestamp::now().after(Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT).into())))
}

impl Unsupported {
    pub fn check(&self) -> Result<()> {
        let asks = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        match self.0.iter().find(|(_, value)| asks(value)).map(|(name, _)| name.as_str()) {
            None => Ok(()),
            Some("autoPauseMemory") => Err(keeps_no_memory()),
            Some(name) => Err(Error::usage(format!(
                "Sandkeep does not support `{:.60}`",
                name.escape_debug().to_string()
            ))
            .hint("leave it out")),
        }
    }
}

pub fn keeps_no_memory() -> Error {
    Error::usage("Sandkeep keeps a sandbox's files, but not its memory or its processes")
        .hint("say that files are enough, with the mode `filesystem`")
}

impl Network {
    pub fn rules(self) -> Result<NetworkRules> {
        self.others.check()?;
        Ok(NetworkRules {
            internet: self.allow_internet_access,
            allow: self.allow_out.unwrap_or_default(),
            deny: self.deny_out.unwrap_or_default(),
        })
    }
}

impl NewSandbox {
    /// Takes out all but the template and the variables.
    pub fn settings(&mut self) -> Result<(Settings, Option<NetworkRules>)> {
        self.others.check()?;
        let network = self.network.take().unwrap_or_default();
        let settings = Settings {
            labels: self.metadata.take().unwrap_or_default(),
            expires_at: expiry(self.timeout),
            on_expiry: if self.auto_pause == Some(true) { Ending::Pause } else { Ending::Discard },
            resumes: self.auto_resume.as_ref().is_some_and(|it| it.enabled),
            cpus: self.cpu_count,
            memory: self.memory_mb.map(|size| u64::from(size) << 20),
            port_access: network.allow_public_traffic.map_or(PortAccess::Link, |is_public| {
                if is_public { PortAccess::Public } else { PortAccess::Header }
            }),
            ..Settings::default()
        };
        let rules = NetworkRules { internet: self.allow_internet_access, ..network.rules()? };
        let says_anything = rules.internet.is_some() || rules.allow.len() + rules.deny.len() > 0;
        Ok((settings, says_anything.then_some(rules)))
    }
}

impl From<Sandbox> for Info {
    fn from(Sandbox { id, name, node, created_at, settings, .. }: Sandbox) -> Self {
        let is_running = settings.can_run();
        Self {
            sandbox_id: id,
            template_id: settings.template.unwrap_or("base".into()),
            client_id: node,
            sandkeep_name: name,
            envd_version: ENVD_VERSION,
            started_at: created_at,
            end_at: settings.expires_at.unwrap_or(created_at.after(Duration::MAX)),
            cpu_count: settings.cpus.unwrap_or(0),
            memory_mb: settings.memory.unwrap_or(0) >> 20,
            disk_size_mb: settings.disk.unwrap_or(0) >> 20,
            state: if is_running { "running" } else { "paused" },
            metadata: settings.labels,
            lifecycle: Lifecycle {
                auto_resume: settings.resumes,
                on_timeout: if settings.on_expiry == Ending::Pause { "pause" } else { "kill" },
            },
            paused_retention_seconds: None,
            expires_at: None,
            access: None,
        }
    }
}

impl Info {
    /// With the keys to it.
    pub async fn for_user(user: &User, sandbox: Sandbox) -> Result<Self> {
        let (gateway, token) = (&user.gateway, user.token.id);
        let envd_access_token = gateway.key(&sandbox, token, Purpose::Envd).await?;
        let traffic_access_token = gateway.key(&sandbox, token, Purpose::Traffic).await?;
        let domain = match sandbox.settings.port_access {
            PortAccess::Link => format!("{traffic_access_token}.{}", gateway.ports_domain),
            _ => gateway.ports_domain.clone(),
        };
        Ok(Self {
            access: Some(Access { envd_access_token, traffic_access_token, domain }),
            ..sandbox.into()
        })
    }
}

impl From<SavedSnapshot> for SnapshotInfo {
    fn from(snapshot: SavedSnapshot) -> Self {
        Self { snapshot_id: snapshot.id(), names: Vec::from_iter(snapshot.label) }
    }
}
