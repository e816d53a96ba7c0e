//! What was denied, and what would allow it.

use std::collections::BTreeSet;

use clap::Args;
use sandkeep_client::protocol::event::Egress;
use sandkeep_client::protocol::guard::ToolUse;
use sandkeep_client::protocol::runtime::Denied;
use sandkeep_policy::{Destination, LayerName};
use sandkeep_policy_formats::{self as formats, builtins_allowing, suggest};
use sandkeep_types::{Result, count, printable, some_of};
use serde_json::json;

use crate::context::Context;
use crate::output::{Out, explain_denial, say};

/// After a run, more than this many are left to `log --denied`.
const TOLD: usize = 5;

#[derive(Args)]
#[command(after_help = "\
Example:
  sandkeep policy suggest > wanted.yaml    # read it, then:
  sandkeep policy add --from-file wanted.yaml")]
pub struct Suggest {
    /// Of this run, by the start of its id
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

impl Suggest {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let steps = context.client.steps(sandbox.id, self.run).await?;
        let last = steps.iter().max_by_key(|step| step.started_at).map(|step| step.run);
        let denied =
            steps.iter().filter(|step| Some(step.run) == last).flat_map(|step| &step.denied);
        let wanted: Vec<_> = denied.clone().filter_map(|one| grantable(&one.egress)).collect();
        let builtins: BTreeSet<_> =
            wanted.iter().filter_map(|one| builtins_allowing(one).into_iter().next()).collect();
        let name = LayerName::derive(
            &last.map_or("suggested".into(), |run| format!("suggested-{run:.6}")),
        );
        let (preset, mut out) = (suggest(&name, &wanted), Out::new());
        match context.json {
            true => out.json(&json!({ "run": last, "preset": preset, "builtins": builtins }))?,
            false => out.bytes(preset.as_bytes())?,
        }
        out.flush()?;
        if denied.clone().next().is_none() {
            say("the last run was denied nothing");
        }
        let hopeless = denied.filter(|one| grantable(&one.egress).is_none());
        hopeless.for_each(|one| say(format!("no preset can help: {}", reason(one))));
        if !builtins.is_empty() {
            say(format!(
                "built-in presets cover some of it: {}",
                some_of(&Vec::from_iter(builtins))
            ));
        }
        out.finish()
    }
}

fn grantable(egress: &Egress) -> Option<formats::Denied> {
    egress.denial.as_ref().filter(|denial| denial.grantable)?;
    let request = egress.method.as_ref().zip(egress.path.as_ref());
    let request =
        request.and_then(|(method, path)| Some((method.parse().ok()?, path.parse().ok()?)));
    Some(formats::Denied { host: egress.host.parse().ok()?, port: egress.port, request })
}

/// What `policy allow` would be given to let it pass, unless no grant can.
pub fn destination(egress: &Egress) -> Option<Destination> {
    grantable(egress).map(|one| Destination { host: one.host.into(), port: one.port }.or_https())
}

/// Such as `GET example.com:443/a (3 times)`.
pub fn what(Denied { egress, count: times }: &Denied) -> String {
    let Egress { host, port, method, path, .. } = egress;
    let method = method.as_ref().map(|method| format!("{method} ")).unwrap_or_default();
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    let times = if *times > 1 { format!(" ({})", count(*times, "time")) } else { String::new() };
    printable(format!("{method}{host}{port}{}{times}", path.as_deref().unwrap_or_default()))
}

pub fn reason(denied: &Denied) -> String {
    printable(denied.egress.denial.as_ref().map_or("", |denial| &denial.reason))
}

/// The command that would allow it, or why there is none.
pub fn cure(context: &Context, denied: &Denied) -> String {
    let hint = printable(denied.egress.denial.as_ref().map_or("", |denial| &denial.hint));
    let hint = match &context.name {
        Some(name) => hint.replace("`sandkeep ", &format!("`sandkeep -n {name} ")),
        None => hint,
    };
    match grantable(&denied.egress).and_then(|one| builtins_allowing(&one).into_iter().next()) {
        Some(preset) => {
            format!("{} has it; or {hint}", context.suggest(format!("policy add {preset}")))
        }
        None => hint,
    }
}

/// With the hint.
pub fn tool_reason(denied: &ToolUse) -> (String, String) {
    denied
        .denial
        .as_ref()
        .map(|why| (printable(&why.reason), printable(&why.hint)))
        .unwrap_or_default()
}

/// The last lines of a run.
pub fn tell(context: &Context, denied: &[Denied], tools: &[ToolUse]) {
    for one in tools.iter().take(TOLD) {
        let (reason, hint) = tool_reason(one);
        explain_denial(format!("{} {}: {reason}", one.tool, one.argument), hint);
    }
    // A lookup says less than the connection that was tried after it.
    let is_tried =
        |host: &str| denied.iter().any(|one| one.egress.port.is_some() && one.egress.host == host);
    let mut worth =
        denied.iter().filter(|one| one.egress.port.is_some() || !is_tried(&one.egress.host));
    for one in worth.by_ref().take(TOLD) {
        explain_denial(format!("{}: {}", what(one), reason(one)), cure(context, one));
    }
    if let more @ 1.. = worth.count() + tools.len().saturating_sub(TOLD) {
        let (all, preset) = (context.suggest("log --denied"), context.suggest("policy suggest"));
        say(format!("and {more} more; {all} lists them, and {preset} writes a preset for them"));
    }
}
