//! The policy service as a process of its own.

fn main() -> std::process::ExitCode {
    sandkeep_service::standalone(sandkeep_protocol::Service::Policy, sandkeep_policy_service::start)
}
