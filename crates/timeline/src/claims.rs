//! Who claims which changes, where no write broker has said whose they are.
//!
//! A step then claims all that changed while it was open. The exception is an *edit*: a tool call
//! that names its files claims those and no others, and no other step claims them meanwhile.

use sandkeep_types::{RelPath, RunId, Version};
use serde::{Deserialize, Serialize};

use crate::{RecordedPiece, Span};

#[derive(Clone, Debug)]
pub struct Run {
    pub id: RunId,
    pub span: Span,
    /// A service opens no step.
    pub service: bool,
    /// It is known to have changed nothing.
    pub idle: bool,
    /// An agent's tool calls, as they began. Without any, the run is one step.
    pub calls: Vec<CallSpan>,
    /// The checkpoint before each of its prompts.
    pub turns: Vec<Version>,
    /// Its own writes, oldest first. Absent: the writer of what changed during it is unknown.
    pub pieces: Option<Vec<RecordedPiece>>,
}

#[derive(Clone, Debug)]
pub struct CallSpan {
    pub from: Version,
    /// Absent if no hook said that it ended. It then ends at the next call, or with the run.
    pub to: Option<Version>,
    /// Absent: all paths.
    pub paths: Option<Vec<RelPath>>,
}

/// Names a step: a whole run, or one of its calls by its place among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepId {
    pub run: RunId,
    pub call: Option<u32>,
}

/// Which paths are meant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    /// Absent: all.
    pub only: Option<Vec<RelPath>>,
    pub except: Vec<RelPath>,
}

/// Some of the changes between two snapshots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub span: Span,
    pub scope: Scope,
}

#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub id: StepId,
    pub span: Span,
    pub paths: Option<Vec<RelPath>>,
}

/// Every edit of a timeline, to be found by time.
pub(crate) struct Edits {
    /// By their end.
    all: Vec<Claim>,
    /// For each, the earliest start of it and of all after it.
    earliest: Vec<Version>,
}

impl Scope {
    pub fn covers(&self, path: &RelPath) -> bool {
        let within = |paths: &[RelPath]| paths.iter().any(|member| path.starts_with(member));
        self.only.as_deref().is_none_or(within) && !within(&self.except)
    }
}

impl Run {
    /// Whether some of its time belongs to no step.
    pub(crate) fn has_gaps(&self) -> bool {
        self.service || !self.calls.is_empty()
    }

    pub(crate) fn claims(&self) -> Vec<Claim> {
        let id = StepId { run: self.id, call: None };
        match self.pieces {
            Some(_) => Vec::new(),
            None if self.has_gaps() => self.call_claims().collect(),
            None => vec![Claim { id, span: self.span, paths: None }],
        }
    }

    pub(crate) fn call_claims(&self) -> impl Iterator<Item = Claim> {
        let claim = |(number, call): (u32, &CallSpan)| {
            let next = self.calls.get(number as usize + 1).map(|next| next.from);
            let span = Span { from: call.from, to: call.to.or(next).unwrap_or(self.span.to) };
            Claim {
                id: StepId { run: self.id, call: Some(number) },
                span,
                paths: call.paths.clone(),
            }
        };
        (0..).zip(&self.calls).map(claim)
    }
}

impl Claim {
    pub fn named(&self) -> &[RelPath] {
        self.paths.as_deref().unwrap_or_default()
    }
}

impl Edits {
    pub fn among(claims: &[Claim]) -> Self {
        let mut all: Vec<_> = claims.iter().filter(|c| !c.named().is_empty()).cloned().collect();
        all.sort_by_key(|edit| edit.span.to);
        let mut earliest = vec![Version::NOW; all.len() + 1];
        for (at, edit) in all.iter().enumerate().rev() {
            earliest[at] = earliest[at + 1].min(edit.span.from);
        }
        Self { all, earliest }
    }

    pub fn during(&self, span: Span) -> impl Iterator<Item = &Claim> {
        let first = self.all.partition_point(|edit| edit.span.to <= span.from);
        let later = self.all.iter().zip(&self.earliest).skip(first);
        let possible = later.take_while(move |(_, earliest)| **earliest < span.to);
        possible.map(|(edit, _)| edit).filter(move |edit| edit.span.overlap(span).is_some())
    }

    /// `span` in pieces, within each of which no edit starts or ends.
    pub fn cut(&self, span: Span) -> Vec<Span> {
        let ends = self.during(span).flat_map(|edit| [edit.span.from, edit.span.to]);
        span.cut_at(ends)
    }

    /// What is left of `span` for a step that is no edit.
    pub fn rest_of(&self, span: Span) -> Stretch {
        let except = self.during(span).flat_map(Claim::named).cloned().collect();
        Stretch { span, scope: Scope { only: None, except } }
    }
}

#[cfg(test)]
mod tests {
    use sandkeep_types::RunId;

    use super::*;

    #[test]
    fn a_long_edit_is_found_behind_a_short_one_that_began_later() {
        let span = |from, to| Span { from: Version(from), to: Version(to) };
        let edit = |span| Claim {
            id: StepId { run: RunId([0; 8]), call: None },
            span,
            paths: Some(vec![RelPath::new("a").unwrap()]),
        };
        let edits = Edits::among(&[span(5, 6), span(1, 9)].map(edit));
        let found: Vec<_> = edits.during(span(2, 3)).map(|edit| edit.span).collect();
        assert_eq!(found, [span(1, 9)]);
    }
}
