//! Letting a workspace's own file widen the policy.

use std::io::{IsTerminal, stdin};

use clap::Args;
use sandkeep_client::protocol::policy;
use sandkeep_client::protocol::runtime::Enforce;
use sandkeep_types::{Error, IoContext, Result};
use serde_json::json;

use super::change::{report_enforced, warn_about};
use super::show::print_statements;
use crate::context::Context;
use crate::output::{Out, answer, say};

/// Let this project's sandkeep.yaml grant what it asks for, until its content changes
///
/// Without trust, only its denies hold. On a terminal this shows the grants and asks first.
#[derive(Args)]
#[command(
    after_help = "Examples:\n  sandkeep trust\n  sandkeep trust --digest \"$(b3sum --no-names sandkeep.yaml)\""
)]
pub struct Trust {
    /// Only if the file has this BLAKE3 digest, which `policy show --json` gives. It asks nothing
    #[arg(long)]
    digest: Option<sandkeep_types::Digest>,
    /// Take the trust back
    #[arg(long, conflicts_with = "digest")]
    revoke: bool,
}

impl Trust {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (sandbox, client) = (context.find_or_create().await?, &context.client);
        let set = async |digest| {
            client.call(policy::Trust { sandbox: sandbox.about(), digest }).await?;
            client.call(Enforce { sandbox: sandbox.id }).await
        };
        if self.revoke {
            report_enforced(&set(None).await?, false)?;
            return answer(
                context.json,
                &json!({ "trusted": false }),
                "sandkeep.yaml is not trusted",
            );
        }
        let mut sources = client.policy_sources(&sandbox).await?;
        let Some(project) = &mut sources.project else {
            return Err(Error::not_found(format!("{} has no sandkeep.yaml", sandbox.workspace)));
        };
        let (digest, was_trusted) = (project.digest, std::mem::take(&mut project.trusted));
        if self.digest.is_some_and(|wanted| wanted != digest) {
            return Err(Error::conflict(format!("sandkeep.yaml has another digest: {digest}"))
                .hint("it has changed; read it again before you trust it"));
        }
        warn_about(&project.loaded);
        let grants = sources.compile()?.summary().untrusted;
        let mut out = Out::new();
        if !context.json {
            out.line(format!("{}/sandkeep.yaml, digest {digest}", sandbox.workspace))?;
            print_statements(&mut out, "It grants", &grants)?;
            out.flush()?;
        }
        if self.digest.is_none() && !was_trusted && !context.json && stdin().is_terminal() {
            say("trust it? [y/N]");
            let mut reply = String::new();
            stdin().read_line(&mut reply).cannot(|| "read your answer")?;
            if !matches!(&*reply.trim().to_lowercase(), "y" | "yes") {
                return Err(Error::refused("sandkeep.yaml stays untrusted"));
            }
        }
        report_enforced(&set(Some(digest)).await?, grants.iter().all(|one| one.section.is_live()))?;
        let value = json!({ "trusted": true, "digest": digest, "grants": grants });
        answer(context.json, &value, "Trusted, until its content changes")
    }
}
