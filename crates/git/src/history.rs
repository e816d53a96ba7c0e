//! Which commits one set of tips reaches and another does not.

use std::collections::{BinaryHeap, HashMap};
use std::rc::Rc;

use sandkeep_types::{Result, printable};

use crate::object::{Kind, ObjectId, Objects};
use crate::refs::{lines, split_at_first};

/// The most commits that one comparison looks at.
const MAX_WALKED: usize = 5000;
const MAX_PARENTS: usize = 64;
const MAX_SUBJECT: usize = 100;
/// How many tags may stand between a ref and its commit.
const MAX_TAGS: usize = 8;

/// One that cannot be read has no subject and no parents.
#[derive(Default)]
pub(crate) struct Parsed {
    pub subject: Option<String>,
    parents: Vec<ObjectId>,
    time: u64,
}

pub(crate) struct History<'a> {
    objects: Objects<'a>,
    parsed: HashMap<ObjectId, Rc<Parsed>>,
}

/// Newest first.
pub(crate) struct Range {
    pub ids: Vec<ObjectId>,
    /// The walk was cut short, or met a commit that it could not read.
    pub is_partial: bool,
}

impl<'a> History<'a> {
    pub fn new(objects: Objects<'a>) -> Self {
        Self { objects, parsed: HashMap::new() }
    }

    /// What an annotated tag leads to; for any other object, `id` itself.
    pub fn peel(&self, mut id: ObjectId) -> Result<ObjectId> {
        for _ in 0..MAX_TAGS {
            let Some((Kind::Tag, text)) = self.objects.get(&id)? else { break };
            let first = lines(&text).next().and_then(|line| line.strip_prefix(b"object "));
            let Some(target) = first.and_then(ObjectId::parse) else { break };
            id = target;
        }
        Ok(id)
    }

    pub fn commit(&mut self, id: &ObjectId) -> Result<Rc<Parsed>> {
        if let Some(known) = self.parsed.get(id) {
            return Ok(Rc::clone(known));
        }
        let commit = Rc::new(match self.objects.get(id)? {
            Some((Kind::Commit, text)) => parse(&text),
            _ => Parsed::default(),
        });
        self.parsed.insert(id.clone(), Rc::clone(&commit));
        Ok(commit)
    }

    /// The commits that `tip` reaches and none of `others` does, as `git log tip --not others`.
    pub fn only_from(&mut self, tip: &ObjectId, others: &[ObjectId]) -> Result<Range> {
        // Whether one of the others reaches each commit that has been met.
        let (mut is_shared, mut queue) = (HashMap::new(), BinaryHeap::new());
        let mut met: Vec<_> = others.iter().map(|id| (id.clone(), true)).collect();
        met.push((tip.clone(), false));
        let (mut found, mut oldest, mut waiting) = (Vec::new(), u64::MAX, 0);
        let mut is_partial = true;
        for _ in 0..MAX_WALKED {
            for (id, shared) in met.drain(..) {
                if is_shared.get(&id).is_none_or(|was| shared && !was) {
                    is_shared.insert(id.clone(), shared);
                    waiting += usize::from(!shared);
                    queue.push((self.commit(&id)?.time, shared, id));
                }
            }
            // A shared commit that is no older than one that was found could still lead to it.
            let next = queue.pop().filter(|(time, ..)| waiting > 0 || *time >= oldest);
            let Some((time, shared, id)) = next else {
                is_partial = false;
                break;
            };
            waiting -= usize::from(!shared);
            if is_shared.get(&id) == Some(&shared) {
                met.extend(self.commit(&id)?.parents.iter().map(|id| (id.clone(), shared)));
                if !shared {
                    oldest = oldest.min(time);
                    found.push(id);
                }
            }
        }
        found.retain(|id| is_shared.get(id) == Some(&false));
        is_partial |=
            found.iter().any(|id| self.parsed.get(id).is_none_or(|c| c.subject.is_none()));
        Ok(Range { ids: found, is_partial })
    }
}

fn parse(text: &[u8]) -> Parsed {
    let (mut commit, mut lines) = (Parsed::default(), lines(text));
    for line in lines.by_ref().take_while(|line| !line.is_empty()) {
        match split_at_first(line, b' ') {
            Some((b"parent", id)) if commit.parents.len() < MAX_PARENTS => {
                commit.parents.extend(ObjectId::parse(id));
            }
            Some((b"committer", who)) => {
                let seconds = who.rsplit(|byte| *byte == b' ').nth(1);
                let seconds = seconds.and_then(|text| str::from_utf8(text).ok()?.parse().ok());
                commit.time = seconds.unwrap_or_default();
            }
            _ => {}
        }
    }
    let first = lines.map(<[u8]>::trim_ascii).find(|line| !line.is_empty());
    Parsed { subject: Some(shortened(first.unwrap_or_default(), MAX_SUBJECT)), ..commit }
}

/// `text` as it is safe to print, in about `most` characters.
pub(crate) fn shortened(text: &[u8], most: usize) -> String {
    let whole = printable(&text[..text.len().min(4 * most + 4)]);
    match whole.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &whole[..end]),
        None => whole,
    }
}
