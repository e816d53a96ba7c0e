use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkeep_bus::{Bus, Bytes, Expect, Filter, Record, Subject, is_no_responder};
use sandkeep_config::{CALLER, TRACE};
use sandkeep_fault::point;
use sandkeep_protocol::event::{About, Data, Event, EventData, envelope};
use sandkeep_protocol::node::{Health, NodeStatus};
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::users::{Quota, account};
use sandkeep_protocol::{Call, Cause, Progress, Traced, decode, encode, subject};
use sandkeep_types::{Error, IoContext, NodeName, Partition, Result, SandboxId, TraceId, UserName};

/// Hears how far a request has come. It must not block.
pub type Reporter = Arc<dyn Fn(Progress) + Send + Sync>;

/// Work that is over sooner is never cut short.
const LONG_WORK: Duration = Duration::from_millis(500);

/// A bus, and the node that requests go to.
#[derive(Clone)]
pub struct Link {
    bus: Arc<dyn Bus>,
    node: NodeName,
    reporter: Option<Reporter>,
    patience: Duration,
    cause: Cause,
    /// With the time at which the work began.
    is_unwanted: Option<(Instant, Arc<dyn Fn() -> bool + Send + Sync>)>,
}

impl Link {
    pub fn new(bus: Arc<dyn Bus>, node: NodeName) -> Self {
        Self {
            bus,
            node,
            reporter: None,
            patience: Duration::ZERO,
            cause: Cause::default(),
            is_unwanted: None,
        }
    }

    pub fn bus(&self) -> &dyn Bus {
        &*self.bus
    }

    pub fn node(&self) -> &NodeName {
        &self.node
    }

    #[must_use]
    pub fn on(&self, node: &NodeName) -> Self {
        Self { node: node.clone(), ..self.clone() }
    }

    /// The progress of every call goes to `reporter`.
    #[must_use]
    pub fn reporting(&self, reporter: Reporter) -> Self {
        Self { reporter: Some(reporter), ..self.clone() }
    }

    /// A request that nobody serves is sent again for this long, since a service may be restarting.
    #[must_use]
    pub fn patient(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Its requests and events carry `cause`.
    #[must_use]
    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause, ..self }
    }

    /// For work that nobody waits for any more once `is_unwanted` says so.
    #[must_use]
    pub fn unwanted_when(self, is_unwanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_unwanted: Some((Instant::now(), Arc::new(is_unwanted))), ..self }
    }

    /// Fails if the work has lasted, and nobody waits for it.
    pub fn require_wanted(&self) -> Result<()> {
        match self
            .is_unwanted
            .as_ref()
            .is_some_and(|(since, is_unwanted)| is_unwanted() && since.elapsed() > LONG_WORK)
        {
            true => Err(Error::unavailable(
                "it was cut short, since its caller has gone or the service is stopping",
            )),
            false => Ok(()),
        }
    }

    /// As [`Self::call`], for a request that can be dropped half done.
    pub async fn call_while_wanted<C: Call>(&self, request: C) -> Result<C::Reply> {
        let mut call = std::pin::pin!(self.call(request));
        loop {
            match tokio::time::timeout(LONG_WORK, &mut call).await {
                Ok(reply) => return reply,
                Err(_) => self.require_wanted()?,
            }
        }
    }

    pub fn trace(&self) -> Option<TraceId> {
        self.cause.trace
    }

    pub fn caller(&self) -> Option<&UserName> {
        self.cause.caller.as_ref()
    }

    /// Whether the caller may know of what `owner` has. An operator, who is no caller, knows of all.
    pub fn may_see(&self, owner: Option<&UserName>) -> bool {
        self.caller().is_none_or(|caller| Some(caller) == owner)
    }

    /// What makes a child process's requests part of the same work.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let trace = self.trace().map(|trace| (TRACE, trace.to_string()));
        trace.into_iter().chain(self.caller().map(|user| (CALLER, user.to_string())))
    }

    pub fn report(&self, progress: Progress) {
        self.reporter.iter().for_each(|reporter| reporter(progress.clone()));
    }

    pub async fn call<C: Call>(&self, request: C) -> Result<C::Reply> {
        let subject = Subject::new(subject::rpc(C::SERVICE, &self.node, C::NAME))?;
        let progress = self.reporter.clone().map(|reporter| -> sandkeep_bus::ProgressSink {
            Arc::new(move |bytes| decode(&bytes).into_iter().for_each(&*reporter))
        });
        let payload = Bytes::from(encode(&Traced { request, cause: &self.cause })?);
        let since = Instant::now();
        loop {
            match self.bus.request(&subject, payload.clone(), progress.clone()).await {
                Err(error) if is_no_responder(&error) && since.elapsed() < self.patience => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                reply => return decode(&reply?)?,
            }
        }
    }

    /// Whether a node's runtime is there, and how it is.
    pub async fn health(&self, node: &NodeName) -> Result<NodeStatus> {
        self.on(node).patient(Duration::ZERO).call(Health {}).await
    }

    pub async fn append<D: EventData>(
        &self,
        about: &About,
        data: &D,
        expect: Expect,
    ) -> Result<Event> {
        let subject = Subject::new(subject::of_event(D::TYPE, about, &self.node, self.caller()))?;
        let payload = envelope(about, &self.node, &self.cause, data)?;
        let fault =
            |when| point(format_args!("{when} {}", D::TYPE)).cannot(|| "write the event log");
        fault("publish")?;
        let seq = self.bus.append(&subject, payload.clone().into(), expect).await?;
        fault("acknowledge")?;
        Event::decode(seq.0, &payload)
    }

    /// The newest event that matches in one partition, and what an append must expect to follow it.
    pub async fn last(&self, filter: String) -> Result<(Option<Event>, Expect)> {
        let record = self.bus.last(&Filter::new(filter)?).await?;
        let expect = record.as_ref().map_or(Expect::Empty, |record| Expect::Last(record.seq));
        Ok((record.map(event).transpose()?, expect))
    }

    /// A sandbox's layers, from the log. Until their first change they are this release's base.
    pub async fn policy_of(&self, sandbox: SandboxId) -> Result<(Revision, Expect)> {
        let (event, expect) = self.last(subject::event(sandbox, Revision::TYPE)).await?;
        Ok(match event.map(|event| event.data) {
            Some(Data::PolicyChanged(revision)) => (revision, expect),
            _ => (Revision::of(vec![sandkeep_policy_formats::base()]), expect),
        })
    }

    pub async fn quota_of(&self, user: &UserName) -> Result<Quota> {
        let (event, _) = self.last(subject::event(account(user).id, Quota::TYPE)).await?;
        Ok(match event.map(|event| event.data) {
            Some(Data::QuotaChanged(quota)) => quota,
            _ => Quota::default(),
        })
    }

    /// An id for a new sandbox, in any of the log's partitions.
    pub async fn new_sandbox_id(&self) -> Result<SandboxId> {
        Partition::spread_id(self.partition_count().await?)
    }
}

pub(crate) fn event(record: Record) -> Result<Event> {
    Event::decode(record.seq.0, &record.payload)
}
