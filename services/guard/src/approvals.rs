//! Calls that wait for a person. Of several answers, the first in the log counts.

use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkeep_bus::Expect;
use sandkeep_policy::Denial;
use sandkeep_protocol::event::{About, ApprovalSettled, Data, EventData, Settlement};
use sandkeep_protocol::guard::{Approval, Approvals, AwaitApproval, Judge, Settle};
use sandkeep_protocol::subject;
use sandkeep_rpc::Link;
use sandkeep_types::{ApprovalId, Error, Result, Timestamp, printable};

use crate::Policies;
use crate::verdict::Ask;

const MAX_LISTED: usize = 200;

/// Waits for the answer. An ask that nobody answers is a denial.
pub async fn ask(link: &Link, request: &Judge, ask: Ask) -> Result<(ApprovalId, Option<Denial>)> {
    let Judge { sandbox, call, confined, patience, .. } = request;
    let approval = Approval {
        id: ApprovalId::random()?,
        sandbox_id: sandbox.id,
        sandbox: sandbox.name.clone(),
        run: confined.as_ref().map(|confined| confined.run),
        agent: call.agent.clone(),
        tool: call.tool.clone(),
        argument: call.argument.clone(),
        commands: ask.commands,
        rule: ask.rule,
        reason: ask.reason,
        expires_at: Timestamp::now().after(*patience),
        destinations: Vec::new(),
    };
    let settlement = put_and_wait(link, &approval).await?;
    let rule = &approval.rule;
    let (reason, hint) = match settlement {
        Settlement::Allowed => return Ok((approval.id, None)),
        Settlement::Denied => (
            format!("the user refused this call, which {rule} asks about"),
            "ask the user, and do not try it in another way",
        ),
        Settlement::Expired => (
            format!(
                "{rule} asks for the user's approval, and nobody answered in {} s",
                patience.as_secs()
            ),
            "the user can answer with `sandkeep approvals` while the call waits",
        ),
    };
    Ok((
        approval.id,
        Some(Denial { rule: Some(approval.rule), reason, hint: hint.into(), grantable: false }),
    ))
}

async fn put_and_wait(link: &Link, approval: &Approval) -> Result<Settlement> {
    let about = About { id: approval.sandbox_id, name: approval.sandbox.clone() };
    let asked = link.append(&about, approval, Expect::Any).await?.seq;
    let patience = approval.expires_at.since(Timestamp::now());
    match tokio::time::timeout(patience, first_answer(link, approval, asked)).await {
        Ok(answered) => answered,
        Err(_) => answer(link, approval, asked, Settlement::Expired).await,
    }
}

pub async fn wait(_: Arc<Policies>, link: Link, call: AwaitApproval) -> Result<Settlement> {
    put_and_wait(&link, &call.approval).await
}

async fn first_answer(link: &Link, approval: &Approval, asked: u64) -> Result<Settlement> {
    let answers = subject::event(approval.sandbox_id, ApprovalSettled::TYPE);
    let mut answers = link.events(&answers, asked, true).await?;
    while let Some(event) = answers.try_next().await? {
        if let Data::ApprovalSettled(settled) = event.data
            && settled.id == approval.id
        {
            return Ok(settled.settlement);
        }
    }
    Err(Error::unavailable("the log ended before an approval was settled"))
}

/// Returns the answer that counts, which may be another's.
async fn answer(
    link: &Link,
    approval: &Approval,
    asked: u64,
    settlement: Settlement,
) -> Result<Settlement> {
    let about = About { id: approval.sandbox_id, name: approval.sandbox.clone() };
    link.append(&about, &ApprovalSettled { id: approval.id, settlement }, Expect::Any).await?;
    first_answer(link, approval, asked).await
}

/// Each with the sequence of its event.
async fn waiting(link: &Link) -> Result<Vec<(u64, Approval)>> {
    let (mut events, now) =
        (link.events(subject::ALL_APPROVAL_EVENTS, 0, false).await?, Timestamp::now());
    let mut waiting = Vec::new();
    while let Some(event) = events.try_next().await? {
        match event.data {
            Data::ApprovalRequested(one)
                if one.expires_at > now && link.may_see(event.header.caller.as_ref()) =>
            {
                waiting.push((event.seq, one))
            }
            Data::ApprovalSettled(settled) => waiting.retain(|(_, one)| one.id != settled.id),
            _ => {}
        }
    }
    Ok(waiting)
}

pub async fn list(_: Arc<Policies>, link: Link, _: Approvals) -> Result<Vec<Approval>> {
    Ok(waiting(&link).await?.into_iter().map(|(_, approval)| approval).take(MAX_LISTED).collect())
}

pub async fn settle(_: Arc<Policies>, link: Link, call: Settle) -> Result<Approval> {
    let mut found = waiting(&link).await?;
    found.retain(|(_, approval)| approval.id.starts_with(&call.id));
    let id = printable(&call.id);
    let [(asked, approval)] = <[_; 1]>::try_from(found).map_err(|found| match found.len() {
        0 => Error::not_found(format!("no call waits for approval {id}; it may have expired"))
            .hint("`sandkeep approvals list` shows those that wait"),
        _ => {
            Error::refused(format!("several approvals start with {id}")).hint("give more of the id")
        }
    })?;
    let ours = if call.allow { Settlement::Allowed } else { Settlement::Denied };
    if answer(&link, &approval, asked, ours).await? != ours {
        return Err(Error::conflict(format!("approval {id} was settled otherwise a moment ago")));
    }
    Ok(approval)
}
