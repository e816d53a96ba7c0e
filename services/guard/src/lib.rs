//! The guard service: verdicts on agents' tool calls, and approvals.
//!
//! It gives the model an early refusal with a reason; the kernel is the boundary. Its state is all
//! in the log, so any replica can answer. It must not touch a file, and it calls no other service.

mod approvals;
mod verdict;

use std::sync::Arc;

use sandkeep_bus::Expect;
use sandkeep_config::Environment;
use sandkeep_policy::Denial;
use sandkeep_policy_formats::compile_stack;
use sandkeep_protocol::Service;
use sandkeep_protocol::event::{ToolAllowed, ToolDenied};
use sandkeep_protocol::guard::{Judge, ToolUse};
use sandkeep_rpc::Link;
use sandkeep_service::{Router, Serving};
use sandkeep_types::Result;

use crate::verdict::{Case, Ruling};

pub async fn start(link: Link, _: Environment) -> Result<Serving> {
    let router = Router::new(Service::Guard, Arc::new(()))
        .route(judge)
        .route(approvals::list)
        .route(approvals::settle)
        .without_drain();
    router.serve(link, |_| async {}).await
}

async fn judge(_: Arc<()>, link: Link, mut request: Judge) -> Result<Option<Denial>> {
    request.stack.layers.extend(link.policy_of(request.sandbox.id).await?.0.layers);
    let policy = compile_stack(&request.stack)?;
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
        agent: call.agent,
        tool: call.tool.clone(),
        argument: call.argument.clone(),
        rule,
        denial: denial.clone(),
        approval,
    };
    match denial {
        None => link.append(sandbox, &ToolAllowed(verdict), Expect::Any).await?,
        Some(_) => link.append(sandbox, &ToolDenied(verdict), Expect::Any).await?,
    };
    Ok(denial)
}
