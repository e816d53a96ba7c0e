//! A sandbox's policy.

use axum::Json;
use axum::http::StatusCode;
use sandkeep_operations::on_node;
use sandkeep_operations::policy::{self, LayerEdit};
use sandkeep_policy::{Layer, Statement};
use sandkeep_policy_formats::{allow, builtin, load};
use sandkeep_types::{ErrorKind, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::failure::{Body, Failure, Id, Outcome};
use crate::user::User;

#[derive(Serialize, JsonSchema)]
pub struct Policy {
    /// The same for the same layers.
    digest: String,
    layers: Vec<String>,
    rules: Vec<Rule>,
}

#[derive(Serialize, JsonSchema)]
struct Rule {
    /// `network`, `credentials`, `read`, `write`, `env` or `tools`.
    section: String,
    /// `allow`, `limit`, `ask`, `protect` or `deny`.
    effect: String,
    what: String,
    layer: String,
}

/// All of it is done, or none. One that cannot be done, such as for a name that no preset has, gets 409.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicyEdit {
    /// Built-in presets, such as `pypi`.
    presets: Vec<String>,
    /// Each is `HOST` or `HOST:PORT`.
    allow: Vec<String>,
    /// The texts of preset files.
    documents: Vec<String>,
    /// The names of layers.
    remove: Vec<String>,
}

impl PolicyEdit {
    fn parsed(self) -> Result<LayerEdit> {
        let presets = self.presets.iter().map(|name| builtin(name));
        let hosts = self.allow.iter().map(|host| allow(&host.parse()?));
        let documents =
            self.documents.iter().map(|text| Ok(load("document.yaml", text.as_bytes())?.layer));
        let add = presets.chain(hosts).chain(documents).collect::<Result<Vec<Layer>>>()?;
        Ok(LayerEdit {
            add,
            remove: self.remove.iter().map(|name| name.parse()).collect::<Result<_>>()?,
            dry_run: false,
        })
    }
}

fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).unwrap_or_default().as_str().unwrap_or_default().into()
}

pub async fn show(user: User, Id(id): Id, (): ()) -> Outcome<Json<Policy>> {
    let (sandbox, client) = user.sandbox(&id).await?;
    let in_force = user
        .perform(client, async |session| on_node::policy_in_force(session, sandbox).await)
        .await?;
    let rule = |Statement { section, effect, what, layer, .. }| Rule {
        section: word(section),
        effect: word(effect),
        what,
        layer: layer.to_string(),
    };
    Ok(Json(Policy {
        digest: in_force.digest.to_string(),
        layers: in_force.layers.iter().map(ToString::to_string).collect(),
        rules: in_force.summary.rules.into_iter().map(rule).collect(),
    }))
}

pub async fn edit(user: User, Id(id): Id, Body(edit): Body<PolicyEdit>) -> Outcome<Json<Policy>> {
    let (sandbox, client) = user.sandbox(&id).await?;
    let edited = user
        .perform(client, async move |session| {
            policy::edit(session.client, &sandbox, edit.parsed()?).await
        })
        .await;
    let edited = edited.map_err(|error| match error.kind {
        ErrorKind::Refused | ErrorKind::Unavailable => error.into(),
        _ => Failure { code: StatusCode::CONFLICT.as_u16(), ..error.into() },
    })?;
    edited.live_runs.into_iter().find_map(|run| run.error).map_or(Ok(()), Err)?;
    show(user, Id(id), ()).await
}
