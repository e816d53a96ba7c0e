//! This node's sandboxes, runs and connections, for Prometheus.

use std::sync::Arc;

use sandkeep_bus::async_trait;
use sandkeep_protocol::runtime::{ReportEgress, StartRun, Started};
use sandkeep_rpc::Link;
use sandkeep_service::{Counter, Measured, Metric};
use sandkeep_types::Result;

use crate::Runtime;

static RUNS: Counter = Counter::new("sandkeep_runs_total", "Runs that started.");
static VERDICTS: Counter =
    Counter::new("sandkeep_egress_verdicts_total", "Verdicts of the runs' proxies.");
static DENIALS: Counter =
    Counter::new("sandkeep_egress_denials_total", "Verdicts of the runs' proxies that denied.");

/// [`Runtime::start_run`], counted.
pub async fn start_run(runtime: Arc<Runtime>, link: Link, call: StartRun) -> Result<Started> {
    runtime.start_run(link, call).await.inspect(|_| RUNS.add(1))
}

/// [`Runtime::report_egress`], counted. A report that fails is sent again, and counts then.
pub async fn report_egress(runtime: Arc<Runtime>, link: Link, call: ReportEgress) -> Result<()> {
    let verdicts = call.verdicts.len();
    let denials = call.verdicts.iter().filter(|one| one.is_denied()).count();
    runtime.report_egress(link, call).await?;
    VERDICTS.add(verdicts as u64);
    DENIALS.add(denials as u64);
    Ok(())
}

#[async_trait]
impl Measured for Runtime {
    /// The registry is the one index that needs the events of every node.
    async fn catch_up(&self, link: &Link) -> Result<()> {
        self.registry.catch_up(link).await
    }

    async fn measure(self: Arc<Self>, link: &Link) -> Vec<Metric> {
        let live_runs = self.live_runs();
        let mut all = vec![RUNS.read(), VERDICTS.read(), DENIALS.read()];
        all.push(Metric::gauge("sandkeep_live_runs", "Runs that go on.", live_runs as f64));
        if let Ok(here) = self.local_entries(link, |one| !one.destroyed).await {
            all.push(Metric::gauge(
                "sandkeep_sandboxes",
                "This node's sandboxes.",
                here.len() as f64,
            ));
        }
        all
    }
}
