//! Taking back what steps did to a container. An image or a volume cannot be merged, so each goes
//! back whole, newest step first.

use std::collections::BTreeSet;

use sandkeep_protocol::container::{ContainerState, Contents};
use sandkeep_timeline::Span;
use sandkeep_types::{Error, HostPath, Result, some_of};

use crate::locked_sandbox::{LockedSandbox, Present};

impl LockedSandbox<'_> {
    /// What of the container changed in each span.
    pub async fn container_changes(&self, spans: &[Span]) -> Result<Vec<Vec<HostPath>>> {
        let all = self.backend().await?.history(spans, None).await?.into_iter();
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
        for ends in
            self.backend().await?.history(&spans, Some(&state.contents)).await?.into_iter().rev()
        {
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
