//! The proxy before it starts: what it takes from the caller, and what it needs inside.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use sandkeep_confine::{Network, PlanAdditions, container_init};
use sandkeep_credentials::Renewable;
use sandkeep_policy::{EnvName, Policy};
use sandkeep_types::{HostPath, Result};
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;

use crate::dial::Dialer;
use crate::proxy::{self, Proxy};
use crate::secrets::Secrets;
use crate::trust::{self, Trust};
use crate::{Asker, Decision, Pin, Site, roots};

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
/// The sandbox's own servers. A port of the host that is let in listens among them.
const NOT_PROXIED: &str = "localhost,.localhost,127.0.0.1,::1,0.0.0.0";
const BUNDLE_VARIABLES: [&str; 7] = [
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
];
const EXTRA_VARIABLES: [&str; 2] = ["DENO_CERT", "NODE_EXTRA_CA_CERTS"];

pub struct ProxySetup {
    pub(crate) policy: Arc<Policy>,
    pub(crate) dialer: Dialer,
    pub(crate) secrets: Secrets,
    pub(crate) trust: Trust,
    pub(crate) site: Site,
    pub asker: Option<Asker>,
    /// A person is likely to be there, and to add rules while it runs.
    pub is_interactive: bool,
}

impl ProxySetup {
    /// `env` is the caller's whole environment, for the secrets, the upstream proxy and its CA.
    pub fn new(
        policy: Arc<Policy>,
        env: &BTreeMap<OsString, OsString>,
        pins: &[Pin],
        site: Site,
    ) -> Result<Self> {
        Self::with_renewables(policy, [env; 2], &[], pins, site)
    }

    /// Secrets come from `env`, where each of `renewables` takes the place of that variable's value.
    /// The upstream proxy and its CA come from `machine`.
    pub fn with_renewables(
        policy: Arc<Policy>,
        [env, machine]: [&BTreeMap<OsString, OsString>; 2],
        renewables: &[(EnvName, Arc<Renewable>)],
        pins: &[Pin],
        site: Site,
    ) -> Result<Self> {
        let var = |name: &str| machine.get(OsStr::new(name)).filter(|value| !value.is_empty());
        let extra_roots = var("SSL_CERT_FILE").map(PathBuf::from);
        // A run with no network need not fail over roots that it does not use.
        let trust = Trust::new(extra_roots.as_deref())
            .or_else(|error| if policy.has_network() { Err(error) } else { Trust::new(None) })?;
        Ok(Self {
            dialer: Dialer::new(pins, |name| var(name)?.to_str().map(str::to_owned)),
            secrets: Secrets::new(&policy, env, renewables)?,
            trust,
            asker: None,
            is_interactive: false,
            policy,
            site,
        })
    }

    /// The policy's credentials that the caller has no value for. They are unset inside too.
    pub fn unset_secrets(&self) -> Vec<&EnvName> {
        let variables = self.policy.credentials().iter().map(|credential| &credential.variable);
        variables
            .filter(|name| self.secrets.all().iter().all(|set| set.variable != **name))
            .collect()
    }

    /// Not always, since Java announces the variable that names it at every start.
    pub(crate) fn has_key_store(&self) -> bool {
        self.policy.has_network() || self.is_interactive
    }

    /// What the plan must have. It is needed without a network rule too: one may be added while the
    /// run lasts, and what is denied is recorded.
    pub fn plan_additions(&self) -> Result<PlanAdditions> {
        let feed = HostPath::new(self.site.feed())?;
        let mut plan_additions =
            PlanAdditions { feeds: vec![feed.clone()], ..PlanAdditions::default() };
        let mut set = |names: &[&str], value: &str| {
            plan_additions.env.extend(names.iter().map(|name| (name.into(), value.into())));
        };
        let file = |name| format!("{feed}/{name}");
        set(&PROXY_VARIABLES, &format!("http://{}", self.site.proxy()));
        set(&["NO_PROXY", "no_proxy"], NOT_PROXIED);
        set(&BUNDLE_VARIABLES, &file(trust::BUNDLE));
        set(&EXTRA_VARIABLES, &file(trust::EXTRA));
        for secret in self.secrets.all() {
            set(&[secret.variable.as_str()], &secret.placeholder);
        }
        if self.has_key_store() {
            set(
                &["JAVA_TOOL_OPTIONS"],
                &format!("-Djavax.net.ssl.trustStore={}", file(trust::KEY_STORE)),
            );
        }
        // For programs that read no variable, such as those on GnuTLS. In a container, a
        // mount that differs from run to run would keep runs from sharing it.
        if let Some(path) = roots::system_bundle().filter(|_| self.site == Site::Native) {
            plan_additions
                .feed_files
                .push((HostPath::new(path)?, HostPath::new(file(trust::BUNDLE))?));
        }
        if self.site.has_network() {
            return Ok(plan_additions);
        }
        // A name in the host's own file would lead a program past the stub, to nowhere.
        let machine = match self.site {
            Site::Native => rustix::system::uname().nodename().to_string_lossy().into_owned(),
            Site::Container { .. } => container_init::HOSTNAME.into(),
        };
        let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {machine}\n");
        let resolver = format!("nameserver {}\nsearch .\n", proxy::NAME_SERVER.ip());
        for (path, content) in [("/etc/hosts", hosts), ("/etc/resolv.conf", resolver)] {
            plan_additions.files.push((HostPath::new(path)?, content.into_bytes()));
        }
        Ok(plan_additions)
    }

    /// Opens the proxy in a sandbox whose plan had the [`plan_additions`](Self::plan_additions).
    ///
    /// Each verdict goes to `sink`. While that is full or closed, nothing new is let out.
    pub fn start(
        self,
        network: Network,
        feed: Option<OwnedFd>,
        sink: Sender<Decision>,
        runtime: &Handle,
    ) -> Result<Proxy> {
        Proxy::start(self, network, feed, sink, runtime)
    }
}
