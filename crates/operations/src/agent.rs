//! One prompt, put to one candidate after another until one answers.

mod attempt;

use sandkeep_agents::{Candidate, Resolution, Way, WishSource, Wishes};
use sandkeep_client::{Client, environment, read_config};
use sandkeep_config::Prompt;
use sandkeep_protocol::PathSet;
use sandkeep_protocol::runtime::{Restored, Steps, Undo};
use sandkeep_types::{Error, ErrorKind, Result, RunId, some_of};
use serde::Serialize;

use self::attempt::{Attempt, Outcome};
use crate::caller::Caller;
use crate::launch::RunRequest;
use crate::signals::Interrupts;
use crate::{Observer, Session, changes};

/// A prompt as the user gave it. Front matter in it may say who is to answer.
pub enum GivenPrompt {
    Text(String),
    /// `name` is for messages.
    File {
        name: String,
        bytes: Vec<u8>,
    },
}

/// Where an agent's CLI runs. The request lacks only its command.
pub struct AgentSandbox<'a> {
    pub client: &'a Client,
    pub request: RunRequest,
    /// Whose keys the agent gets, where that is not this process.
    pub caller: Caller,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Asked {
    Answered {
        sandbox: bool,
        answered: Candidate,
        text: String,
        run: Option<RunId>,
        failed: Vec<Failure>,
    },
    Unanswered {
        error: Error,
        failed: Vec<Failure>,
        #[serde(skip)]
        status: u8,
    },
    /// With the status that a shell would report.
    Interrupted(u8),
}

#[derive(Serialize)]
pub struct Failure {
    candidate: Candidate,
    error: Error,
}

impl Asked {
    pub fn status(&self) -> u8 {
        match self {
            Self::Answered { .. } => 0,
            Self::Unanswered { status, .. } | Self::Interrupted(status) => *status,
        }
    }
}

/// Who is to be asked, by the flags, the front matter and `config.yaml`; and the prompt's own text.
pub fn resolve(flags: Wishes, question: GivenPrompt) -> Result<(Resolution, String)> {
    let mut sources = vec![(WishSource::Flags, flags)];
    let mut parse = |name: String, bytes: &[u8]| {
        let prompt =
            Prompt::parse(bytes).map_err(|error| error.context(format!("cannot use {name}")))?;
        sources.push((WishSource::File(name), prompt.wishes));
        Ok::<_, Error>(prompt.text)
    };
    let prompt = match question {
        GivenPrompt::Text(text) if !text.starts_with("---\n") => text,
        GivenPrompt::Text(text) => parse("the prompt".into(), text.as_bytes())?,
        GivenPrompt::File { name, bytes } => parse(name, &bytes)?,
    };
    let environment = environment()?;
    let config = WishSource::File(environment.config_file().display().to_string());
    sources.push((config, read_config(&environment)?.agent));
    Ok((sandkeep_agents::resolve(&sources)?, prompt))
}

/// Before the next candidate is tried, what a confined one changed is undone. What the last one did
/// stays, like any run's, for the user to look at.
pub async fn ask(
    resolution: &Resolution,
    prompt: &str,
    confined: Option<&AgentSandbox<'_>>,
    observer: &dyn Observer,
) -> Result<Asked> {
    let mut interrupts = Interrupts::catch()?;
    let (mut failed, mut status) = (Vec::new(), 1);
    for (number, candidate) in resolution.candidates.iter().cloned().enumerate() {
        let run =
            confined.filter(|_| candidate.way() == Way::SandboxedCli).zip(Some(RunId::random()?));
        let error =
            match Attempt::new(&candidate, prompt, observer).make(run, &mut interrupts).await? {
                Outcome::Interrupted(status) => return Ok(Asked::Interrupted(status)),
                Outcome::Answered(text) => {
                    observer.note(&format!("{candidate} answered"));
                    let run = run.map(|(_, run)| run);
                    return Ok(Asked::Answered {
                        sandbox: resolution.sandbox,
                        answered: candidate,
                        text,
                        run,
                        failed,
                    });
                }
                Outcome::Failed { error, status: its_own } => {
                    status = its_own;
                    error.context(format!("{candidate} failed"))
                }
            };
        observer.failed(&error);
        if let Some((confined, run)) = run.filter(|_| number + 1 < resolution.candidates.len()) {
            take_back(confined, run, &candidate, observer).await?;
        }
        failed.push(Failure { candidate, error });
    }
    Ok(Asked::Unanswered { error: Error::failed("no candidate answered"), failed, status })
}

/// A plan's step. Returns its exit status.
pub(crate) async fn step(
    session: Session<'_>,
    confined: AgentSandbox<'_>,
    prompt: String,
) -> Result<u8> {
    let (resolution, prompt) =
        resolve(Wishes { sandbox: Some(true), ..Wishes::default() }, GivenPrompt::Text(prompt))?;
    Ok(ask(&resolution, &prompt, Some(&confined), session.observer).await?.status())
}

async fn take_back(
    confined: &AgentSandbox<'_>,
    run: RunId,
    candidate: &Candidate,
    observer: &dyn Observer,
) -> Result<()> {
    let undo = Undo::new(confined.request.job.sandbox.id, Steps::OfRun(run.to_string()));
    match confined.client.call(undo).await {
        Ok(Restored { safety: Some(safety), trees, .. }) => {
            let changed =
                changes::list(&mut confined.client.changes(trees, PathSet::ALL, false)).await?;
            let paths = some_of(&Vec::from_iter(changed.iter().map(|one| &one.path)));
            observer.note(&format!(
                "undid the steps of {candidate} in {paths}; {safety} has the state from before"
            ));
            Ok(())
        }
        // It changed nothing, or never started.
        Ok(_) | Err(Error { kind: ErrorKind::NotFound, .. }) => Ok(()),
        Err(error) => {
            Err(error.context(format!("cannot undo run {run}, so no fallback was tried")))
        }
    }
}
