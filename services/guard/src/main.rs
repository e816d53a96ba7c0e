//! The guard service as a process of its own.

fn main() -> std::process::ExitCode {
    sandkeep_service::standalone(sandkeep_protocol::Service::Guard, sandkeep_guard_service::start)
}
