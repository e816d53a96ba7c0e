//! Bringing back a sandbox whose node is lost, from the snapshots that were pushed or backed up.

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_protocol::backup::ExportedSandbox;
use sandkeep_protocol::event::{RestoreFailed, RunFinished, SandboxDestroyed};
use sandkeep_protocol::moves::{BackedUp, Recover, Recovered, SandboxMoved};
use sandkeep_protocol::node::NodeState;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::snapshot::{Find, Forget, Manifest, Merge, PlanMerge, Snapshot, Which};
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Style};
use sandkeep_tree::{Dir, Discard, write_dir};
use sandkeep_types::{Error, RelPath, Result, Timestamp, Version};

use crate::Runtime;
use crate::leftovers;
use crate::lifecycle::PRIVATE_DIRECTORY;
use crate::standing::state_of;
use crate::timeline::{OpenRun, Timeline};
use crate::transfer::{Origin, pushed, snapshots_of};

/// So many numbers fit one message.
const PAGE: usize = 50_000;
const LABELS: usize = 100;

impl Runtime {
    pub async fn recover_sandbox(self: Arc<Self>, link: Link, call: Recover) -> Result<Recovered> {
        let mut arrival = self.expect(&link, call.sandbox).await?;
        let sandbox = arrival.entry.sandbox.clone();
        let mut pushes =
            if call.gives_up { Default::default() } else { pushed(&link, sandbox.id).await? };
        let all = snapshots_of(&link, sandbox.id).await?;
        let backed_up = call.backup.as_ref().map_or(Version(0), |it| it.newest);
        let (kept, lost): (Vec<_>, Vec<_>) = all
            .into_iter()
            .partition(|it| it.version <= backed_up || pushes.contains_key(&it.version));
        let manifest = match kept.last().map(|it| Some(it.version.to_string())) {
            Some(name) => Some(link.call(Find { sandbox: sandbox.id, name }).await?),
            None => None,
        };
        let since = kept.last().map_or(Version(0), |it| it.version);
        let later = |all: &Timeline| {
            all.runs.iter().filter(|it| it.span().to > since && !it.is_idle()).count()
        };

        let recovered = Recovered {
            snapshot: kept.last().map(|it| (it.version, it.created_at)),
            lost_snapshots: lost.len() as u64,
            lost_labels: lost
                .iter()
                .filter_map(|it| Some(it.label.as_ref()?.to_string()))
                .take(LABELS)
                .collect(),
            home_as_of: call
                .backup
                .as_ref()
                .filter(|it| !it.exported.private.is_empty())
                .map(|it| it.exported.time),
            lost_runs: self.timelines.read(&link, sandbox.id, later).await? as u64,
            container: manifest.as_ref().and_then(Manifest::container),
        };
        if call.dry_run {
            return Ok(recovered);
        }
        require_forgotten(&link, &sandbox).await?;
        let Some(mut manifest) = manifest else {
            forget(&link, &sandbox, &lost).await?;
            let end = SandboxDestroyed { purged: true, workspace_deleted: false, lost: true };
            self.registry.append(&link, &sandbox.about(), &end, Expect::Any).await?;
            self.collect_later();
            return Ok(recovered);
        };

        let container = recovered.container.clone();
        arrival.admit(leftovers::Origin::Pushed, container.as_ref(), !sandbox.destroyed).await?;
        for (snapshot, push) in kept.iter().filter_map(|it| Some((it, pushes.remove(&it.version)?)))
        {
            let origin = Origin::Pushed(push);
            origin.fetch(&link, snapshot.trees().collect()).await?;
            arrival.fetch_image(&origin, snapshot).await?;
        }
        if let Some(BackedUp { exported, images, .. }) = call.backup {
            let origin = Origin::Backup(images);
            origin.fetch(&link, manifest.snapshot.trees().collect()).await?;
            arrival.fetch_images(&origin, &kept).await?;
            arrival.write_private(private_directories(&exported)?).await?;
        }
        // A fork's source may still have what the two began with.
        if let Some((source, _)) = self.timelines.read(&link, sandbox.id, Timeline::origin).await?
            && let Some(source) = self.known(&link, source).await?
            && link.health(&source.sandbox.node).await.is_ok()
        {
            arrival.fetch_merge_bases(&Origin::Node(link.on(&source.sandbox.node))).await?;
        }
        self.detach_roots(&link, &sandbox, &mut manifest.snapshot).await?;
        let present = write_dir(&Discard, manifest.snapshot.tree.mode, &[])?;
        let merges = vec![Merge::new(present, manifest.snapshot.tree)];
        let plan =
            PlanMerge { present, merges, style: Style::Plain, force: false, leftovers_of: None };
        let moved = arrival.finish(Some(link.call(plan).await?.tree), container).await?;
        // Where the lost node had its state is not known.
        let left_own_directory = sandbox.workspace.parent().and_then(|it| it.file_name())
            != self.forks_dir().file_name();
        let moved = SandboxMoved { recovered: Some(since), left_own_directory, ..moved };

        require_forgotten(&link, &sandbox).await?;
        self.close_all(&link, &sandbox).await?;
        forget(&link, &sandbox, &lost).await?;
        self.hand_over(&link, &sandbox, &moved).await?;
        drop(arrival);
        if !sandbox.destroyed {
            // The files are there already. This tells its history that the later steps are not in effect.
            let locked = self.hold(&link, sandbox.id).await?;
            let creation = moved.container.map(|state| state.creation);
            let manifest = Manifest { policy: locked.policy().await?, creation, ..manifest };
            locked.make_equal(Action::Restore { version: since }, manifest, false).await?;
        }
        self.clear_leftover(&link, sandbox.id).await.map(|()| recovered)
    }

    /// Ends on record the runs and the restore that the lost node had under way.
    pub async fn close_all(&self, link: &Link, sandbox: &Sandbox) -> Result<()> {
        let under_way =
            |all: &Timeline| (all.open.clone(), all.pending.as_ref().map(|it| it.restore));
        let (open, restore) = self.timelines.read(link, sandbox.id, under_way).await?;
        let about = sandbox.about();
        if let Some(restore) = restore {
            let error = Error::failed(format!("the node {} was lost", sandbox.node));
            self.timelines
                .append(link, &about, &RestoreFailed { restore, error }, Expect::Any)
                .await?;
        }
        for OpenRun { started, time, quiet_at, .. } in open {
            let end = RunFinished {
                run: started.run,
                end: None,
                exit_code: None,
                stopped: false,
                duration: Timestamp::now().since(time),
                version: quiet_at,
                files: 0,
                git_files: 0,
                set_aside: Vec::new(),
                shared: false,
                late: true,
                damaged: false,
                container: Vec::new(),
                attributed: started.brokered,
                writes: None,
                held: None,
            };
            self.timelines.append(link, &about, &end, Expect::Any).await?;
        }
        Ok(())
    }
}

/// Each by its name within the sandbox's private directory.
fn private_directories(exported: &ExportedSandbox) -> Result<Vec<(RelPath, Dir)>> {
    let top = exported.state_dir.join(PRIVATE_DIRECTORY).join(exported.sandbox.to_string());
    let named = exported
        .private
        .iter()
        .filter_map(|(path, tree)| Some((path.strip_prefix(&top).ok()?, *tree)));
    named
        .map(|(name, tree)| Ok((RelPath::new(name.as_os_str().as_encoded_bytes())?, tree)))
        .collect()
}

async fn require_forgotten(link: &Link, Sandbox { name, node, .. }: &Sandbox) -> Result<()> {
    match state_of(link, node).await?.0 {
        NodeState::Forgotten => Ok(()),
        _ => Err(Error::conflict(format!(
            "{name} is on the node {node}, which has not been forgotten"
        ))
        .hint("`sandkeep move` moves it whole")),
    }
}

async fn forget(link: &Link, sandbox: &Sandbox, snapshots: &[Snapshot]) -> Result<()> {
    for page in snapshots.chunks(PAGE) {
        let which = Which::These(page.iter().map(|it| it.version).collect());
        link.call(Forget {
            sandbox: sandbox.about(),
            which,
            keep_from: Version::NOW,
            keep: Vec::new(),
        })
        .await?;
    }
    Ok(())
}
