use std::collections::HashMap;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use sandkeep_operations::paths::workspace_on;
use sandkeep_operations::sandboxes;
use sandkeep_operations::snapshots::{self, Details, SnapshotItem};
use sandkeep_protocol::runtime::{self, DeleteSnapshot, Fork};
use sandkeep_types::{Error, Label, Result, SandboxName, count, some_of};

use super::restored::{self, Reverse, Wording};
use crate::context::Context;
use crate::output::{Out, age, answer, say, size, word};

/// Take, list, restore and check snapshots
///
/// A snapshot is named by its number (v3), its label, or the start of its id.
#[derive(Subcommand)]
#[command(after_help = "\
Example:
  sandkeep snapshot create --label before-upgrade
  sandkeep snapshot restore before-upgrade")]
#[command(defer = true)]
pub enum Snapshot {
    /// Snapshot the workspace and the policy. It is kept until you delete it
    #[command(after_help = "Example:\n  sandkeep snapshot create --label before-upgrade")]
    Create {
        /// A name for the snapshot, which you can use wherever a number such as v3 is expected
        #[arg(long)]
        label: Option<Label>,
    },
    /// List the snapshots, oldest first
    #[command(after_help = "Example:\n  sandkeep snapshot list")]
    List,
    /// Show what a snapshot holds beside its files
    #[command(after_help = "Example:\n  sandkeep snapshot show v3")]
    Show {
        /// The snapshot's number, such as v3, its label, or the start of its id [default: the newest taken
        /// by hand, or else the newest]
        snapshot: Option<String>,
    },
    /// Make the workspace and the policy equal to a snapshot, after a safety snapshot
    Restore(Restore),
    /// Put a snapshot in the cluster's object store, where it outlives its node
    #[command(after_help = "Example:\n  sandkeep snapshot push before-upgrade")]
    Push {
        /// The snapshot's number, such as v3, its label, or the start of its id [default: the newest taken
        /// by hand, or else the newest]
        snapshot: Option<String>,
    },
    /// Delete a snapshot, and free what only it needed
    #[command(after_help = "Example:\n  sandkeep snapshot delete v3")]
    Delete {
        /// The snapshot's number, such as v3, its label, or the start of its id
        snapshot: String,
    },
    /// Drop every sandbox's expired snapshots now, and free the space
    #[command(after_help = "Example:\n  sandkeep snapshot prune")]
    Prune,
    /// Read back every stored object, and heal or name what is damaged. With -n, of that sandbox only
    #[command(after_help = "Example:\n  sandkeep snapshot verify")]
    Verify,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep snapshot restore v3 --dry-run
  sandkeep snapshot restore v3 --to old --workspace ../old
  sandkeep snapshot restore v3 --to copy --node other")]
pub struct Restore {
    /// The snapshot's number, such as v3, its label, or the start of its id [default: the newest taken by
    /// hand, or else the newest]
    snapshot: Option<String>,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Leave a container's root filesystem and volumes as they are, as when the snapshot's image is lost
    #[arg(long, conflicts_with = "to")]
    keep_container: bool,
    /// Restore into a new sandbox, and leave this one as it is
    #[arg(long, value_name = "NAME")]
    to: Option<SandboxName>,
    /// The new sandbox's directory [default: one in Sandkeep's state directory]
    #[arg(long, value_name = "DIR", requires = "to")]
    workspace: Option<PathBuf>,
    /// Go ahead even if that sandbox exists or that directory has files. A snapshot keeps what is replaced
    #[arg(long, requires = "to")]
    force: bool,
}

impl Snapshot {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        match self {
            Self::Create { label } => {
                let sandbox = context.find_or_create().await?;
                let made = snapshots::take(context.session(), &sandbox, label).await?;
                answer(context.json, &made, format!("Created {}", title(&made)))
            }
            Self::List => list(context).await,
            Self::Show { snapshot: name } => {
                let sandbox = context.existing().await?.id;
                show(context.json, &snapshots::details(&context.client, sandbox, name).await?)
            }
            Self::Restore(restore) => restore.execute(context).await,
            Self::Push { snapshot } => {
                let sandbox = context.existing().await?.id;
                let pushed = snapshots::push(&context.client, sandbox, snapshot).await?;
                answer(
                    context.json,
                    &pushed,
                    format!("Pushed {}; {} was new", pushed.version, size(pushed.sent_bytes)),
                )
            }
            Self::Delete { snapshot: name } => {
                let sandbox = context.existing().await?.id;
                let gone = context.client.call(DeleteSnapshot { sandbox, name }).await?.into();
                answer(context.json, &gone, format!("Deleted {}", title(&gone)))
            }
            Self::Prune => {
                let pruned = snapshots::prune(&context.nodes().await?).await?;
                let (freed, stored) = (size(pruned.freed_bytes), size(pruned.stored_bytes));
                let dropped = count(pruned.snapshots, "snapshot");
                let text = format!(
                    "Dropped {dropped} and freed {freed} that no snapshot needs; the store holds {stored}"
                );
                answer(context.json, &pruned, text)
            }
            Self::Verify => verify(context).await,
        }
    }
}

impl Restore {
    async fn execute(self, context: &mut Context) -> Result<u8> {
        let Self { snapshot, dry_run, keep_container: keeps_container, to, workspace, force } =
            self;
        let (is_copy, node) = (to.is_some(), context.node.take());
        if node.is_some() && !is_copy {
            return Err(Error::usage("with a restore, a sandbox stays on its node")
                .hint("add `--to NAME` for a copy; `sandkeep move` moves the sandbox itself"));
        }
        // `--node` is where the copy goes, not where to look for the sandbox.
        context.client = context.client.on_node(&context.client.environment().node);
        let home = context.client.clone();
        let source = context.existing().await?;
        let sandbox = source.id;
        let is_placed = node.is_some() || workspace.is_some() || force || dry_run;
        context.client = match node {
            Some(node) => context.client.on_node(&node),
            None if is_copy && workspace.is_none() => context.client.on_any_node().await,
            None => context.client.clone(),
        };
        let client = &context.client;
        let restored = match to {
            None => {
                client
                    .call(runtime::RestoreSnapshot { sandbox, snapshot, dry_run, keeps_container })
                    .await?
            }
            Some(name) => {
                let workspace = workspace.map(|path| workspace_on(client, &path)).transpose()?;
                let fork = Fork {
                    snapshot,
                    of_present: false,
                    workspace,
                    force,
                    dry_run,
                    ..Fork::of_present(sandbox, name, Vec::new())
                };
                if is_placed || !client.is_clustered() {
                    client.call(fork).await?
                } else {
                    // Somebody who works on a node wants the copy beside its source.
                    let is_on_node = !home.on_any_node().await.is_remote();
                    let beside =
                        (is_on_node && *client.node() == source.node).then_some(&source.node);
                    sandboxes::place_copy(client, &source, fork, beside).await?
                }
            }
        };
        let mut what = restored.snapshot.map(|version| version.to_string()).unwrap_or_default();
        if is_copy {
            what += &format!(" to {} in {}", restored.sandbox.name, restored.sandbox.workspace);
            if home.on_node(&restored.sandbox.node).is_remote() {
                what += &format!(" on {}", restored.sandbox.node);
            }
            context.name = Some(restored.sandbox.name.clone());
        }
        let reverse = if is_copy && !force { Reverse::Needless } else { Reverse::Safety };
        restored::print(context, &restored, Wording::new(["Restored", "restore"], what, reverse))
            .await
    }
}

fn title(snapshot: &SnapshotItem) -> String {
    let label = snapshot.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
    format!("{}{label} ({})", snapshot.version, snapshot.id)
}

async fn list(context: &mut Context) -> Result<u8> {
    let snapshots = match context.find().await? {
        Some(sandbox) => snapshots::list(&context.client, sandbox.id).await?,
        None => Vec::new(),
    };
    let mut out = Out::new();
    if context.json {
        out.json(&snapshots)?;
    } else if snapshots.is_empty() {
        say(format!("there is no snapshot yet; {} takes one", context.suggest("snapshot create")));
    } else {
        let mut rows = vec![["", "ID", "TAKEN", "KIND", "RUN", "LABEL"].map(String::from)];
        rows.extend(snapshots.iter().map(|one| {
            let run = one.run.map(|run| run.to_string()).unwrap_or_default();
            let label = one.label.as_ref().map(ToString::to_string).unwrap_or_default();
            let id = format!("{:.12}", one.id);
            [one.version.to_string(), id, age(one.created_at), word(&one.kind), run, label]
        }));
        out.table(&rows)?;
    }
    out.finish()
}

fn show(json: bool, details: &Details) -> Result<u8> {
    let Details { item: snapshot, exclusions, policy, roots, container } = details;
    let layers: Vec<_> = policy.layers.iter().map(|layer| layer.name.as_str()).collect();
    let mut lines = vec![
        title(snapshot),
        format!("  taken     {}, {}", snapshot.created_at, age(snapshot.created_at)),
        format!("  kind      {}", word(&snapshot.kind)),
        format!("  policy    {:.12}: {}", policy.digest, layers.join(", ")),
    ];
    lines.extend(snapshot.run.map(|run| format!("  run       {run}")));
    lines.extend(roots.iter().map(|root| format!("  covers    {root}")));
    lines.extend(exclusions.iter().map(|pattern| format!("  excludes  {pattern}")));
    if let Some(container) = container {
        lines.push(format!("  image     {}", container.image));
        lines.extend(
            container.volumes.iter().map(|one| format!("  volume    {} at {}", one.name, one.at)),
        );
    }
    answer(json, details, lines.join("\n"))
}

async fn verify(context: &mut Context) -> Result<u8> {
    let sandbox = match context.name.clone() {
        Some(name) => Some(context.named(name).await?.id),
        None => None,
    };
    let verified = snapshots::verify(&context.nodes().await?, sandbox).await?;
    if verified.healed_objects > 0 {
        let healed = count(verified.healed_objects, "damaged object");
        say(format!("stored {healed} again from the workspace; check the disk"));
    }
    let (snapshots, objects) = (count(verified.snapshots, "snapshot"), verified.objects);
    if verified.damaged_objects == 0 && verified.lost_images.is_empty() {
        let text = format!("Checked {snapshots} with {}; all are whole", count(objects, "object"));
        return answer(context.json, &verified, text);
    }
    let sandboxes = context.client.sandboxes().await?.into_iter();
    let names: HashMap<_, _> = sandboxes.map(|one| (one.id, one.name.to_string())).collect();
    let bad = verified.damaged_objects;
    let mut lines =
        vec![format!("Checked {snapshots}; damaged or missing: {bad} of {objects} objects")];
    let name = |id| names.get(&id).cloned().unwrap_or(format!("{id}"));
    lines.extend(verified.damaged.iter().map(|damage| {
        format!("  {} {}: {}", name(damage.sandbox), damage.version, some_of(&damage.paths))
    }));
    lines.extend(verified.lost_images.iter().map(|lost| {
        let (name, versions) = (name(lost.sandbox), some_of(&lost.versions));
        format!(
            "  {name} {versions}: the image {:.19} has been removed from the engine",
            lost.image
        )
    }));
    answer(context.json, &verified, lines.join("\n"))?;
    if bad > 0 {
        say(
            "those paths cannot be restored; if you have a copy of one, put it in the workspace and \
             verify again",
        );
    }
    if !verified.lost_images.is_empty() {
        say("`sandkeep snapshot restore --keep-container` restores a workspace without its image");
    }
    Ok(1)
}
