//! What a hosted sandbox can be made from, and the snapshots that its owner keeps for that.

use sandkeep_client::Client;
use sandkeep_protocol::SnapshotKind;
use sandkeep_protocol::runtime::{DeleteSnapshot, Destroy, Disposal, Sandbox, TakeSnapshot};
use sandkeep_protocol::snapshot::Snapshot;
use sandkeep_types::{Error, Label, Result, SandboxId, Timestamp, Version, printable};

use super::find_if_any;

/// An empty workspace and the node's own programs.
const BASE: &str = "base";
/// The operator's sandboxes that have this label, set to `true`, are everybody's templates.
const TEMPLATE_LABEL: &str = "template";

pub enum Template {
    Base,
    Image,
    /// Without a snapshot, as it is now.
    Copy {
        of: Box<Sandbox>,
        snapshot: Option<String>,
    },
}

/// One that was taken by hand.
pub struct SavedSnapshot {
    pub sandbox: Sandbox,
    pub version: Version,
    pub label: Option<Label>,
    pub created_at: Timestamp,
}

impl SavedSnapshot {
    fn new(sandbox: &Sandbox, Snapshot { version, label, created_at, .. }: Snapshot) -> Self {
        Self { sandbox: sandbox.clone(), version, label, created_at }
    }

    /// It serves as a template.
    pub fn id(&self) -> String {
        format!("{}-{}", self.sandbox.id, self.version)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.id() == name || self.label.as_ref().is_some_and(|label| label.as_str() == name)
    }
}

pub async fn resolve(client: &Client, name: &str) -> Result<Template> {
    let is_template = |it: &Sandbox| {
        let is_labelled =
            it.settings.labels.get(TEMPLATE_LABEL).is_some_and(|value| value == "true");
        is_labelled && it.owner.is_none() && !it.destroyed
    };
    if let Some(of) = find_if_any(&client.for_user(None)?, name).await?.filter(is_template) {
        return Ok(Template::Copy { of: of.into(), snapshot: None });
    } else if name == BASE {
        return Ok(Template::Base);
    }
    match find_snapshot(client, name).await? {
        Some(found) => Ok(Template::Copy {
            of: found.sandbox.into(),
            snapshot: Some(found.version.to_string()),
        }),
        None if sandbox_of(name).is_some() => Err(no_snapshot(name)),
        None => Ok(Template::Image),
    }
}

fn no_snapshot(name: &str) -> Error {
    Error::not_found(format!("the snapshot {:.80} was not found", printable(name)))
}

/// If `name` has the form of a snapshot's id.
fn sandbox_of(name: &str) -> Option<SandboxId> {
    name.split_once('-').filter(|(_, version)| version.parse::<Version>().is_ok())?.0.parse().ok()
}

/// Of several with one label, the newest.
async fn find_snapshot(client: &Client, name: &str) -> Result<Option<SavedSnapshot>> {
    let only = sandbox_of(name).map(|id| id.to_string());
    Ok(snapshots(client, only.as_deref()).await?.into_iter().find(|one| one.is_called(name)))
}

/// Of one sandbox of the caller's, or of all. Newest first.
pub async fn snapshots(client: &Client, only: Option<&str>) -> Result<Vec<SavedSnapshot>> {
    let sandboxes = match only {
        Some(name) => Vec::from_iter(find_if_any(client, name).await?),
        None => client.sandboxes().await?,
    };
    let mut all = Vec::new();
    for sandbox in &sandboxes {
        let manual = client
            .snapshots(sandbox.id)
            .await?
            .into_iter()
            .filter(|it| it.kind == SnapshotKind::Manual);
        all.extend(manual.map(|snapshot| SavedSnapshot::new(sandbox, snapshot)));
    }
    all.sort_by_key(|one| std::cmp::Reverse((one.created_at, one.version)));
    Ok(all)
}

pub async fn take_snapshot(
    client: &Client,
    sandbox: &Sandbox,
    label: Option<Label>,
) -> Result<SavedSnapshot> {
    let taken = client
        .call_at(sandbox, TakeSnapshot { sandbox: sandbox.id, label, roots: Vec::new() })
        .await?;
    Ok(SavedSnapshot::new(sandbox, taken))
}

/// With the last one of a sandbox that has ended, all else of that goes too.
pub async fn delete_snapshot(client: &Client, name: &str) -> Result<()> {
    let SavedSnapshot { sandbox, version, .. } =
        find_snapshot(client, name).await?.ok_or_else(|| no_snapshot(name))?;
    let client = &client.on_node(&sandbox.node);
    if sandbox.destroyed && snapshots(client, Some(&sandbox.id.to_string())).await?.len() == 1 {
        return client
            .call(Destroy { sandbox: sandbox.id, purge: true, workspace: Disposal::Usual })
            .await;
    }
    client.call(DeleteSnapshot { sandbox: sandbox.id, name: version.to_string() }).await.map(drop)
}
