//! The `process.Process` service: commands and terminals, which outlive the streams that watch them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitStatus, kill_process_group};
use sandkeep_console::{Size, set_size};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::connect::{self, Code, Empty, Fault, Outcome, messages, only_message, respond};
use crate::processes::{Spawned, Wiring};
use crate::steps::{Action, Step};
use crate::{Envd, Shared};

/// After a command has ended, what it left in the background may be silent for this long before the stream ends.
const LAST_BYTES: Duration = Duration::from_millis(200);
/// The SDKs ask for it, and a small image has only `sh`.
const BASH: &str = "/bin/bash";

type Listener = mpsc::Sender<Outcome<Told>>;

pub struct Process {
    info: Info,
    input: tokio::sync::Mutex<Option<Sender>>,
    terminal: Option<OwnedFd>,
    listeners: Mutex<Vec<Listener>>,
}

#[derive(Clone, Serialize)]
struct Info {
    config: Config,
    pid: u32,
    tag: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Dimensions,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Dimensions {
    cols: u16,
    rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// Each request about one process has some of these.
#[derive(Deserialize)]
pub struct About {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Input>,
    signal: Option<SignalName>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
enum SignalName {
    #[serde(rename = "SIGNAL_SIGTERM")]
    Terminate,
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

#[derive(Clone, Serialize)]
struct Told {
    event: Event,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Event {
    Start { pid: u32 },
    Data(Output),
    End { exit_code: i32, exited: bool, status: String, error: Option<String> },
    Keepalive {},
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
enum Output {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Serialize)]
pub struct Listing {
    processes: Vec<Info>,
}

impl From<Pty> for Size {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl From<WaitStatus> for Event {
    fn from(status: WaitStatus) -> Self {
        let code = status.exit_status();
        let text = code.map_or_else(
            || format!("signal {}", status.terminating_signal().unwrap_or(0)),
            |code| format!("exit status {code}"),
        );
        Self::End {
            exit_code: code.unwrap_or(-1),
            exited: code.is_some(),
            error: (code != Some(0)).then(|| text.clone()),
            status: text,
        }
    }
}

impl Config {
    /// What the user typed, if it is a shell's script.
    fn line(&self) -> String {
        let quoted =
            |word: &String| match word.chars().all(|c| c.is_alphanumeric() || "-_./=:".contains(c))
            {
                true => word.clone(),
                false => format!("'{}'", word.replace('\'', r"'\''")),
            };
        match &self.args[..] {
            [.., option, script]
                if option == "-c" && matches!(self.cmd.rsplit('/').next(), Some("bash" | "sh")) =>
            {
                script.clone()
            }
            arguments => {
                Vec::from_iter([&self.cmd].into_iter().chain(arguments).map(quoted)).join(" ")
            }
        }
    }
}

impl Envd {
    fn find(&self, selector: &Selector) -> Outcome<Arc<Process>> {
        let running = self.processes.running.lock();
        let found = match selector {
            Selector::Pid(pid) => running.get(pid),
            Selector::Tag(tag) => running.values().find(|one| one.info.tag.as_ref() == Some(tag)),
        };
        found.cloned().ok_or_else(|| {
            Fault::new(Code::NotFound, "that process was not found; it may have ended")
        })
    }

    async fn spawn(&self, Start { process, pty, stdin, .. }: &Start) -> Outcome<(Step, Spawned)> {
        let cwd = self.path(process.cwd.as_deref().unwrap_or_default());
        if !cwd.is_dir() {
            return Err(Fault::new(
                Code::InvalidArgument,
                format!("cwd '{}' does not exist", cwd.display()),
            ));
        }
        let program =
            if process.cmd == BASH && !Path::new(BASH).exists() { "/bin/sh" } else { &process.cmd };
        let mut command = Command::new(program);
        command.args(&process.args).env("PWD", &cwd).envs(&process.envs).current_dir(cwd);
        let line = &process.line();
        let (action, wiring) = match *pty {
            Some(pty) => (Action::Terminal { line }, Wiring::Terminal(pty.into())),
            None => (Action::Command { line }, Wiring::Pipes { has_stdin: stdin.unwrap_or(true) }),
        };
        let step = Step::begin(action).await?;
        match self.processes.spawn(command, wiring) {
            Ok(spawned) => Ok((step, spawned)),
            Err(cause) => {
                step.end(true).await;
                Err(Fault::new(Code::InvalidArgument, format!("cannot start {program}: {cause}")))
            }
        }
    }

    /// The whole life of a process. It is killed after `patience`.
    async fn run(&self, start: Start, patience: Option<Duration>, first: &Listener) -> Outcome<()> {
        let (step, Spawned { pid, input, terminal, outputs: [mut output, mut errors], mut exit }) =
            self.spawn(&start).await?;
        let _ = first.try_send(Ok(Told { event: Event::Start { pid } }));
        let kind = if terminal.is_some() { Output::Pty } else { Output::Stdout };
        let info = Info { config: start.process, pid, tag: start.tag };
        let process = Arc::new(Process {
            info,
            input: input.into(),
            terminal,
            listeners: vec![first.clone()].into(),
        });
        self.processes.running.lock().insert(pid, Arc::clone(&process));

        let (has_ended, ended) = watch::channel(false);
        let wait = async {
            let in_time = timeout(patience.unwrap_or(Duration::MAX), &mut exit).await;
            if in_time.is_err() {
                process.signal(Signal::KILL);
                let _ = exit.await;
            }
            self.processes.running.lock().remove(&pid);
            has_ended.send_replace(true);
            in_time.ok().and_then(Result::ok)
        };
        let (status, (), ()) = tokio::join!(
            wait,
            process.pass_on(&mut output, kind, ended.clone()),
            process.pass_on(&mut errors, Output::Stderr, ended.clone())
        );
        step.end(status.and_then(WaitStatus::exit_status) != Some(0)).await;
        let late = || {
            Fault::new(
                Code::DeadlineExceeded,
                "the command was killed, since it passed its timeout",
            )
        };
        process.tell(status.map(|status| Told { event: status.into() }).ok_or_else(late)).await;
        // What is left in the background must not die of a closed pipe. A terminal does hang up.
        for mut pipe in
            [output, errors].into_iter().flatten().filter(|_| process.terminal.is_none())
        {
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        }
        Ok(())
    }
}

impl Process {
    fn signal(&self, signal: Signal) {
        Pid::from_raw(self.info.pid.cast_signed())
            .inspect(|group| _ = kill_process_group(*group, signal));
    }

    /// A slow listener holds the process up, as the reader of a pipe does. With none, output is dropped.
    async fn tell(&self, message: Outcome<Told>) {
        let listeners = self.listeners.lock().clone();
        for listener in listeners {
            let _ = listener.send(message.clone()).await;
        }
        self.listeners.lock().retain(|listener| !listener.is_closed());
    }

    async fn pass_on(
        &self,
        from: &mut Option<Receiver>,
        kind: fn(String) -> Output,
        mut ended: watch::Receiver<bool>,
    ) {
        let mut buffer = vec![0; 32 << 10];
        while let Some(pipe) = from {
            let silence = async {
                let _ = ended.wait_for(|has_ended| *has_ended).await;
                sleep(LAST_BYTES).await;
            };
            let read = tokio::select! { biased; read = pipe.read(&mut buffer) => read, () = silence => return };
            match read {
                Ok(length @ 1..) => {
                    self.tell(Ok(Told {
                        event: Event::Data(kind(BASE64_STANDARD.encode(&buffer[..length]))),
                    }))
                    .await
                }
                _ => *from = None,
            }
        }
    }

    async fn write(&self, (Input::Stdin(text) | Input::Pty(text)): Input) -> Outcome<Empty> {
        let bytes = BASE64_STANDARD
            .decode(text)
            .map_err(|cause| Fault::new(Code::InvalidArgument, cause))?;
        let closed = || {
            Fault::new(
                Code::FailedPrecondition,
                "the command's stdin is closed; start it with `stdin` set to true",
            )
        };
        self.input
            .lock()
            .await
            .as_mut()
            .ok_or_else(closed)?
            .write_all(&bytes)
            .await
            .map(|()| Empty {})
            .map_err(|_| closed())
    }
}

fn listener() -> (Listener, Response) {
    let (listener, events) = mpsc::channel(2);
    (listener, respond(events, Told { event: Event::Keepalive {} }))
}

pub async fn start(State(envd): Shared, headers: HeaderMap, body: Body) -> Response {
    let (start, (first, response)) = (only_message(body).await, listener());
    tokio::spawn(async move {
        if let Err(fault) =
            async { envd.run(start?, connect::patience(&headers), &first).await }.await
        {
            let _ = first.send(Err(fault)).await;
        }
    });
    response
}

pub async fn connect(State(envd): Shared, body: Body) -> Response {
    let (found, (listener, response)) =
        (only_message(body).await.and_then(|about: About| envd.find(&about.process)), listener());
    let _ = listener.try_send(
        found.clone().map(|process| Told { event: Event::Start { pid: process.info.pid } }),
    );
    found.iter().for_each(|process| process.listeners.lock().push(listener.clone()));
    response
}

pub async fn list(State(envd): Shared) -> Json<Listing> {
    Json(Listing {
        processes: envd.processes.running.lock().values().map(|one| one.info.clone()).collect(),
    })
}

pub async fn update(State(envd): Shared, Json(about): Json<About>) -> Outcome<Json<Empty>> {
    let process = envd.find(&about.process)?;
    let (terminal, pty) = process
        .terminal
        .as_ref()
        .zip(about.pty)
        .ok_or_else(|| Fault::new(Code::FailedPrecondition, "that process has no terminal"))?;
    set_size(terminal, pty.into())
        .map(|()| Json(Empty {}))
        .map_err(|cause| Fault::new(Code::Internal, cause))
}

pub async fn send_input(State(envd): Shared, Json(about): Json<About>) -> Outcome<Json<Empty>> {
    envd.find(&about.process)?
        .write(about.input.unwrap_or(Input::Stdin(String::new())))
        .await
        .map(Json)
}

pub async fn stream_input(State(envd): Shared, body: Body) -> Response {
    let (mut events, mut process) = (messages(body), None);
    let feed = async {
        while let Some(event) = events.try_next().await? {
            match (event, &process) {
                (InputEvent::Start { process: selector }, _) => {
                    process = Some(envd.find(&selector)?)
                }
                (InputEvent::Data { input }, Some(process)) => _ = process.write(input).await?,
                (InputEvent::Data { .. }, None) => {
                    return Err(Fault::new(
                        Code::InvalidArgument,
                        "the stream must first name a process",
                    ));
                }
                (InputEvent::Keepalive {}, _) => {}
            }
        }
        Ok(Empty {})
    };
    let (result, answer) = mpsc::channel(1);
    let _ = result.try_send(feed.await);
    respond(answer, Empty {})
}

/// The whole process group gets it.
pub async fn send_signal(State(envd): Shared, Json(about): Json<About>) -> Outcome<Json<Empty>> {
    let signal = match about
        .signal
        .ok_or_else(|| Fault::new(Code::InvalidArgument, "the request names no signal"))?
    {
        SignalName::Terminate => Signal::TERM,
        SignalName::Kill => Signal::KILL,
    };
    envd.find(&about.process)?.signal(signal);
    Ok(Json(Empty {}))
}

pub async fn close_stdin(State(envd): Shared, Json(about): Json<About>) -> Outcome<Json<Empty>> {
    let process = envd.find(&about.process)?;
    if process.terminal.is_some() {
        return Err(Fault::new(
            Code::FailedPrecondition,
            "a terminal has no stdin to close; send it Ctrl-D",
        ));
    }
    *process.input.lock().await = None;
    Ok(Json(Empty {}))
}
