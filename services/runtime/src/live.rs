//! Between runtime and the supervisors of live runs: policy goes out, and verdicts come in.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sandkeep_bus::Expect;
use sandkeep_protocol::event::{Egress, EgressAllowed, EgressDenied};
use sandkeep_protocol::runtime::{
    Enforce, Enforced, PublishPort, ReportEgress, ReportKeyUse, RunSummary,
};
use sandkeep_protocol::supervisor::{self, Reload};
use sandkeep_rpc::Link;
use sandkeep_types::{Error, Result, SandboxId};
use tokio::task::unconstrained;

use crate::Runtime;
use crate::timeline::{OpenRun, Timeline};

/// A supervisor that takes longer is suspended. It follows the policy's events as well, and so
/// catches up when it goes on.
const RELOAD_DEADLINE: Duration = Duration::from_secs(5);
/// One that is reconnecting, as after a restart of the daemon, serves nothing for a moment.
const RELOAD_AGAIN: Duration = Duration::from_millis(20);

impl Runtime {
    /// Oldest first. It takes no lock.
    async fn live(&self, link: &Link, sandbox: SandboxId) -> Result<Vec<RunSummary>> {
        let open = self.timelines.read(link, sandbox, |all: &Timeline| all.open.clone()).await?;
        let live = open.into_iter().filter(OpenRun::is_alive).map(|OpenRun { started, .. }| {
            RunSummary { run: started.run, command: started.command, service: started.service }
        });
        Ok(live.collect())
    }

    pub async fn publish_port(
        self: Arc<Self>,
        link: Link,
        call: PublishPort,
    ) -> Result<SocketAddr> {
        let supervisor = link.on(&supervisor::address(call.run)?).patient(RELOAD_DEADLINE);
        supervisor.call(supervisor::OpenPort { port: call.port }).await
    }

    pub async fn enforce(self: Arc<Self>, link: Link, call: Enforce) -> Result<Vec<Enforced>> {
        self.push_policy(&link, call.sandbox).await
    }

    pub async fn push_policy(&self, link: &Link, sandbox: SandboxId) -> Result<Vec<Enforced>> {
        let push = async |run: RunSummary| {
            let reload = async {
                loop {
                    match link.on(&supervisor::address(run.run)?).call(Reload {}).await {
                        Err(error) if error.kind == sandkeep_types::ErrorKind::Unavailable => {
                            if self.live(link, sandbox).await?.iter().all(|one| one.run != run.run)
                            {
                                return Ok(());
                            }
                            tokio::time::sleep(RELOAD_AGAIN).await;
                        }
                        reloaded => return reloaded,
                    }
                }
            };
            let error = tokio::time::timeout(RELOAD_DEADLINE, reload).await.unwrap_or_else(|_| {
                Err(Error::unavailable(
                    "it does not answer; if it is suspended, it takes the change as it goes on",
                ))
            });
            Enforced { run, error: error.err() }
        };
        Ok(join_all(self.live(link, sandbox).await?.into_iter().map(push)).await)
    }

    pub async fn report_egress(self: Arc<Self>, link: Link, call: ReportEgress) -> Result<()> {
        let about = self.entry(&link, call.sandbox).await?.sandbox.about();
        let append = |egress: Egress| async {
            match egress.is_denied() {
                true => {
                    self.timelines.append(&link, &about, &EgressDenied(egress), Expect::Any).await
                }
                false => link.append(&about, &EgressAllowed(egress), Expect::Any).await.map(drop),
            }
        };
        // All at once, to share a sync. They keep their order as long as none is made to yield.
        let appended = unconstrained(join_all(call.verdicts.into_iter().map(append))).await;
        appended.into_iter().collect()
    }

    pub async fn report_key_use(self: Arc<Self>, link: Link, call: ReportKeyUse) -> Result<()> {
        let about = self.entry(&link, call.sandbox).await?.sandbox.about();
        link.append(&about, &call.used, Expect::Any).await.map(drop)
    }
}
