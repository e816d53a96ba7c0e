//! This node's store, for Prometheus.

use std::sync::Arc;

use sandkeep_bus::async_trait;
use sandkeep_protocol::snapshot::Usage;
use sandkeep_rpc::Link;
use sandkeep_service::{Measured, Metric, blocking};

use crate::Snapshots;

#[async_trait]
impl Measured for Snapshots {
    async fn measure(self: Arc<Self>, _: &Link) -> Vec<Metric> {
        blocking(move || Ok(self.measure_store())).await.unwrap_or_default()
    }
}

impl Snapshots {
    /// Nothing while garbage is collected, which can take minutes.
    fn measure_store(&self) -> Vec<Metric> {
        let Some(store) = self.store.try_read() else { return Vec::new() };
        let mut all = vec![Metric::counter(
            "sandkeep_store_losses_total",
            "How often objects were found damaged or lost.",
            store.losses(),
        )];
        if let Ok(Usage { stored_bytes, cap_bytes, room_bytes, .. }) = self.usage(&store) {
            let sizes = [
                ("sandkeep_store_bytes", "The size of the store.", stored_bytes),
                ("sandkeep_store_cap_bytes", "Past this size, old checkpoints go.", cap_bytes),
                (
                    "sandkeep_store_free_bytes",
                    "How much the store can grow before its disk is down to the reserve.",
                    room_bytes.saturating_sub(stored_bytes),
                ),
            ];
            all.extend(sizes.map(|(name, help, bytes)| Metric::gauge(name, help, bytes as f64)));
        }
        all
    }
}
