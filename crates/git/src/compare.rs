//! What differs between two states of a repository, in git's own terms.

use std::collections::BTreeSet;

use sandkeep_types::Result;
use serde::{Deserialize, Serialize};

use crate::history::{History, Range, shortened};
use crate::object::{ObjectId, Objects};
use crate::refs::{Refs, Value};
use crate::{Files, GitConfig, STASH};

const MAX_REFS: usize = 20;
const MAX_COMMITS: usize = 10;
const MAX_KEYS: usize = 20;
const MAX_NAME: usize = 200;
const MAX_CONFIG: usize = 1 << 20;

/// All text in it is safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepositoryDifference {
    /// The first of them: `HEAD`, branches, the stash, tags, and then any others.
    pub refs: Vec<RefChange>,
    pub more_refs: u64,
    /// The refs are too many, or damaged, and so were not compared.
    pub unread_refs: bool,
    /// The first of the config's keys that differ.
    pub config: Vec<String>,
    pub more_config: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RefChange {
    /// In full, such as `refs/heads/main`.
    pub name: String,
    /// Absent if the ref is made.
    pub old: Option<RefTarget>,
    /// Absent if it is deleted.
    pub new: Option<RefTarget>,
    /// What leaves a branch, a detached `HEAD` or the stash. For a branch that is deleted, only
    /// what no other branch has.
    pub lost: Commits,
    /// The same the other way round.
    pub gained: Commits,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefTarget {
    Commit(Commit),
    /// The full name of another ref.
    Ref(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    /// Absent if neither state has the object.
    pub subject: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commits {
    pub newest: Vec<Commit>,
    pub count: u64,
    /// Not all of the history was read, so there may be more.
    pub partial: bool,
}

/// Compares the old state with the new. `changed` has the paths in which they differ, but for
/// those beneath `objects`, which may be left out.
pub fn compare(states: [&dyn Files; 2], changed: &[Vec<u8>]) -> Result<RepositoryDifference> {
    let has_changed = |start: &[u8]| changed.iter().any(|path| path.starts_with(start));
    let mut difference = RepositoryDifference::default();
    if has_changed(b"config") {
        let keys = changed_keys(states)?;
        difference.more_config = keys.len().saturating_sub(MAX_KEYS) as u64;
        difference.config = keys.iter().take(MAX_KEYS).map(|it| shortened(it, MAX_NAME)).collect();
    }
    let (Some(old), Some(new)) = (Refs::open(states[0])?, Refs::open(states[1])?) else {
        return Ok(RepositoryDifference {
            unread_refs: has_changed(b"reftable/") || has_changed(b"packed-refs"),
            ..difference
        });
    };
    let mut names = old.differences(&new, changed.iter().map(Vec::as_slice))?;
    names.retain(|name| name.starts_with(b"refs/"));
    names.extend((!old.agrees_on(&new, b"HEAD")?).then(|| b"HEAD".to_vec()));
    let names: BTreeSet<_> = names.iter().map(|name| (rank(name), name.as_slice())).collect();

    let (refs, mut history) = ([old, new], History::new(Objects::open(&states)?));
    for (_, name) in names {
        let values = [refs[0].value(name)?, refs[1].value(name)?];
        if difference.refs.len() == MAX_REFS {
            difference.more_refs += 1;
            continue;
        }
        let mut side = |own: usize| -> Result<_> {
            let other = 1 - own;
            let range = only_in(&mut history, name, [&refs[own], &refs[other]])?;
            Ok((target(&mut history, values[own].clone())?, commits(&mut history, range)?))
        };
        let ((old, lost), (new, gained)) = (side(0)?, side(1)?);
        difference.refs.push(RefChange { name: shortened(name, MAX_NAME), old, new, lost, gained });
    }
    Ok(difference)
}

fn rank(name: &[u8]) -> usize {
    let order = [&b"HEAD"[..], b"refs/heads/", STASH, b"refs/tags/"];
    order.iter().position(|start| name.starts_with(start)).unwrap_or(order.len())
}

/// The commits that the ref `name` has in the state `own` and not in the state `other`.
fn only_in(history: &mut History, name: &[u8], [own, other]: [&Refs; 2]) -> Result<Range> {
    let mut range = Range { ids: Vec::new(), is_partial: false };
    match own.value(name)? {
        _ if name == STASH => {
            let others: BTreeSet<_> = other.stashes()?.into_iter().collect();
            range.ids.extend(own.stashes()?.into_iter().filter(|id| !others.contains(id)));
        }
        Some(Value::Object(tip)) if name == b"HEAD" || name.starts_with(b"refs/heads/") => {
            let mut others = Vec::new();
            if let Some(Value::Object(id)) = other.value(name)? {
                others.push(id);
            }
            if others.is_empty() || name == b"HEAD" {
                others.extend(other.branch_tips()?);
            }
            range = history.only_from(&tip, &others)?;
        }
        _ => {}
    }
    Ok(range)
}

fn commit(history: &mut History, id: &ObjectId) -> Result<Commit> {
    Ok(Commit { id: id.to_string(), subject: history.commit(id)?.subject.clone() })
}

fn commits(history: &mut History, Range { ids, is_partial }: Range) -> Result<Commits> {
    let newest = ids.iter().take(MAX_COMMITS).map(|id| commit(history, id));
    Ok(Commits {
        newest: newest.collect::<Result<_>>()?,
        count: ids.len() as u64,
        partial: is_partial,
    })
}

fn target(history: &mut History, value: Option<Value>) -> Result<Option<RefTarget>> {
    Ok(match value {
        None => None,
        Some(Value::Symbolic(name)) => Some(RefTarget::Ref(shortened(&name, MAX_NAME))),
        Some(Value::Object(id)) => {
            let id = history.peel(id)?;
            Some(RefTarget::Commit(commit(history, &id)?))
        }
    })
}

/// None for a repository that is made or deleted, or whose config git could not read.
fn changed_keys(states: [&dyn Files; 2]) -> Result<BTreeSet<Vec<u8>>> {
    let [old, new] = states.map(|files| files.read(b"config", 0, MAX_CONFIG));
    let [Some(old), Some(new)] = [old?, new?].map(|text| GitConfig::parse(&text?).ok()) else {
        return Ok(BTreeSet::new());
    };
    let [old, new] = [&old, &new].map(|config| BTreeSet::from_iter(config.entries()));
    Ok(old.symmetric_difference(&new).map(|entry| entry.name()).collect())
}
