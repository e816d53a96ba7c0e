//! `sandkeep agent`.

use std::fs::{self, File};
use std::io::{IsTerminal, Read, stdin};
use std::path::PathBuf;

use clap::Args;
use sandkeep_agents::{AgentMode, Selector, Wishes};
use sandkeep_config::MAX_PROMPT;
use sandkeep_operations::agent::{self, AgentSandbox, Asked, GivenPrompt};
use sandkeep_operations::block_on;
use sandkeep_operations::caller::Caller;
use sandkeep_operations::launch::RunRequest;
use sandkeep_operations::paths::position;
use sandkeep_supervisor::Job;
use sandkeep_types::{Error, HostPath, IoContext, Result, printable};

use crate::Global;
use crate::context::Context;
use crate::output::answer;
use crate::printer::Printer;

/// Send one prompt to an agent, and stream its answer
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
    /// Confine the agent as `run` does, with its permission prompts off. This needs --mode cli
    #[arg(long)]
    sandbox: bool,
    /// cli starts the vendor's CLI; api is one completion, with no tools [default: cli]
    #[arg(long, value_name = "cli|api")]
    mode: Option<AgentMode>,
    /// The provider and model to ask [default: claude]
    #[arg(long, value_name = "SELECTOR")]
    model: Option<Selector>,
    /// The one to ask next, if the earlier ones are not installed or fail
    #[arg(long, value_name = "SELECTOR")]
    fallback: Vec<Selector>,
    /// Only show who would be asked, and how
    #[arg(long)]
    dry_run: bool,
    /// Read the prompt from this file
    #[arg(long, value_name = "PROMPT.md", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// The prompt. Without this or --file, it is read from stdin
    prompt: Option<String>,
}

impl Agent {
    pub fn execute(self, global: Global) -> Result<u8> {
        let flags = Wishes {
            sandbox: Some(self.sandbox),
            mode: self.mode,
            model: self.model.clone(),
            fallback: Selector::join(self.fallback.clone()),
        };
        let (resolution, prompt) = agent::resolve(flags, self.question()?)?;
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
        let observer = &Printer { json: global.json };
        let asked = block_on(async {
            if !resolution.sandbox {
                return agent::ask(&resolution, &prompt, None, observer).await;
            }
            let mut context = Context::connect(global).await?;
            let sandbox = context.find_or_create().await?;
            let job = Job {
                cwd: HostPath::new(position(&sandbox).under(&sandbox.workspace))?,
                ..Job::new(sandbox, Vec::new())
            };
            let request = RunRequest { is_named: context.name.is_some(), ..RunRequest::new(job) };
            let confined =
                AgentSandbox { client: &context.client, request, caller: Caller::default() };
            agent::ask(&resolution, &prompt, Some(&confined), observer).await
        })?;
        if observer.json && !matches!(asked, Asked::Interrupted(_)) {
            answer(true, &asked, "")?;
        }
        Ok(asked.status())
    }

    fn question(&self) -> Result<GivenPrompt> {
        let (mut bytes, limit) = (Vec::new(), MAX_PROMPT as u64 + 1);
        // A dry run needs no prompt, so it must not wait for a pipe.
        let is_file = || fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.is_file());
        if let Some(path) = &self.file {
            let name = printable(path.as_os_str().as_encoded_bytes());
            let read = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
            read.map_err(|cause| Error::usage(format!("cannot read {name}: {cause}")))?;
            Ok(GivenPrompt::File { name, bytes })
        } else if self.prompt.is_none() && !stdin().is_terminal() && (!self.dry_run || is_file()) {
            stdin().take(limit).read_to_end(&mut bytes).cannot(|| "read the prompt")?;
            Ok(GivenPrompt::File { name: "the prompt on stdin".into(), bytes })
        } else {
            Ok(GivenPrompt::Text(self.prompt.clone().unwrap_or_default()))
        }
    }
}
