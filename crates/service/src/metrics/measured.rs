//! What a service measures beside its requests, and how far it is behind the log.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sandkeep_bus::async_trait;
use sandkeep_rpc::Link;
use sandkeep_types::Result;
use tokio::time::timeout;

/// For each of a scrape's two parts. Prometheus waits ten seconds for the whole.
const PATIENCE: Duration = Duration::from_secs(2);

#[async_trait]
pub trait Measured: Send + Sync {
    /// Applies to the service's indexes all the events that it needs of those in the log.
    async fn catch_up(&self, _: &Link) -> Result<()> {
        Ok(())
    }

    /// Leaves out what it cannot tell now.
    async fn measure(self: Arc<Self>, link: &Link) -> Vec<Metric>;
}

pub struct Metric {
    name: &'static str,
    help: &'static str,
    kind: Kind,
    value: f64,
}

enum Kind {
    Counter,
    Gauge,
}

impl Metric {
    pub fn gauge(name: &'static str, help: &'static str, value: f64) -> Self {
        Self { name, help, kind: Kind::Gauge, value }
    }

    pub fn counter(name: &'static str, help: &'static str, count: u64) -> Self {
        Self { name, help, kind: Kind::Counter, value: count as f64 }
    }

    pub(super) fn exposition(&self, labels: &str) -> String {
        let Self { name, help, kind, value } = self;
        let kind = match kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
        };
        format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{name}{{{labels}}} {value}\n")
    }
}

/// A count since this process started.
pub struct Counter {
    name: &'static str,
    help: &'static str,
    count: AtomicU64,
}

impl Counter {
    pub const fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, count: AtomicU64::new(0) }
    }

    pub fn add(&self, more: u64) {
        self.count.fetch_add(more, Ordering::Relaxed);
    }

    pub fn read(&self) -> Metric {
        Metric::counter(self.name, self.help, self.count.load(Ordering::Relaxed))
    }
}

/// Takes the measurements of a scrape.
///
/// An index reads the log only when it is asked to, so each scrape asks. The lag is the time since
/// the start of the last such read that finished: every event older than that has been applied.
pub struct Probe {
    link: Link,
    service: Option<Arc<dyn Measured>>,
    complete_as_of: Mutex<Instant>,
    is_reading: Arc<tokio::sync::Mutex<()>>,
}

impl Probe {
    pub fn new(link: Link, service: Option<Arc<dyn Measured>>) -> Arc<Self> {
        let complete_as_of = Instant::now().into();
        Arc::new(Self { link, service, complete_as_of, is_reading: Arc::default() })
    }

    pub async fn measure(self: &Arc<Self>) -> Vec<Metric> {
        // A slow read goes on after the scrape, and no second one starts beside it.
        let read = async {
            let (turn, probe) = (Arc::clone(&self.is_reading).lock_owned().await, Arc::clone(self));
            tokio::spawn(async move { probe.read_log().await.map(|()| drop(turn)) }).await
        };
        let _ = timeout(PATIENCE, read).await;
        let mut all = vec![Metric::gauge(
            "sandkeep_log_lag_seconds",
            "No event that this service has yet to read is older than this.",
            self.complete_as_of.lock().elapsed().as_secs_f64(),
        )];
        if let Some(service) = self.service.clone() {
            all.extend(timeout(PATIENCE, service.measure(&self.link)).await.unwrap_or_default());
        }
        all
    }

    async fn read_log(&self) -> Result<()> {
        let began = Instant::now();
        self.link.end().await?;
        if let Some(service) = &self.service {
            service.catch_up(&self.link).await?;
        }
        *self.complete_as_of.lock() = began;
        Ok(())
    }
}
