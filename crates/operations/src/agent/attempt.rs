//! One candidate's try at the prompt.

use std::cell::Cell;
use std::env;
use std::pin::{Pin, pin};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use sandkeep_agents::{Candidate, Heard, MAX_PAYLOAD, Way};
use sandkeep_supervisor::find_program;
use sandkeep_types::{Error, Result, RunId};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout, Command};

use super::AgentSandbox;
use crate::Observer;
use crate::launch::{self, OWN_FAILURE};
use crate::signals::{Interrupts, status_after, wait_or_stop};
use crate::worker::Streams;

/// What a CLI left in the background may hold its output open after it has ended.
const LAST_OUTPUT: Duration = Duration::from_secs(5);

type Stop<'a> = Pin<&'a mut dyn Future<Output = Signal>>;

pub enum Outcome {
    Answered(String),
    Failed { error: Error, status: u8 },
    Interrupted(u8),
}

pub struct Attempt<'a> {
    candidate: &'a Candidate,
    prompt: &'a str,
    observer: &'a dyn Observer,
    text: String,
    end: Option<Result<(), String>>,
}

impl<'a> Attempt<'a> {
    pub fn new(candidate: &'a Candidate, prompt: &'a str, observer: &'a dyn Observer) -> Self {
        Self { candidate, prompt, observer, text: String::new(), end: None }
    }

    /// An error is Sandkeep's own, which no fallback would cure.
    pub async fn make(
        mut self,
        confined: Option<(&AgentSandbox<'_>, RunId)>,
        interrupts: &mut Interrupts,
    ) -> Result<Outcome> {
        let agent = self.candidate.provider();
        let arguments = agent.headless(self.candidate.model());
        let is_elsewhere = confined.is_some_and(|(confined, _)| confined.client.is_remote());
        let outcome = match (self.candidate.way(), confined) {
            (Way::Api, _) => self.api(interrupts).await,
            _ if !is_elsewhere && find_program(agent.name().as_ref(), ".".as_ref()).is_none() => {
                Outcome::Failed { error: agent.not_installed(), status: 127 }
            }
            (Way::BareCli, _) => {
                let mut command = Command::new(agent.name());
                command
                    .args(arguments)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .kill_on_drop(true);
                match command.spawn() {
                    Ok(mut child) => {
                        let pipes = (child.stdin.take(), child.stdout.take());
                        self.cli(pipes, interrupts, async |stop| {
                            wait_or_stop(&mut child, stop).await
                        })
                        .await?
                    }
                    Err(cause) => Outcome::Failed {
                        error: Error::io(format!("start {agent}"), cause),
                        status: 126,
                    },
                }
            }
            (Way::SandboxedCli, None) => {
                return Err(Error::usage("no sandbox was given for the agent"));
            }
            (Way::SandboxedCli, Some((confined, run))) => {
                let mut request = confined.request.clone();
                request.job.argv = [agent.name().into()]
                    .into_iter()
                    .chain(arguments.into_iter().map(Into::into))
                    .collect();
                request.job.id = Some(run);
                confined.caller.add_to(&mut request.job)?;
                let streams = Streams {
                    stdin: Stdio::piped(),
                    stdout: Stdio::piped(),
                    stderr: Stdio::inherit(),
                };
                let mut worker = launch::start(confined.client, request, streams).await?;
                let (pipes, observer) =
                    ((worker.process.stdin.take(), worker.process.stdout.take()), self.observer);
                let end = async |stop: Stop<'_>| {
                    let ended = worker
                        .finish(observer, stop)
                        .await
                        .inspect_err(|error| observer.failed(error));
                    Ok(ended.map_or(OWN_FAILURE, |ended| ended.exit_code))
                };
                self.cli(pipes, interrupts, end).await?
            }
        };
        self.hear(Heard::Pause)?;
        Ok(outcome)
    }

    fn hear(&mut self, heard: Heard) -> Result<()> {
        let is_mid_line = !self.text.is_empty() && !self.text.ends_with('\n');
        let text = match heard {
            Heard::Text(text) => text,
            other => {
                match other {
                    Heard::End => self.end = Some(Ok(())),
                    Heard::Failure(why) => self.end = Some(Err(why)),
                    _ => {}
                }
                if is_mid_line { "\n" } else { "" }.to_owned()
            }
        };
        self.text.push_str(&text);
        self.observer.answered(&text)
    }

    fn outcome(&mut self, status: u8) -> Outcome {
        let why = match (self.end.take(), status) {
            (Some(Ok(())), 0) => return Outcome::Answered(self.text.trim_end().to_owned()),
            (Some(Err(why)), _) => why,
            (None, 0) => "it ended with no answer".to_owned(),
            (_, status) => format!("it ended with status {status}"),
        };
        Outcome::Failed { error: Error::failed(why), status: status.max(1) }
    }

    async fn api(&mut self, interrupts: &mut Interrupts) -> Outcome {
        let variables = |name: &str| env::var(name).ok().filter(|value| !value.trim().is_empty());
        let agent = self.candidate.provider();
        let completion = agent.completion(&variables, self.candidate.model(), self.prompt);
        let stream =
            async { sandkeep_completion::stream(agent, completion?, |x| self.hear(x)).await };
        let streamed = tokio::select! {
            signal = interrupts.next() => return Outcome::Interrupted(status_after(signal.as_raw())),
            streamed = stream => streamed,
        };
        streamed.map_or_else(|error| Outcome::Failed { error, status: 1 }, |()| self.outcome(0))
    }

    /// `wait` returns the program's exit status, and ends it early when its argument resolves.
    async fn cli(
        &mut self,
        (input, output): (Option<ChildStdin>, Option<ChildStdout>),
        interrupts: &mut Interrupts,
        wait: impl AsyncFnOnce(Stop<'_>) -> Result<u8>,
    ) -> Result<Outcome> {
        let prompt = self.prompt.to_owned();
        if let Some(mut input) = input {
            tokio::spawn(async move { input.write_all(prompt.as_bytes()).await });
        }
        let (interrupt, status) = (Cell::new(None), Cell::new(1));
        let end = async {
            // A terminal's Ctrl-C has reached the child too, but a `kill` has not.
            let stop = async {
                let signal = interrupts.next().await;
                interrupt.set(Some(signal));
                signal
            };
            status.set(wait(pin!(stop)).await?);
            Ok::<_, Error>(())
        };
        {
            let (mut end, mut listen) = (pin!(end), pin!(self.listen(output)));
            let has_ended = tokio::select! {
                heard = &mut listen => heard.map(|()| false)?,
                ended = &mut end => ended.map(|()| true)?,
            };
            if !has_ended {
                end.await?;
            } else if interrupt.get().is_none() {
                tokio::time::timeout(LAST_OUTPUT, listen).await.unwrap_or(Ok(()))?;
            }
        }
        Ok(match interrupt.get() {
            Some(signal) => Outcome::Interrupted(status_after(signal.as_raw())),
            None => self.outcome(status.get()),
        })
    }

    /// A line over the limit comes in pieces, which mean nothing.
    async fn listen(&mut self, output: Option<ChildStdout>) -> Result<()> {
        let Some(mut output) = output.map(BufReader::new) else { return Ok(()) };
        let (agent, mut line) = (self.candidate.provider(), Vec::new());
        while let Ok(1..) =
            (&mut output).take(MAX_PAYLOAD as u64).read_until(b'\n', &mut line).await
        {
            agent.hear_cli(&line).into_iter().try_for_each(|heard| self.hear(heard))?;
            line.clear();
        }
        Ok(())
    }
}
