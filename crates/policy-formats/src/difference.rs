//! How two sets of layers differ.

use std::collections::BTreeSet;

use sandkeep_policy::{Layer, LayerName, Member, Role, Statement};
use serde::{Deserialize, Serialize};

/// Each list is sorted by name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    pub added: Vec<LayerChange>,
    pub removed: Vec<LayerChange>,
    pub changed: Vec<LayerChange>,
}

/// What happens to one layer. Both lists are empty if only its comments or layout change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerChange {
    pub name: LayerName,
    pub gained: Vec<Statement>,
    pub lost: Vec<Statement>,
}

impl Difference {
    pub fn is_empty(&self) -> bool {
        self.changes().next().is_none()
    }

    /// Whether a live run takes all of it at once. If not, some holds only from the next run.
    pub fn is_live(&self) -> bool {
        self.changes().flat_map(|x| x.gained.iter().chain(&x.lost)).all(|x| x.section.is_live())
    }

    fn changes(&self) -> impl Iterator<Item = &LayerChange> {
        self.added.iter().chain(&self.removed).chain(&self.changed)
    }
}

/// What it takes to get from `before` to `after`. A layer that does not parse has no statements.
pub fn difference(before: &[Layer], after: &[Layer]) -> Difference {
    let mut difference = Difference::default();
    let names: BTreeSet<_> = before.iter().chain(after).map(|layer| &layer.name).collect();
    for name in names {
        let [old, new] = [before, after].map(|list| list.iter().find(|layer| layer.name == *name));
        let list = match (old, new) {
            _ if old == new => continue,
            (None, _) => &mut difference.added,
            (_, None) => &mut difference.removed,
            _ => &mut difference.changed,
        };
        let [old, new] = [old, new].map(|layer| layer.and_then(statements).unwrap_or_default());
        list.push(LayerChange {
            name: name.clone(),
            gained: new.difference(&old).cloned().collect(),
            lost: old.difference(&new).cloned().collect(),
        });
    }
    difference
}

fn statements(layer: &Layer) -> Option<BTreeSet<Statement>> {
    let rules = crate::rules(layer).ok()?;
    let member = Member { name: layer.name.clone(), role: Role::Applied, rules };
    Some(member.statements().into_iter().collect())
}
