//! Changing a sandbox's policy, and asking what it allows.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkeep_agents::ToolCall;
use sandkeep_client::Client;
use sandkeep_policy::{
    self as policy, Denial, Destination, Layer, LayerName, LayerOrigin, Method, Roots, RuleRef,
    Summary, Verdict,
};
use sandkeep_policy_formats::{self as formats, Difference, builtins_allowing, difference};
use sandkeep_protocol::event::{About, Egress};
use sandkeep_protocol::guard::Judge;
use sandkeep_protocol::policy::{ChangeLayers, Get, user_wide};
use sandkeep_protocol::runtime::{Denied, Enforce, Enforced, Sandbox};
use sandkeep_supervisor::{Sources, describe, shows};
use sandkeep_types::{Digest, Error, HostPath, IoContext, Result, RunId};
use serde::{Deserialize, Serialize};

use crate::Session;
use crate::paths::resolve;
use crate::presets::description;

const LOOKUP: Duration = Duration::from_secs(2);

/// All of it is done, or none.
#[derive(Clone, Default)]
pub struct LayerEdit {
    pub add: Vec<Layer>,
    pub remove: Vec<LayerName>,
    pub dry_run: bool,
}

#[derive(Serialize)]
pub struct Edited {
    pub digest: Digest,
    pub policy: Difference,
    /// Each has taken the change, or has an error.
    pub live_runs: Vec<Enforced>,
}

async fn edit_layers(
    client: &Client,
    sandbox: About,
    LayerEdit { add, remove, dry_run }: LayerEdit,
) -> Result<Edited> {
    let before = client.call(Get { sandbox: sandbox.id }).await?.layers;
    let after = client.call(ChangeLayers { sandbox, add, remove, dry_run }).await?;
    Ok(Edited {
        digest: after.digest,
        policy: difference(&before, &after.layers),
        live_runs: Vec::new(),
    })
}

/// Returns once the sandbox's live runs go by the new layers.
pub async fn edit(client: &Client, sandbox: &Sandbox, edit: LayerEdit) -> Result<Edited> {
    let dry_run = edit.dry_run;
    let mut edited = edit_layers(client, sandbox.about(), edit).await?;
    if !dry_run {
        edited.live_runs = client.call(Enforce { sandbox: sandbox.id }).await?;
    }
    Ok(edited)
}

pub async fn add(client: &Client, sandbox: &Sandbox, add: Vec<Layer>) -> Result<Edited> {
    edit(client, sandbox, LayerEdit { add, ..LayerEdit::default() }).await
}

/// Edits the layers that new sandboxes start with, and those of `sandbox`. Returns the sandbox's result first.
pub async fn edit_user_wide(
    client: &Client,
    sandbox: Option<&Sandbox>,
    whole: LayerEdit,
) -> Result<(Option<Edited>, Edited)> {
    edit_layers(client, user_wide(), LayerEdit { dry_run: true, ..whole.clone() }).await?;
    let mut own = None;
    if let Some(sandbox) = sandbox {
        let (layers, mut part) =
            (client.call(Get { sandbox: sandbox.id }).await?.layers, whole.clone());
        part.remove.retain(|name| layers.iter().any(|layer| layer.name == *name));
        own = Some(edit(client, sandbox, part).await?);
    }
    Ok((own, edit_layers(client, user_wide(), whole).await?))
}

/// An item of `policy list`.
#[derive(Serialize)]
pub struct LayerItem {
    pub name: LayerName,
    pub origin: LayerOrigin,
    digest: Digest,
    pub description: String,
}

impl From<&Layer> for LayerItem {
    fn from(layer: &Layer) -> Self {
        Self {
            name: layer.name.clone(),
            origin: layer.origin,
            digest: layer.digest(),
            description: description(layer),
        }
    }
}

/// The result of `policy show`.
#[derive(Serialize, Deserialize)]
pub struct InForce {
    #[serde(flatten)]
    pub summary: Summary,
    pub digest: Digest,
    pub layers: Vec<LayerName>,
    project: Option<ProjectFile>,
}

/// A workspace's `sandkeep.yaml`.
#[derive(Serialize, Deserialize)]
struct ProjectFile {
    digest: Digest,
    trusted: bool,
}

pub(crate) async fn in_force(session: Session<'_>, sandbox: Sandbox) -> Result<InForce> {
    let sources = Sources::of(session.client, &sandbox).await?;
    Ok(InForce {
        summary: sources.compile()?.summary(),
        digest: sources.revision.digest,
        layers: sources.revision.layers.into_iter().map(|layer| layer.name).collect(),
        project: sources
            .project
            .map(|file| ProjectFile { digest: file.digest, trusted: file.trusted }),
    })
}

/// Something that a run might try.
#[derive(Serialize, Deserialize)]
pub enum Probe {
    /// Without `binary`, by any program that a rule names.
    Request {
        url: String,
        method: Method,
        binary: Option<PathBuf>,
    },
    Read(PathBuf),
    Write(PathBuf),
}

/// The result of `policy check`. An access can be allowed and still have a reason to be recorded.
#[derive(Serialize, Deserialize)]
pub struct Checked {
    pub allowed: bool,
    pub rule: Option<RuleRef>,
    pub reason: Option<String>,
    pub hint: Option<String>,
}

pub(crate) async fn check(
    Session { client, .. }: Session<'_>,
    sandbox: Sandbox,
    access: Probe,
) -> Result<Checked> {
    let real = |path: &Path| {
        Ok::<_, Error>(resolve(
            &std::path::absolute(path).cannot(|| format!("use {}", path.display()))?,
        ))
    };
    let sources = Sources::of(client, &sandbox).await?;
    let (rules, home) = (sources.compile()?, sources.home.as_deref().map_or(Ok("/".into()), real)?);
    let roots = Roots { workspace: &sandbox.workspace, home: &home };
    let verdict = match access {
        Probe::Request { url, method, binary } => {
            let names = binary.map(|path| real(&path).map(|real| vec![real, path])).transpose()?;
            let (url, client): (policy::Url, _) =
                (url.parse()?, names.map_or(policy::Requester::Any, policy::Requester::Known));
            let check = |address| rules.check_url(&url, method.clone(), &client, address);
            match check(None) {
                denied @ Verdict::Deny(_) => denied,
                allowed => {
                    let at_each = Vec::from_iter(
                        addresses_of(&url.host)
                            .await
                            .into_iter()
                            .map(|address| check(Some(address))),
                    );
                    at_each
                        .iter()
                        .find(|verdict| verdict.passes())
                        .or(at_each.first())
                        .cloned()
                        .unwrap_or(allowed)
                }
            }
        }
        Probe::Read(path) => {
            let (path, view) = (real(&path)?, describe(client, &sandbox).await?);
            let in_toolchain = view.toolchains.iter().any(|top| path.starts_with(top));
            match rules.check_read(&path, roots) {
                Verdict::Deny(denial)
                    if denial.grantable && in_toolchain && shows(&view, &path) =>
                {
                    Verdict::Allow(RuleRef {
                        layer: LayerName::base(),
                        rule: "a toolchain on PATH".into(),
                    })
                }
                verdict => verdict,
            }
        }
        Probe::Write(path) => {
            let path = real(&path)?;
            let (verdict, hint) = (
                rules.check_write(&path, roots),
                "a run's version of a protected path waits for `sandkeep accept`",
            );
            let protected = sandkeep_protect::denial(&rules, &sandbox.workspace, &path)
                .filter(|_| verdict.passes());
            protected
                .map_or(verdict, |denial| Verdict::Deny(Denial { hint: hint.into(), ..denial }))
        }
    };
    let allowed = verdict.passes();
    Ok(match verdict {
        Verdict::Allow(rule) => Checked { allowed, rule: Some(rule), reason: None, hint: None },
        Verdict::Audit(why) | Verdict::Deny(why) => {
            Checked { allowed, rule: why.rule, reason: Some(why.reason), hint: Some(why.hint) }
        }
    })
}

/// Where a run's proxy would find a name that is allowed. None, if that cannot be told.
async fn addresses_of(host: &policy::Host) -> Vec<policy::Address> {
    let Some(name) = host.name().filter(|_| !host.is_local()) else { return Vec::new() };
    let found = tokio::time::timeout(LOOKUP, tokio::net::lookup_host((name, 0))).await;
    found
        .into_iter()
        .flatten()
        .flatten()
        .map(|found| policy::Address::Resolved(found.ip()))
        .collect()
}

/// The verdict on a tool call that no sandbox confines. Without `sandbox`, the user-wide layers hold.
pub async fn judge_alone(
    client: &Client,
    sandbox: Option<&Sandbox>,
    workspace: HostPath,
    call: ToolCall,
    patience: Duration,
) -> Result<Option<Denial>> {
    let sandbox = sandbox.map_or_else(user_wide, Sandbox::about);
    let stack = Sources::own(client, sandbox.id, workspace).await?.stack_for_guard();
    client.call(Judge { sandbox, call, stack, confined: None, patience }).await
}

/// The result of `policy suggest`.
#[derive(Serialize)]
pub struct Suggestion {
    run: Option<RunId>,
    /// Its text.
    pub preset: String,
    pub builtins: BTreeSet<LayerName>,
    #[serde(skip)]
    pub denied: Vec<Denied>,
}

/// A preset that would allow what a run was denied. Without the start of its id, the last run.
pub async fn suggest(
    client: &Client,
    sandbox: &Sandbox,
    run: Option<String>,
) -> Result<Suggestion> {
    let steps = client.steps(sandbox.id, run).await?;
    let run = steps.iter().max_by_key(|step| step.started_at).map(|step| step.run);
    let denied: Vec<_> = steps
        .into_iter()
        .filter(|step| Some(step.run) == run)
        .flat_map(|step| step.denied)
        .collect();
    let wanted: Vec<_> = denied.iter().filter_map(|one| grantable(&one.egress)).collect();
    let builtins = denied.iter().filter_map(|one| builtin_for(&one.egress)).collect();
    let name =
        LayerName::derive(&run.map_or("suggested".into(), |run| format!("suggested-{run:.6}")));
    Ok(Suggestion { run, preset: formats::suggest(&name, &wanted), builtins, denied })
}

/// A built-in preset that would let it pass.
pub fn builtin_for(egress: &Egress) -> Option<LayerName> {
    builtins_allowing(&grantable(egress)?).into_iter().next()
}

fn grantable(egress: &Egress) -> Option<formats::DeniedRequest> {
    egress.denial.as_ref().filter(|denial| denial.grantable)?;
    let request = egress.method.as_ref().zip(egress.path.as_ref());
    let request =
        request.and_then(|(method, path)| Some((method.parse().ok()?, path.parse().ok()?)));
    Some(formats::DeniedRequest {
        host: egress.host.parse().ok()?,
        port: egress.port,
        request,
        address: egress.address.as_ref().and_then(|ip| ip.parse().ok()),
    })
}

/// What `policy allow` would be given to let it pass, unless no grant can.
pub fn destination(egress: &Egress) -> Option<Destination> {
    grantable(egress).map(|one| Destination { host: one.host.into(), port: one.port }.or_https())
}
