//! A sandbox's own volumes, which go in and out as tar files through a container that never starts.

use std::io;
use std::path::Path;

use bollard::query_parameters::{
    DownloadFromContainerOptions, RemoveVolumeOptions, UploadToContainerOptions,
};
use futures_util::TryStreamExt;
use sandkeep_types::{Error, IoContext, Result, printable};
use tokio::fs::File;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Container, Engine};

/// Where a helper has its volume. It is the top of each tar file, and so part of the stored format.
pub(crate) const PLACE: &str = "/sandkeep-volume";

impl Engine {
    /// Podman hands out a volume's files without their owners, so no snapshot of one would be whole.
    pub async fn require_volumes(&self, wanted_at: &Path) -> Result<()> {
        match self.is_podman().await? {
            true => Err(Error::refused(format!(
                "on Podman no snapshot can hold a volume, and this container has one at {}",
                printable(wanted_at.as_os_str().as_encoded_bytes())
            ))
            .hint(
                "use an image without VOLUME and a devcontainer without a volume mount, or Docker",
            )),
            false => Ok(()),
        }
    }

    pub async fn has_volume(&self, name: &str) -> Result<bool> {
        let found = self.docker.inspect_volume(name).await;
        Ok(self.if_there("look up a volume", found)?.is_some())
    }
}

impl Container {
    pub(crate) fn volume_name(&self, volume: &str) -> String {
        format!("{}-{volume}", self.name)
    }

    pub async fn has_volume(&self, volume: &str) -> Result<bool> {
        self.engine.has_volume(&self.volume_name(volume)).await
    }

    /// Returns false if the volume has not been made. `image` is any that the engine has.
    pub async fn save_volume(&self, volume: &str, image: &str, tar: &Path) -> Result<bool> {
        if !self.has_volume(volume).await? {
            return Ok(false);
        }
        let save = async |helper: &Self| {
            let options = DownloadFromContainerOptions { path: PLACE.into() };
            let bytes = self.engine.docker.download_from_container(&helper.name, Some(options));
            let mut bytes = StreamReader::new(bytes.map_err(io::Error::other));
            let copy =
                async { tokio::io::copy_buf(&mut bytes, &mut File::create(tar).await?).await };
            copy.await.cannot(|| format!("copy the volume {volume}"))
        };
        self.with_helper(image, Some(volume), save).await.map(|_| true)
    }

    /// Makes a volume that does not exist, with what [`Self::save_volume`] wrote.
    pub async fn load_volume(&self, volume: &str, image: &str, tar: &Path) -> Result<()> {
        let file = File::open(tar).await.cannot(|| format!("read {}", tar.display()))?;
        let load = async |helper: &Self| {
            let options = UploadToContainerOptions { path: "/".into(), ..Default::default() };
            let body = bollard::body_try_stream(ReaderStream::with_capacity(file, 256 << 10));
            let sent = self.engine.docker.upload_to_container(&helper.name, Some(options), body);
            sent.await
                .map_err(|cause| self.engine.fault(&format!("fill the volume {volume}"), cause))
        };
        self.with_helper(image, Some(volume), load).await
    }

    pub async fn remove_volume(&self, volume: &str) -> Result<()> {
        self.helper().remove().await?;
        let name = self.volume_name(volume);
        let removed = self.engine.docker.remove_volume(&name, None::<RemoveVolumeOptions>).await;
        self.engine.if_there(&format!("remove the volume {name}"), removed).map(drop)
    }
}
