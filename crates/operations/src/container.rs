//! Making and rebuilding container sandboxes. Builds and host commands run here, as the caller.

mod build;
mod files;
mod trust;

pub(crate) use self::files::Place;
pub(crate) use self::trust::{Review, distrust, is_trusted};

use std::path::{Path, PathBuf};

use sandkeep_client::Client;
use sandkeep_container::Engine;
use sandkeep_devcontainer::{Base, ContainerMount, Definition, MountSource, Origin};
use sandkeep_protocol::container::{Describe, NewContainer};
use sandkeep_protocol::runtime::{
    BackendKind, Create, Kin, Named, NewWorkspace, Rebuild, Restored, Sandbox,
};
use sandkeep_protocol::settings::Settings;
use sandkeep_protocol::users::HOSTED_WORKSPACE;
use sandkeep_types::{Error, ErrorKind, HostPath, IoContext, Result, SandboxName, printable};
use serde::{Deserialize, Serialize};

use crate::launch::set_up;
use crate::{Observer, Session};

/// The output of builds goes to this process's stderr.
pub(crate) struct ContainerBuilder<'a> {
    pub client: &'a Client,
    pub observer: &'a dyn Observer,
}

/// An engine that has answered, and its address for the programs that build.
struct Docker {
    engine: Engine,
    address: String,
}

/// What a new container sandbox is made from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ContainerSource {
    Image(String),
    /// Without a file, the one that the workspace has.
    Devcontainer(Option<PathBuf>),
}

/// A container that is ready to be made.
struct Resolved {
    container: NewContainer,
    /// It holds a built image until runtime has given that its own tag.
    tag: Option<String>,
}

impl Docker {
    /// The one at `DOCKER_HOST`, or at the usual socket.
    async fn connect() -> Result<Self> {
        Self::at(Engine::address()).await
    }

    async fn at(address: String) -> Result<Self> {
        Ok(Self { engine: Engine::connect(&address).await?, address })
    }
}

/// The file that a sandbox was made from, if it was.
pub(crate) async fn devcontainer_of(client: &Client, sandbox: &Sandbox) -> Result<Option<Place>> {
    match client.call(Describe { sandbox: sandbox.id }).await? {
        Some(state) => match state.creation.definition.origin {
            Origin::Devcontainer(file) => place_of(client, sandbox, file).await.map(Some),
            Origin::Image(_) => Ok(None),
        },
        None => Ok(None),
    }
}

/// A fork's file is its source's. Read for the fork's directory, it would name other volumes.
async fn place_of(client: &Client, sandbox: &Sandbox, file: HostPath) -> Result<Place> {
    let origins = client.call(Kin { sandbox: sandbox.id }).await?.origins;
    let mut all = std::iter::once(&sandbox.workspace).chain(&origins);
    let workspace = all.find(|one| file.starts_with(one)).unwrap_or(&sandbox.workspace).clone();
    Ok(Place { workspace, file })
}

pub(crate) async fn create(
    session: Session<'_>,
    name: SandboxName,
    workspace: NewWorkspace,
    wanted: ContainerSource,
    settings: Settings,
) -> Result<Sandbox> {
    let Session { client, observer, .. } = session;
    let made =
        ContainerBuilder { client, observer }.create(name, workspace, &wanted, settings).await?;
    set_up(session, &made).await?;
    // Without this, the next `run` would quietly be outside the container.
    let usual = client.find_sandbox(&made.workspace).await.ok().flatten();
    if let Some(usual) = usual.filter(|usual| usual.id != made.id) {
        observer.note(&format!(
            "commands there use {}; `-n {}` picks the new one",
            usual.name, made.name
        ));
    }
    Ok(made)
}

pub(crate) async fn rebuild(session: Session<'_>, sandbox: Sandbox) -> Result<Restored> {
    let Session { client, observer, .. } = session;
    let rebuilt = ContainerBuilder { client, observer }.rebuild(&sandbox).await?;
    set_up(session, &sandbox).await.map(|()| rebuilt)
}

impl ContainerBuilder<'_> {
    pub async fn create(
        &self,
        name: SandboxName,
        workspace: NewWorkspace,
        wanted: &ContainerSource,
        settings: Settings,
    ) -> Result<Sandbox> {
        let path = real(&workspace)?;
        // Runtime would say so too, but only after the build.
        if self.named(&name).await?.is_some_and(|sandbox| !sandbox.destroyed) {
            return Err(Error::conflict(format!("there is already a sandbox named {name}"))
                .hint(format!("pick another name, or `sandkeep destroy {name}`")));
        }
        let (docker, resolved);
        match wanted {
            ContainerSource::Image(image) if self.client.link().caller().is_some() => {
                sandkeep_config::check_image(image, &self.client.config()?.hosted.registries)?;
                docker = Docker::connect().await.map_err(|_| {
                    Error::not_found("the node has no container engine")
                        .hint("its operator can start one")
                })?;
                if docker.engine.image(image).await?.is_none() {
                    docker.engine.pull(image).await?;
                }
                resolved = of_image(&docker, image, &HostPath::new(HOSTED_WORKSPACE)?).await?;
            }
            ContainerSource::Image(image) => {
                docker = Docker::connect().await?;
                resolved = of_image(&docker, image, &path).await?;
            }
            ContainerSource::Devcontainer(file) => {
                let place = Place::of(&path, file.as_deref())?;
                // A mistake in the file is worth hearing of even where there is no engine.
                let files = place.read()?;
                docker = Docker::connect().await?;
                resolved = self.of_devcontainer(&docker, files).await?;
            }
        }
        let container = Some(resolved.container);
        let made = self.client.call(Create { name, workspace, container, settings }).await;
        self.untag(&docker, resolved.tag).await;
        made
    }

    /// A container's definition is resolved anew.
    pub async fn rebuild(&self, sandbox: &Sandbox) -> Result<Restored> {
        let Some(state) = self.client.call(Describe { sandbox: sandbox.id }).await? else {
            return self.client.call(Rebuild { sandbox: sandbox.id, container: None }).await;
        };

        let (docker, old) = (Docker::at(state.creation.engine).await?, state.creation.definition);
        let Resolved { container, tag } = match old.origin {
            Origin::Image(name) => of_image(&docker, &name, &old.workspace_at).await?,
            Origin::Devcontainer(file) => {
                let files = place_of(self.client, sandbox, file).await?.read()?;
                self.of_devcontainer(&docker, files).await?
            }
        };
        let rebuild = Rebuild { sandbox: sandbox.id, container: Some(container) };
        let rebuilt = self.client.call(rebuild).await;
        self.untag(&docker, tag).await;
        rebuilt
    }

    /// The container sandbox of a directory. Of several, one that
    /// was made from what is `wanted` comes first, and then the oldest.
    pub async fn find_at(
        &self,
        workspace: &NewWorkspace,
        wanted: &ContainerSource,
    ) -> Result<Option<Sandbox>> {
        let path = real(workspace)?;
        let mut all = self.client.sandboxes().await?;
        all.retain(|one| {
            (one.backend, &one.node, &one.workspace)
                == (BackendKind::Container, self.client.node(), &path)
                && !one.destroyed
        });
        all.sort_by_key(|one| one.created_at);
        for one in &all {
            let state = self.client.call(Describe { sandbox: one.id }).await?;
            match (state.map(|state| state.creation.definition.origin), wanted) {
                (Some(Origin::Image(name)), ContainerSource::Image(wanted)) if name == *wanted => {}
                (Some(Origin::Devcontainer(_)), ContainerSource::Devcontainer(_)) => {}
                _ => continue,
            }
            return Ok(Some(one.clone()));
        }
        if let Some(other) = all.into_iter().next() {
            let (name, what) = (&other.name, wanted.describe());
            self.observer
                .note(&format!("{path} has the sandbox {name}, which was not made from {what}"));
            return Ok(Some(other));
        }
        Ok(None)
    }

    /// With a name made from the directory's.
    pub async fn create_at(
        &self,
        workspace: NewWorkspace,
        wanted: &ContainerSource,
    ) -> Result<Sandbox> {
        let path = real(&workspace)?;
        let made = self
            .create(self.free_name(&path).await?, workspace, wanted, Settings::default())
            .await?;
        self.observer.note(&format!("created {} for {path}", made.name));
        Ok(made)
    }

    /// A destroyed sandbox's snapshots are still found by its name, so that is not free.
    async fn free_name(&self, workspace: &HostPath) -> Result<SandboxName> {
        let stem = workspace.file_name().unwrap_or_default().to_string_lossy();
        let mut attempt = 1;
        while self.named(&SandboxName::derive(&stem, attempt)).await?.is_some() {
            attempt += 1;
        }
        Ok(SandboxName::derive(&stem, attempt))
    }

    async fn named(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        match self.client.call(Named { name: name.clone() }).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    async fn of_devcontainer(&self, docker: &Docker, files: files::Files) -> Result<Resolved> {
        let mut review = Review::of(docker, files).await?;
        review.warnings().iter().for_each(|warning| self.observer.note(warning));
        if let Some(stage) = review.files.file.initialize.clone() {
            trust::require_trust(self.client, &review).await?;
            self.observer.note("running initializeCommand on this machine");
            build::on_host(&stage, &review.files.place.workspace).await?;
            // It may have made the image, the Dockerfile or the source of a mount.
            review = Review::of(docker, review.files.place.read()?).await?;
        }
        if let (Base::Image(name), None) = (&review.files.file.base, &review.image) {
            return Err(no_image(name));
        }
        trust::require_trust(self.client, &review).await?;
        let tag = review.files.file.is_built().then(|| review.files.tag());
        if tag.is_some() {
            self.observer.note(&format!("building the image of {}", review.files.place.file));
            build::image(docker, &review.files).await?;
            review.take_built(docker).await?;
            trust::require_trust_of_built(self.client, &review).await?;
        }
        let workspace = review.place().workspace.clone();
        let (image, mut definition) = review.into_definition()?;
        if let Err(error) = resolve_binds(&mut definition, &workspace) {
            self.untag(docker, tag).await;
            return Err(error);
        }
        let engine = docker.address.clone();
        Ok(Resolved {
            container: NewContainer { engine, image, built: tag.is_some(), definition },
            tag,
        })
    }

    /// A tag that stays is a nuisance, and no reason to fail.
    async fn untag(&self, docker: &Docker, tag: Option<String>) {
        if let Some(tag) = tag
            && let Err(error) = docker.engine.untag(&tag).await
        {
            self.observer.note(&error.message);
        }
    }
}

impl ContainerSource {
    fn describe(&self) -> String {
        match self {
            Self::Image(name) => format!("the image {}", printable(name)),
            Self::Devcontainer(_) => "a devcontainer".into(),
        }
    }
}

fn real(workspace: &NewWorkspace) -> Result<HostPath> {
    HostPath::new(workspace.path.canonicalize().cannot(|| format!("use {}", workspace.path))?)
}

async fn of_image(docker: &Docker, name: &str, workspace_at: &HostPath) -> Result<Resolved> {
    let image = docker.engine.image(name).await?.ok_or_else(|| no_image(name))?;
    let definition = Definition::of_image(name, &image, workspace_at);
    let engine = docker.address.clone();
    Ok(Resolved {
        container: NewContainer { engine, image: image.id, built: false, definition },
        tag: None,
    })
}

fn no_image(name: &str) -> Error {
    let name = printable(name);
    Error::not_found(format!("the engine has no image {name}"))
        .hint(format!("Sandkeep pulls none; `docker pull {name}` gets it"))
}

/// Runtime mounts nothing through a link, so the user's own links are followed here, once.
fn resolve_binds(definition: &mut Definition, workspace: &HostPath) -> Result<()> {
    let writable = definition.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Host(source) if !mount.read_only => source.canonicalize().ok(),
        _ => None,
    });
    let writable: Vec<_> = writable.chain([workspace.to_path_buf()]).collect();
    let could_be_planted = |link: &Path| {
        let place = link.parent().and_then(|parent| parent.canonicalize().ok());
        link.is_symlink() && place.is_some_and(|at| writable.iter().any(|top| at.starts_with(top)))
    };
    for ContainerMount { source, target, .. } in &mut definition.mounts {
        let MountSource::Host(source) = source else { continue };
        let real = source.canonicalize().map_err(|cause| {
            Error::io(format!("find {source}, to be mounted at {target}"), cause)
                .hint("make it, or remove the mount")
        })?;
        if source.ancestors().any(could_be_planted) {
            return Err(Error::refused(format!("a sandbox could have made a link in {source}"))
                .hint(format!(
                    "it leads to {}; if that is what you mean, name it",
                    HostPath::new(real)?
                )));
        }
        *source = HostPath::new(real)?;
    }
    Ok(())
}
