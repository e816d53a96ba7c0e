//! The runtime service: one node's sandboxes and their runs.
//!
//! It decides when to capture and what to restore, one operation at a time for each workspace, and
//! has the policy and snapshot services do it. It must not know how either keeps its data.

mod accept;
mod apply;
mod backend;
mod backup;
mod budget;
mod calls;
mod closing;
mod container;
mod destroy;
mod disk;
mod expiry;
mod forks;
mod journals;
mod leftovers;
mod lifecycle;
mod live;
mod locked_sandbox;
mod locks;
mod metrics;
mod moves;
mod node;
mod owners;
mod pieces;
mod plans;
mod registry;
mod reports;
mod restore;
mod room;
mod run_control;
mod runs;
mod secrets;
mod selection;
mod snapshots;
mod standing;
mod streams;
mod timeline;
mod transfer;
mod turn_records;
mod turns;
mod undo;
mod upkeep;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use sandkeep_config::Environment;
use sandkeep_confine::ProcessId;
use sandkeep_container::Repository;
use sandkeep_protocol::plan::PlanId;
use sandkeep_protocol::{Service, encode};
use sandkeep_rpc::Link;
use sandkeep_service::{Index, Router, Serving, blocking, make_private_dir, open_database};
use sandkeep_types::{Digest, HostPath, IoContext, RelPath, Result, RunId, SandboxId, Timestamp};

use crate::leftovers::Leftovers;
use crate::locks::Locks;
use crate::plans::Plans;
use crate::registry::{Registry, identity_of};
use crate::room::Reservations;
use crate::timeline::Timeline;

type Processes = [ProcessId; 2];

struct Runtime {
    environment: Environment,
    streams: streams::Streams,
    /// With no link in it.
    state_dir: HostPath,
    /// On the embedded bus every sandbox is this node's, even after the host has been renamed.
    is_only_node: bool,
    repository: Repository,
    registry: Index<Registry>,
    timelines: Index<Timeline>,
    plans: Index<Plans>,
    planning: tokio::sync::Mutex<()>,
    /// The plans that a stop of this service cut short. They can only be rolled back.
    interrupted: Mutex<Vec<PlanId>>,
    locks: Locks,
    /// A scan has failed, and may have left objects that nothing needs.
    has_garbage: AtomicBool,
    /// What each policy protects, by its digest.
    protected: Mutex<HashMap<Digest, Vec<RelPath>>>,
    creating: tokio::sync::Mutex<()>,
    /// Keeps a change of a sandbox's settings and its move apart. No other lock is taken under it.
    configuring: tokio::sync::Mutex<()>,
    standing: standing::Standing,
    reservations: tokio::sync::Mutex<Reservations>,
    leftovers: Leftovers,
    /// What this node's secret is derived from, once it has been read.
    node_key: tokio::sync::OnceCell<Digest>,
    /// When each sandbox that may have a container last had a run.
    idle_since: Mutex<HashMap<SandboxId, Timestamp>>,
    /// The sandboxes that are being ended.
    ending: Mutex<HashSet<SandboxId>>,
    /// Since when there have been objects to collect, for which nobody waits.
    garbage_since: Mutex<Option<std::time::Instant>>,
    /// They may have images of sandboxes that are gone.
    former_engines: Mutex<BTreeSet<String>>,
    /// The open runs that were asked to stop.
    stopping: Mutex<HashSet<RunId>>,
    /// The supervisor and pid 1 of each run that is to be closed if both die, until they have.
    watched: Mutex<HashMap<(SandboxId, RunId), Option<Processes>>>,
}

pub async fn start(link: Link, environment: Environment) -> Result<Serving> {
    let state = &environment.state_dir;
    make_private_dir(state)?;
    let state_dir = HostPath::new(state.canonicalize().cannot(|| format!("resolve {state}"))?)?;
    let index_dir = state_dir.join("index/runtime");
    let database = blocking(move || open_database(&index_dir)).await?;
    // A copy of the state directory, or one at this path on another machine, has its own images.
    let owner = Digest::of(&encode(&(&state_dir, identity_of(&state_dir)))?);
    let runtime = Arc::new(Runtime {
        environment: environment.clone(),
        streams: streams::Streams::default(),
        repository: Repository::of(owner),
        reservations: Reservations::read(&state_dir)?.into(),
        leftovers: Leftovers::read(&state_dir),
        state_dir,
        is_only_node: environment.nats_url.is_none(),
        registry: Index::open(&database, &link).await?,
        timelines: Index::open(&database, &link).await?,
        plans: Index::open(&database, &link).await?,
        planning: tokio::sync::Mutex::default(),
        interrupted: Mutex::default(),
        locks: Locks::default(),
        has_garbage: AtomicBool::new(false),
        protected: Mutex::default(),
        creating: tokio::sync::Mutex::default(),
        watched: Mutex::default(),
        stopping: Mutex::default(),
        ending: Mutex::default(),
        configuring: tokio::sync::Mutex::default(),
        standing: standing::Standing::default(),
        node_key: tokio::sync::OnceCell::new(),
        idle_since: Mutex::default(),
        garbage_since: Mutex::default(),
        former_engines: Mutex::default(),
    });
    runtime.note_interrupted_plans(&link).await?;
    runtime.state(&link).await?;
    runtime.announce(&link).await?;
    let router = Router::new(Service::Runtime, Arc::clone(&runtime))
        .route(Runtime::health)
        .route(Runtime::set_node_state)
        .route(Runtime::forget_node)
        .route(Runtime::ask_for_room)
        .route(Runtime::make_workspace_dir)
        .route(Runtime::renew_workspace_dir)
        .route(Runtime::move_sandbox)
        .route(Runtime::take_in)
        .route(Runtime::export_secrets)
        .route(Runtime::ask_about)
        .route(Runtime::recover_sandbox)
        .route(Runtime::open_stream)
        .route(Runtime::write_stream)
        .route(Runtime::read_stream)
        .route(Runtime::notify_stream)
        .route(Runtime::push_snapshot)
        .route(Runtime::export_image)
        .route(Runtime::export_sandbox)
        .route(Runtime::fill_directory)
        .route(Runtime::load_backed_up_image)
        .route(Runtime::reinstate)
        .route(Runtime::named)
        .route(Runtime::locate)
        .route(Runtime::list)
        .route(Runtime::create)
        .route(Runtime::destroy)
        .route(Runtime::prolong)
        .route(Runtime::end_sandbox)
        .route(Runtime::sandbox_key)
        .route(Runtime::measure_disk)
        .route(Runtime::kin)
        .route(Runtime::private_dir)
        .route(Runtime::rebuild)
        .route(Runtime::describe)
        .route(Runtime::renew_guards)
        .route(metrics::start_run)
        .route(Runtime::finish_run)
        .route(Runtime::begin_call)
        .route(Runtime::end_call)
        .route(Runtime::begin_turn)
        .route(Runtime::find_put_back)
        .route(Runtime::list_turns)
        .route(Runtime::find_rewind)
        .route(Runtime::first_prompt)
        .route(Runtime::choose_conversation)
        .route(Runtime::find_conversation)
        .route(Runtime::check_copies)
        .route(metrics::report_egress)
        .route(Runtime::report_key_use)
        .route(Runtime::find_runs)
        .route(Runtime::list_ports)
        .route(Runtime::await_run)
        .route(Runtime::stop_run)
        .route(Runtime::read_output)
        .route(Runtime::attach_run)
        .route(Runtime::send_keys)
        .route(Runtime::resize)
        .route(Runtime::enforce)
        .route(Runtime::publish_port)
        .route(Runtime::take_snapshot)
        .route(Runtime::take_checkpoint)
        .route(Runtime::delete_snapshot)
        .route(Runtime::restore)
        .route(Runtime::prune)
        .route(Runtime::heal)
        .route(Runtime::log)
        .route(Runtime::compare)
        .route(Runtime::status)
        .route(Runtime::undo)
        .route(Runtime::redo)
        .route(Runtime::accept)
        .route(Runtime::fork)
        .route(Runtime::take_fork_point)
        .route(Runtime::compare_fork)
        .route(Runtime::apply)
        .route(Runtime::merge_fork)
        .route(Runtime::begin_plan)
        .route(Runtime::find_plan)
        .route(Runtime::begin_step)
        .route(Runtime::end_step)
        .route(Runtime::end_phase)
        .route(Runtime::resume_plan)
        .route(Runtime::begin_apply)
        .route(Runtime::roll_back_plan);
    let unasked = router.until_stopping(link.clone());
    let measured = Arc::clone(&runtime);
    router
        .serve(link.clone(), |stopping| async move {
            tokio::select! {
                () = runtime.keep_up(&unasked, stopping) => {}
                never = runtime.clear_up(&unasked) => never,
            }
            // A step may still be going on record.
            drop(runtime.locks.whole_node().await);
            let _ = runtime.registry.catch_up(&link).await;
            let _ = runtime.timelines.catch_up(&link).await;
            let _ = runtime.plans.catch_up(&link).await;
            let _ = database.flush();
        })
        .await
        .map(|serving| serving.measuring(measured))
}
