//! Opens and closes a step for each of an agent's tool calls, and tells the write broker of them.

use std::time::Duration;

use sandkeep_confine::ask_broker;
use sandkeep_journal::{BrokerRequest, CallNumber, Reply};
use sandkeep_protocol::runtime::{BeginCall, EndCall};
use sandkeep_service::blocking;
use sandkeep_types::Result;

use crate::live::Live;

const LOOK_AGAIN: Duration = Duration::from_millis(500);
/// A call that is found this often in a row with no process is taken to be over.
const IDLE_LOOKS: u8 = 2;

/// One whose closing hook has not come. An agent runs none for a call that is interrupted or refused.
pub struct OpenCall {
    key: String,
    number: CallNumber,
    idle_looks: u8,
}

impl Live {
    pub async fn begin_call(&self, begin: BeginCall) -> Result<()> {
        let (key, command, paths) =
            (begin.key.clone(), begin.argument.clone(), begin.paths.clone());
        let number = self.client.call(begin).await?;
        if self
            .ask(BrokerRequest::Begin { call: number, command: command.into(), paths })
            .await?
            .is_some()
        {
            self.open_calls.lock().await.push(OpenCall { key, number, idle_looks: 0 });
        }
        Ok(())
    }

    pub async fn end_call(&self, key: String) -> Result<()> {
        let mut open = self.open_calls.lock().await;
        let ended = open.iter().rposition(|call| call.key == key).map(|at| open.remove(at));
        drop(open);
        if let Some(OpenCall { number, .. }) = ended {
            self.ask(BrokerRequest::End { call: number }).await?;
        }
        self.close_step(key).await
    }

    /// Closes the step of each call whose processes are gone. If one was only waiting, as for the
    /// user's yes, the broker still puts what follows down to it. Goes on until it is dropped.
    pub async fn close_idle_steps(&self) {
        while self.broker.is_some() {
            tokio::time::sleep(LOOK_AGAIN).await;
            if self.open_calls.lock().await.iter().all(|call| call.idle_looks == IDLE_LOOKS) {
                continue;
            }
            let Ok(Some(Reply::Busy(busy))) = self.ask(BrokerRequest::Busy).await else { continue };
            let mut over = Vec::new();
            for call in
                self.open_calls.lock().await.iter_mut().filter(|it| it.idle_looks < IDLE_LOOKS)
            {
                call.idle_looks = if busy.contains(&call.number) { 0 } else { call.idle_looks + 1 };
                over.extend((call.idle_looks == IDLE_LOOKS).then(|| call.key.clone()));
            }
            for key in over {
                // If it fails, the step ends with the next call.
                let _ = self.close_step(key).await;
            }
        }
    }

    async fn close_step(&self, key: String) -> Result<()> {
        self.client.call(EndCall { sandbox: self.sandbox.id, run: self.run, key }).await
    }

    /// `None` if the run has no broker.
    async fn ask(&self, request: BrokerRequest) -> Result<Option<Reply>> {
        let Some(directory) = self.broker.clone() else { return Ok(None) };
        blocking(move || ask_broker(&directory, &request)).await.map(Some)
    }
}
