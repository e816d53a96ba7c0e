//! The sandbox's one line to the guard.
//!
//! A hook connects to a port on the sandbox's own loopback, sends one [`HookEvent`], and hears
//! whether the call may go ahead. The socket says which sandbox and run are asking.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandkeep_agents::{CallEffect, CallOutcome, Dialect, HookEvent, PathUse, Prompt, ToolCall};
use sandkeep_confine::{Network, SocketKind};
use sandkeep_policy::Denial;
use sandkeep_protocol::guard::{Confined, Judge};
use sandkeep_protocol::runtime::BeginCall;
use sandkeep_protocol::turns::{BeginTurn, FindPutBack};
use sandkeep_protocol::{capped, decode, encode};
use sandkeep_types::{Error, IoContext, RelPath, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use crate::find_agent;
use crate::live::Live;
use crate::reminders::put_back_note;

const MAX_REQUEST: u64 = 400 << 10;
const MAX_AT_ONCE: usize = 32;
const MAX_WITHDRAWN: usize = 256;
const SENDING: Duration = Duration::from_secs(10);

/// What the hook is to tell its agent.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub enum HookReply {
    Nothing,
    Denial(Denial),
    /// For the model, after a call or with a prompt.
    Note(String),
}

/// The hook's side. It waits for as long as the answer takes.
pub fn ask_guard(address: SocketAddr, event: &HookEvent) -> Result<HookReply> {
    let (request, mut reply) = (encode(event)?, Vec::new());
    let mut exchange = || {
        let mut stream = std::net::TcpStream::connect(address)?;
        stream.write_all(&request)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut reply)
    };
    exchange().cannot(|| "reach the guard")?;
    decode(&reply).map_err(|_| Error::unavailable("the guard gave no answer"))?
}

pub fn listen(network: &Network, address: SocketAddrV4) -> Result<TcpListener> {
    let listen = || {
        let socket = TcpSocket::from_std_stream(network.socket(SocketKind::Tcp)?.into());
        socket.set_reuseaddr(true)?;
        socket.bind(address.into())?;
        socket.listen(256)
    };
    listen().cannot(|| "open the sandbox's line to the guard")
}

impl Live {
    /// Goes on until it is dropped, and takes the requests that are under way with it.
    pub async fn answer_hooks(self: Arc<Self>, listener: TcpListener) {
        let mut answering = JoinSet::new();
        loop {
            while answering.try_join_next().is_some() {}
            if answering.len() >= MAX_AT_ONCE {
                answering.join_next().await;
            }
            match listener.accept().await {
                Ok((stream, _)) => drop(answering.spawn(Arc::clone(&self).answer(stream))),
                // Out of descriptors, most likely.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn answer(self: Arc<Self>, mut stream: TcpStream) {
        let (mut request, mut limited) = (Vec::new(), (&mut stream).take(MAX_REQUEST));
        if let Ok(Ok(_)) = tokio::time::timeout(SENDING, limited.read_to_end(&mut request)).await {
            let answer = async { self.on_hook(decode(&request)?).await }.await;
            let _ = stream.write_all(&encode(&answer).unwrap_or_default()).await;
        }
    }

    async fn on_hook(&self, event: HookEvent) -> Result<HookReply> {
        let (sandbox, run) = (self.sandbox.id, self.run);
        self.has_heard_hook.store(true, Ordering::Relaxed);
        let (call, original) = match event {
            HookEvent::Started => return Ok(HookReply::Nothing),
            HookEvent::Following { has_ended } => {
                self.count_following_hook(has_ended).await;
                return Ok(HookReply::Nothing);
            }
            HookEvent::Prompt { agent, prompt } => {
                self.end_lingering().await?;
                // Not all of these show the model what a prompt's hook prints.
                let tells_twice =
                    find_agent(agent.as_str()).is_ok_and(|it| it.dialect == Dialect::Command);
                let prompt = Prompt::new(&prompt.text, prompt.position);
                let put_back = self
                    .client
                    .call(BeginTurn { sandbox, run, agent: Some(agent), prompt })
                    .await?;
                let note = put_back_note(&put_back);
                self.reminders.keep_for_next_call(note.clone().filter(|_| tells_twice)).await;
                return Ok(note.map_or(HookReply::Nothing, HookReply::Note));
            }
            HookEvent::Before(call) => (call, None),
            HookEvent::Rewritten { original, call } => (call, Some(original)),
            HookEvent::Blocked { key } => {
                // Its own reply stops the call, whatever becomes of this.
                let _ = self.withdraw(&mut *self.withdrawn.lock().await, key).await;
                return Ok(HookReply::Nothing);
            }
            HookEvent::After { key, failed, outcome } => {
                self.withdrawn.lock().await.remove(&key);
                let note = self.reminders.after(&key, !failed).await;
                self.finish_call(key, outcome).await?;
                return Ok(note.map_or(HookReply::Nothing, HookReply::Note));
            }
        };
        self.end_lingering().await?;
        // Asked first, since the host's view leaves out a container's own files.
        let only_reads = call.only_reads();
        let call = self.access_map.on_host(call.made_printable());
        let judge = Judge {
            sandbox: self.sandbox.about(),
            call: call.clone(),
            stack: self.sources.lock().await.stack_for_guard(),
            confined: Some(Confined {
                run,
                access_map: self.access_map.all.clone(),
                brokered: self.broker.is_some(),
            }),
            patience: self.client.config()?.guard.approval,
        };
        let (denial, put_back) =
            tokio::join!(self.client.call(judge), self.client.call(FindPutBack { sandbox, run }));
        let denial = denial?;
        self.reminders.keep_for_next_call(put_back_note(&put_back.unwrap_or_default())).await;
        self.had_tool_denied.fetch_or(denial.is_some(), Ordering::Relaxed);
        if denial.is_none() && self.broker.is_some() {
            self.reminders.before(&call, &self.sandbox.workspace).await;
        }
        // The agent runs its hooks at once, so a call can arrive before or after its rewritten form.
        let mut withdrawn = self.withdrawn.lock().await;
        let is_replaced = original.is_none() && withdrawn.remove(&call.key);
        if let Some(original) = original {
            self.withdraw(&mut withdrawn, original).await?;
        }
        if denial.is_none() && !is_replaced && call.effect != CallEffect::Delegated {
            let (paths, ToolCall { key, tool, argument, .. }) = (self.claims(&call), call);
            let begun = self
                .begin_call(BeginCall { sandbox, run, key, tool, argument, paths, only_reads })
                .await;
            begun.map_err(|error| error.context("cannot take the checkpoint before this call"))?;
        }
        Ok(denial.map_or(HookReply::Nothing, HookReply::Denial))
    }

    /// Ends the call's step, or if that has not begun, keeps it from beginning.
    async fn withdraw(&self, withdrawn: &mut HashSet<String>, key: String) -> Result<()> {
        if withdrawn.len() >= MAX_WITHDRAWN {
            withdrawn.clear();
        }
        withdrawn.insert(key.clone());
        self.end_call(key, CallOutcome::Refused).await
    }

    fn claims(&self, call: &ToolCall) -> Option<Vec<RelPath>> {
        let written = call.targets.iter().filter(|target| target.access == PathUse::Write);
        let paths: Vec<_> = written
            .filter_map(|target| RelPath::within(&target.real, &self.sandbox.workspace))
            .collect();
        let count = paths.len();
        Some(capped(paths)).filter(|paths| call.effect == CallEffect::Named && paths.len() == count)
    }
}
