use clap::Args;
use sandkeep_confine::Support;
use sandkeep_devcontainer::Origin;
use sandkeep_operations::on_node;
use sandkeep_operations::status::{self, ContainerSummary, Covered};
use sandkeep_protocol::Skip;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_supervisor::Why;
use sandkeep_types::{Result, printable, some_of};

use crate::context::Context;
use crate::output::{BOLD, Out, answer, size, word};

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
        let status = on_node::status(context.session(), sandbox).await?;
        if context.json {
            return answer(true, &status, "");
        }
        let (Sandbox { name, backend, workspace, .. }, mut out) = (&status.sandbox, Out::new());
        out.line(format!("{} ({}): {workspace}", out.paint(BOLD, name), word(backend)))?;
        let accept = context.suggest("accept PATH");
        for (heading, lines) in [
            ("Enforced", enforced(&status)),
            ("Weaker than it looks", status.weaknesses.clone()),
            ("Covered by snapshots", covered(&status)),
            ("Writable but not covered", not_covered(&status)),
            ("Running", status.live_runs.iter().map(|run| format!("run {run}")).collect()),
            (
                "Set aside",
                status.set_aside.iter().map(|path| format!("{path}; see {accept}")).collect(),
            ),
            ("Mounts", if self.mounts { status.mounts.clone() } else { Vec::new() }),
        ] {
            if !lines.is_empty() {
                out.line(format!("\n{}", out.paint(BOLD, heading)))?;
                lines.iter().try_for_each(|line| out.line(format!("  {line}")))?;
            }
        }
        out.finish()
    }
}

fn enforced(status: &status::SandboxStatus) -> Vec<String> {
    let Support { landlock_abi, memory_limit, process_limit, refusal, .. } = &status.confinement;
    let (confinement, limits) = match (&status.container, refusal) {
        (Some(ContainerSummary { origin, user, workspace_at, .. }), _) => {
            let origin = match origin {
                Origin::Image(name) => printable(name),
                Origin::Devcontainer(file) => file.to_string(),
            };
            let user = printable(user.as_deref().unwrap_or("root"));
            (
                format!("container   of {origin}, as {user}, with the workspace at {workspace_at}"),
                None,
            )
        }
        (None, Some(refusal)) => {
            return [format!("nothing can run here: {refusal}")]
                .into_iter()
                .chain(refusal.hint.clone())
                .collect();
        }
        (None, None) => (
            format!("kernel      namespaces, Landlock (ABI {landlock_abi}) and seccomp"),
            Some(format!("limits      --memory is {memory_limit}; --pids is {process_limit}")),
        ),
    };
    let network = if status.has_network { "only what `policy show` lists" } else { "none" };
    let mut lines = vec![
        confinement,
        format!("policy      {}", some_of(&status.layers)),
        format!("network     {network}"),
    ];
    lines.extend(limits);
    if !status.toolchains.is_empty() {
        lines.push(format!("toolchains  {}", some_of(&status.toolchains)));
    }
    if !status.protected.is_empty() {
        lines.push(format!("protected   {}", some_of(&status.protected)));
    }
    lines
}

fn covered(status: &status::SandboxStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(container) = &status.container {
        lines.push("the root filesystem".to_owned());
        lines.extend(
            container.volumes.iter().map(|one| format!("the volume {} at {}", one.name, one.at)),
        );
    }
    let others = if status.roots.is_empty() {
        String::new()
    } else {
        format!(" and {}", some_of(&status.roots))
    };
    let limit = match status.store_room_bytes < status.store_cap_bytes {
        true => format!("{} that their disk has room for", size(status.store_room_bytes)),
        false => format!("{} (`snapshot.max_size`)", size(status.store_cap_bytes)),
    };
    let Covered { entries, bytes } = status.covered;
    let noun = if entries == 1 { "entry" } else { "entries" };
    lines.extend([
        format!("the workspace{others}: {entries} {noun}, {}", size(bytes)),
        "each path given with --write, for the run that has it".to_owned(),
        format!("the snapshots of all sandboxes take {} of {limit}", size(status.stored_bytes)),
    ]);
    lines
}

fn not_covered(status: &status::SandboxStatus) -> Vec<String> {
    let of_container = status.container.iter().flat_map(|container| container.not_covered.clone());
    let left_out = status.excluded.iter().map(|one| {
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
    let outside = status.not_covered.iter().map(|one| {
        let why = match one.why {
            Why::PrivateHome => "the private home",
            Why::Cache => "a private copy of this cache",
            Why::Grant => "granted without cover",
        };
        format!("{} ({why})", one.path)
    });
    of_container.chain(left_out).chain(outside).collect()
}
