//! Giving a run the use of the user's SSH keys, signing key and git logins, as far as its policy grants that.

use std::ffi::OsString;
use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandkeep_confine::PlanAdditions;
use sandkeep_egress::Site;
use sandkeep_hostview::View;
use sandkeep_keys::{KeyServer, KeyUse, Login, Programs, Purpose, Signer, SshHost, UserAgent};
use sandkeep_policy::{Credential, Destination, LayerName};
use sandkeep_policy_formats::{allow, allow_at};
use sandkeep_protocol::keys::{KeyPurpose, KeyUsed};
use sandkeep_protocol::runtime::ReportKeyUse;
use sandkeep_types::{Error, HostPath, IoContext, Result, printable};
use tokio::net::UnixListener;

use crate::backend::Backend;
use crate::live::Live;
use crate::view::ViewInputs;
use crate::{Job, RunObserver};

/// The hidden command of the `sandkeep` binary that has an object signed.
pub const SIGN_COMMAND: &str = "sign-git-object";
const SSH_CONFIG: &str = "/etc/ssh/ssh_config";
/// The names in the run's feed.
const SOCKET: &str = "ssh-agent";
const KNOWN_HOSTS: &str = "known_hosts";
const SIGNER: &str = "git-signer";
const KEYRING: &str = "keyring.gpg";

#[derive(Default)]
pub struct Keys {
    server: KeyServer,
    /// The user's, with the variable for each.
    logins: Vec<(Credential, Login)>,
    /// For the feed: a name, a mode and the content.
    files: Vec<(String, u32, Vec<u8>)>,
    /// Git would sign, and may not.
    pub leaves_unsigned: bool,
}

impl Keys {
    /// Adds the way to each SSH host to the run's policy. A flag that cannot be met is an error. A stored grant
    /// is only told of, since most runs do not need it.
    pub async fn gather(
        job: &Job,
        inputs: &mut ViewInputs,
        observer: &dyn RunObserver,
    ) -> Result<Self> {
        let (rules, mut keys) = (inputs.policy.keys(), Self::default());
        if rules.is_empty() {
            return Ok(keys);
        }
        let flags = LayerName::derive("keys");
        let is_typed = job.layers.iter().any(|layer| layer.name == flags);
        let fail = |error: Error| match is_typed {
            true => Err(error),
            false => {
                observer.note(&format!(
                    "{error}{}",
                    error.hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default()
                ));
                Ok(())
            }
        };
        if !job.callers_names.is_empty() {
            let error =
                Error::refused("your keys and git logins do not reach a run on another node")
                    .hint("give it a token with `--secret`");
            return if rules.ssh.is_empty() && !rules.sign {
                Ok(keys)
            } else {
                fail(error).map(|()| keys)
            };
        }
        let helpers = inputs.helpers(job);
        let (programs, home) = (
            Programs::outside([helpers.writable, helpers.other_workspaces].concat()),
            inputs.sources.home.clone(),
        );
        for to in &rules.ssh {
            match SshHost::resolve(
                &programs,
                to,
                home.as_deref().unwrap_or("/nonexistent".as_ref()),
            )
            .await
            {
                Ok(host) => keys.server.hosts.push(host),
                Err(error) => fail(error.context(format!("no SSH to {to}")))?,
            }
        }
        for SshHost { host, port, .. } in &keys.server.hosts {
            let to = Destination { host: host.clone().into(), port: Some(*port) };
            // Its key says who it is, so it may be on a private network.
            inputs.sources.this_run.push(if host.ip().is_some() || host.is_local() {
                allow(&to)
            } else {
                allow_at(&to, &["0.0.0.0/0", "::/0"])
            }?);
        }
        if !keys.server.hosts.is_empty() {
            inputs.policy = inputs.sources.compile()?;
            keys.server.agent = UserAgent::for_hosts(&programs, &keys.server.hosts)
                .await
                .map(Some)
                .or_else(|error| fail(error).map(|()| None))?;
        }
        if rules.sign {
            keys.server.signer = Signer::of(&programs, &job.sandbox.workspace)
                .await
                .map(Some)
                .or_else(|error| fail(error).map(|()| None))?;
        }
        for (to, credential) in
            rules.git_credentials.iter().filter_map(|to| Some((to, Credential::for_git(to)?)))
        {
            if inputs
                .policy
                .credentials()
                .iter()
                .any(|it| it.variable == credential.variable && it.endpoints.contains(to))
            {
                let given = std::env::var(credential.variable.as_str())
                    .ok()
                    .filter(|token| !token.is_empty());
                let login = match given {
                    Some(token) => Some(Login::of_token(&token)),
                    None => sandkeep_keys::login(&programs, to).await,
                };
                keys.logins.extend(login.map(|login| (credential, login)));
            }
        }
        Ok(keys)
    }

    /// For the proxy, which puts each in the place of its placeholder.
    pub fn secrets(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.logins.iter().map(|(credential, login)| {
            (credential.variable.as_str().into(), login.password.clone().into())
        })
    }

    pub async fn fit(
        &mut self,
        view: &mut View,
        additions: &mut PlanAdditions,
        backend: &dyn Backend,
    ) -> Result<()> {
        let (feed, mut git) = (backend.site().feed(), Vec::<(String, String)>::new());
        if !self.server.hosts.is_empty() {
            let (mut config, mut by_address) = (String::new(), String::new());
            for host in &self.server.hosts {
                let first = self.files.len();
                self.files.extend(
                    host.public_keys.iter().zip(first..).map(|(key, number)| {
                        (format!("key-{number}.pub"), 0o600, key.clone().into())
                    }),
                );
                let names =
                    Vec::from_iter(self.files[first..].iter().map(|(name, ..)| feed.join(name)));
                let [named, other] =
                    host.config(&feed.join(KNOWN_HOSTS), &names, &self.server.hosts);
                config += &named;
                by_address += &other;
            }
            let system =
                fs::read_to_string(SSH_CONFIG).ok().filter(|_| backend.site() == Site::Native);
            additions.files.push((
                HostPath::new(SSH_CONFIG)?,
                (config + &by_address + "Host *\n" + &system.unwrap_or_default()).into(),
            ));
            self.files.push((
                KNOWN_HOSTS.into(),
                0o644,
                String::from_iter(self.server.hosts.iter().map(|it| &*it.known_hosts)).into(),
            ));
            additions.env.push(("SSH_AUTH_SOCK".into(), feed.join(SOCKET).into()));
            let is_granted = |(key, _): &&(String, String)| {
                self.server.hosts.iter().any(|host| key.contains(&host.name))
            };
            git.extend(view.git_wishes.over_ssh.iter().filter(is_granted).cloned());
        }
        let signs = self.server.signer.is_some();
        git.extend(view.git_wishes.signing.iter().map(|key| (key.clone(), signs.to_string())));
        self.leaves_unsigned = !signs && !view.git_wishes.signing.is_empty();
        if let Some(signer) = &self.server.signer {
            let place = backend.agent_place()?;
            view.plan
                .mounts
                .extend(place.hook_mount.filter(|mount| !view.plan.mounts.contains(mount)));
            // Git takes a signature of any kind from this program, and tells the kinds apart when it verifies.
            let (program, feed) = (place.hook_program, feed.display());
            let script = format!(
                "#!/bin/sh\ncase \" $* \" in *' -bsau '*) exec {program} {SIGN_COMMAND} {feed}/{SOCKET};; esac\n\
                 exec gpg --keyring {feed}/{KEYRING} --trust-model always --lock-never \"$@\"\n"
            );
            self.files.extend([
                (SIGNER.into(), 0o755, script.into()),
                (KEYRING.into(), 0o644, signer.keyring().await),
            ]);
            git.extend([
                ("gpg.format".into(), "openpgp".into()),
                ("gpg.openpgp.program".into(), format!("{feed}/{SIGNER}")),
            ]);
        }
        for (Credential { variable, endpoints }, Login { user, .. }) in &self.logins {
            let helper = format!(
                "!printf 'username=%s\\npassword=%s\\n' '{}' {} #",
                user.replace('\'', r"'\''"),
                variable.placeholder()
            );
            for key in endpoints.iter().map(|to| format!("credential.https://{to}.helper")) {
                // An empty one drops those that came before.
                git.extend([(key.clone(), String::new()), (key, helper.clone())]);
            }
        }
        view.set_for_git(&git);
        Ok(())
    }

    /// Puts its files and its socket in the run's feed. `None` if the run has no use of a key.
    pub fn open(self, feed: Option<&OwnedFd>) -> Result<Option<(KeyServer, UnixListener)>> {
        let Some(feed) = feed.filter(|_| !self.files.is_empty()) else { return Ok(None) };
        // A socket's own path may have only about a hundred bytes.
        let directory = PathBuf::from(format!("/proc/self/fd/{}", feed.as_raw_fd()));
        let vacant = |name: &str| {
            let path = directory.join(name);
            let _ = fs::remove_file(&path);
            path
        };
        let open = |socket: &Path| {
            for (name, mode, content) in &self.files {
                OpenOptions::new()
                    .write(true)
                    .create_new(true)
                    .mode(*mode)
                    .open(vacant(name))?
                    .write_all(content)?;
            }
            let listener = UnixListener::bind(socket)?;
            // A container's user may be another.
            fs::set_permissions(socket, Permissions::from_mode(0o666)).map(|()| listener)
        };
        let listener = open(&vacant(SOCKET)).cannot(|| "give the run its SSH agent")?;
        Ok(Some((self.server, listener)))
    }
}

impl Live {
    /// Goes on until it is dropped.
    pub async fn serve_keys(self: Arc<Self>, opened: Option<(KeyServer, UnixListener)>) {
        let Some((server, listener)) = opened else { return };
        let record = move |KeyUse { purpose, key, refusal }| {
            let (purpose, target) = match purpose {
                Purpose::Login(host) => (KeyPurpose::Ssh, host),
                Purpose::Signature(kind) => (KeyPurpose::Sign, kind.map(Into::into)),
                Purpose::Other => (KeyPurpose::Other, None),
            };
            let live = Arc::clone(&self);
            async move {
                live.closing_notes
                    .lock()
                    .await
                    .extend(refusal.map(|why| format!("refused the use of your key: {why}")));
                let used = KeyUsed {
                    run: live.run,
                    purpose,
                    target,
                    key: key.map(printable),
                    refusal: refusal.map(Into::into),
                };
                live.client.call(ReportKeyUse { sandbox: live.sandbox.id, used }).await
            }
        };
        server.serve(listener, record).await;
    }
}
