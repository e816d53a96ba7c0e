use clap::Args;
use sandkeep_agents::Agent;
use sandkeep_client::Sources;
use sandkeep_client::protocol::container::Describe;
use sandkeep_client::protocol::runtime::{self, Condition};
use sandkeep_client::protocol::snapshot::Usage;
use sandkeep_client::protocol::{GuardKind, Holds, Skip};
use sandkeep_confine::Support;
use sandkeep_devcontainer::Definition;
use sandkeep_policy::{Effect, Policy, Role, Section};
use sandkeep_supervisor::{View, Why, find_program};
use sandkeep_types::{Result, some_of};
use serde_json::json;

use super::container;
use crate::context::Context;
use crate::output::{BOLD, Out, size, word};

#[derive(Args, Default)]
#[command(after_help = "Example:\n  sandkeep status --mounts")]
pub struct Status {
    /// Also list everything that a run would see
    #[arg(long)]
    mounts: bool,
}

impl Status {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find_or_create().await?;
        let sources = context.client.policy_sources(&sandbox).await?;
        let policy = sources.compile()?;
        let view = sandkeep_supervisor::describe(&context.client, &sandbox).await?;
        let protect = [&*policy.filesystem().protect, &view.user_settings.paths].concat();
        let condition = context
            .client
            .call(runtime::Status {
                sandbox: sandbox.id,
                protected: protect,
                hooks_paths: view.user_settings.hooks_paths.clone(),
                roots: view.roots.clone(),
            })
            .await?;
        let support = sandkeep_confine::probe();
        let state = context.client.call(Describe { sandbox: sandbox.id }).await?;
        let definition = state.as_ref().map(|state| &state.creation.definition);
        let own = definition.map_or_else(|| support.weaknesses.clone(), container::weaknesses);
        let weaknesses = [
            own,
            weaknesses(
                &condition,
                &policy,
                definition.is_none() && sandkeep_confine::why_no_broker().is_none(),
            ),
        ]
        .concat();
        let mut out = Out::new();
        if context.json {
            let Condition { scanned, inspected, .. } = &condition;
            let mut value = json!(sandbox);
            value["confinement"] = json!(support);
            value["weaknesses"] = json!(weaknesses);
            value["container"] = json!(state.as_ref().map(container::item));
            value["policy_digest"] = json!(condition.policy.digest);
            value["toolchains"] = json!(view.toolchains);
            value["protected"] = json!(protected(&condition));
            value["covered"] = json!({ "entries": scanned.entries, "bytes": scanned.bytes });
            value["watched"] = json!(scanned.watched);
            value["excluded"] = json!(inspected.left_out);
            value["not_covered"] = json!(view.uncovered);
            value["stored_bytes"] = json!(inspected.usage.stored_bytes);
            value["store_cap_bytes"] = json!(inspected.usage.cap_bytes);
            value["roots"] = json!(scanned.roots);
            value["live_runs"] = json!(condition.live_runs);
            value["set_aside"] = json!(condition.set_aside);
            value["mounts"] =
                json!(view.plan.mounts.iter().map(ToString::to_string).collect::<Vec<_>>());
            out.json(&value)?;
            return out.finish();
        }
        let backend = word(&sandbox.backend);
        out.line(format!("{} ({backend}): {}", out.paint(BOLD, &sandbox.name), sandbox.workspace))?;
        let accept = context.suggest("accept PATH");
        let waiting = condition.set_aside.iter().map(|path| format!("{path}; see {accept}"));
        let mounts = view.plan.mounts.iter().filter(|_| self.mounts);
        let beside =
            |lines: fn(&Definition) -> Vec<String>| definition.map(lines).unwrap_or_default();
        for (heading, lines) in [
            ("Enforced", enforced(&support, definition, &view, &condition, &sources, &policy)),
            ("Weaker than it looks", weaknesses),
            ("Covered by snapshots", [beside(container::covered), covered(&condition)].concat()),
            (
                "Writable but not covered",
                [beside(container::not_covered), not_covered(&view, &condition)].concat(),
            ),
            ("Running", condition.live_runs.iter().map(|run| format!("run {run}")).collect()),
            ("Set aside", waiting.collect()),
            ("Mounts", mounts.map(ToString::to_string).collect()),
        ] {
            if !lines.is_empty() {
                out.line(format!("\n{}", out.paint(BOLD, heading)))?;
                lines.iter().try_for_each(|line| out.line(format!("  {line}")))?;
            }
        }
        out.finish()
    }
}

fn protected(condition: &Condition) -> Vec<&sandkeep_types::RelPath> {
    let guards = condition.guards.iter().filter(|guard| guard.kind != GuardKind::Writable);
    guards.map(|guard| &guard.path).collect()
}

fn enforced(
    support: &Support,
    definition: Option<&Definition>,
    view: &View,
    condition: &Condition,
    sources: &Sources,
    policy: &Policy,
) -> Vec<String> {
    if let Some(refusal) = support.refusal.as_ref().filter(|_| definition.is_none()) {
        let nothing = format!("nothing can run here: {refusal}");
        return [nothing].into_iter().chain(refusal.hint.clone()).collect();
    }
    let mut layers: Vec<_> =
        sources.revision.layers.iter().map(|one| one.name.to_string()).collect();
    layers.extend(sources.project.iter().map(|file| match file.trusted {
        true => "sandkeep.yaml".to_owned(),
        false => "sandkeep.yaml (not trusted: only its denies)".to_owned(),
    }));
    layers.extend(sources.ceiling.iter().map(|one| format!("{} (ceiling)", one.name)));
    let network = if policy.has_network() { "only what `policy show` lists" } else { "none" };
    let kernel =
        format!("kernel      namespaces, Landlock (ABI {}) and seccomp", support.landlock_abi);
    let mut lines = vec![
        definition.map_or(kernel, container::enforced),
        format!("policy      {}", some_of(&layers)),
        format!("network     {network}"),
    ];
    if definition.is_none() {
        let Support { memory_limit, process_limit, .. } = support;
        lines.push(format!("limits      --memory: {memory_limit}; --pids: {process_limit}"));
    }
    if !view.toolchains.is_empty() {
        lines.push(format!("toolchains  {}", some_of(&view.toolchains)));
    }
    if let paths @ [_, ..] = &*protected(condition) {
        lines.push(format!("protected   {}", some_of(paths)));
    }
    lines
}

fn weaknesses(condition: &Condition, policy: &Policy, has_broker: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if !has_broker {
        lines.push(
            "a protected path that does not exist yet is set aside only when the run ends".into(),
        );
    }
    let rules = policy.summary().rules;
    let has = |section, effect| {
        rules
            .iter()
            .any(|one| (one.section, one.effect) == (section, effect) && one.role != Role::Base)
    };
    if has(Section::Read, Effect::Deny) || has(Section::Write, Effect::Deny) {
        lines.push(
            "a path that a run creates under a deny is set aside only when the run ends".into(),
        );
    }
    if has(Section::Read, Effect::Deny) {
        lines.push("a denied file that was ever committed can still be read through git".into());
    }
    if !policy.binaries().is_empty() {
        lines.push(
            "`binaries` tells programs apart, but a run can make an allowed one do its work".into(),
        );
    }
    let is_installed = |agent: &Agent| find_program(agent.name().as_ref(), "/".as_ref()).is_some();
    let agents = Agent::ALL.into_iter().filter(is_installed);
    lines.extend(agents.map(|agent| agent.vendor().weakness.to_owned()));
    if !has_broker && condition.scanned.tree.holds.has(Holds::HARD_LINKS) {
        lines.push(
            "some files here have other names; a write reaches those too, even outside".into(),
        );
    }
    if !condition.scanned.watched {
        lines.push(
            "this workspace cannot be watched, so each checkpoint looks at every file".into(),
        );
    }
    lines
}

fn covered(Condition { scanned, inspected, .. }: &Condition) -> Vec<String> {
    let Usage { stored_bytes, cap_bytes, room_bytes } = inspected.usage;
    let what = if scanned.roots.is_empty() {
        "the workspace".to_owned()
    } else {
        format!("the workspace and {}", some_of(&scanned.roots))
    };
    let limit = match room_bytes < cap_bytes {
        true => format!("{} that their disk has room for", size(room_bytes)),
        false => format!("{} (`snapshot.max_size`)", size(cap_bytes)),
    };
    vec![
        format!("{what}: {} entries, {}", scanned.entries, size(scanned.bytes)),
        "each path given with --write, for the run that has it".to_owned(),
        format!("the snapshots of all sandboxes take {} of {limit}", size(stored_bytes)),
    ]
}

fn not_covered(view: &View, condition: &Condition) -> Vec<String> {
    let left_out = condition.inspected.left_out.iter().map(|one| {
        let why = match one.why {
            Skip::Cache => "tagged with CACHEDIR.TAG",
            Skip::Configured => "excluded in config.yaml",
            Skip::Special => "a socket or a device",
            Skip::TooDeep => "nested too deep; a run cannot change it",
            Skip::Unreadable => "another user's, and closed to you",
            Skip::NoRoom => "no room for it on the disk of Sandkeep's state",
            Skip::Elsewhere => "covered by itself",
        };
        format!("{} ({why})", one.path)
    });
    let outside = view.uncovered.iter().map(|one| {
        let why = match one.why {
            Why::PrivateHome => "the private home",
            Why::Cache => "a private copy of this cache",
            Why::Grant => "granted without cover",
        };
        format!("{} ({why})", one.path)
    });
    left_out.chain(outside).collect()
}
