//! A sandbox's own volumes, which go in and out as tar files through a container that never starts.

use std::io;
use std::path::{Path, PathBuf};

use bollard::query_parameters::{
    DownloadFromContainerOptions, RemoveVolumeOptions, UploadToContainerOptions,
};
use futures_util::TryStreamExt;
use sandkeep_types::{HostPath, IoContext, Result};
use tokio::fs::File;
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Attach, Attachment, Container, Engine, Repository};

/// Where a helper has its volume. It is the top of each tar file, and so part of the stored format.
pub const PLACE: &str = "/sandkeep-volume";
/// The hidden command of `sandkeep` that writes [`PLACE`] to the tar file that it is given.
pub const PACK_COMMAND: &str = "pack-volume";
const OUTPUT: &str = "/sandkeep-output";

/// Sandkeep's own program, as a container can start it.
pub struct OwnProgram {
    pub argv: Vec<String>,
    pub attachments: Vec<Attachment>,
}

impl Engine {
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
    pub async fn save_volume(
        &self,
        volume: &str,
        image: &str,
        tar: &HostPath,
        repository: &Repository,
        program: impl FnOnce() -> Result<OwnProgram>,
    ) -> Result<bool> {
        if !self.has_volume(volume).await? {
            return Ok(false);
        }
        // Podman hands out a container's files without their owners.
        if self.engine.is_podman().await? {
            let OwnProgram { mut argv, mut attachments } = program()?;
            File::create(tar).await.cannot(|| format!("create {tar}"))?;
            let (target, what) = (HostPath::new(OUTPUT)?, Attach::Host(tar.clone()));
            // By its directory, since Podman resets the owner of an empty volume for each container that it starts.
            let found = self.engine.docker.inspect_volume(&self.volume_name(volume)).await;
            let found = found.map_err(|cause| self.engine.fault("look up a volume", cause))?;
            let files = Attachment {
                what: Attach::Host(HostPath::new(found.mountpoint)?),
                ..attached(volume)?
            };
            attachments.extend([files, Attachment { target, what, read_only: false }]);
            argv.extend([PACK_COMMAND.into(), OUTPUT.into()]);
            return self.run_beside(repository, argv, &attachments, &[]).await.map(|()| true);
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
    pub async fn load_volume(
        &self,
        volume: &str,
        image: &str,
        tar: &Path,
        repository: &Repository,
    ) -> Result<()> {
        // Podman writes to a volume only if the path of the request lies in it.
        let (path, tar) = match self.engine.is_podman().await? {
            true => {
                // It also resets a volume's owner at its first use, so that comes first. For Podman 4 it is the
                // start of a container, even one that fails, and for Podman 5 an upload.
                let _ = self
                    .run_beside(repository, vec!["/nothing".into()], &[attached(volume)?], &[])
                    .await;
                let upload_nothing =
                    async |helper: &Self| helper.upload(PLACE, io::Cursor::new([0; 1024])).await;
                self.with_helper(image, Some(volume), upload_nothing).await?;
                let from = tar.to_owned();
                let copy = tokio::task::spawn_blocking(move || without_top(&from)).await;
                (
                    PLACE,
                    copy.map_err(io::Error::other)
                        .flatten()
                        .cannot(|| format!("copy the volume {volume}"))?,
                )
            }
            false => ("/", tar.to_owned()),
        };
        let file = File::open(&tar).await.cannot(|| format!("read {}", tar.display()))?;

        let load = async |helper: &Self| helper.upload(path, file).await;
        self.with_helper(image, Some(volume), load).await
    }

    async fn upload(&self, path: &str, tar: impl AsyncRead + Send + 'static) -> Result<()> {
        let options = UploadToContainerOptions {
            path: path.into(),
            // Podman would otherwise give every file to the container's user.
            copy_uidgid: Some("false".into()),
            ..Default::default()
        };
        let body = bollard::body_try_stream(ReaderStream::with_capacity(tar, 256 << 10));
        let sent = self.engine.docker.upload_to_container(&self.name, Some(options), body).await;
        sent.map_err(|cause| self.engine.fault("fill a volume", cause))
    }

    pub async fn remove_volume(&self, volume: &str) -> Result<()> {
        self.helper().remove().await?;
        let name = self.volume_name(volume);
        let removed = self.engine.docker.remove_volume(&name, None::<RemoveVolumeOptions>).await;
        self.engine.if_there(&format!("remove the volume {name}"), removed).map(drop)
    }
}

pub(crate) fn attached(volume: &str) -> Result<Attachment> {
    let what = Attach::Volume { name: volume.to_owned(), fill: false };
    Ok(Attachment { target: HostPath::new(PLACE)?, what, read_only: false })
}

/// Writes a second tar file beside the first, whose names are relative to [`PLACE`].
fn without_top(tar: &Path) -> io::Result<PathBuf> {
    let path = tar.with_extension("relative");
    let mut from = tar::Archive::new(io::BufReader::new(std::fs::File::open(tar)?));
    let mut to = tar::Builder::new(io::BufWriter::new(std::fs::File::create(&path)?));
    let relative =
        |name: &Path| Path::new(".").iter().chain(name.iter().skip(1)).collect::<PathBuf>();
    for entry in from.entries()? {
        let mut entry = entry?;
        let (header, name) = (entry.header().clone(), relative(&entry.path()?));
        let attributes: Vec<_> = (entry.pax_extensions()?.into_iter().flatten().flatten())
            .filter_map(|it| Some((it.key().ok()?.to_owned(), it.value_bytes().to_vec())))
            .filter(|(key, _)| key.starts_with("SCHILY.xattr."))
            .collect();
        to.append_pax_extensions(attributes.iter().map(|(key, value)| (&**key, &**value)))?;
        let mut copy = tar::Header::new_gnu();
        copy.set_entry_type(header.entry_type());
        copy.set_mode(header.mode()?);
        copy.set_uid(header.uid()?);
        copy.set_gid(header.gid()?);
        copy.set_mtime(header.mtime()?);
        copy.set_size(entry.size());
        copy.set_device_major(header.device_major().ok().flatten().unwrap_or(0))?;
        copy.set_device_minor(header.device_minor().ok().flatten().unwrap_or(0))?;
        match entry.link_name()?.map(PathBuf::from) {
            Some(first) if header.entry_type().is_hard_link() => {
                to.append_link(&mut copy, name, relative(&first))
            }
            Some(target) => to.append_link(&mut copy, name, target),
            None => to.append_data(&mut copy, name, entry),
        }?;
    }
    io::Write::flush(&mut to.into_inner()?).map(|()| path)
}
