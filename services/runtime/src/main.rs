//! The runtime service as a process of its own.

fn main() -> std::process::ExitCode {
    sandkeep_service::standalone(
        sandkeep_protocol::Service::Runtime,
        sandkeep_runtime_service::start,
    )
}
