//! Letting a workspace's own files widen the policy, or reach the host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandkeep_client::Client;
use sandkeep_devcontainer::Ask;
use sandkeep_policy::Statement;
use sandkeep_policy_formats::PROJECT_FILE;
use sandkeep_protocol::event::About;
use sandkeep_protocol::policy::Trust;
use sandkeep_protocol::runtime::{Enforce, Enforced, PrivateDir, Sandbox};
use sandkeep_supervisor::{Sources, main_checkout};
use sandkeep_types::{Digest, Error, HostPath, Result, SandboxId, printable};
use serde::{Deserialize, Serialize};

use crate::Session;
use crate::container::{Place, Review, devcontainer_of, distrust, is_trusted};
use crate::paths::cwd;
use crate::presets::warn_about;

/// Which files are meant.
#[derive(Serialize, Deserialize)]
pub struct TrustTarget {
    pub sandbox: Option<Sandbox>,
    /// The user named that sandbox. Otherwise it is the current directory's.
    pub is_named: bool,
    /// Only the devcontainer: this file, or else the workspace's.
    pub devcontainer: Option<DevcontainerFile>,
    pub workspace: Option<PathBuf>,
    /// Only the file that has this digest.
    pub digest: Option<Digest>,
}

#[derive(Serialize, Deserialize)]
pub enum DevcontainerFile {
    Usual,
    At(PathBuf),
}

/// What one file asks for, as the user is to see it before they agree.
#[derive(Serialize, Deserialize)]
pub struct TrustRequest {
    pub file: HostPath,
    pub digest: Digest,
    pub was_trusted: bool,
    pub wish: Wish,
    records: Vec<(About, Digest)>,
}

#[derive(Serialize, Deserialize)]
pub enum Wish {
    Project { sandbox: SandboxId, grants: Vec<Statement> },
    Devcontainer(BTreeSet<Ask>),
}

/// The result of `trust`.
#[derive(Default, Serialize)]
pub struct TrustResult {
    trusted: bool,
    #[serde(flatten)]
    project: Option<TrustedProject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    devcontainer: Option<TrustedDevcontainer>,
}

#[derive(Serialize)]
struct TrustedProject {
    digest: Digest,
    grants: Vec<Statement>,
}

#[derive(Serialize)]
struct TrustedDevcontainer {
    file: HostPath,
    digest: Digest,
    asks: BTreeSet<Ask>,
}

#[derive(Serialize, Deserialize)]
pub struct Revoked {
    pub devcontainer: Option<HostPath>,
    pub live_runs: Vec<Enforced>,
}

impl TrustResult {
    /// Trusts the very content that `request` was made from. Returns the live runs that it concerns.
    pub async fn grant(&mut self, client: &Client, request: TrustRequest) -> Result<Vec<Enforced>> {
        let TrustRequest { file, digest, wish, records, .. } = request;
        for (sandbox, digest) in records {
            client.call(Trust { sandbox, digest: Some(digest) }).await?;
        }
        self.trusted = true;
        match wish {
            Wish::Project { sandbox, grants } => {
                self.project = Some(TrustedProject { digest, grants });
                enforce(client, sandbox).await
            }
            Wish::Devcontainer(asks) => {
                self.devcontainer = Some(TrustedDevcontainer { file, digest, asks });
                Ok(Vec::new())
            }
        }
    }
}

/// The files that a [`TrustTarget`] has.
struct Files {
    top: PathBuf,
    has_project: bool,
    devcontainer: Option<Place>,
}

impl TrustTarget {
    async fn files(&self, session: Session<'_>) -> Result<Files> {
        let workspace = match (&self.workspace, &self.sandbox) {
            (Some(path), _) => path.clone(),
            (None, Some(named)) if self.is_named => named.workspace.to_path_buf(),
            (None, _) => Client::default_workspace(&cwd()?)?.path.to_path_buf(),
        };
        let top =
            self.sandbox.as_ref().map_or(&*workspace, |sandbox| &sandbox.workspace).to_owned();
        let has_project =
            self.devcontainer.is_none() && top.join(PROJECT_FILE).symlink_metadata().is_ok();
        let place = self.place(session.client, &workspace).await;
        Ok(Files { top, has_project, devcontainer: beside(session, has_project, place)?.flatten() })
    }

    /// The file that `rebuild` would read, or else the one that `create` would.
    async fn place(&self, client: &Client, workspace: &Path) -> Result<Option<Place>> {
        let is_sandboxes = match &self.devcontainer {
            None => true,
            Some(DevcontainerFile::Usual) => self.workspace.is_none() && self.is_named,
            Some(DevcontainerFile::At(_)) => false,
        };
        if let Some(sandbox) = self.sandbox.as_ref().filter(|_| is_sandboxes)
            && let Some(place) = devcontainer_of(client, sandbox).await?
        {
            return Ok(Some(place));
        }
        match &self.devcontainer {
            None => Place::find(workspace),
            Some(DevcontainerFile::Usual) => Place::of(workspace, None).map(Some),
            Some(DevcontainerFile::At(file)) => Place::of(workspace, Some(file)).map(Some),
        }
    }
}

pub(crate) async fn review(session: Session<'_>, target: TrustTarget) -> Result<Vec<TrustRequest>> {
    let Files { top, has_project, devcontainer } = target.files(session).await?;
    let mut requests = Vec::new();
    if let Some(place) = devcontainer
        && let Some(review) = beside(session, has_project, Review::read(&place).await)?
    {
        review.warnings().iter().for_each(|warning| session.observer.note(warning));
        requests.push(TrustRequest {
            file: place.file,
            digest: review.digest(),
            was_trusted: is_trusted(session.client, &review).await?,
            wish: Wish::Devcontainer(review.asks()),
            records: review.records(),
        });
    }
    // A digest names one of the two.
    if has_project && requests.iter().all(|one| Some(one.digest) != target.digest) {
        requests.retain(|_| target.digest.is_none());
        requests.insert(0, review_project(session, target.sandbox).await?);
    }
    match requests.first() {
        None => Err(Error::not_found(format!(
            "{} has no sandkeep.yaml and no devcontainer.json",
            printable(top.as_os_str().as_encoded_bytes())
        ))),
        Some(TrustRequest { file, digest, .. })
            if target.digest.is_some_and(|wanted| wanted != *digest) =>
        {
            Err(Error::conflict(format!("{file} has another digest: {digest}"))
                .hint("it has changed; read it again before you trust it"))
        }
        Some(_) => Ok(requests),
    }
}

/// What the workspace's `sandkeep.yaml` would grant, if it is not trusted and the user has not been asked about it.
pub async fn unasked(session: Session<'_>, sandbox: &Sandbox) -> Result<Option<TrustRequest>> {
    if session.client.is_remote() || !sandbox.workspace.join(PROJECT_FILE).exists() {
        return Ok(None);
    }
    let request =
        review_project(Session::silent(session.client, sandbox), Some(sandbox.clone())).await?;
    if request.was_trusted
        || matches!(&request.wish, Wish::Project { grants, .. } if grants.is_empty())
    {
        return Ok(None);
    }
    let private = session.client.call(PrivateDir { sandbox: sandbox.id }).await?.path;
    let (record, digest) = (private.join("asked-to-trust"), request.digest.to_string());
    let is_new = std::fs::read_to_string(&record).ok().as_ref() != Some(&digest);
    let _ = sandkeep_service::make_private_dir(&private).map(|()| std::fs::write(record, digest));
    Ok(is_new.then_some(request))
}

pub(crate) async fn review_project(
    session: Session<'_>,
    sandbox: Option<Sandbox>,
) -> Result<TrustRequest> {
    let sandbox = match sandbox {
        Some(sandbox) => sandbox,
        None => session.client.sandbox_for(&cwd()?).await?,
    };
    let mut sources = Sources::of(session.client, &sandbox).await?;
    let Some(project) = &mut sources.project else {
        return Err(Error::not_found(format!("{} has no sandkeep.yaml", sandbox.workspace)));
    };
    let (digest, was_trusted) = (project.digest, std::mem::take(&mut project.trusted));
    warn_about(session, &project.loaded);
    let wish =
        Wish::Project { sandbox: sandbox.id, grants: sources.compile()?.summary().untrusted };
    Ok(TrustRequest {
        file: HostPath::new(sandbox.workspace.join(PROJECT_FILE))?,
        digest,
        was_trusted,
        wish,
        records: vec![(sandbox.about(), digest)],
    })
}

pub(crate) async fn revoke(session: Session<'_>, target: TrustTarget) -> Result<Revoked> {
    let (client, devcontainer) = (session.client, target.files(session).await?.devcontainer);
    if let Some(place) = &devcontainer {
        distrust(client, place).await?;
    }
    let mut top = None;
    if let Some(sandbox) = target.sandbox.filter(|_| target.devcontainer.is_none()) {
        for sandbox in main_checkout(client, &sandbox.workspace).await?.into_iter().chain([sandbox])
        {
            client.call(Trust { sandbox: sandbox.about(), digest: None }).await?;
            top.get_or_insert(sandbox.id);
        }
    }
    let live_runs = match top {
        Some(sandbox) => enforce(client, sandbox).await?,
        None => Vec::new(),
    };
    Ok(Revoked { devcontainer: devcontainer.map(|place| place.file), live_runs })
}

/// Has the live runs of `sandbox` and of its worktrees, which share its trust, read their policy again.
async fn enforce(client: &Client, sandbox: SandboxId) -> Result<Vec<Enforced>> {
    let mut live_runs = client.call(Enforce { sandbox }).await?;
    for other in client.sandboxes().await? {
        if main_checkout(client, &other.workspace).await?.is_some_and(|main| main.id == sandbox) {
            live_runs.extend(client.call(Enforce { sandbox: other.id }).await?);
        }
    }
    Ok(live_runs)
}

/// A project's devcontainer may be for other tools, and must not stand in sandkeep.yaml's way.
fn beside<T>(
    session: Session<'_>,
    has_project: bool,
    of_devcontainer: Result<T>,
) -> Result<Option<T>> {
    match of_devcontainer {
        Err(error) if has_project => {
            session.observer.note(&format!("the devcontainer is left as it was: {error}"));
            Ok(None)
        }
        other => other.map(Some),
    }
}
