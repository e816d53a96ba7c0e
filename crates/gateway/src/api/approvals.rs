//! The calls that a rule under `tools.ask` holds until somebody answers.

use axum::Json;
use sandkeep_protocol::guard::{self, Approvals, Settle};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::failure::{Body, Id, Outcome};
use crate::user::User;

#[derive(Serialize, JsonSchema)]
pub struct Approval {
    id: String,
    sandbox_id: String,
    tool: String,
    argument: String,
    /// The rule that asks.
    rule: String,
    /// No answer by then is a no.
    expires_at: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    /// Without it, the call is denied.
    #[serde(default)]
    allow: bool,
}

impl From<guard::Approval> for Approval {
    fn from(
        guard::Approval { id, sandbox_id, tool, argument, rule, expires_at, .. }: guard::Approval,
    ) -> Self {
        Self {
            id: id.to_string(),
            sandbox_id: sandbox_id.to_string(),
            tool,
            argument,
            rule: rule.to_string(),
            expires_at: expires_at.to_string(),
        }
    }
}

pub async fn list(user: User, (): (), (): ()) -> Outcome<Json<Vec<Approval>>> {
    Ok(Json(user.client.call(Approvals {}).await?.into_iter().map(Into::into).collect()))
}

pub async fn answer(
    user: User,
    Id(id): Id,
    Body(Answer { allow }): Body<Answer>,
) -> Outcome<Json<Approval>> {
    Ok(Json(user.client.call(Settle { id, allow }).await?.into()))
}
