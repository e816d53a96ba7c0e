//! How a service is doing, for a health check and for Prometheus.

mod measured;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sandkeep_bus::EndpointStats;
use sandkeep_protocol::{Service, subject};
use sandkeep_rpc::Link;
use sandkeep_types::NodeName;
use tokio::net::TcpListener;
use tokio::time::timeout;

use self::measured::Probe;
pub use self::measured::{Counter, Measured, Metric};
use crate::Serving;

/// The upper bounds of the histogram, in seconds.
const BOUNDS: [f64; 7] = [0.001, 0.003, 0.01, 0.03, 0.1, 1.0, 10.0];
const HEALTH: Duration = Duration::from_secs(2);
const CONNECTION: Duration = Duration::from_secs(10);

pub struct Tally {
    /// For each operation, its totals and how many requests were within each bound.
    requests: Mutex<BTreeMap<&'static str, (EndpointStats, [u64; BOUNDS.len()])>>,
    measured: OnceLock<Arc<dyn Measured>>,
}

impl Serving {
    /// Adds what `service` measures to the metrics.
    #[must_use]
    pub fn measuring(self, service: Arc<dyn Measured>) -> Self {
        self.tally.measured.get_or_init(|| service);
        self
    }
}

impl Tally {
    pub fn new(
        service: Service,
        node: &NodeName,
        names: impl Iterator<Item = &'static str>,
    ) -> Self {
        let one = |name| {
            let (subject, group) = (subject::rpc(service, node, name), service.to_string());
            (
                name,
                (
                    EndpointStats { name, subject, group, ..EndpointStats::default() },
                    Default::default(),
                ),
            )
        };
        Self { requests: Mutex::new(names.map(one).collect()), measured: OnceLock::new() }
    }

    pub fn note(&self, name: &str, took: Duration, failed: bool) {
        if let Some((endpoint, within)) = self.requests.lock().get_mut(name) {
            endpoint.requests += 1;
            endpoint.errors += u64::from(failed);
            endpoint.took += took;
            for (count, bound) in within.iter_mut().zip(BOUNDS) {
                *count += u64::from(took.as_secs_f64() <= bound);
            }
        }
    }

    pub fn endpoints(&self) -> Vec<EndpointStats> {
        self.requests.lock().values().map(|(endpoint, _)| endpoint.clone()).collect()
    }

    fn exposition(&self) -> String {
        const SECONDS: &str = "sandkeep_request_duration_seconds";
        const ERRORS: &str = "sandkeep_request_errors_total";
        let mut seconds =
            format!("# HELP {SECONDS} How long requests took.\n# TYPE {SECONDS} histogram\n");
        let mut failed =
            format!("# HELP {ERRORS} Requests that got an error.\n# TYPE {ERRORS} counter\n");
        for (EndpointStats { name, group, requests, errors, took, .. }, within) in
            self.requests.lock().values()
        {
            let labels = format!("service=\"{group}\",operation=\"{name}\"");
            let bounds = BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
            for (bound, count) in bounds.zip(within.iter().chain([requests])) {
                seconds += &format!("{SECONDS}_bucket{{{labels},le=\"{bound}\"}} {count}\n");
            }
            seconds += &format!("{SECONDS}_sum{{{labels}}} {}\n", took.as_secs_f64());
            seconds += &format!("{SECONDS}_count{{{labels}}} {requests}\n");
            failed += &format!("{ERRORS}{{{labels}}} {errors}\n");
        }
        seconds + &failed
    }
}

/// `/healthz` passes while the log can be reached.
pub async fn serve(listener: TcpListener, service: Service, link: Link, tally: Arc<Tally>) {
    let probe = Probe::new(link.clone(), tally.measured.get().cloned());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let (link, tally, probe) = (link.clone(), Arc::clone(&tally), Arc::clone(&probe));
        let answer = service_fn(move |request| {
            let (link, tally, probe) = (link.clone(), Arc::clone(&tally), Arc::clone(&probe));
            async move {
                let (status, body) = match request.uri().path() {
                    "/metrics" => {
                        let labels = format!("service=\"{service}\",node=\"{}\"", link.node());
                        let measured = probe.measure().await;
                        let measured = measured.iter().map(|one| one.exposition(&labels));
                        (StatusCode::OK, measured.chain([tally.exposition()]).collect::<String>())
                    }
                    "/healthz" => match timeout(HEALTH, link.bus().log_id()).await {
                        Ok(Ok(_)) => (StatusCode::OK, "ok\n".into()),
                        _ => (StatusCode::SERVICE_UNAVAILABLE, "the log is out of reach\n".into()),
                    },
                    _ => (StatusCode::NOT_FOUND, "there are /healthz and /metrics\n".into()),
                };
                let mut response = Response::new(body);
                *response.status_mut() = status;
                let text = hyper::header::HeaderValue::from_static("text/plain; version=0.0.4");
                response.headers_mut().insert(hyper::header::CONTENT_TYPE, text);
                Ok::<_, Infallible>(response)
            }
        });
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), answer);
        tokio::spawn(timeout(CONNECTION, connection));
    }
}
