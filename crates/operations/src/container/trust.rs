//! What a devcontainer asks for, and whether the user has agreed.
//!
//! There are two records. One is of what can be known before a build. The other is of what the
//! built image adds, and outlasts that image, so that a rebuild need not ask again.

use std::collections::BTreeSet;
use std::path::Path;

use sandkeep_client::Client;
use sandkeep_devcontainer::{Ask, Base, Definition, Image, Merged};
use sandkeep_protocol::event::About;
use sandkeep_protocol::policy::{GetTrust, Trust};
use sandkeep_types::{Digest, Error, Result, SandboxId, SandboxName, printable};

use super::files::{Files, digest_of};
use super::{Docker, Place};

pub struct Review {
    pub(super) files: Files,
    /// The one that the file names, if the engine has it.
    pub(super) image: Option<Image>,
    before: Merged,
    /// The built image's id, and the file over that image.
    built: Option<(String, Merged)>,
}

#[derive(Clone, Copy)]
enum Record {
    Before,
    Built,
}

impl Record {
    /// There is no sandbox yet to hold it.
    fn about(self, place: &Place) -> About {
        let digest = digest_of([place.digest(), Digest::of(&[self as u8])]);
        let id = SandboxId(std::array::from_fn(|at| digest.0[at]));
        About { id, name: SandboxName::derive("devcontainer", 1) }
    }
}

impl Review {
    /// It runs nothing. An image that was built, and then refused for what it asks, counts too.
    pub async fn read(place: &Place) -> Result<Self> {
        let files = place.read()?;
        let docker = Docker::connect().await?;
        let mut review = Self::of(&docker, files).await?;
        review.take_built(&docker).await?;
        Ok(review)
    }

    pub(super) async fn of(docker: &Docker, files: Files) -> Result<Self> {
        let image = match &files.file.base {
            Base::Image(name) => docker.engine.image(name).await?,
            Base::Build(_) => None,
        };
        let before = merge(docker, &files, &image.clone().unwrap_or_default()).await?;
        Ok(Self { files, image, before, built: None })
    }

    pub(super) async fn take_built(&mut self, docker: &Docker) -> Result<()> {
        if let Some(image) = docker.engine.image(&self.files.tag()).await? {
            let merged = merge(docker, &self.files, &image).await?;
            self.built = Some((image.id, merged));
        }
        Ok(())
    }

    pub fn place(&self) -> &Place {
        &self.files.place
    }

    pub fn asks(&self) -> BTreeSet<Ask> {
        let built = self.built.iter().flat_map(|(_, merged)| merged.asks());
        self.before.asks().into_iter().chain(built).collect()
    }

    /// Of the files and of [`Self::asks`].
    pub fn digest(&self) -> Digest {
        self.digest_with(&self.asks())
    }

    pub fn warnings(&self) -> Vec<String> {
        let file = &self.files.place.file;
        self.before.warnings.iter().map(|warning| format!("{file}: {warning}")).collect()
    }

    fn digest_with(&self, asks: &BTreeSet<Ask>) -> Digest {
        let asks = serde_json::to_vec(asks).unwrap_or_default();
        digest_of([self.files.digest, Digest::of(&asks)])
    }

    /// With the id of its image.
    pub(super) fn into_definition(self) -> Result<(String, Definition)> {
        let named = self.image.filter(|_| !self.files.file.is_built());
        let found = self.built.or(named.map(|image| (image.id, self.before)));
        let (id, merged) = found.ok_or_else(|| Error::failed("the build left no image"))?;
        Ok((id, merged.definition))
    }

    fn refusal(&self, why: &str, asks: &BTreeSet<Ask>) -> Error {
        let (place, mut command) = (self.place(), "sandkeep trust --devcontainer".to_owned());
        let word = |path: &Path| {
            let text = printable(path.as_os_str().as_encoded_bytes());
            format!("'{}'", text.replace('\'', r"'\''"))
        };
        if Place::find(&place.workspace).ok().flatten().as_ref() != Some(place) {
            command += &format!("={}", word(&place.file));
        }
        if !Client::default_workspace(".".as_ref()).is_ok_and(|here| here.path == place.workspace) {
            command += &format!(" --workspace {}", word(&place.workspace));
        }
        let list: String = asks.iter().map(|ask| format!("\n  {ask}")).collect();
        Error::refused(format!("{} {why}{list}", place.file))
            .hint(format!("if you agree, `{command}`, and try again"))
    }
}

async fn merge(docker: &Docker, files: &Files, image: &Image) -> Result<Merged> {
    let mut merged = files.merge(image)?;
    for name in merged.named_volumes() {
        if docker.engine.has_volume(&name).await? {
            merged.mark_foreign(&name);
        }
    }
    Ok(merged)
}

impl Review {
    /// What to record, and under which id, so that it is trusted.
    pub fn records(&self) -> Vec<(About, Digest)> {
        let before = (Record::Before.about(self.place()), self.digest_with(&self.before.asks()));
        let built = self.built.as_ref().map(|_| (Record::Built.about(self.place()), self.digest()));
        [before].into_iter().chain(built).collect()
    }
}

pub async fn distrust(client: &Client, place: &Place) -> Result<()> {
    for record in [Record::Before, Record::Built] {
        client.call(Trust { sandbox: record.about(place), digest: None }).await?;
    }
    Ok(())
}

/// Also if it asks for nothing.
pub async fn is_trusted(client: &Client, review: &Review) -> Result<bool> {
    Ok(trusts_file(client, review).await? && trusts_built(client, review).await?)
}

pub(super) async fn require_trust(client: &Client, review: &Review) -> Result<()> {
    match trusts_file(client, review).await? {
        true => Ok(()),
        false => Err(review.refusal("is not trusted as it is now. It asks to:", &review.asks())),
    }
}

pub(super) async fn require_trust_of_built(client: &Client, review: &Review) -> Result<()> {
    let more = &review.asks() - &review.before.asks();
    match trusts_built(client, review).await? {
        true => Ok(()),
        false => Err(review.refusal("has been built, and its image also asks to:", &more)),
    }
}

async fn trusts_file(client: &Client, review: &Review) -> Result<bool> {
    let asks = review.before.asks();
    Ok(asks.is_empty() || holds(client, Record::Before, review, &asks).await?)
}

async fn trusts_built(client: &Client, review: &Review) -> Result<bool> {
    let asks = review.asks();
    Ok(asks == review.before.asks() || holds(client, Record::Built, review, &asks).await?)
}

async fn holds(
    client: &Client,
    record: Record,
    review: &Review,
    asks: &BTreeSet<Ask>,
) -> Result<bool> {
    let trusted = client.call(GetTrust { sandbox: record.about(review.place()).id }).await?;
    Ok(trusted == Some(review.digest_with(asks)))
}
