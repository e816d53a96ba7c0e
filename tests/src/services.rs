//! Starting and ending what serves a world: its daemon, or its services on NATS.

use rustix::process::{Pid, Signal, kill_process};
use sandkeep_testkit::wait_until;

use crate::{Setup, World, is_running};

const SERVICES: [&str; 4] = ["policy", "guard", "snapshot", "runtime"];

impl World {
    /// Needed only after [`World::halt_services`]. The daemon starts with the next command.
    pub fn start_services(&mut self) {
        if self.setup == Setup::Nats {
            let start = |name| self.spawn(&format!("cd /; exec sandkeep-{name}"));
            self.services = SERVICES.map(start).into();
            self.services.iter_mut().for_each(|service| service.wait_for("is ready"));
        }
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

    pub(crate) fn end_daemon(&self, signal: Signal) {
        if let Some(daemon) = self.daemon() {
            let _ = kill_process(Pid::from_raw(daemon.cast_signed()).unwrap(), signal);
            wait_until("the daemon has gone", || !is_running(daemon));
        }
    }
}
