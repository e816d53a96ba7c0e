//! Asking the policy without trying.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use sandkeep_operations::on_node;
use sandkeep_operations::policy::{Checked, Probe};
use sandkeep_policy::{Method, Url};
use sandkeep_types::{Result, some_of};

use crate::context::Context;
use crate::output::answer;

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true), after_help = "\
Examples:
  sandkeep policy check https://api.github.com/repos --method POST
  sandkeep policy check --read ~/.ssh/id_ed25519")]
pub struct Check {
    /// A URL, or HOST[:PORT]
    #[arg(group = "what", value_parser = |text: &str| text.parse::<Url>().map(|_| text.to_owned()))]
    url: Option<String>,
    /// The request's method
    #[arg(long, value_name = "M", default_value = "GET", requires = "url")]
    method: Method,
    /// The program that would connect [default: any that a rule names]
    #[arg(long, value_name = "PATH", requires = "url")]
    binary: Option<PathBuf>,
    /// Check whether a run could read this path
    #[arg(long, value_name = "PATH", group = "what")]
    read: Option<PathBuf>,
    /// Check whether a run could write this path
    #[arg(long, value_name = "PATH", group = "what")]
    write: Option<PathBuf>,
}

impl Check {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find_or_create().await?;
        let access = match (self.url, self.read) {
            (Some(url), _) => Probe::Request { url, method: self.method, binary: self.binary },
            (_, Some(path)) => Probe::Read(path),
            _ => Probe::Write(self.write.unwrap_or_default()),
        };
        let checked = on_node::check_policy(context.session(), sandbox, access).await?;
        let text = match &checked {
            Checked { reason: None, rule, .. } => {
                format!("Allowed by {}", some_of(rule.as_slice()))
            }
            Checked { allowed: true, reason: Some(why), .. } => {
                format!("Allowed, but recorded as a breach: {why}")
            }
            Checked { reason: Some(why), hint, .. } => {
                format!("Denied: {why}\nTo change that: {}", hint.as_deref().unwrap_or_default())
            }
        };
        answer(context.json, &checked, text).map(|_| (!checked.allowed).into())
    }
}
