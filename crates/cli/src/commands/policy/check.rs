//! Asking the policy without trying.

use std::path::{Path, PathBuf};

use clap::{ArgGroup, Args};
use sandkeep_policy::{Client, Denial, LayerName, Method, Roots, RuleRef, Url, Verdict};
use sandkeep_supervisor::{describe, shows};
use sandkeep_types::{IoContext, Result};
use serde_json::json;

use crate::context::Context;
use crate::output::answer;
use crate::paths::resolve;

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true), after_help = "\
Examples:
  sandkeep policy check https://api.github.com/repos --method POST
  sandkeep policy check --read ~/.ssh/id_ed25519")]
pub struct Check {
    /// A URL, or HOST[:PORT]
    #[arg(group = "what")]
    url: Option<Url>,
    /// The request's method
    #[arg(long, value_name = "M", default_value = "GET", requires = "url")]
    method: Method,
    /// The program that would connect [default: any that a rule names]
    #[arg(long, value_name = "PATH", requires = "url")]
    binary: Option<PathBuf>,
    /// Whether a run could read this
    #[arg(long, value_name = "PATH", group = "what")]
    read: Option<PathBuf>,
    /// Whether a run could write this
    #[arg(long, value_name = "PATH", group = "what")]
    write: Option<PathBuf>,
}

impl Check {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find_or_create().await?;
        let sources = context.client.policy_sources(&sandbox).await?;
        let policy = sources.compile()?;
        let home = sources.home.as_deref().map_or(Ok("/".into()), resolved)?;
        let roots = Roots { workspace: &sandbox.workspace, home: &home };
        let of_base = |rule: &str| RuleRef { layer: LayerName::base(), rule: rule.to_owned() };
        let verdict = if let Some(url) = &self.url {
            let names = self.binary.map(|path| resolved(&path).map(|real| vec![real, path]));
            let client = names.transpose()?.map_or(Client::Any, Client::Known);
            policy.check_url(url, self.method, &client, None)
        } else if let Some(path) = &self.read {
            let path = resolved(path)?;
            let view = describe(&context.client, &sandbox).await?;
            let in_toolchain = view.toolchains.iter().any(|top| path.starts_with(top));
            match policy.check_read(&path, roots) {
                Verdict::Deny(denial)
                    if denial.grantable && in_toolchain && shows(&view, &path) =>
                {
                    Verdict::Allow(of_base("a toolchain on PATH"))
                }
                verdict => verdict,
            }
        } else {
            let path = resolved(&self.write.unwrap_or_default())?;
            let verdict = policy.check_write(&path, roots);
            let protected = sandkeep_protect::denial(&policy, &sandbox.workspace, &path);
            match protected.filter(|_| verdict.passes()) {
                None => verdict,
                Some(denial) => Verdict::Deny(Denial {
                    hint: "a run's version of a protected path waits for `sandkeep accept`".into(),
                    ..denial
                }),
            }
        };
        let (rule, denial, text) = match &verdict {
            Verdict::Allow(rule) => (Some(rule), None, format!("Allowed by {rule}")),
            Verdict::Audit(why) => {
                (why.rule.as_ref(), Some(why), format!("Allowed, but recorded as a breach: {why}"))
            }
            Verdict::Deny(why) => (
                why.rule.as_ref(),
                Some(why),
                format!("Denied: {why}\nTo change that: {}", why.hint),
            ),
        };
        let (reason, hint) = denial.map(|denial| (&denial.reason, &denial.hint)).unzip();
        let value =
            json!({ "allowed": verdict.passes(), "rule": rule, "reason": reason, "hint": hint });
        answer(context.json, &value, text)?;
        Ok((!verdict.passes()).into())
    }
}

fn resolved(path: &Path) -> Result<PathBuf> {
    Ok(resolve(&std::path::absolute(path).cannot(|| format!("use {}", path.display()))?))
}
