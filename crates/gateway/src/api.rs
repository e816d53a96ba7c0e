//! Sandkeep's own routes, for what E2B's protocol lacks, and the OpenAPI document that describes them.

mod approvals;
mod events;
mod policy;
mod routes;
mod steps;

use std::sync::Arc;

use axum::Router;
use axum::http::Method;
use serde_json::Value;

pub use self::events::Visibility;
use self::routes::Routes;
use crate::Gateway;

fn routes() -> Routes {
    Routes::new()
        .add(
            Method::GET,
            "/sandboxes/{id}/log",
            "log",
            "List the steps, oldest first: each command and each change of a file",
            steps::log,
        )
        .add(
            Method::GET,
            "/sandboxes/{id}/diff",
            "diff",
            "Show what a step changed, or all that has changed since a snapshot",
            steps::diff,
        )
        .add(
            Method::POST,
            "/sandboxes/{id}/undo",
            "undo",
            "Revert a step, or all since a snapshot",
            steps::undo,
        )
        .add(
            Method::POST,
            "/sandboxes/{id}/redo",
            "redo",
            "Bring back what the last undo reverted",
            steps::redo,
        )
        .add(
            Method::GET,
            "/sandboxes/{id}/policy",
            "policy",
            "Show the rules in force",
            policy::show,
        )
        .add(
            Method::PATCH,
            "/sandboxes/{id}/policy",
            "editPolicy",
            "Add and remove layers. Running commands go by the new network and tool rules at once",
            policy::edit,
        )
        .add(
            Method::GET,
            "/approvals",
            "approvals",
            "List the calls that wait for an answer",
            approvals::list,
        )
        .add(
            Method::POST,
            "/approvals/{id}",
            "answer",
            "Allow or deny a call that waits",
            approvals::answer,
        )
        .add(
            Method::GET,
            "/events",
            "events",
            "Stream the events of your sandboxes, also of those that have ended",
            events::stream,
        )
}

pub fn router() -> Router<Arc<Gateway>> {
    routes().router
}

pub fn openapi() -> Value {
    routes().document()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_document_in_the_docs_is_current() {
        let (path, wanted) = (
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json"),
            format!("{:#}\n", super::openapi()),
        );
        if std::env::var_os("UPDATE").is_some() {
            std::fs::write(path, &wanted).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == wanted,
            "docs/openapi.json is stale: run with UPDATE=1"
        );
    }
}
