//! One candidate's try at the prompt.

use std::io::{BufRead, BufReader, IsTerminal, Read, Write, stdout};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, Signal, kill_process};
use sandkeep_agents::{Candidate, Heard, MAX_PAYLOAD, Way};
use sandkeep_supervisor::find_program;
use sandkeep_types::{Error, IoContext, Result, RunId};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc;

use crate::Global;
use crate::context::cwd;
use crate::output::Out;

/// How long an interrupted CLI has to end by itself.
const GRACE: Duration = Duration::from_secs(5);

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

/// However this process ends its work, the child does not go on alone.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl<'a> Attempt<'a> {
    pub fn new(candidate: &'a Candidate, prompt: &'a str, run: RunId, global: &'a Global) -> Self {
        Self { candidate, prompt, run, global, text: String::new(), end: None }
    }

    /// An error is Sandkeep's own, which no fallback would cure.
    pub async fn make(mut self, interrupts: &mut Interrupts) -> Result<Outcome> {
        let agent = self.candidate.provider();
        let outcome = match self.candidate.way() {
            Way::Api => self.api(interrupts).await,
            _ if find_program(agent.name().as_ref(), &cwd()?).is_none() => {
                Outcome::Failed { error: agent.not_installed(), status: 127 }
            }
            Way::BareCli => self.cli(Command::new(agent.name()), interrupts).await?,
            Way::SandboxedCli => {
                // A sandbox is started from a process with one thread.
                let own = env::current_exe().cannot(|| "find Sandkeep's own program")?;
                let mut command = Command::new(own);
                command.args(self.global.name.iter().map(|name| format!("--name={name}")));
                command.args(["run", &format!("--candidate={}", self.run), "--", agent.name()]);
                self.cli(command, interrupts).await?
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

    async fn cli(&mut self, mut command: Command, interrupts: &mut Interrupts) -> Result<Outcome> {
        let agent = self.candidate.provider();
        command.args(agent.headless(self.candidate.model()));
        let mut child = match command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() {
            Ok(child) => Running(child),
            Err(cause) => {
                let error = Error::io(format!("start {agent}"), cause);
                return Ok(Outcome::Failed { error, status: 126 });
            }
        };
        let (input, prompt) = (child.0.stdin.take(), self.prompt.to_owned());
        let writer = move || input.map(|mut input| input.write_all(prompt.as_bytes()));
        let ((sender, mut lines), output) = (mpsc::channel(16), child.0.stdout.take());
        let reader = move || output.map(|output| read_lines(output, &sender));
        thread::Builder::new().spawn(writer).cannot(|| "start a thread")?;
        thread::Builder::new().spawn(reader).cannot(|| "start a thread")?;

        let (mut interrupt, mut is_open, mut is_told) = (None, true, false);
        let mut exits = unix::signal(SignalKind::child()).cannot(|| "catch signals")?;
        let status = loop {
            let ended = child.0.try_wait().cannot(|| format!("wait for {agent}"))?;
            if let Some(status) = ended.filter(|_| !is_open || interrupt.is_some()) {
                break status;
            }
            tokio::select! {
                biased;
                signal = interrupts.next() => {
                    // A terminal's Ctrl-C has reached the child too, but a `kill` has not.
                    if ended.is_none() {
                        let _ = kill_process(Pid::from_child(&child.0), signal);
                    }
                    interrupt = Some(signal);
                }
                line = lines.recv(), if is_open => match line {
                    Some(line) => agent.hear_cli(&line).into_iter().try_for_each(|x| self.hear(x))?,
                    None => is_open = false,
                },
                _ = exits.recv() => {}
                () = tokio::time::sleep(GRACE), if interrupt.is_some() || ended.is_some() => {
                    // What a CLI left in the background may hold its output open.
                    is_open &= ended.is_none();
                    if ended.is_none() {
                        let signal = if is_told { Signal::KILL } else { Signal::TERM };
                        let _ = kill_process(Pid::from_child(&child.0), signal);
                        is_told = true;
                    }
                }
            }
        };
        if let Some(signal) = interrupt {
            return Ok(Outcome::Interrupted(status_after(signal.as_raw())));
        }
        let code = status.code().and_then(|code| u8::try_from(code).ok());
        Ok(self.outcome(code.or(status.signal().map(status_after)).unwrap_or(1)))
    }
}

/// A line over the limit comes in pieces, which mean nothing.
fn read_lines(output: ChildStdout, lines: &mpsc::Sender<Vec<u8>>) {
    let mut output = BufReader::new(output);
    loop {
        let mut line = Vec::new();
        let read = (&mut output).take(MAX_PAYLOAD as u64).read_until(b'\n', &mut line);
        if !matches!(read, Ok(1..)) || lines.blocking_send(line).is_err() {
            return;
        }
    }
}
