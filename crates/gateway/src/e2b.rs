//! E2B's control plane: what its SDKs call to make, find and end sandboxes.

mod lifecycle;
mod listing;
mod messages;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{any, delete, get, post, put};

pub use self::messages::expiry;
use crate::Gateway;
use crate::failure::Failure;

pub fn router() -> Router<Arc<Gateway>> {
    let lacking =
        |what: &'static str| any(async move || Failure::new(StatusCode::NOT_IMPLEMENTED, what));
    let builds = lacking(
        "Sandkeep builds no templates; give an image's name or a snapshot's id as the template",
    );
    let volumes = lacking("Sandkeep has no volumes; start from a snapshot, or upload the files");
    let secrets = lacking("Sandkeep stores no secrets; pass them in `envs`");
    Router::new()
        .route("/sandboxes", post(lifecycle::create).get(listing::sandboxes))
        .route("/v2/sandboxes", post(lifecycle::create).get(listing::sandboxes))
        .route("/sandboxes/{id}", get(listing::sandbox).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork))
        .route("/sandboxes/{id}/network", put(lifecycle::set_network))
        .route("/sandboxes/{id}/snapshots", post(lifecycle::snapshot))
        .route("/snapshots", get(listing::snapshots))
        .route("/templates/{id}", delete(lifecycle::delete_snapshot))
        .route("/sandboxes/{id}/metrics", lacking("Sandkeep keeps no metrics of a sandbox"))
        .route(
            "/sandboxes/{id}/paused-retention",
            lacking("Sandkeep keeps a paused sandbox until it is killed"),
        )
        .route("/templates", builds.clone())
        .route("/templates/{id}/{*rest}", builds.clone())
        .route("/v2/templates/{*rest}", builds.clone())
        .route("/v3/templates", builds)
        .route("/volumes", volumes.clone())
        .route("/volumes/{*rest}", volumes)
        .route("/secrets", secrets.clone())
        .route("/secrets/{*rest}", secrets)
}
