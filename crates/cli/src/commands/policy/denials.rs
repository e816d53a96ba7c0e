//! What was denied, and what would allow it.

use clap::Args;
use sandkeep_operations::policy::{self, Suggestion};
use sandkeep_protocol::event::Egress;
use sandkeep_protocol::guard::ToolUse;
use sandkeep_protocol::runtime::Denied;
use sandkeep_types::{Result, count, printable, some_of};

use crate::context::{Addressee, Context};
use crate::output::{Out, explain_denial, say};

/// After a run, more than this many are left to `log --denied`.
const TOLD: usize = 5;

#[derive(Args)]
#[command(after_help = "\
Example:
  sandkeep policy suggest > wanted.yaml    # read it, then:
  sandkeep policy add --from-file wanted.yaml")]
pub struct Suggest {
    /// Use this run's denials. The start of its id is enough [default: the last run]
    #[arg(long, value_name = "ID")]
    run: Option<String>,
}

impl Suggest {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.existing().await?;
        let suggestion = policy::suggest(&context.client, &sandbox, self.run).await?;
        let mut out = Out::new();
        if context.json { out.json(&suggestion) } else { out.bytes(suggestion.preset.as_bytes()) }?;
        out.flush()?;
        let Suggestion { builtins, denied, .. } = suggestion;
        if denied.is_empty() {
            say("the last run was denied nothing");
        }
        let hopeless = denied.iter().filter(|one| policy::destination(&one.egress).is_none());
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
pub fn cure(context: &Addressee, denied: &Denied) -> String {
    let hint = printable(denied.egress.denial.as_ref().map_or("", |denial| &denial.hint));
    let hint = match &context.name {
        Some(name) => hint.replace("`sandkeep ", &format!("`sandkeep -n {name} ")),
        None => hint,
    };
    match policy::builtin_for(&denied.egress) {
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
pub fn tell(context: &Addressee, denied: &[Denied], tools: &[ToolUse]) {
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
