//! A sandbox's one container.

use std::collections::HashMap;
use std::time::Duration;

use bollard::models::{
    ContainerCreateBody, DeviceMapping, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    MountBindOptions, MountTmpfsOptions, MountType, MountVolumeOptions,
};
use bollard::query_parameters::{
    CreateContainerOptions, LogsOptions, RemoveContainerOptions, WaitContainerOptions,
};
use futures_util::StreamExt;
use sandkeep_devcontainer::Privileges;
use sandkeep_types::{Error, HostPath, Result, SandboxId, printable};
use serde::Serialize;

use crate::{Engine, Repository, volumes};

/// Enough to install packages and to change users.
const CAPABILITIES: [&str; 7] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];
const SANDBOX_LABEL: &str = "sandkeep.sandbox";
const MARKS_LABEL: &str = "sandkeep.marks";

#[derive(Clone)]
pub struct Container {
    pub(crate) engine: Engine,
    pub(crate) name: String,
    sandbox: SandboxId,
}

#[derive(Clone, Debug, Serialize)]
pub struct Attachment {
    pub target: HostPath,
    pub what: Attach,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize)]
pub enum Attach {
    Host(HostPath),
    /// One of the sandbox's own. `fill`: if it is empty, it gets what the image has at that place.
    Volume {
        name: String,
        fill: bool,
    },
    ForeignVolume(String),
    Tmpfs,
}

pub struct Blueprint<'a> {
    pub image: &'a str,
    /// Pid 1, which runs as root.
    pub argv: Vec<String>,
    pub attachments: &'a [Attachment],
    pub privileges: &'a Privileges,
    /// Commands run as a user other than root, who must be able to write the workspace.
    pub has_ordinary_user: bool,
    /// Capabilities for pid 1 alone, which it must shed before it runs anything.
    pub reserved: &'a [&'a str],
    pub memory: Option<u64>,
    pub pids: Option<u64>,
    pub cpus: Option<u32>,
    /// Any words with no comma, which [`FoundContainer`] gives back.
    pub marks: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerPhase {
    Running,
    Paused,
    Stopped,
}

pub struct FoundContainer {
    pub phase: ContainerPhase,
    /// Of its pid 1, as the host sees it.
    pub pid: u32,
    pub marks: Vec<String>,
}

impl Engine {
    pub fn container(&self, sandbox: SandboxId) -> Container {
        Container { engine: self.clone(), name: format!("sandkeep-{sandbox}"), sandbox }
    }
}

fn utf8(path: &HostPath) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| {
        Error::refused(format!("Docker cannot mount {path}, whose name is not UTF-8"))
    })
}

impl Container {
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub async fn find(&self) -> Result<Option<FoundContainer>> {
        let found = self.engine.docker.inspect_container(&self.name, None).await;
        Ok(self.engine.if_there("look up the container", found)?.map(|found| {
            let state = found.state.unwrap_or_default();
            let marks = found.config.and_then(|config| config.labels?.remove(MARKS_LABEL));
            FoundContainer {
                phase: match (state.running, state.paused) {
                    (_, Some(true)) => ContainerPhase::Paused,
                    (Some(true), _) => ContainerPhase::Running,
                    _ => ContainerPhase::Stopped,
                },
                pid: state.pid.and_then(|pid| pid.try_into().ok()).unwrap_or(0),
                marks: marks.iter().flat_map(|all| all.split(',')).map(Into::into).collect(),
            }
        }))
    }

    /// For one whose pid 1 has died, which the engine learns a moment later. `None` if it runs on.
    pub async fn wait_until_stopped(&self) -> Option<FoundContainer> {
        let mut end = self.engine.docker.wait_container(&self.name, None);
        tokio::time::timeout(Duration::from_secs(5), end.next()).await.ok()?;
        self.find().await.ok()?.filter(|found| found.phase == ContainerPhase::Stopped)
    }

    /// False if it stays.
    pub async fn wait_until_gone(&self) -> bool {
        let options = WaitContainerOptions { condition: "removed".into() };
        let mut end = self.engine.docker.wait_container(&self.name, Some(options));
        let _ = tokio::time::timeout(Duration::from_secs(2), end.next()).await;
        matches!(self.find().await, Ok(None))
    }

    pub async fn create(&self, repository: &Repository, blueprint: Blueprint<'_>) -> Result<()> {
        let keeps_ids = blueprint.has_ordinary_user && self.engine.is_rootless_podman().await?;
        let Blueprint {
            image,
            argv,
            attachments,
            privileges,
            reserved,
            memory,
            pids,
            cpus,
            marks,
            ..
        } = blueprint;
        let mounts = attachments.iter().map(|one| self.mount(one)).collect::<Result<_>>()?;
        let usual = CAPABILITIES.iter().chain(reserved).map(|name| name.to_string());
        let network = privileges.network.clone().unwrap_or("none".into());
        // The proxy's name server listens on port 53, and is bound by the user.
        let low_ports = ("net.ipv4.ip_unprivileged_port_start".to_owned(), "0".to_owned());
        let signed = |size: Option<u64>| size.and_then(|size| i64::try_from(size).ok());
        let memory = signed(memory.into_iter().chain(privileges.memory).min());
        let host_config = HostConfig {
            mounts: Some(mounts),
            sysctls: (network != "host").then(|| HashMap::from([low_ports])),
            network_mode: Some(network),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(usual.chain(privileges.capabilities.iter().cloned()).collect()),
            privileged: Some(privileges.privileged),
            security_opt: Some(security_options(&privileges.security_options)),
            userns_mode: keeps_ids.then(|| "keep-id".into()),
            ipc_mode: privileges.ipc.clone(),
            devices: Some(privileges.devices.iter().map(|text| device(text)).collect()),
            group_add: Some(privileges.groups.clone()),
            shm_size: signed(privileges.shm_size),
            nano_cpus: signed(
                cpus.map(|count| u64::from(count) * 1_000_000_000)
                    .into_iter()
                    .chain(privileges.nano_cpus)
                    .min(),
            ),
            memory,
            memory_swap: memory,
            pids_limit: signed(pids),
            init: Some(false),
            log_config: Some(HostConfigLogConfig {
                typ: Some("json-file".into()),
                config: Some(HashMap::from([("max-size".into(), "1m".into())])),
            }),
            ..Default::default()
        };
        let image = self.base_for(repository, image).await?;
        let warnings = self.make(&image, argv, marks.join(","), host_config).await?;
        // The engine drops a limit that the kernel cannot enforce, and only warns.
        let dropped = warnings.iter().find(|warning| warning.contains("discarded"));
        if let Some(warning) = dropped {
            self.remove().await?;
            return Err(Error::refused(format!("the engine says: {}", printable(warning)))
                .hint("leave that limit out"));
        }
        Ok(())
    }

    async fn make(
        &self,
        image: &str,
        argv: Vec<String>,
        marks: String,
        host_config: HostConfig,
    ) -> Result<Vec<String>> {
        let labels = [(SANDBOX_LABEL, self.sandbox.to_string()), (MARKS_LABEL, marks)];
        let body = ContainerCreateBody {
            image: Some(image.to_owned()),
            entrypoint: Some(argv),
            cmd: Some(Vec::new()),
            user: Some("0:0".into()),
            working_dir: Some("/".into()),
            hostname: Some("sandkeep".into()),
            env: Some(vec!["LD_PRELOAD=".into(), "LD_AUDIT=".into()]),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..Default::default()
            }),
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value)).into()),
            host_config: Some(host_config),
            ..Default::default()
        };
        let options =
            CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
        let made = self.engine.docker.create_container(Some(options), body).await;
        Ok(made.map_err(|cause| self.engine.fault("create the container", cause))?.warnings)
    }

    fn mount(&self, Attachment { target, what, read_only }: &Attachment) -> Result<Mount> {
        let mut mount =
            Mount { target: Some(utf8(target)?), read_only: Some(*read_only), ..Mount::default() };
        (mount.typ, mount.source) = match what {
            Attach::Host(path) => {
                // Before Docker 25, a mount beneath a read-only one would be writable.
                let non_recursive = Some(*read_only);
                mount.bind_options = Some(MountBindOptions { non_recursive, ..Default::default() });
                (Some(MountType::BIND), Some(utf8(path)?))
            }
            Attach::Volume { name, fill } => {
                let labels = Some([(SANDBOX_LABEL.to_owned(), self.sandbox.to_string())].into());
                mount.volume_options =
                    Some(MountVolumeOptions { no_copy: Some(!fill), labels, ..Default::default() });
                (Some(MountType::VOLUME), Some(self.volume_name(name)))
            }
            Attach::ForeignVolume(name) => (Some(MountType::VOLUME), Some(name.clone())),
            Attach::Tmpfs => {
                mount.tmpfs_options =
                    Some(MountTmpfsOptions { mode: Some(0o1777), ..Default::default() });
                (Some(MountType::TMPFS), None)
            }
        };
        Ok(mount)
    }

    /// The same sandbox's second container, which is there only for a moment.
    pub fn helper(&self) -> Self {
        Self { name: format!("{}.helper", self.name), ..self.clone() }
    }

    /// A container that is never started, through which an image or a volume can be reached.
    pub(crate) async fn with_helper<T>(
        &self,
        image: &str,
        volume: Option<&str>,
        work: impl AsyncFnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        let mount = volume.map(|name| self.mount(&volumes::attached(name)?));
        let config = HostConfig {
            mounts: Some(mount.transpose()?.into_iter().collect()),
            network_mode: Some("none".into()),
            ..Default::default()
        };
        let helper = self.helper();
        helper.remove().await?;
        helper.make(image, vec!["/nothing".into()], String::new(), config).await?;
        let done = work(&helper).await;
        helper.remove().await.and(done)
    }

    /// Runs `argv` to its end in a second container, which has only `attachments` for files. It sees
    /// the host's processes, and may do all that `capabilities` allow.
    pub async fn run_beside(
        &self,
        repository: &Repository,
        argv: Vec<String>,
        attachments: &[Attachment],
        capabilities: &[&str],
    ) -> Result<()> {
        let config = HostConfig {
            mounts: Some(attachments.iter().map(|one| self.mount(one)).collect::<Result<_>>()?),
            network_mode: Some("none".into()),
            pid_mode: Some("host".into()),
            cap_drop: Some(vec!["ALL".into()]),
            cap_add: Some(
                capabilities.iter().chain(&["DAC_OVERRIDE"]).map(|name| name.to_string()).collect(),
            ),
            security_opt: Some(security_options(&[
                "apparmor=unconfined".into(),
                "seccomp=unconfined".into(),
            ])),
            init: Some(false),
            ..Default::default()
        };
        let (helper, image) = (self.helper(), self.engine.empty_image(repository).await?);
        let run = async {
            helper.remove().await?;
            helper.make(&image, argv, String::new(), config).await?;
            helper.start().await?;
            // Any status but 0 comes as an error.
            match self.engine.docker.wait_container(&helper.name, None).next().await {
                Some(Ok(_)) => Ok(()),
                _ => Err(Error::failed(helper.last_words().await.unwrap_or("it failed".into()))),
            }
        };
        run.await.and(helper.remove().await).and(self.engine.untag(&image).await)
    }

    pub async fn start(&self) -> Result<()> {
        let started = self.engine.docker.start_container(&self.name, None).await;
        started.map_err(|cause| self.engine.fault("start the container", cause))
    }

    pub async fn pause(&self) -> Result<()> {
        let paused = self.engine.docker.pause_container(&self.name).await;
        paused.map_err(|cause| self.engine.fault("pause the container", cause))
    }

    pub async fn unpause(&self) -> Result<()> {
        let going = self.engine.docker.unpause_container(&self.name).await;
        going.map_err(|cause| self.engine.fault("unpause the container", cause))
    }

    /// Ends its processes too. Named volumes stay.
    pub async fn remove(&self) -> Result<()> {
        let options = RemoveContainerOptions { v: true, force: true, link: false };
        let removed = self.engine.docker.remove_container(&self.name, Some(options)).await;
        self.engine.if_there("remove the container", removed).map(drop)
    }

    /// Also what a crash left of it.
    pub async fn remove_all(&self) -> Result<()> {
        self.remove().await?;
        self.helper().remove().await
    }

    /// The last line that its pid 1 wrote.
    pub async fn last_words(&self) -> Option<String> {
        let options = LogsOptions { stderr: true, tail: "1".into(), ..Default::default() };
        let line = self.engine.docker.logs(&self.name, Some(options)).next().await?.ok()?;
        Some(printable(line.into_bytes().trim_ascii()))
    }
}

/// Under SELinux a container can neither use the user's files nor connect to the supervisor's sockets.
/// The other cure, `:z`, would change the labels of those files for good.
fn security_options(given: &[String]) -> Vec<String> {
    let has_label = given.iter().any(|option| option.starts_with("label"));
    given.iter().cloned().chain((!has_label).then(|| "label=disable".into())).collect()
}

/// `HOST[:INSIDE][:PERMISSIONS]`
fn device(text: &str) -> DeviceMapping {
    let mut parts = text.splitn(3, ':').map(str::to_owned).peekable();
    let path_on_host = parts.next();
    DeviceMapping {
        path_in_container: parts.next_if(|part| part.starts_with('/')).or(path_on_host.clone()),
        cgroup_permissions: parts.next().or(Some("rwm".into())),
        path_on_host,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn selinux_labels_are_off_unless_the_definition_names_its_own() {
        assert_eq!(super::security_options(&[]), ["label=disable"]);
        assert_eq!(super::security_options(&["label=type:spc_t".into()]), ["label=type:spc_t"]);
    }

    #[test]
    fn a_devices_second_part_may_be_its_permissions() {
        for (text, expected) in
            [("/a", "/a rwm"), ("/a:r", "/a r"), ("/a:/b", "/b rwm"), ("/a:/b:w", "/b w")]
        {
            let device = super::device(text);
            assert_eq!(
                [device.path_in_container, device.cgroup_permissions].map(Option::unwrap).join(" "),
                expected
            );
        }
    }
}
