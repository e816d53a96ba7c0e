//! Images: those of the user, which are only read, and those in one repository of our own.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

use bollard::errors::Error as Failure;
use bollard::models::ContainerConfig;
use bollard::query_parameters::{
    CommitContainerOptions, CreateImageOptions, ImportImageOptions, ListImagesOptions,
    RemoveImageOptions, TagImageOptions,
};
use futures_util::{StreamExt, TryStreamExt};
use sandkeep_devcontainer::Image;
use sandkeep_types::{Digest, Error, ErrorKind, IoContext, Result, SnapshotId, printable};
use tokio::fs::File;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Container, Engine};

/// The engine refuses an image of more than 125 layers, and each new container adds one.
const FLATTEN_AT: usize = 100;
/// Starts the tag of an image that was built for us, whose nameless parents go with it.
const BUILT: &str = "built-";

/// Where one state directory keeps its images.
#[derive(Clone)]
pub struct Repository(String);

impl Repository {
    /// No two state directories that share an engine may have the same `owner`.
    pub fn of(owner: Digest) -> Self {
        Self(format!("sandkeep-{owner:.12}"))
    }

    /// Podman puts a registry's name before one that has none.
    fn holds(&self, tag: &str) -> bool {
        let plain = ["localhost/", "docker.io/library/"].iter().find_map(|it| tag.strip_prefix(it));
        plain.unwrap_or(tag).split(':').next() == Some(&self.0)
    }
}

/// Podman 4 ignores a tag that is given apart from the name.
fn import_as(name: &str) -> CreateImageOptions {
    CreateImageOptions { from_src: Some("-".into()), repo: Some(name.into()), ..Default::default() }
}

fn short(id: &str) -> String {
    id.trim_start_matches("sha256:").chars().take(24).collect()
}

impl Engine {
    pub async fn image(&self, name: &str) -> Result<Option<Image>> {
        Ok(self.image_with_layers(name).await?.map(|(image, _)| image))
    }

    async fn image_with_layers(&self, name: &str) -> Result<Option<(Image, Vec<String>)>> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-/:@".contains(c);
        if name.is_empty() || name.contains("..") || !name.chars().all(is_allowed) {
            let error = Error::usage(format!("`{}` is no name of an image", printable(name)));
            return Err(error.hint("give one as Docker spells it, such as `debian:13`"));
        }
        let found = self.docker.inspect_image(name).await;
        let Some(found) = self.if_there(&format!("look up the image {name}"), found)? else {
            return Ok(None);
        };
        let config = found.config.unwrap_or_default();
        let env = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        let mut volumes = config.volumes.unwrap_or_default();
        volumes.sort();
        let image = Image {
            id: found.id.unwrap_or_default(),
            user: config.user.filter(|user| !user.is_empty()),
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            command: config.entrypoint.into_iter().chain(config.cmd).flatten().collect(),
            volumes,
            labels: config.labels.into_iter().flatten().collect(),
        };
        Ok(Some((image, found.root_fs.and_then(|fs| fs.layers).unwrap_or_default())))
    }

    pub async fn pull(&self, name: &str) -> Result<()> {
        // Without a tag, the engine would pull every one.
        let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let options = CreateImageOptions {
            from_image: Some(name.into()),
            tag: (!has_tag).then(|| "latest".into()),
            ..Default::default()
        };
        let pulled = self
            .docker
            .create_image(Some(options), None, None)
            .try_for_each(async |_| Ok(()))
            .await;
        pulled.map_err(|cause| Error {
            kind: ErrorKind::NotFound,
            ..self.fault(&format!("pull the image {name}"), cause)
        })
    }

    /// Takes a name away, and with its last name the image.
    pub async fn untag(&self, name: &str) -> Result<()> {
        let options = RemoveImageOptions { noprune: true, ..Default::default() };
        let removed = self.docker.remove_image(name, Some(options), None).await;
        self.if_there(&format!("remove {name}"), removed).map(drop)
    }

    /// Makes an image with no file in it, and returns its name.
    pub(crate) async fn empty_image(&self, repository: &Repository) -> Result<String> {
        let name = format!("{}:empty-{}", repository.0, SnapshotId::random()?);
        let options = import_as(&name);
        let end_of_archive = bollard::body_full(vec![0; 1024].into());
        let import = self.docker.create_image(Some(options), Some(end_of_archive), None);
        let imported = import.try_for_each(async |_| Ok(())).await;
        imported.map(|()| name).map_err(|cause| self.fault("make an empty image", cause))
    }

    /// Makes an image that was built for a sandbox ours to remove.
    pub async fn adopt(&self, repository: &Repository, id: &str) -> Result<()> {
        self.tag(repository, id, format!("{BUILT}{}", short(id))).await
    }

    pub async fn save_image(&self, id: &str, tar: &Path) -> Result<()> {
        let mut bytes = StreamReader::new(self.docker.export_image(id).map_err(io::Error::other));
        let copy = async { tokio::io::copy_buf(&mut bytes, &mut File::create(tar).await?).await };
        copy.await.map(drop).cannot(|| format!("save the image {id:.19}"))
    }

    /// Takes what [`Self::save_image`] wrote.
    pub async fn load_image(&self, tar: &Path) -> Result<()> {
        let file = File::open(tar).await.cannot(|| format!("read {}", tar.display()))?;
        let body = bollard::body_try_stream(ReaderStream::with_capacity(file, 256 << 10));
        let load = self.docker.import_image(ImportImageOptions::default(), body, None);
        load.try_for_each(async |_| Ok(()))
            .await
            .map_err(|cause| self.fault("load an image", cause))
    }

    /// Gives an image of another node's a name of ours.
    pub async fn share(&self, repository: &Repository, id: &str) -> Result<()> {
        self.tag(repository, id, short(id)).await
    }

    async fn tag(&self, repository: &Repository, id: &str, tag: String) -> Result<()> {
        let options = TagImageOptions { repo: Some(repository.0.clone()), tag: Some(tag) };
        let tagged = self.docker.tag_image(id, Some(options)).await;
        tagged.map_err(|cause| self.fault("tag an image", cause))
    }

    /// The ids of our images.
    pub async fn images(&self, repository: &Repository) -> Result<Vec<String>> {
        Ok(self.ours(repository).await?.0.into_keys().collect())
    }

    /// Our tags of each image, and the parent of every image.
    async fn ours(
        &self,
        repository: &Repository,
    ) -> Result<(HashMap<String, Vec<String>>, HashMap<String, String>)> {
        let options = ListImagesOptions { all: true, ..Default::default() };
        let all = self.docker.list_images(Some(options)).await;
        let all = all.map_err(|cause| self.fault("list the images", cause))?;
        let (mut ours, mut parents) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for image in all {
            for tag in image.repo_tags.into_iter().filter(|tag| repository.holds(tag)) {
                ours.entry(image.id.clone()).or_default().push(tag);
            }
            parents.insert(image.id, image.parent_id);
        }
        Ok((ours, parents))
    }

    /// One that a container or another image stands on keeps its tag, and so is found again.
    pub async fn remove_images(&self, repository: &Repository, ids: &[String]) -> Result<()> {
        let (mut ours, mut parents) = self.ours(repository).await?;
        let ids: HashSet<_> = ids.iter().collect();
        ours.retain(|id, _| ids.contains(id));
        loop {
            let bearing: HashSet<_> = parents.values().cloned().collect();
            let leaves: Vec<_> = ours.extract_if(|id, _| !bearing.contains(id)).collect();
            if leaves.is_empty() {
                return Ok(());
            }
            for (id, tags) in leaves {
                let mut is_gone = true;
                for tag in tags {
                    let noprune = !tag.contains(BUILT);
                    let options = RemoveImageOptions { noprune, ..Default::default() };
                    match self.docker.remove_image(&tag, Some(options), None).await {
                        Err(Failure::DockerResponseServerError { status_code: 409, .. }) => {
                            is_gone = false;
                        }
                        removed => drop(self.if_there(&format!("remove {tag}"), removed)?),
                    }
                }
                if is_gone {
                    parents.remove(&id);
                }
            }
        }
    }
}

impl Container {
    /// Returns the id of an image with its root filesystem: `last`, if that has the same layers.
    /// The caller has stopped the container's processes.
    pub async fn capture(&self, repository: &Repository, last: &str) -> Result<String> {
        let new = self.commit(repository).await?;
        let layers = async |id| Ok(self.engine.image_with_layers(id).await?.map(|(_, all)| all));
        let (before, now) = tokio::try_join!(layers(last), layers(&new))?;
        if before != now {
            return Ok(new);
        }
        self.engine.untag(&new).await.map(|()| last.to_owned())
    }

    async fn commit(&self, repository: &Repository) -> Result<String> {
        let options = CommitContainerOptions {
            container: Some(self.name.clone()),
            repo: Some(repository.0.clone()),
            tag: Some(SnapshotId::random()?.to_string()),
            pause: false,
            ..Default::default()
        };
        let made = self.engine.docker.commit_container(options, ContainerConfig::default()).await;
        Ok(made.map_err(|cause| self.engine.fault("commit the root filesystem", cause))?.id)
    }

    /// A child of `image` that is ours, so that the user may rename or remove theirs.
    pub async fn copy_image(&self, repository: &Repository, image: &str) -> Result<String> {
        self.with_helper(image, None, async |helper| helper.commit(repository).await).await
    }

    /// An image with the files of `image`, on which there is room for more layers.
    pub(crate) async fn base_for(&self, repository: &Repository, image: &str) -> Result<String> {
        let engine = &self.engine;
        let (_, layers) = engine.image_with_layers(image).await?.ok_or_else(|| {
            Error::not_found(format!("the image {image:.19} has been removed from the engine")).hint(
                "`sandkeep snapshot restore` goes back to another, and `sandkeep rebuild` starts anew",
            )
        })?;
        if layers.len() < FLATTEN_AT {
            return Ok(image.to_owned());
        }
        let name = format!("{}:flat-{}", repository.0, short(image));
        if engine.image(&name).await?.is_none() {
            let options = import_as(&name);
            let flatten = async |helper: &Container| {
                let tar = engine.docker.export_container(&helper.name);
                let tar = bollard::body_try_stream(tar.map_err(io::Error::other).boxed());
                let import = engine.docker.create_image(Some(options), Some(tar), None);
                let imported = import.try_for_each(async |_| Ok(())).await;
                imported.map_err(|cause| engine.fault("flatten the root filesystem", cause))
            };
            self.with_helper(image, None, flatten).await?;
        }
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn podmans_prefixes_are_ours_and_another_registrys_is_not() {
        let tags =
            ["own:1", "localhost/own:1", "docker.io/library/own:1", "team.test/own:1", "owner:1"];
        let repository = super::Repository("own".into());
        assert_eq!(tags.map(|tag| repository.holds(tag)), [true, true, true, false, false]);
    }
}
