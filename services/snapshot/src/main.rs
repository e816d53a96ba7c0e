//! The snapshot service as a process of its own.

fn main() -> std::process::ExitCode {
    sandkeep_service::standalone(
        sandkeep_protocol::Service::Snapshot,
        sandkeep_snapshot_service::start,
    )
}
