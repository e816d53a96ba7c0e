//! One prompt, put to one candidate after another until one answers.

mod attempt;

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::PathBuf;

use clap::Args;
use sandkeep_agents::{Candidate, Mode, Resolution, Selector, Source, Way, Wishes, resolve};
use sandkeep_client::protocol::PathSet;
use sandkeep_client::protocol::runtime::{Restored, Steps, Undo};
use sandkeep_client::{environment, read_config};
use sandkeep_config::{MAX_PROMPT, Prompt};
use sandkeep_types::{Error, ErrorKind, IoContext, Result, RunId, printable, some_of};
use serde_json::json;

use self::attempt::{Attempt, Outcome};
pub use self::attempt::{Interrupts, status_after};
use super::block_on;
use super::changes;
use crate::Global;
use crate::context::Context;
use crate::output::{answer, explain, say};

/// Put one prompt to an agent, and stream its answer
///
/// A selector is [MODE:]PROVIDER[/MODEL], or several joined by commas, the later ones being
/// fallbacks. The providers are claude, codex and gemini. `sandbox`, `mode`, `model` and `fallback`
/// may also stand in the prompt file's front matter, and under `agent:` in config.yaml.
#[derive(Args)]
#[command(after_help = "\
Examples:
  sandkeep agent --sandbox --model claude/opus,codex 'fix the failing test'
  sandkeep agent --mode api --model gemini --file question.md")]
pub struct Agent {
    /// Confine it as `run` does, with every prompt off. This needs CLI mode
    #[arg(long)]
    sandbox: bool,
    /// cli starts the vendor's CLI; api is one completion, with no tools [default: cli]
    #[arg(long, value_name = "cli|api")]
    mode: Option<Mode>,
    /// Who answers [default: claude]
    #[arg(long, value_name = "SELECTOR")]
    model: Option<Selector>,
    /// Who answers if those before are missing or fail
    #[arg(long, value_name = "SELECTOR")]
    fallback: Vec<Selector>,
    /// Only show who would be asked, and how
    #[arg(long)]
    dry_run: bool,
    /// Read the prompt from this file
    #[arg(long, value_name = "PROMPT.md", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Without this or --file, it is read from stdin
    prompt: Option<String>,
}

impl Agent {
    pub fn execute(self, global: Global) -> Result<u8> {
        if !self.dry_run
            && (global.name.is_some() || global.node.is_some())
            && let Some(status) =
                block_on(async { Context::connect(global.clone()).await?.forward(true).await })?
        {
            return Ok(status);
        }
        let (resolution, prompt) = self.read()?;
        if self.dry_run {
            let how = if resolution.sandbox { "in a sandbox" } else { "with no sandbox" };
            let names: Vec<_> = resolution.candidates.iter().map(ToString::to_string).collect();
            return answer(global.json, &resolution, format!("{}, {how}", names.join(", then ")));
        }
        if prompt.trim().is_empty() {
            return Err(Error::usage("there is no prompt")
                .hint("give it as an argument, with `--file`, or on stdin"));
        }
        if (global.name.is_some() || global.node.is_some()) && !resolution.sandbox {
            return Err(Error::usage(
                "`--name` and `--node` pick a sandbox, but sandboxing is off",
            )
            .hint("add `--sandbox`"));
        }
        block_on(ask(&resolution, &prompt, &global))
    }

    fn read(&self) -> Result<(Resolution, String)> {
        let flags = Wishes {
            sandbox: Some(self.sandbox),
            mode: self.mode,
            model: self.model.clone(),
            fallback: Selector::join(self.fallback.clone()),
        };
        let mut sources = vec![(Source::Flags, flags)];
        let mut prompt = self.prompt.clone().unwrap_or_default();
        // A dry run needs no prompt, so it must not wait for a pipe.
        let is_file = || std::fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.is_file());
        let from_stdin =
            self.prompt.is_none() && !stdin().is_terminal() && (!self.dry_run || is_file());
        let (mut bytes, limit) = (Vec::new(), MAX_PROMPT as u64 + 1);
        if let Some(path) = &self.file {
            let name = printable(path.as_os_str().as_encoded_bytes());
            let read = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
            read.map_err(|cause| Error::usage(format!("cannot read {name}: {cause}")))?;
            let file =
                Prompt::parse(&bytes).map_err(|e| e.context(format!("cannot use {name}")))?;
            sources.push((Source::File(name), file.wishes));
            prompt = file.text;
        } else if from_stdin {
            stdin().take(limit).read_to_end(&mut bytes).cannot(|| "read the prompt")?;
            let piped = Prompt::parse(&bytes).map_err(|e| e.context("cannot use stdin"))?;
            sources.push((Source::File("the prompt on stdin".into()), piped.wishes));
            prompt = piped.text;
        } else if prompt.starts_with("---\n") {
            let given =
                Prompt::parse(prompt.as_bytes()).map_err(|e| e.context("cannot use the prompt"))?;
            sources.push((Source::File("the prompt".into()), given.wishes));
            prompt = given.text;
        }
        let environment = environment()?;
        let config = Source::File(environment.config_file().display().to_string());
        sources.push((config, read_config(&environment)?.agent));
        Ok((resolve(&sources)?, prompt))
    }
}

async fn ask(resolution: &Resolution, prompt: &str, global: &Global) -> Result<u8> {
    let mut interrupts = Interrupts::catch()?;
    let (mut failed, mut status) = (Vec::new(), 1);
    for (number, candidate) in resolution.candidates.iter().enumerate() {
        let run = RunId::random()?;
        let error = match Attempt::new(candidate, prompt, run, global).make(&mut interrupts).await?
        {
            Outcome::Interrupted(status) => return Ok(status),
            Outcome::Answered(text) => {
                say(format!("{candidate} answered"));
                let run = resolution.sandbox.then_some(run);
                let report = json!({
                    "sandbox": resolution.sandbox,
                    "answered": candidate,
                    "text": text,
                    "run": run,
                    "failed": failed,
                });
                return if global.json { answer(true, &report, "") } else { Ok(0) };
            }
            Outcome::Failed { error, status: its_own } => {
                status = its_own;
                error.context(format!("{candidate} failed"))
            }
        };
        explain(&error);
        // What the last one did stays, like any run's, for the user to look at.
        if candidate.way() == Way::SandboxedCli && number + 1 < resolution.candidates.len() {
            take_back(candidate, run, global).await?;
        }
        failed.push(json!({ "candidate": candidate, "error": error }));
    }
    if global.json {
        let error = Error::failed("no candidate answered");
        answer(true, &json!({ "error": error, "failed": failed }), "")?;
    }
    Ok(status)
}

async fn take_back(candidate: &Candidate, run: RunId, global: &Global) -> Result<()> {
    let mut context = Context::connect(global.clone()).await?;
    let Some(sandbox) = context.find().await? else { return Ok(()) };
    let (steps, (paths, all, force, dry_run)) = (Steps::OfRun(run.to_string()), Default::default());
    let undo = Undo { sandbox: sandbox.id, steps, paths, all, force, dry_run, confirmed: false };
    match context.client.call(undo).await {
        Ok(Restored { safety: Some(safety), trees, .. }) => {
            let changed = changes::list(context.client.changes(trees, PathSet::ALL, false)).await?;
            let paths: Vec<_> = changed.iter().map(|one| &one.path).collect();
            say(format!(
                "undid the steps of {candidate} in {}; {safety} has the state from before",
                some_of(&paths)
            ));
        }
        // It changed nothing, or never started.
        Ok(_) | Err(Error { kind: ErrorKind::NotFound, .. }) => {}
        Err(error) => {
            return Err(error.context(format!("cannot undo run {run}, so no fallback was tried")));
        }
    }
    Ok(())
}
