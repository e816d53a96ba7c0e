//! While the command runs: changes of policy come in, and the proxy's verdicts go out.

use std::collections::{BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::TryStreamExt;
use sandkeep_client::Client;
use sandkeep_console::Console;
use sandkeep_egress::{self as egress, Decision, Proxy};
use sandkeep_journal::Directory;
use sandkeep_policy::Verdict;
use sandkeep_protocol::event::Egress;
use sandkeep_protocol::runs::PublishedPort;
use sandkeep_protocol::runtime::{ReportEgress, Sandbox};
use sandkeep_protocol::supervisor::{GetPorts, OpenPort, Reload, address};
use sandkeep_protocol::{Service, subject};
use sandkeep_rpc::Link;
use sandkeep_service::Router;
use sandkeep_types::{ApprovalId, Result, RunId, SandboxId};
use tokio::sync::Mutex;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use crate::Sources;
use crate::access_map::AccessMap;
use crate::calls::{Lingering, OpenCall};
use crate::reminders::Reminders;

/// Many runs are over before this, and so never pay for subscribing. Runtime asks again meanwhile.
const SUBSCRIBE_AFTER: Duration = Duration::from_millis(20);
const TRY_AGAIN: Duration = Duration::from_millis(100);
const GATHER: Duration = Duration::from_millis(20);
const VERDICTS_PER_REPORT: usize = 128;

pub struct Live {
    pub client: Client,
    pub sandbox: Sandbox,
    pub run: RunId,
    pub sources: Mutex<Sources>,
    pub proxy: Proxy,
    pub access_map: AccessMap,
    pub reminders: Reminders,
    pub had_tool_denied: AtomicBool,
    /// Where the run's write broker answers, if it has one.
    pub broker: Option<Directory>,
    pub console: Option<Arc<Console>>,
    pub has_heard_hook: AtomicBool,
    /// Only if one of the user's hooks runs after each call.
    pub lingering: Option<Mutex<Lingering>>,
    pub open_calls: Mutex<Vec<OpenCall>>,
    /// The keys of calls that another hook has rewritten or stopped.
    pub withdrawn: Mutex<HashSet<String>>,
    pub open_question: Mutex<Option<ApprovalId>>,
    /// To be said when it has ended.
    pub closing_notes: Mutex<BTreeSet<String>>,
}

impl Live {
    /// Goes on until it is dropped. While the bus is away, the last policy holds.
    pub async fn attend(self: Arc<Self>) {
        tokio::time::sleep(SUBSCRIBE_AFTER).await;
        loop {
            let _ = self.serve_and_follow().await;
            tokio::time::sleep(TRY_AGAIN).await;
        }
    }

    async fn serve_and_follow(self: &Arc<Self>) -> Result<()> {
        let link = self.client.link();
        let router = Router::new(Service::Supervisor, Arc::clone(self))
            .route(|live, _: Link, _: Reload| async move { live.reload().await })
            .route(Self::publish)
            .route(Self::ports)
            .route(Self::describe_console)
            .route(Self::await_output)
            .route(Self::keys)
            .route(Self::set_size);
        let _serving = router.serve(link.on(&address(self.run)?), |_| async {}).await?;
        let changes = subject::event(self.sandbox.id, "policy.*");
        // The newest may have come since the run started.
        let (newest, _) = link.last(changes.clone()).await?;
        let mut changes = link.events(&changes, newest.map_or(0, |event| event.seq), true).await?;
        while changes.try_next().await?.is_some() {
            self.reload().await?;
        }
        Ok(())
    }

    pub async fn reload(&self) -> Result<()> {
        let mut sources = self.sources.lock().await;
        let mut fresh = sources.clone();
        fresh.refresh(&self.client, self.sandbox.id).await?;
        if fresh.stack() != sources.stack() {
            let policy = Arc::new(fresh.compile()?);
            *sources = fresh;
            self.proxy.set_policy(policy).await;
        }
        Ok(())
    }

    async fn ports(self: Arc<Self>, _: Link, _: GetPorts) -> Result<Vec<PublishedPort>> {
        Ok(self
            .proxy
            .published()
            .into_iter()
            .map(|(port, address)| PublishedPort { port, address })
            .collect())
    }

    async fn publish(self: Arc<Self>, _: Link, call: OpenPort) -> Result<SocketAddr> {
        self.proxy.publish(egress::Publish { host_port: None, port: call.port })
    }
}

/// Ends when the queue is closed and empty. A verdict whose report was cut short may be sent twice.
pub async fn report(client: Client, sandbox: SandboxId, run: RunId, mut queue: Receiver<Decision>) {
    let mut decisions = Vec::new();
    while queue.recv_many(&mut decisions, VERDICTS_PER_REPORT).await > 0 {
        gather(&mut queue, &mut decisions).await;
        let verdicts = decisions.drain(..).map(|decision| on_record(run, decision)).collect();
        let report = ReportEgress { sandbox, verdicts };
        while client.call(report.clone()).await.is_err() {
            tokio::time::sleep(TRY_AGAIN).await;
        }
    }
}

/// Waits a moment for more, so that a stream of requests does not cost a sync each. A denial does
/// not wait, since it belongs to the step that is open.
async fn gather(queue: &mut Receiver<Decision>, decisions: &mut Vec<Decision>) {
    let deadline = Instant::now() + GATHER;
    while decisions.len() < VERDICTS_PER_REPORT
        && !decisions.iter().any(|one| matches!(one.verdict, Verdict::Deny(_)))
        && let Ok(Some(decision)) = timeout_at(deadline, queue.recv()).await
    {
        decisions.push(decision);
    }
}

fn on_record(run: RunId, decision: Decision) -> Egress {
    let Decision { host, port, address, request, program, verdict, .. } = decision;
    let (method, path) =
        request.map(|(method, path)| (method.as_str().into(), path.as_str().into())).unzip();
    let address = address.map(|ip| ip.to_string());
    let audited = matches!(verdict, Verdict::Audit(_));
    let (rule, denial) = match verdict {
        Verdict::Allow(rule) => (Some(rule), None),
        Verdict::Audit(denial) | Verdict::Deny(denial) => (denial.rule.clone(), Some(denial)),
    };
    Egress {
        run,
        host: host.to_string(),
        port,
        address,
        method,
        path,
        program,
        rule,
        denial,
        audited,
    }
}
