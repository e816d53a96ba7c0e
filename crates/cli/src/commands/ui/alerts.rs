//! What was denied, and the calls that wait for an answer.
//!
//! New ones join the end of their list, and one that is settled keeps its place.

use futures_util::{TryStreamExt, stream};
use sandkeep_operations::policy;
use sandkeep_policy::{Destination, Layer, LayerName};
use sandkeep_policy_formats::allow;
use sandkeep_protocol::event::{Data, EgressDenied, EventData, Settlement, ToolDenied};
use sandkeep_protocol::guard::Approval;
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::runtime::Denied;
use sandkeep_protocol::subject;
use sandkeep_types::{Error, Result, Timestamp, count};

use super::Source;
use super::list::List;
use super::state::News;
use super::text::{Line, PLAIN, line};
use crate::commands::guard::particulars;
use crate::commands::policy::denials;
use crate::output::{BOLD, DIM, GREEN, RED, YELLOW};

pub const MAX_LISTED: usize = 200;

/// All the denials of one kind.
pub struct Denial {
    pub what: String,
    reason: String,
    hint: String,
    times: u64,
    /// What would let it pass.
    pub grant: Option<Grant>,
}

#[derive(Clone)]
pub struct Grant {
    pub to: Destination,
    pub layer: Layer,
}

pub struct Ask {
    pub approval: Approval,
    settlement: Option<Settlement>,
}

#[derive(Default)]
pub struct Alerts {
    pub denials: List<Denial>,
    /// Older ones have been dropped.
    pub has_more_denials: bool,
    pub asks: List<Ask>,
    layers: Vec<LayerName>,
}

pub async fn follow(source: &Source) -> Result<()> {
    let mut streams = Vec::new();
    for kind in [EgressDenied::TYPE, ToolDenied::TYPE, Revision::TYPE, "approval.*"] {
        let filter = subject::event(source.sandbox.id, kind);
        streams.push(source.context.client.link().events(&filter, 0, true).await?);
    }
    let mut events = stream::select_all(streams);
    while let Some(event) = events.try_next().await? {
        source.tell(News::Event(Box::new(event.data))).await;
    }
    Err(Error::unavailable("the event log has ended"))
}

impl Alerts {
    pub fn hear(&mut self, event: Data, now: Timestamp) {
        match event {
            Data::EgressDenied(EgressDenied(egress)) => {
                let denied = Denied { egress, count: 1 };
                let hint = denied.egress.denial.as_ref().map(|why| why.hint.clone());
                let why = (denials::reason(&denied), hint.unwrap_or_default());
                self.note(
                    denials::what(&denied),
                    why,
                    policy::destination(&denied.egress).filter(|_| denied.egress.address.is_none()),
                );
            }
            Data::ToolDenied(ToolDenied(call)) => {
                let what = format!("{} {}", call.tool, call.argument);
                self.note(what, denials::tool_reason(&call), None);
            }
            Data::PolicyChanged(revision) => {
                self.layers = revision.layers.into_iter().map(|layer| layer.name).collect();
            }
            Data::ApprovalRequested(approval) if approval.expires_at > now => {
                self.asks.push_within(MAX_LISTED, Ask { approval, settlement: None });
            }
            Data::ApprovalSettled(settled) => {
                for ask in self.asks.items.iter_mut().filter(|ask| ask.approval.id == settled.id) {
                    // The first answer counts.
                    ask.settlement.get_or_insert(settled.settlement);
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, what: String, (reason, hint): (String, String), to: Option<Destination>) {
        let is_same = |known: &Denial| known.what == what && known.reason == reason;
        let Some(at) = self.denials.items.iter().position(is_same) else {
            let grant = to.and_then(|to| Some(Grant { layer: allow(&to).ok()?, to }));
            let denial = Denial { what, reason, hint, times: 1, grant };
            self.has_more_denials |= self.denials.push_within(MAX_LISTED, denial);
            return;
        };
        self.denials.items[at].times += 1;
        // It comes into view again, unless the user is choosing among them.
        if self.denials.cursor.is_none() {
            self.denials.items[at..].rotate_left(1);
        }
    }

    pub fn waiting(&self, now: Timestamp) -> usize {
        self.asks.items.iter().filter(|ask| ask.waits(now)).count()
    }

    pub fn is_granted(&self, denial: &Denial) -> bool {
        denial.grant.as_ref().is_some_and(|grant| self.layers.contains(&grant.layer.name))
    }

    pub fn label(&self, denial: &Denial) -> Line {
        match (self.is_granted(denial), denial.times) {
            (true, _) => line(DIM, format!("allowed: {}", denial.what)),
            (false, 1) => line(RED, &denial.what),
            (false, times) => line(RED, format!("{} ×{times}", denial.what)),
        }
    }

    pub fn details(&self, denial: &Denial) -> Vec<Line> {
        let cure = match &denial.grant {
            Some(Grant { layer, .. }) if self.is_granted(denial) => line(
                GREEN,
                format!("Allowed now. `sandkeep policy remove {}` ends that.", layer.name),
            ),
            Some(Grant { to, .. }) => line(
                YELLOW,
                format!("`a` allows any traffic to {to}, until you remove that layer."),
            ),
            None => line(YELLOW, format!("No key here allows it: {}", denial.hint)),
        };
        let times = line(DIM, format!("denied {}", count(denial.times, "time")));
        vec![line(BOLD, &denial.what), times, line(PLAIN, &denial.reason), line(PLAIN, ""), cure]
    }
}

impl Ask {
    pub fn waits(&self, now: Timestamp) -> bool {
        self.settlement.is_none() && self.approval.expires_at > now
    }

    fn condition(&self, now: Timestamp) -> String {
        match self.settlement {
            None if self.waits(now) => {
                format!("{} s", self.approval.expires_at.since(now).as_secs())
            }
            Some(Settlement::Allowed) => "allowed".into(),
            Some(Settlement::Denied) => "denied".into(),
            _ => "expired".into(),
        }
    }

    pub fn label(&self, now: Timestamp) -> Line {
        let (Approval { tool, argument, .. }, condition) = (&self.approval, self.condition(now));
        line(if self.waits(now) { YELLOW } else { DIM }, format!("{condition}: {tool} {argument}"))
    }

    pub fn details(&self, now: Timestamp) -> Vec<Line> {
        let (Approval { agent, tool, argument, .. }, condition) =
            (&self.approval, self.condition(now));
        let left = if self.waits(now) { " left" } else { "" };
        let head = [
            line(BOLD, format!("{tool} {argument}")),
            line(DIM, format!("asked by {agent}; {condition}{left}")),
        ];
        head.into_iter().chain(particulars(&self.approval).map(|one| line(PLAIN, one))).collect()
    }
}
