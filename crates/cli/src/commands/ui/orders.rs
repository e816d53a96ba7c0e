//! What a key can ask of the services.

use sandkeep_operations::changes::are_the_same;
use sandkeep_operations::restore::{Confirmed, Restoration, RestorationKind};
use sandkeep_operations::rewind::RewindRequest;
use sandkeep_operations::{Session, policy};
use sandkeep_protocol::guard::Settle;
use sandkeep_protocol::runtime::{Restored, Steps};
use sandkeep_protocol::{Dir, PathSet};
use sandkeep_types::{ApprovalId, Error, ErrorKind, RelPath, Result, Version, count};

use super::Source;
use super::alerts::Grant;
use super::state::News;
use crate::commands::changes::place;
use crate::commands::policy::report_enforced;
use crate::commands::restored::remarks;
use crate::commands::rewind::{continuation, turns_of};

pub enum Order {
    Preview(Reversal),
    Confirm(Plan),
    Allow(Grant),
    Settle { id: ApprovalId, allow: bool },
    AllowAlways(ApprovalId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reversal {
    /// `unclaimed`: the step is a gap or a service's, which takes `--all`.
    Undo {
        step: Version,
        file: Option<RelPath>,
        unclaimed: bool,
    },
    UndoTurn(u32),
    Rewind(u32),
    Redo,
}

/// What a dry run has found.
#[derive(Clone)]
pub struct Plan {
    pub reversal: Reversal,
    pub trees: [Dir; 2],
    pub remarks: Vec<String>,
}

impl std::fmt::Display for Reversal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Undo { step, file: None, .. } => write!(f, "Undo {step}"),
            Self::Undo { step, file: Some(file), .. } => write!(f, "Undo {step} in {file}"),
            Self::UndoTurn(turn) => write!(f, "Undo turn {turn}"),
            Self::Rewind(turn) => write!(f, "Rewind to before turn {turn}"),
            Self::Redo => write!(f, "Redo"),
        }
    }
}

pub async fn carry_out(source: &Source, order: Order) -> News {
    let (client, sandbox) = (&source.context.client, &source.sandbox);
    let done = async {
        Ok(match order {
            Order::Preview(Reversal::Rewind(turn)) => {
                News::Planned(plan_rewind(source, turn).await?)
            }
            Order::Confirm(seen @ Plan { reversal: Reversal::Rewind(turn), .. }) => {
                rewind(source, turn, seen).await?
            }
            Order::Preview(reversal) => News::Planned(plan(source, reversal).await?),
            Order::Confirm(seen) => confirm(source, seen).await?,
            Order::Allow(Grant { to, layer }) => {
                report_enforced(&policy::add(client, sandbox, vec![layer]).await?.live_runs, true)?;
                News::Done(format!("Allowed {to}"))
            }
            Order::AllowAlways(id) => News::Done(format!(
                "Allowed {} from now on",
                sandkeep_supervisor::allow_always(client, id.to_string()).await?.argument
            )),
            Order::Settle { id, allow } => {
                let call = client.call(Settle { id: id.to_string(), allow }).await?;
                let verb = if allow { "Allowed" } else { "Denied" };
                News::Done(format!("{verb} {} {}", call.tool, call.argument))
            }
        })
    };
    done.await.unwrap_or_else(News::Failed)
}

fn restoration(source: &Source, reversal: &Reversal) -> Restoration {
    let kind = match reversal.clone() {
        Reversal::Redo => RestorationKind::Redo,
        Reversal::UndoTurn(turn) | Reversal::Rewind(turn) => RestorationKind::Undo {
            steps: Steps::Turn(Some(turn)),
            paths: PathSet::ALL,
            all: false,
        },
        Reversal::Undo { step, file, unclaimed: all } => RestorationKind::Undo {
            steps: Steps::EndingAt(step.to_string()),
            paths: PathSet(Vec::from_iter(file)),
            all,
        },
    };
    Restoration::new(source.sandbox.id, kind)
}

fn unless_empty(reversal: &Reversal, restored: Restored) -> Result<Restored> {
    let is_empty = *reversal != Reversal::Redo && restored.runs.is_empty();
    if is_empty { Err(Error::not_found("nothing of that is left to undo")) } else { Ok(restored) }
}

async fn plan(source: &Source, reversal: Reversal) -> Result<Plan> {
    let planned = restoration(source, &reversal).preview(&source.context.client).await;
    let planned = planned.and_then(|planned| unless_empty(&reversal, planned));
    let planned = planned.map_err(|error| match (error.kind, &reversal) {
        (ErrorKind::Conflict, Reversal::Undo { step, .. }) => {
            let force = source.context.suggest(format!("undo {step} --force"));
            error.hint(format!("`u` in Files undoes another file; {force} takes the old content"))
        }
        _ => error,
    });
    Ok(described(source, reversal.clone(), &planned.map_err(|error| error.context(&reversal))?))
}

fn described(source: &Source, reversal: Reversal, planned: &Restored) -> Plan {
    let places = planned.container.iter().map(|path| format!("this also changes {}", place(path)));
    let remarks = places.chain(remarks(&source.context, planned)).collect();
    Plan { reversal, trees: planned.trees, remarks }
}

async fn confirm(source: &Source, seen: Plan) -> Result<News> {
    let confirmed =
        restoration(source, &seen.reversal).confirm(&source.context.client, seen.trees).await;
    let Restored { changed, safety, .. } =
        match confirmed.map_err(|error| error.context(&seen.reversal))? {
            Confirmed::Done(done) => done,
            Confirmed::Changed(now) => {
                let now = unless_empty(&seen.reversal, now)
                    .map_err(|error| error.context(&seen.reversal))?;
                return Ok(News::Planned(described(source, seen.reversal, &now)));
            }
        };
    let files = count(changed.files + changed.git_files, "file");
    let before = safety.map(|safety| format!("; {safety} has the state from before"));
    Ok(News::Done(format!("{}: changed {files}{}", seen.reversal, before.unwrap_or_default())))
}

fn rewind_request(source: &Source, turn: u32) -> RewindRequest {
    RewindRequest {
        sandbox: source.sandbox.clone(),
        turn: Some(turn),
        fork: None,
        force: false,
        may_stop: true,
        is_confirmed: true,
    }
}

async fn plan_rewind(source: &Source, turn: u32) -> Result<Plan> {
    let planned = rewind_request(source, turn)
        .preview(Session::silent(&source.context.client, &source.sandbox))
        .await?;
    let mut plan = described(source, Reversal::Rewind(turn), &planned.restored);
    plan.remarks.push(format!("the conversation loses {}", turns_of(&planned)));
    plan.remarks.extend(
        planned.live.first().map(|_| "the agent is stopped, and starts again there".into()),
    );
    Ok(plan)
}

async fn rewind(source: &Source, turn: u32, seen: Plan) -> Result<News> {
    let (client, now) = (&source.context.client, plan_rewind(source, turn).await?);
    if now.remarks != seen.remarks || !are_the_same(client, seen.trees, now.trees).await? {
        return Ok(News::Planned(now));
    }
    let rewound =
        rewind_request(source, turn).run(Session::silent(client, &source.sandbox)).await?;
    let command = continuation(&source.context, &rewound);
    let next = if rewound.live.is_empty() { format!("; {command} goes on") } else { String::new() };
    Ok(News::Done(format!("Rewound {}{next}", turns_of(&rewound))))
}
