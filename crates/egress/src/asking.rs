//! Holding a connection that no rule allows, while the user is asked.

use sandkeep_policy::{Denial, Host};
use tokio::sync::{mpsc, oneshot};

pub struct Asker {
    pub waiting: mpsc::Sender<WaitingConnection>,
    /// Whether there is anybody to ask just now.
    pub is_attended: Box<dyn Fn() -> bool + Send + Sync>,
}

/// When this is dropped, the policy of that moment decides.
pub struct WaitingConnection {
    pub host: Host,
    pub port: u16,
    _release: oneshot::Sender<()>,
}

impl Asker {
    /// A rule that came near, or one that denies, is the user's answer already.
    pub(crate) fn would_ask(&self, denial: &Denial) -> bool {
        denial.grantable && denial.rule.is_none() && (self.is_attended)()
    }

    /// What it returns ends with the question, or at once if too many wait.
    pub(crate) fn ask(&self, host: Host, port: u16) -> oneshot::Receiver<()> {
        let (_release, released) = oneshot::channel();
        let _ = self.waiting.try_send(WaitingConnection { host, port, _release });
        released
    }

    pub(crate) async fn wait(&self, host: Host, port: u16) {
        let _ = self.ask(host, port).await;
    }
}
