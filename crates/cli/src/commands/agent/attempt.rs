//! One candidate's try at the prompt.

use std::cell::Cell;
use std::env;
use std::ffi::OsString;
use std::io::{IsTerminal, stdout};
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use sandkeep_agents::{Candidate, Heard, MAX_PAYLOAD, Way};
use sandkeep_operations::launch::{self, ChildRun, Purpose, Request, Streams, wait_or_stop};
use sandkeep_supervisor::{Job, find_program};
use sandkeep_types::{Error, HostPath, IoContext, Result, RunId};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::signal::unix::{self, SignalKind};

use crate::Global;
use crate::commands::run::OWN_FAILURE;
use crate::context::{Context, cwd, position};
use crate::output::Out;

/// What a CLI left in the background may hold its output open after it has ended.
const LAST_OUTPUT: Duration = Duration::from_secs(5);

pub enum Outcome {
    Answered(String),
    Failed { error: Error, status: u8 },
    Interrupted(u8),
}

pub struct Interrupts([unix::Signal; 3]);

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let [a, b, c] = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()]
            .map(|kind| unix::signal(kind).cannot(|| "catch signals"));
        Ok(Self([a?, b?, c?]))
    }

    pub async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = hangup.recv() => Signal::HUP,
        }
    }
}

pub fn status_after(signal: i32) -> u8 {
    u8::try_from(signal + 128).unwrap_or(u8::MAX)
}

pub struct Attempt<'a> {
    candidate: &'a Candidate,
    prompt: &'a str,
    run: RunId,
    global: &'a Global,
    text: String,
    end: Option<Result<(), String>>,
}

impl<'a> Attempt<'a> {
    pub fn new(candidate: &'a Candidate, prompt: &'a str, run: RunId, global: &'a Global) -> Self {
        Self { candidate, prompt, run, global, text: String::new(), end: None }
    }

    /// An error is Sandkeep's own, which no fallback would cure.
    pub async fn make(mut self, interrupts: &mut Interrupts) -> Result<Outcome> {
        let agent = self.candidate.provider();
        let arguments = agent.headless(self.candidate.model());
        let outcome = match self.candidate.way() {
            Way::Api => self.api(interrupts).await,
            _ if find_program(agent.name().as_ref(), &cwd()?).is_none() => {
                Outcome::Failed { error: agent.not_installed(), status: 127 }
            }
            Way::BareCli => {
                let mut command = Command::new(agent.name());
                command
                    .args(arguments)
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .kill_on_drop(true);
                match command.spawn() {
                    Ok(mut child) => self.cli(&mut child, interrupts).await?,
                    Err(cause) => Outcome::Failed {
                        error: Error::io(format!("start {agent}"), cause),
                        status: 126,
                    },
                }
            }
            Way::SandboxedCli => {
                let argv =
                    [agent.name().into()].into_iter().chain(arguments.into_iter().map(Into::into));
                match self.start_run(argv.collect()).await {
                    Ok(mut run) => self.cli(&mut run.process, interrupts).await?,
                    Err(error) => Outcome::Failed { error, status: OWN_FAILURE },
                }
            }
        };
        self.hear(Heard::Pause)?;
        Ok(outcome)
    }

    fn hear(&mut self, heard: Heard) -> Result<()> {
        let is_mid_line = !self.text.is_empty() && !self.text.ends_with('\n');
        let mut text = match heard {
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
        if self.global.json {
            return Ok(());
        }
        if stdout().is_terminal() {
            text.retain(|c| !c.is_control() || c == '\n' || c == '\t');
        }
        let mut out = Out::new();
        out.bytes(text.as_bytes())?;
        out.flush()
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

    async fn start_run(&self, argv: Vec<OsString>) -> Result<ChildRun> {
        let mut context = Context::connect(self.global.clone()).await?;
        let sandbox = context.find_or_create().await?;
        let cwd = HostPath::new(position(&sandbox).under(&sandbox.workspace))?;
        let job = Job { cwd, id: Some(self.run), ..Job::new(sandbox, argv) };
        let request = Request {
            job,
            purpose: Purpose::Plain,
            is_named: context.name.is_some(),
            detached: None,
        };
        let streams =
            Streams { stdin: Stdio::piped(), stdout: Stdio::piped(), stderr: Stdio::inherit() };
        launch::start(&context.client, &request, streams).await
    }

    async fn cli(&mut self, child: &mut Child, interrupts: &mut Interrupts) -> Result<Outcome> {
        let (input, prompt, output) =
            (child.stdin.take(), self.prompt.to_owned(), child.stdout.take());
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
            status.set(wait_or_stop(child, stop).await?);
            Ok::<_, Error>(())
        };
        {
            let (mut end, mut listen) = (pin!(end), pin!(self.listen(output)));
            tokio::select! {
            heard = &mut listen => { heard?; end.await? }
            ended = &mut end => {
            ended?;
            if interrupt.get().is_none() { tokio::time::timeout(LAST_OUTPUT, listen).await.unwrap_or(Ok(()))?; }
            }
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
