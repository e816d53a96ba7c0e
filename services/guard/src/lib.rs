//! The guard service: verdicts on agents' tool calls, and approvals.
//!
//! It gives the model an early refusal with a reason; the kernel is the boundary. Its state is all
//! in the log, so any replica can answer. It must not touch a file, and it calls no other service.

mod approvals;
mod layers;
mod metrics;
mod verdict;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_bus::Expect;
use sandkeep_config::Environment;
use sandkeep_policy::{Denial, Policy};
use sandkeep_policy_formats::{Stack, compile_stack};
use sandkeep_protocol::event::{ToolAllowed, ToolDenied};
use sandkeep_protocol::guard::{Judge, ToolUse};
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::{Service, encode};
use sandkeep_rpc::Link;
use sandkeep_service::{Router, Serving};
use sandkeep_types::{Digest, Result};

use crate::layers::Layers;
use crate::verdict::{Case, Ruling};

const MAX_POLICIES: usize = 1024;

pub async fn start(link: Link, _: Environment) -> Result<Serving> {
    let router = Router::new(Service::Guard, Arc::new(Policies::default()))
        .route(metrics::judge)
        .route(approvals::wait)
        .route(approvals::list)
        .route(approvals::settle)
        .with_short_drain();
    Ok(router.serve(link, |_| async {}).await?.measuring(Arc::new(metrics::Verdicts)))
}

#[derive(Default)]
struct Policies {
    layers: Layers,
    /// Those that were compiled lately, by all that they were made of.
    compiled: Mutex<HashMap<[Digest; 2], Arc<Policy>>>,
}

impl Policies {
    fn of(&self, stack: &Stack, revision: &Revision) -> Result<Arc<Policy>> {
        let key = [Digest::of(&encode(stack)?), revision.digest];
        if let Some(known) = self.compiled.lock().get(&key) {
            return Ok(Arc::clone(known));
        }
        let layers = [stack.layers.clone(), revision.layers.clone()].concat();
        let policy = Arc::new(compile_stack(&Stack { layers, ..stack.clone() })?);
        let mut all = self.compiled.lock();
        if all.len() >= MAX_POLICIES {
            all.clear();
        }
        all.insert(key, Arc::clone(&policy));
        Ok(policy)
    }
}

async fn judge(policies: Arc<Policies>, link: Link, request: Judge) -> Result<Option<Denial>> {
    let layers = policies.layers.of(&link, request.sandbox.id).await?;
    let policy = policies.of(&request.stack, &layers.revision)?;
    let Judge { sandbox, call, stack, confined, .. } = &request;
    let (rule, denial, approval) = match Case::new(&policy, stack, confined.as_ref())?.judge(call) {
        Ruling::Allow(rule) => (rule, None, None),
        Ruling::Deny(denial) => (denial.rule.clone(), Some(denial), None),
        Ruling::Ask(ask) => {
            let rule = ask.rule.clone();
            let (id, denial) = approvals::ask(&link, &request, ask).await?;
            (Some(rule), denial, Some(id))
        }
    };
    let verdict = ToolUse {
        run: confined.as_ref().map(|confined| confined.run),
        agent: call.agent.clone(),
        tool: call.tool.clone(),
        argument: call.argument.clone(),
        rule,
        denial: denial.clone(),
        approval,
    };
    let recorded = match denial {
        None => link.append(sandbox, &ToolAllowed(verdict), Expect::Any).await?,
        Some(_) => link.append(sandbox, &ToolDenied(verdict), Expect::Any).await?,
    };
    layers.recorded_as(recorded.seq).map(|()| denial)
}
