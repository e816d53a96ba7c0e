//! Running an editor's agent, with this process's stdin and stdout passed through [`Filter`].

use std::cell::{Cell, RefCell};
use std::process::Stdio;

use sandkeep_agents::acp::{Filter, MAX_MESSAGE, Side, Verdict};
use sandkeep_agents::{Dialect, Prompt};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_protocol::turns::BeginTurn;
use sandkeep_types::{AgentName, Error, Result, RunId, some_of};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use crate::launch::{self, RunRequest};
use crate::runs::EndedRun;
use crate::signals::Interrupts;
use crate::worker::Streams;
use crate::{Session, snapshots};

/// Messages that may wait for a side which is not reading.
const QUEUE: usize = 8;
/// So that an agent cannot fill the editor's log.
const MAX_NOTES: usize = 100;

struct Proxy<'a> {
    session: Session<'a>,
    sandbox: Sandbox,
    run: RunId,
    agent: Option<AgentName>,
    /// The agent's own hook begins each turn.
    has_hook: bool,
    filter: RefCell<Filter>,
    notes: Cell<usize>,
}

/// Takes a checkpoint before each prompt. Returns when the run has been closed.
pub async fn serve(session: Session<'_>, mut request: RunRequest) -> Result<EndedRun> {
    let sandbox = request.job.sandbox.clone();
    let run = *request.job.id.insert(RunId::random()?);
    let agent = request.job.agent().map(|it| it.agent);
    // Gemini CLI runs no such hook for an editor.
    let has_hook = !request.job.no_hooks
        && agent.is_some_and(|it| ![Dialect::Gemini, Dialect::None].contains(&it.dialect));
    let agent = agent.map(|it| it.name.clone());
    let proxy = Proxy {
        session,
        sandbox,
        run,
        agent,
        has_hook,
        filter: RefCell::default(),
        notes: Cell::new(0),
    };
    let mut interrupts = Interrupts::catch()?;
    let streams =
        Streams { stdin: Stdio::piped(), stdout: Stdio::piped(), stderr: Stdio::inherit() };
    let mut worker = launch::start(session.client, request, streams).await?;
    let pipes = worker.process.stdin.take().zip(worker.process.stdout.take());
    let (input, output) = pipes.ok_or_else(|| Error::failed("the agent has no pipes"))?;

    let ((to_agent, for_agent), (to_editor, for_editor)) =
        (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
    // A side's input closes when the other's output does. Its own refusals do not keep it open.
    let (back_to_agent, back_to_editor) = (to_agent.downgrade(), to_editor.downgrade());
    let inward = async {
        let read = proxy.relay(Side::Editor, tokio::io::stdin(), to_agent, back_to_editor);
        tokio::join!(read, write(for_agent, input));
        std::future::pending().await
    };
    let outward = async {
        let read = proxy.relay(Side::Agent, output, to_editor, back_to_agent);
        let end = worker.finish(session.observer, interrupts.next());
        tokio::join!(end, read, write(for_editor, tokio::io::stdout())).0
    };
    tokio::select! { ended = outward => ended, never = inward => never }
}

async fn write(mut messages: mpsc::Receiver<Value>, mut to: impl AsyncWrite + Unpin) {
    while let Some(message) = messages.recv().await {
        if to.write_all(format!("{message}\n").as_bytes()).await.is_err()
            || to.flush().await.is_err()
        {
            return;
        }
    }
}

/// Of a line that is too long, it keeps just enough to show that. `None` at the end.
async fn read_line(from: &mut BufReader<impl AsyncRead + Unpin>) -> Option<Vec<u8>> {
    let mut part = async || {
        let mut part = Vec::new();
        let read = (&mut *from).take(MAX_MESSAGE as u64 + 1).read_until(b'\n', &mut part).await;
        matches!(read, Ok(1..)).then_some(part)
    };
    let line = part().await?;
    if !line.ends_with(b"\n") {
        while part().await.is_some_and(|rest| !rest.ends_with(b"\n")) {}
    }
    Some(line)
}

impl Proxy<'_> {
    async fn relay(
        &self,
        side: Side,
        from: impl AsyncRead + Unpin,
        onward: mpsc::Sender<Value>,
        back: mpsc::WeakSender<Value>,
    ) {
        let mut from = BufReader::new(from);
        while let Some(line) = read_line(&mut from).await {
            let verdict = self.filter.borrow_mut().judge(side, &line);
            let (to, message) = match self.carry_out(side, verdict).await {
                Ok(message) => (Some(onward.clone()), message),
                Err(reply) => (back.upgrade(), reply),
            };
            if let Some((to, message)) = to.zip(message) {
                let _ = to.send(message).await;
            }
        }
    }

    /// What goes to the other side, or else back to the sender.
    async fn carry_out(
        &self,
        side: Side,
        verdict: Verdict,
    ) -> Result<Option<Value>, Option<Value>> {
        match verdict {
            Verdict::Blank => Ok(None),
            Verdict::Pass(message) => Ok(Some(message)),
            Verdict::PassWithout(message, servers) => {
                self.note(&format!(
                    "the agent runs without the editor's MCP servers: {}",
                    some_of(&servers)
                ));
                Ok(Some(message))
            }
            Verdict::Prompt(mut message) => match self.begin_turn(&mut message).await {
                Ok(()) => Ok(Some(message)),
                Err(error) => {
                    let why =
                        format!("Sandkeep cannot take the checkpoint before this prompt: {error}");
                    Err(Some(self.filter.borrow_mut().withdraw(&message, &why)))
                }
            },
            Verdict::Refuse { why, reply } => {
                let whose = if side == Side::Agent { "agent" } else { "editor" };
                self.note(&format!("refused a message of the {whose}: {why}"));
                Err(reply)
            }
        }
    }

    /// Adds what the model is to be told.
    async fn begin_turn(&self, message: &mut Value) -> Result<()> {
        if self.has_hook {
            return snapshots::checkpoint(self.session, &self.sandbox, None).await.map(drop);
        }
        let parts = message["params"]["prompt"].as_array().into_iter().flatten();
        let prompt = Prompt::new(
            &String::from_iter(parts.filter_map(|part| part["text"].as_str())),
            Default::default(),
        );
        let begin = BeginTurn {
            sandbox: self.sandbox.id,
            run: self.run,
            agent: self.agent.clone(),
            prompt,
        };
        let put_back = self.session.client.on_node(&self.sandbox.node).call(begin).await?;
        if let Some(Value::Array(parts)) = message.pointer_mut("/params/prompt") {
            parts.extend(
                sandkeep_supervisor::put_back_note(&put_back)
                    .map(|text| serde_json::json!({ "type": "text", "text": text })),
            );
        }
        Ok(())
    }

    fn note(&self, text: &str) {
        if self.notes.replace(self.notes.get().saturating_add(1)) < MAX_NOTES {
            self.session.observer.note(text);
        }
    }
}
