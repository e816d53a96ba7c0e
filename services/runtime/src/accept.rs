//! Bringing in what runs wrote to protected paths.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandkeep_protocol::capped;
use sandkeep_protocol::runtime::{Accept, Restored};
use sandkeep_protocol::snapshot::Merge;
use sandkeep_rpc::Link;
use sandkeep_timeline::{Action, Span, Style};
use sandkeep_tree::{Dir, PathSet};
use sandkeep_types::{Error, RelPath, Result, RunId};

use crate::Runtime;
use crate::locked_sandbox::LockedSandbox;
use crate::restore::{Beside, refuse_conflicts};
use crate::timeline::{Timeline, Waiting};

const MAX_NAMED: usize = 5;

impl Runtime {
    pub async fn accept(self: Arc<Self>, link: Link, call: Accept) -> Result<Restored> {
        let locked = self.enter(&link, call.sandbox).await?;
        let waiting = locked.timeline(|all| all.waiting_of(call.run.as_deref())).await??;
        let mut wanted = BTreeMap::<Span, (Waiting, Vec<RelPath>)>::new();
        for asked in &call.paths {
            let mut found = waiting.iter().filter_map(|(path, source)| match () {
                () if path.starts_with(asked) => Some((path, source)),
                () => asked.starts_with(path).then_some((asked, source)),
            });
            let first = found.next().ok_or_else(|| {
                Error::not_found(format!("nothing was set aside at {asked}"))
                    .hint("`sandkeep status` lists what can be accepted")
            })?;
            for (path, source) in std::iter::once(first).chain(found) {
                wanted
                    .entry(source.snapshots)
                    .or_insert((*source, Vec::new()))
                    .1
                    .push(path.clone());
            }
        }
        let trees = locked.kept_trees(&wanted.keys().copied().collect::<Vec<_>>(), None).await?;
        let merge = |([aside, clean], (source, paths)): ([Dir; 2], &(Waiting, Vec<RelPath>))| {
            let [base, own] = source.held.unwrap_or([clean, aside]);
            Merge { paths: PathSet(paths.clone()), ..Merge::new(base, own) }
        };
        let merges = trees.into_iter().zip(wanted.values()).map(merge).collect();
        let holds_one = |root: &sandkeep_types::HostPath| {
            wanted
                .values()
                .flat_map(|(_, paths)| paths)
                .any(|path| path.under(&locked.sandbox().workspace).starts_with(root))
        };
        locked.cover(locked.timeline(|all| all.roots.clone()).await?.into_iter().filter(holds_one));
        let (present, _quiesced) = locked.quiesce(false, call.dry_run).await?;
        let planned = locked.plan(&present, merges, Style::Text, call.force).await?;
        refuse_conflicts(&planned, call.force, "`--force` takes what the run wrote")?;
        // To take an earlier run's version leaves the newest waiting.
        let newest = locked.timeline(|all| all.waiting.clone()).await?;
        let paths = capped(wanted.into_values().flat_map(|(source, paths)| {
            let newest = &newest;
            paths
                .into_iter()
                .filter(move |path| newest.get(path).is_none_or(|it| it.run == source.run))
        }));
        locked
            .carry_out(Action::Accept { paths }, present, planned, Beside::default(), call.dry_run)
            .await
    }
}

impl Timeline {
    /// What the run whose id starts with `prefix` has left waiting, or else the newest of each path.
    fn waiting_of(&self, prefix: Option<&str>) -> Result<BTreeMap<RelPath, Waiting>> {
        let Some(run) = prefix.map(|it| self.run_by_prefix(it)).transpose()? else {
            return Ok(self.waiting.clone());
        };
        let all = self.superseded.iter().map(|(path, old, _)| (path, old)).chain(&self.waiting);
        Ok(all
            .filter(|(_, it)| it.run == Some(run))
            .map(|(path, it)| (path.clone(), *it))
            .collect())
    }

    /// The earlier runs whose waiting versions those of `run` have replaced.
    pub fn superseded_by(&self, run: RunId) -> Vec<(RelPath, RunId)> {
        let found = self.superseded.iter().filter(|(_, _, by)| *by == Some(run));
        found.filter_map(|(path, old, _)| Some((path.clone(), old.run?))).take(MAX_NAMED).collect()
    }
}

impl LockedSandbox<'_> {
    /// The first of the paths that can be accepted.
    pub async fn acceptable(&self) -> Result<Vec<RelPath>> {
        let waiting = self.timeline(|all| all.waiting.clone()).await?;
        let spans: Vec<_> = waiting.values().map(|source| source.snapshots).collect();
        let kept = waiting.into_keys().zip(self.trees(&spans, None).await?);
        Ok(capped(kept.filter_map(|(path, trees)| trees.map(|_| path))))
    }
}
