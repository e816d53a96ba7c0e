//! Which steps an undo means, and how much of the history it must read for them.

use sandkeep_protocol::runtime::Steps;
use sandkeep_timeline::{History, Selection, Span, UndoCandidate};
use sandkeep_types::{Result, RunId, Version};

use crate::locked_sandbox::LockedSandbox;
use crate::timeline::Timeline;

/// The newest run with changes left is first looked for among so many.
const RECENT_RUNS: usize = 32;

pub enum Chosen {
    Steps(Selection),
    /// What may be meant, best first: a turn's number, and each span to revert with it.
    Turns(Vec<(u32, Vec<(RunId, Span)>)>),
}

/// Each with the number of its turn, if turns were chosen.
type Candidates<'a> = Box<dyn Iterator<Item = (Option<u32>, UndoCandidate)> + Send + 'a>;

impl Chosen {
    /// Where the runs that are most likely meant began.
    pub fn likely_start(&self, all: &Timeline) -> Version {
        let opening = |id: &RunId| all.run(*id).map(|run| run.opening);
        let found = match self {
            Self::Steps(Selection::Newest) => all
                .runs
                .iter()
                .rev()
                .filter(|run| !run.is_idle())
                .nth(RECENT_RUNS)
                .map(|run| run.opening),
            Self::Steps(Selection::Run(id)) => opening(id),
            Self::Steps(
                Selection::Step(from)
                | Selection::Since(from)
                | Selection::Within(Span { from, .. })
                | Selection::Around(Span { from, .. }, _),
            ) => all.runs_since(*from).first().map(|run| run.opening.min(*from)),
            Self::Turns(groups) => groups
                .iter()
                .take(RECENT_RUNS)
                .flat_map(|(_, spans)| spans)
                .filter_map(|(run, _)| opening(run))
                .min(),
        };
        found.unwrap_or(Version(0))
    }

    /// What may be meant, best first.
    pub fn candidates<'a>(&'a self, history: &'a History, all: bool) -> Result<Candidates<'a>> {
        Ok(match self {
            Self::Steps(selection) => {
                Box::new(history.candidates(*selection, all)?.map(|one| (None, one)))
            }
            Self::Turns(groups) => Box::new(
                groups.iter().map(move |(turn, spans)| (Some(*turn), history.of_turns(spans, all))),
            ),
        })
    }
}

impl LockedSandbox<'_> {
    /// A number needs no snapshot, since a step outlasts its checkpoints.
    pub async fn version_named(&self, name: String) -> Result<Version> {
        match name.parse() {
            Ok(version) => Ok(version),
            Err(_) => Ok(self.find(Some(name)).await?.snapshot.version),
        }
    }

    pub async fn select(&self, steps: Steps) -> Result<Chosen> {
        let of_turns = |all: &Timeline, numbers: &[u32]| -> Result<_> {
            let spans = numbers.iter().map(|number| Ok(all.span_of(all.turns.get(*number)?)));
            Ok((numbers.first().copied().unwrap_or_default(), spans.collect::<Result<_>>()?))
        };
        Ok(Chosen::Steps(match steps {
            Steps::Turn(None) => {
                // It passes over the turns that are undone, and stops at one that wrote nothing.
                let each = |all: &Timeline| {
                    let (rewound, mut found) = (all.turns.rewound(), Vec::new());
                    for number in
                        (1..=all.turn(None)?.number).rev().filter(|it| !rewound.contains(it))
                    {
                        let (number, spans): (_, Vec<_>) = of_turns(all, &[number])?;
                        let has_written = spans.iter().any(|span| all.has_written(span));
                        found.push((number, spans));
                        if !has_written {
                            break;
                        }
                    }
                    Result::Ok(found)
                };
                return self.timeline(each).await?.map(Chosen::Turns);
            }
            Steps::Turn(Some(number)) => {
                return Ok(Chosen::Turns(vec![
                    self.timeline(|all| of_turns(all, &[number])).await??,
                ]));
            }
            Steps::Rewind(rewind) => {
                return Ok(Chosen::Turns(vec![
                    self.timeline(|all| of_turns(all, &rewind.turns)).await??,
                ]));
            }
            Steps::Newest => Selection::Newest,
            Steps::EndingAt(name) => Selection::Step(self.version_named(name).await?),
            Steps::Since(name) => Selection::Since(self.find(Some(name)).await?.snapshot.version),
            Steps::Between(from, to) => Selection::Within(Span { from, to }),
            Steps::Around([from, pause, resume, to]) => {
                Selection::Around(Span { from, to }, Span { from: pause, to: resume })
            }
            Steps::OfRun(id) => Selection::Run(self.timeline(|all| all.run_by_prefix(&id)).await??),
        }))
    }
}
