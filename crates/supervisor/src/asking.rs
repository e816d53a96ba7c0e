//! Asking the user about the connections that no rule allows.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::process::{FlockType, fcntl_getlk};
use sandkeep_client::Client;
use sandkeep_confine::{Choice, Question, Questions};
use sandkeep_egress::{Asker, WaitingConnection};
use sandkeep_policy::{Destination, Host, LayerName, Requester, RuleRef};
use sandkeep_policy_formats::allow;
use sandkeep_protocol::event::{About, Settlement};
use sandkeep_protocol::guard::{Approval, Approvals, AwaitApproval, Settle};
use sandkeep_protocol::policy::ChangeLayers;
use sandkeep_protocol::runtime::Enforce;
use sandkeep_types::{ApprovalId, Error, Result, Timestamp, count};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::live::Live;

/// In the sandbox's private directory. An open ui holds a lock on it.
const WATCHED: &str = "watched";
const MAX_WAITING: usize = 1024;
/// A question names no more, and nothing is allowed that it does not name.
const MAX_HOSTS: usize = 5;
/// Connections that come this close together are one question.
const GATHER: Duration = Duration::from_millis(150);
const LONGEST_GATHER: Duration = Duration::from_secs(2);
/// After a no, or too many hosts, nothing is asked for this long. It doubles each time, until a yes.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// For as long as the file is open, the runs of that sandbox ask.
pub fn attend(private_dir: &Path) -> Option<File> {
    sandkeep_service::make_private_dir(private_dir).ok()?;
    let file = File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(private_dir.join(WATCHED))
        .ok()?;
    fcntl_lock(&file, FlockOperation::NonBlockingLockShared).ok().map(|()| file)
}

pub fn asker(always: bool, private_dir: PathBuf) -> (Asker, mpsc::Receiver<WaitingConnection>) {
    let is_watched = move || {
        File::open(private_dir.join(WATCHED)).is_ok_and(|file| {
            matches!(fcntl_getlk(file, &FlockType::WriteLock.into()), Ok(Some(_)))
        })
    };
    let (waiting, queue) = mpsc::channel(MAX_WAITING);
    (Asker { waiting, is_attended: Box::new(move || always || is_watched()) }, queue)
}

/// Allows the connections that wait for the approval with this start of an id, and adds their hosts to the policy.
pub async fn allow_always(client: &Client, id: String) -> Result<Approval> {
    let waiting = client.call(Approvals {}).await?;
    if waiting.iter().any(|it| it.id.starts_with(&id) && it.destinations.is_empty()) {
        return Err(Error::usage("`--always` is for connections, and that is a tool call")
            .hint("take its rule out of `tools.ask`"));
    }
    let mut found = waiting.iter().filter(|it| it.id.starts_with(&id));
    if let (Some(Approval { sandbox_id, sandbox, destinations, .. }), None) =
        (found.next(), found.next())
    {
        let (sandbox, add) = (
            About { id: *sandbox_id, name: sandbox.clone() },
            destinations.iter().map(allow).collect::<Result<_>>()?,
        );
        client.call(ChangeLayers { sandbox, add, remove: Vec::new(), dry_run: false }).await?;
        // The run that asks reads its policy again anyway. This is for the others.
        let _ = client.call(Enforce { sandbox: *sandbox_id }).await;
    }
    client.call(Settle { id, allow: true }).await
}

impl Live {
    /// Goes on until it is dropped. What it lets go of unallowed is denied.
    pub async fn ask_about(
        self: Arc<Self>,
        mut queue: mpsc::Receiver<WaitingConnection>,
        questions: Questions,
    ) {
        let (mut declined, mut pause, mut paused_until) =
            (HashSet::new(), FIRST_PAUSE, Instant::now());
        while let Some(first) = queue.recv().await {
            let is_open = |one: &WaitingConnection| {
                !declined.contains(&(one.host.clone(), one.port))
                    && self.is_denied(&one.host, one.port)
            };
            if Instant::now() < paused_until || !is_open(&first) {
                continue;
            }
            let (mut waiting, end) = (vec![first], Instant::now() + LONGEST_GATHER);
            while Instant::now() < end
                && let Ok(Some(next)) = timeout(GATHER, queue.recv()).await
            {
                waiting.extend(is_open(&next).then_some(next));
            }
            let mut seen = HashSet::new();
            let mut hosts = Vec::from_iter(
                waiting
                    .iter()
                    .map(|one| (one.host.clone(), one.port))
                    .filter(|it| seen.insert(it.clone())),
            );
            let others = hosts.drain(hosts.len().min(MAX_HOSTS)..).count();
            waiting.retain(|one| hosts.contains(&(one.host.clone(), one.port)));

            let settlement =
                self.put_question(&hosts, others, &questions).await.unwrap_or(Settlement::Expired);
            questions.set(None);
            *self.open_question.lock().await = None;
            match settlement {
                Settlement::Allowed => _ = self.allow_for_this_run(&hosts).await,
                Settlement::Denied => declined.extend(hosts),
                Settlement::Expired => {}
            }
            if settlement == Settlement::Allowed && others == 0 {
                pause = FIRST_PAUSE;
            } else {
                (paused_until, pause) = (Instant::now() + pause, LONGEST_PAUSE.min(pause * 2));
            }
        }
    }

    fn is_denied(&self, host: &Host, port: u16) -> bool {
        self.proxy.policy().connect(host, port, &Requester::Any).is_err()
    }

    async fn put_question(
        &self,
        hosts: &[(Host, u16)],
        others: usize,
        questions: &Questions,
    ) -> Result<Settlement> {
        let names = Vec::from_iter(hosts.iter().map(|(host, port)| host.authority(*port)));
        let refused = (others > 0)
            .then(|| format!("it also tried {}, which stay denied", count(others, "other host")));
        let (id, (answer, answered)) = (ApprovalId::random()?, oneshot::channel());
        let approval = Approval {
            id,
            sandbox_id: self.sandbox.id,
            sandbox: self.sandbox.name.clone(),
            run: Some(self.run),
            agent: "sandkeep".parse()?,
            tool: "connect".into(),
            argument: names.join(", "),
            commands: Vec::new(),
            rule: RuleRef { layer: LayerName::base(), rule: "no network".into() },
            reason: refused.clone(),
            expires_at: Timestamp::now().after(self.client.config()?.guard.approval),
            destinations: hosts.iter().map(destination).collect(),
        };
        questions.set(Some(Question {
            summary: format!("the run wants to connect to {}", approval.argument),
            lines: ["sandkeep: let this run connect to".into()]
                .into_iter()
                .chain(names.iter().map(|name| format!("  {name}")))
                .chain(refused)
                .collect(),
            otherwise: format!("answer with `sandkeep approvals allow {id}` or `deny`"),
            answer: Box::new(|choice| _ = answer.send(choice)),
        }));
        *self.open_question.lock().await = Some(id);
        let from_terminal = async {
            if let Ok(choice) = answered.await {
                if choice == Choice::Always
                    && let Err(error) = allow_always(&self.client, id.to_string()).await
                {
                    self.closing_notes.lock().await.insert(format!(
                        "{} was allowed for this run only: {error}",
                        names.join(", ")
                    ));
                }
                // This fails if "always" has settled it.
                let _ = self
                    .client
                    .call(Settle { id: id.to_string(), allow: choice != Choice::No })
                    .await;
            }
            std::future::pending().await
        };
        tokio::select! { settlement = self.client.call(AwaitApproval { approval }) => settlement, never = from_terminal => never }
    }

    /// Unless the sandbox's own policy allows them by now.
    async fn allow_for_this_run(&self, hosts: &[(Host, u16)]) -> Result<()> {
        self.reload().await?;
        let mut sources = self.sources.lock().await;
        for host in hosts.iter().filter(|(host, port)| self.is_denied(host, *port)) {
            sources.this_run.push(allow(&destination(host))?);
        }
        self.proxy.set_policy(Arc::new(sources.compile()?)).await;
        Ok(())
    }

    /// Once the run has ended, nobody need answer.
    pub async fn withdraw_question(&self) {
        if let Some(id) = self.open_question.lock().await.take() {
            let _ = self.client.call(Settle { id: id.to_string(), allow: false }).await;
        }
    }
}

fn destination((host, port): &(Host, u16)) -> Destination {
    Destination { host: host.clone().into(), port: Some(*port) }
}
