//! Starting and ending what serves a world: its daemon, or its services on NATS.

use rustix::process::{Pid, Signal, kill_process};
use sandkeep_testkit::wait_until;

use crate::{Process, Setup, World, is_running};

const SERVICES: [&str; 4] = ["policy", "guard", "snapshot", "runtime"];

impl World {
    /// Needed only after [`World::halt_services`]. The daemon starts with the next command.
    pub fn start_services(&mut self) {
        if self.setup == Setup::Nats {
            self.services = SERVICES.map(|name| self.spawn_service(name, "")).into();
            self.services.iter_mut().for_each(|service| service.wait_for("is ready"));
        }
    }

    /// With its own user on NATS. `variables` are assignments for the shell.
    pub fn spawn_service(&self, name: &str, variables: &str) -> Process {
        let url = self.nats.as_ref().expect("a world on NATS").url_for(name);
        self.spawn(&format!("cd /; SANDKEEP_NATS_URL={url} {variables} exec sandkeep-{name}"))
    }

    /// Ends one of the world's own services as a crash would.
    pub fn kill_service(&mut self, name: &str) {
        let service = &mut self.services[SERVICES.iter().position(|one| *one == name).unwrap()];
        service.signal(Signal::KILL);
        wait_until("the service has gone", || service.has_ended());
    }

    /// Sends `signal` to the daemon or to each service, and waits until they have gone.
    pub fn halt_services(&mut self, signal: Signal) {
        self.end_daemon(signal);
        if signal == Signal::KILL {
            self.services.iter_mut().for_each(|service| service.signal(signal));
        }
        // Runtime goes first, since its last requests need the others.
        while let Some(mut service) = self.services.pop() {
            service.signal(signal);
            service.finish().exits(if signal == Signal::KILL { 137 } else { 0 });
        }
    }

    pub fn restart_services(&mut self, signal: Signal) {
        self.halt_services(signal);
        self.start_services();
    }

    /// The process of this world's daemon, if one is running.
    pub fn daemon(&self) -> Option<u32> {
        let ask = || self.try_host("exec sandkeep daemon status --json");
        let pid = (self.setup != Setup::Nats).then(ask)?.json()["pid"].as_u64()?;
        pid.try_into().ok()
    }

    /// The supervisors of detached runs outlive the services, and would start a new daemon.
    pub(crate) fn end_workers(&self) {
        let own_state = format!("SANDKEEP_HOME={}/", self.top().display());
        let is_own_worker = |pid: &u32| {
            let read = |name| std::fs::read_to_string(format!("/proc/{pid}/{name}"));
            read("cmdline").is_ok_and(|line| line.split('\0').nth(1) == Some("worker"))
                && read("environ")
                    .is_ok_and(|all| all.split('\0').any(|one| one.starts_with(&own_state)))
        };
        let all = std::fs::read_dir("/proc").unwrap().flatten();
        for pid in all.filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(is_own_worker)
        {
            let _ = kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::KILL);
        }
    }

    pub(crate) fn end_daemon(&self, signal: Signal) {
        if let Some(daemon) = self.daemon() {
            let _ = kill_process(Pid::from_raw(daemon.cast_signed()).unwrap(), signal);
            wait_until("the daemon has gone", || !is_running(daemon));
        }
    }
}
