//! The verdicts of this replica, for Prometheus.

use std::sync::Arc;

use sandkeep_bus::async_trait;
use sandkeep_policy::Denial;
use sandkeep_protocol::guard::Judge;
use sandkeep_rpc::Link;
use sandkeep_service::{Counter, Measured, Metric};
use sandkeep_types::Result;

use crate::Policies;

static CALLS: Counter = Counter::new("sandkeep_tool_calls_total", "Tool calls that got a verdict.");
static DENIALS: Counter =
    Counter::new("sandkeep_tool_denials_total", "Tool calls that were denied.");

/// [`crate::judge`], counted.
pub async fn judge(policies: Arc<Policies>, link: Link, call: Judge) -> Result<Option<Denial>> {
    let denial = crate::judge(policies, link, call).await?;
    CALLS.add(1);
    DENIALS.add(denial.is_some().into());
    Ok(denial)
}

pub struct Verdicts;

#[async_trait]
impl Measured for Verdicts {
    async fn measure(self: Arc<Self>, _: &Link) -> Vec<Metric> {
        vec![CALLS.read(), DENIALS.read()]
    }
}
