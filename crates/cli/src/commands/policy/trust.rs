//! Letting a workspace's own files widen the policy, or reach the host.

use std::io::{IsTerminal, stdin};
use std::path::{Path, PathBuf};

use clap::Args;
use sandkeep_client::protocol::policy;
use sandkeep_client::protocol::runtime::{Enforce, Enforced, Sandbox};
use sandkeep_client::{Client, Place, Review};
use sandkeep_types::{Digest, Error, Result, printable};
use serde_json::{Value, json};

use super::change::{report_enforced, warn_about};
use super::show::print_statements;
use crate::context::{Context, cwd};
use crate::output::{Out, answer, say};
use crate::question::agrees;

/// Let this project's sandkeep.yaml and devcontainer have what they ask for, until they change
///
/// Without trust, only the denies of sandkeep.yaml hold, and a devcontainer that needs a build or
/// anything of this machine is not made. On a terminal this shows what is asked and asks first.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep trust
  sandkeep trust --digest \"$(b3sum --no-names sandkeep.yaml)\"
  sandkeep trust --devcontainer=.devcontainer/api/devcontainer.json")]
pub struct Trust {
    /// Only the devcontainer [default: the workspace's]
    #[arg(long, value_name = "FILE", require_equals = true)]
    devcontainer: Option<Option<PathBuf>>,
    /// The devcontainer's workspace, as for `create`
    #[arg(long, value_name = "DIR", requires = "devcontainer")]
    workspace: Option<PathBuf>,
    /// Only what has this BLAKE3 digest; `policy show --json` gives sandkeep.yaml's. It asks nothing
    #[arg(long)]
    digest: Option<Digest>,
    /// Take the trust back
    #[arg(long, conflicts_with = "digest")]
    revoke: bool,
}

impl Trust {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let sandbox = context.find().await?;
        let workspace = match (&self.workspace, &sandbox) {
            (Some(path), _) => path.clone(),
            (None, Some(named)) if context.name.is_some() => named.workspace.to_path_buf(),
            (None, _) => Client::default_workspace(&cwd()?)?.path.to_path_buf(),
        };
        let top = sandbox.as_ref().map_or(&*workspace, |sandbox| &sandbox.workspace);
        let covers_project = self.devcontainer.is_none();
        let has_project = covers_project && top.join("sandkeep.yaml").symlink_metadata().is_ok();
        let place = self.place(context, sandbox.as_ref(), &workspace).await;

        if self.revoke {
            if let Some(place) = beside(has_project, place)?.flatten() {
                context.client.distrust_devcontainer(&place).await?;
                if !context.json {
                    answer(false, &(), format!("{} is not trusted", place.file))?;
                }
            }
            if let Some(sandbox) = sandbox.filter(|_| covers_project) {
                report_enforced(&set(&context.client, &sandbox, None).await?, false)?;
            }
            return match covers_project || context.json {
                true => answer(
                    context.json,
                    &json!({ "trusted": false }),
                    "sandkeep.yaml is not trusted",
                ),
                false => Ok(0),
            };
        }

        let review = match beside(has_project, place)?.flatten() {
            Some(place) => beside(has_project, Review::read(&place).await)?,
            None => None,
        };
        let mut value = json!({ "trusted": true });
        match review {
            None if !has_project => {
                let top = printable(top.as_os_str().as_encoded_bytes());
                return Err(Error::not_found(format!(
                    "{top} has no sandkeep.yaml and no devcontainer.json"
                )));
            }
            None => value = self.project(context).await?,
            // A digest names one of the two.
            Some(review) => {
                let is_named = self.digest == Some(review.digest());
                if has_project && !is_named {
                    value = self.project(context).await?;
                }
                if !has_project || is_named || self.digest.is_none() {
                    value["devcontainer"] = self.devcontainer(context, &review).await?;
                }
            }
        }
        answer(context.json, &value, "Trusted, until its content changes")
    }

    /// The file that `rebuild` would read, or else the one that `create` would.
    async fn place(
        &self,
        context: &Context,
        sandbox: Option<&Sandbox>,
        workspace: &Path,
    ) -> Result<Option<Place>> {
        let is_meant = match &self.devcontainer {
            None => true,
            Some(file) => file.is_none() && self.workspace.is_none() && context.name.is_some(),
        };
        if let Some(sandbox) = sandbox.filter(|_| is_meant)
            && let Some(place) = context.client.devcontainer_of(sandbox).await?
        {
            return Ok(Some(place));
        }
        match &self.devcontainer {
            Some(file) => Place::of(workspace, file.as_deref()).map(Some),
            None => Place::find(workspace),
        }
    }

    async fn project(&self, context: &mut Context) -> Result<Value> {
        let (sandbox, client) = (context.find_or_create().await?, &context.client);
        let mut sources = client.policy_sources(&sandbox).await?;
        let Some(project) = &mut sources.project else {
            return Err(Error::not_found(format!("{} has no sandkeep.yaml", sandbox.workspace)));
        };
        let (digest, was_trusted) = (project.digest, std::mem::take(&mut project.trusted));
        self.check("sandkeep.yaml", digest)?;
        warn_about(&project.loaded);
        let grants = sources.compile()?.summary().untrusted;
        let mut out = Out::new();
        if !context.json {
            out.line(format!("{}/sandkeep.yaml, digest {digest}", sandbox.workspace))?;
            print_statements(&mut out, "It grants", &grants)?;
            out.flush()?;
        }
        if !was_trusted {
            self.confirm(context, "sandkeep.yaml")?;
        }
        let enforced = set(client, &sandbox, Some(digest)).await?;
        report_enforced(&enforced, grants.iter().all(|one| one.section.is_live()))?;
        Ok(json!({ "trusted": true, "digest": digest, "grants": grants }))
    }

    async fn devcontainer(&self, context: &Context, review: &Review) -> Result<Value> {
        let (file, digest, asks) = (&review.place().file, review.digest(), review.asks());
        self.check("the devcontainer", digest)?;
        review.warnings().iter().for_each(say);
        if !context.json {
            let mut out = Out::new();
            out.line(format!("{file}, digest {digest}"))?;
            out.line(if asks.is_empty() { "It needs no trust" } else { "It asks to:" })?;
            asks.iter().try_for_each(|ask| out.line(format!("  {ask}")))?;
            out.flush()?;
        }
        if !context.client.is_trusted(review).await? {
            self.confirm(context, "the devcontainer")?;
        }
        context.client.trust_devcontainer(review).await?;
        Ok(json!({ "file": file, "digest": digest, "asks": asks }))
    }

    fn check(&self, what: &str, digest: Digest) -> Result<()> {
        if self.digest.is_some_and(|wanted| wanted != digest) {
            return Err(Error::conflict(format!("{what} has another digest: {digest}"))
                .hint("it has changed; read it again before you trust it"));
        }
        Ok(())
    }

    fn confirm(&self, context: &Context, what: &str) -> Result<()> {
        if self.digest.is_some() || context.json || !stdin().is_terminal() {
            return Ok(());
        }
        match agrees("trust it?")? {
            true => Ok(()),
            false => Err(Error::refused(format!("{what} stays untrusted"))),
        }
    }
}

async fn set(client: &Client, sandbox: &Sandbox, digest: Option<Digest>) -> Result<Vec<Enforced>> {
    client.call(policy::Trust { sandbox: sandbox.about(), digest }).await?;
    client.call(Enforce { sandbox: sandbox.id }).await
}

/// A project's devcontainer may be for other tools, and must not stand in sandkeep.yaml's way.
fn beside<T>(has_project: bool, of_devcontainer: Result<T>) -> Result<Option<T>> {
    match of_devcontainer {
        Err(error) if has_project => {
            say(format!("the devcontainer is left as it was: {error}"));
            Ok(None)
        }
        other => other.map(Some),
    }
}
