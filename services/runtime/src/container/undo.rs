//! Taking back what steps did to a container. An image or a volume cannot be merged, so each goes
//! back whole, newest step first.

use std::collections::BTreeSet;

use sandkeep_protocol::container::{ContainerState, Contents};
use sandkeep_protocol::snapshot::Containers;
use sandkeep_timeline::Span;
use sandkeep_types::{Error, HostPath, Result, Version, some_of};

use crate::locked_sandbox::{LockedSandbox, Present};

/// A snapshot's contents take up to a few hundred bytes.
const PAGE: usize = 250;

impl LockedSandbox<'_> {
    /// What the container held at both ends of each span, unless one was pruned or there is none.
    pub async fn contents(
        &self,
        spans: &[Span],
        now: Option<&Contents>,
    ) -> Result<Vec<Option<[Contents; 2]>>> {
        if self.locked_container().await?.is_none() {
            return Ok(vec![None; spans.len()]);
        }
        let mut all = Vec::new();
        for spans in spans.chunks(PAGE) {
            let versions = spans.iter().flat_map(|span| [span.from, span.to]).collect();
            let found = self.link.call(Containers { sandbox: self.sandbox().id, versions }).await?;
            all.extend(spans.iter().zip(found.as_chunks().0).map(|(span, [from, to])| {
                let to = if span.to == Version::NOW { now } else { to.as_ref() };
                Some([from.clone()?, to?.clone()])
            }));
        }
        Ok(all)
    }

    /// What of the container changed in each span.
    pub async fn container_changes(&self, spans: &[Span]) -> Result<Vec<Vec<HostPath>>> {
        let all = self.contents(spans, None).await?.into_iter();
        Ok(all
            .map(|ends| ends.map(|[from, to]| from.differences(&to)).unwrap_or_default())
            .collect())
    }

    /// The container without what happened in `spans`. `None` if that is how it is.
    pub async fn container_without(
        &self,
        present: &Present,
        spans: Vec<Span>,
        force: bool,
    ) -> Result<Option<ContainerState>> {
        let Some(state) = &present.container else { return Ok(None) };
        let (spans, mut wanted) = (joined(spans), state.clone());
        let mut conflicts = BTreeSet::new();
        for ends in self.contents(&spans, Some(&state.contents)).await?.into_iter().rev() {
            let [before, after] = ends.ok_or_else(|| {
                Error::not_found("a checkpoint of that step was deleted, or has expired")
                    .hint("`sandkeep snapshot list` shows what can still be restored")
            })?;
            conflicts.extend(revert(&mut wanted.contents, &before, &after));
        }
        if !conflicts.is_empty() && !force {
            return Err(Error::conflict(format!(
                "nothing was changed: a later change conflicts in the container at {}; its root \
                 filesystem and volumes are undone newest step first",
                some_of(&conflicts.into_iter().collect::<Vec<_>>())
            ))
            .hint(
                "undo the later steps first, or `--force` takes those changes back too; paths after \
                 `--` leave the container alone",
            ));
        }
        Ok(Some(wanted).filter(|wanted| wanted != state))
    }
}

/// Oldest first, and none touches another.
fn joined(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort();
    spans.dedup_by(|later, earlier| {
        let touches = later.from <= earlier.to;
        earlier.to = if touches { earlier.to.max(later.to) } else { earlier.to };
        touches
    });
    spans
}

/// Returns the places that had changed again since `after`.
fn revert(now: &mut Contents, before: &Contents, after: &Contents) -> Vec<HostPath> {
    let mut conflicts = before.differences(after);
    let (since, left) = (now.differences(after), now.differences(before));
    conflicts.retain(|place| since.contains(place) && left.contains(place));
    if before.image != after.image {
        now.image.clone_from(&before.image);
    }
    for name in before.volumes.keys().chain(after.volumes.keys()) {
        match before.volumes.get(name) {
            old if old == after.volumes.get(name) => {}
            Some(old) => drop(now.volumes.insert(name.clone(), old.clone())),
            None => drop(now.volumes.remove(name)),
        }
    }
    conflicts
}
