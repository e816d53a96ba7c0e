//! The snapshot service as a process of its own.

use sandkeep_config::Environment;
use sandkeep_rpc::Link;
use sandkeep_s3::{S3Store, Settings};
use sandkeep_service::Serving;
use sandkeep_types::Result;

fn main() -> std::process::ExitCode {
    sandkeep_service::standalone(sandkeep_protocol::Service::Snapshot, start)
}

async fn start(link: Link, environment: Environment) -> Result<Serving> {
    if let Some(settings) = Settings::parse(&|name| std::env::var(name).ok())?
        && let Some(in_nats) = link.bus().blob_store()
    {
        tracing::info!("snapshots are pushed to {settings}");
        in_nats.redirect(Box::new(S3Store::new(settings, link.bus().log_id().await?)?))?;
    }
    sandkeep_snapshot_service::start(link, environment).await
}
