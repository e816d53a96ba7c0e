//! The snapshot service: one node's object store, watchers, manifests and write-back.
//!
//! It must not know steps or what a layer says, and it calls no other service. Runtime decides when
//! to capture and what to restore.

mod backup;
mod budget;
mod capture;
mod compare;
mod copies;
mod homes;
mod ignore;
mod journals;
mod linked;
mod logs;
mod manifests;
mod metrics;
mod old_events;
mod parcel;
mod protect;
mod repositories;
mod review;
mod rewrite;
mod trackers;
mod transfer;
mod upkeep;

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use sandkeep_config::Environment;
use sandkeep_protocol::{Doing, Progress, Service};
use sandkeep_rpc::Link;
use sandkeep_service::{Index, Router, Serving, blocking, make_private_dir, open_database};
use sandkeep_store::Store;
use sandkeep_tree::{Draft, write_dir};
use sandkeep_types::Result;
use sandkeep_worktree::Totals;

use crate::manifests::Catalog;
use crate::trackers::Trackers;

struct Snapshots {
    environment: Environment,
    /// What `~` means in an exclusion.
    home: Option<PathBuf>,
    /// Written only by garbage collection.
    store: RwLock<Store>,
    log_marker: PathBuf,
    trackers: Trackers,
    catalogs: Index<Catalog>,
    gitlinks: protect::Gitlinks,
    holds: backup::Holds,
    /// Held while parcels are pushed or collected.
    pushed: tokio::sync::Mutex<transfer::Contents>,
}

pub async fn start(link: Link, environment: Environment) -> Result<Serving> {
    let state = environment.state_dir.clone();
    make_private_dir(&state.join("scans"))?;
    let (store_dir, index_dir) = (state.join("store"), state.join("index/snapshot"));
    let (store, database) = tokio::try_join!(
        blocking(move || Store::open(&store_dir)),
        blocking(move || open_database(&index_dir)),
    )?;
    let snapshots = Arc::new(Snapshots {
        store: RwLock::new(store),
        log_marker: logs::note(&environment, &link).await?,
        trackers: Trackers::new(state.join("scans")),
        catalogs: Index::open(&database, &link).await?,
        gitlinks: protect::Gitlinks::default(),
        holds: backup::Holds::default(),
        pushed: tokio::sync::Mutex::default(),
        environment,
        home: std::env::home_dir().and_then(|home| home.canonicalize().ok()),
    });
    let router = Router::new(Service::Snapshot, Arc::clone(&snapshots))
        .route(Snapshots::scan)
        .route(Snapshots::record)
        .route(Snapshots::list)
        .route(Snapshots::find)
        .route(Snapshots::trees)
        .route(Snapshots::containers)
        .route(Snapshots::unneeded)
        .route(Snapshots::forget)
        .route(Snapshots::collect)
        .route(Snapshots::verify)
        .route(Snapshots::dispatch)
        .route(Snapshots::receive)
        .route(Snapshots::push)
        .route(Snapshots::expire_events)
        .route(Snapshots::catch_up)
        .route(Snapshots::find_surplus)
        .route_blocking(Snapshots::measure)
        .route_blocking(Snapshots::scrub)
        .route_blocking(Snapshots::check_files)
        .route_blocking(Snapshots::refuse_in_use)
        .route_blocking(Snapshots::spare_checkouts)
        .route_blocking(Snapshots::make_roots)
        .route_blocking(Snapshots::differ_in_content)
        .route_blocking(Snapshots::uncovered)
        .route_blocking(Snapshots::detach)
        .route_blocking(Snapshots::attach)
        .route_blocking(Snapshots::restore_checkout)
        .route_blocking(Snapshots::missing)
        .route_blocking(Snapshots::keep_objects)
        .route_blocking(Snapshots::read_objects)
        .route_blocking(Snapshots::write_objects)
        .route_blocking(Snapshots::import)
        .route_blocking(Snapshots::import_directory)
        .route_blocking(Snapshots::fold)
        .route_blocking(Snapshots::combine)
        .route_blocking(Snapshots::import_held)
        .route_blocking(Snapshots::diff)
        .route_blocking(Snapshots::count)
        .route_blocking(Snapshots::diff_folded)
        .route_blocking(Snapshots::review)
        .route_blocking(Snapshots::compare_repositories)
        .route_blocking(Snapshots::read)
        .route_blocking(Snapshots::inspect)
        .route_blocking(Snapshots::plan)
        .route_blocking(Snapshots::check)
        .route_blocking(Snapshots::write)
        .route_blocking(Snapshots::guards)
        .route_blocking(Snapshots::sweep)
        .route_blocking(Snapshots::rename_aside)
        .route_blocking(Snapshots::vet)
        .resting(|snapshots| {
            snapshots.store.read().rest();
            sandkeep_confine::release_memory();
        });
    let measured = Arc::clone(&snapshots);
    router
        .serve(link.clone(), |stopping| async move {
            let _ = stopping.await;
            snapshots.trackers.save();
            let _ = snapshots.catalogs.catch_up(&link).await;
            let _ = database.flush();
        })
        .await
        .map(|serving| serving.measuring(measured))
}

fn report(link: &Link, doing: Doing) -> impl Fn(Totals) + Sync {
    move |done| link.report(Progress { doing, items: done.entries, bytes: done.bytes })
}

/// The store with the empty tree, and room for more.
fn draft(store: &Store) -> Result<Draft<'_>> {
    let draft = Draft::over(store);
    write_dir(&draft, 0, &[])?;
    Ok(draft)
}
