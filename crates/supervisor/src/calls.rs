//! Opens and closes a step for each of an agent's tool calls, and tells the write broker of them.

use std::time::Duration;

use sandkeep_agents::CallOutcome;
use sandkeep_confine::ask_broker;
use sandkeep_journal::{BrokerRequest, CallNumber, Reply};
use sandkeep_protocol::runtime::{BeginCall, EndCall};
use sandkeep_service::blocking;
use sandkeep_types::Result;

use crate::live::Live;

const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// A call that is found this often in a row with no process is taken to be over.
const IDLE_LOOKS: u8 = 2;
const MAX_LINGERING: usize = 256;

/// One whose closing hook has not come. An agent runs none for a call that is interrupted or refused.
pub struct OpenCall {
    key: String,
    /// Absent for one that the broker was not told of.
    number: Option<CallNumber>,
    idle_looks: u8,
}

/// The calls that are over, and whose steps stay open for what the user's hooks write after them.
#[derive(Default)]
pub struct Lingering {
    calls: Vec<(String, CallOutcome)>,
    /// How many of those hooks are running.
    hooks: usize,
    /// Whether a call or a hook has ended since the last look.
    is_fresh: bool,
}

impl Live {
    /// For a call whose closing hook has come.
    pub async fn finish_call(&self, key: String, outcome: CallOutcome) -> Result<()> {
        let Some(lingering) = &self.lingering else { return self.end_call(key, outcome).await };
        let mut lingering = lingering.lock().await;
        lingering.is_fresh = true;
        lingering.calls.push((key, outcome));
        let is_full = lingering.calls.len() > MAX_LINGERING;
        drop(lingering);
        if is_full { self.end_lingering().await } else { Ok(()) }
    }

    pub async fn count_following_hook(&self, has_ended: bool) {
        let Some(lingering) = &self.lingering else { return };
        let mut lingering = lingering.lock().await;
        lingering.hooks = lingering.hooks.saturating_add_signed(if has_ended { -1 } else { 1 });
        lingering.is_fresh = true;
    }

    /// An agent waits for its hooks before it makes the next call.
    pub async fn end_lingering(&self) -> Result<()> {
        let Some(lingering) = &self.lingering else { return Ok(()) };
        let mut lingering = lingering.lock().await;
        for (key, outcome) in std::mem::take(&mut *lingering).calls {
            self.end_call(key, outcome).await?;
        }
        Ok(())
    }

    /// Whether the user's hooks may still write. Otherwise it ends the calls that waited for them.
    async fn is_lingering(&self) -> bool {
        let Some(lingering) = &self.lingering else { return false };
        let mut held = lingering.lock().await;
        let is_busy = std::mem::take(&mut held.is_fresh) || held.hooks > 0;
        drop(held);
        if !is_busy {
            // If it fails, the step ends with the next call.
            let _ = self.end_lingering().await;
        }
        is_busy
    }

    pub async fn begin_call(&self, begin: BeginCall) -> Result<()> {
        let (key, command, paths) =
            (begin.key.clone(), begin.argument.clone(), begin.paths.clone());
        // It is no write's author, and its number goes to the next call if its step cannot be stored.
        let only_reads = begin.only_reads;
        let number = Some(self.client.call(begin).await?).filter(|_| !only_reads);
        if let Some(call) = number {
            self.ask(BrokerRequest::Begin { call, command: command.into(), paths }).await?;
        }
        if self.broker.is_some() {
            self.open_calls.lock().await.push(OpenCall { key, number, idle_looks: 0 });
        }
        Ok(())
    }

    pub async fn end_call(&self, key: String, outcome: CallOutcome) -> Result<()> {
        let mut open = self.open_calls.lock().await;
        let ended = open.iter().rposition(|call| call.key == key).map(|at| open.remove(at));
        drop(open);
        if let Some(OpenCall { number: Some(number), .. }) = ended {
            self.ask(BrokerRequest::End { call: number }).await?;
        }
        self.close_step(key, outcome).await
    }

    /// Closes the step of each call whose processes are gone. If one was only waiting, as for the
    /// user's yes, the broker still puts what follows down to it. Goes on until it is dropped.
    pub async fn close_idle_steps(&self) {
        while self.broker.is_some() || self.lingering.is_some() {
            tokio::time::sleep(LOOK_AGAIN).await;
            if self.is_lingering().await
                || self.open_calls.lock().await.iter().all(|call| call.idle_looks == IDLE_LOOKS)
            {
                continue;
            }
            let Ok(Some(Reply::Busy(busy))) = self.ask(BrokerRequest::Busy).await else { continue };
            let mut over = Vec::new();
            for call in
                self.open_calls.lock().await.iter_mut().filter(|it| it.idle_looks < IDLE_LOOKS)
            {
                call.idle_looks = if call.number.is_some_and(|number| busy.contains(&number)) {
                    0
                } else {
                    call.idle_looks + 1
                };
                over.extend((call.idle_looks == IDLE_LOOKS).then(|| call.key.clone()));
            }
            for key in over {
                // If it fails, the step ends with the next call.
                let _ = self.close_step(key, CallOutcome::Unfinished).await;
            }
        }
    }

    async fn close_step(&self, key: String, outcome: CallOutcome) -> Result<()> {
        self.client.call(EndCall { sandbox: self.sandbox.id, run: self.run, key, outcome }).await
    }

    /// `None` if the run has no broker.
    async fn ask(&self, request: BrokerRequest) -> Result<Option<Reply>> {
        let Some(directory) = self.broker.clone() else { return Ok(None) };
        blocking(move || ask_broker(&directory, &request)).await.map(Some)
    }
}
