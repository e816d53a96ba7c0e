//! Asks the policy, records the verdict, and remembers what is open so that a new policy can close it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use sandkeep_confine::Network;
use sandkeep_policy::{
    Address, Connection, Denial, Host, HttpRequest, Mode, Policy, Requester, Roots, Route, Verdict,
};
use sandkeep_types::HostPath;

use crate::decision::{Decision, Sink, summarise};
use crate::dial::{Dialer, Via};
use crate::peer;
use crate::refusal::Refusal;
use crate::session::Session;

/// Where a session may go. The name was looked up once, and only these addresses are dialled.
pub struct Target {
    pub session: Arc<Session>,
    pub host: Host,
    pub port: u16,
    pub addresses: Vec<Address>,
    pub via: Option<Via>,
}

impl Target {
    pub fn authority(&self) -> String {
        self.host.authority(self.port)
    }
}

/// What is going on at a target.
enum Use {
    Connection(Mode),
    Request(HttpRequest),
}

/// Holds a use open to review until it is dropped.
pub struct Ticket {
    pub route: Route,
    number: u64,
    state: Arc<Mutex<State>>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.state.lock().uses.remove(&self.number);
    }
}

/// One lock covers a verdict and its entry in `uses`, so a change of policy cannot fall between.
struct State {
    rules: Rules,
    uses: HashMap<u64, (Arc<Target>, Use)>,
    issued: u64,
}

struct Rules {
    policy: Arc<Policy>,
    /// Each link that a `binaries` list names, after the executable that it leads to.
    links: Vec<(PathBuf, PathBuf)>,
}

impl Rules {
    fn new(policy: Arc<Policy>) -> Self {
        let roots = Roots { home: Path::new("/"), workspace: Path::new("/") };
        let named = policy.binaries().into_iter().filter(|binary| binary.is_literal());
        let named = named.map(|binary| binary.base(roots));
        let links = named.filter_map(|name| Some((name.canonicalize().ok()?, name))).collect();
        Self { policy, links }
    }

    fn connect(&self, session: &Session, host: &Host, port: u16) -> Result<Connection, Denial> {
        let client = match session.programs.get() {
            Some(Some(programs)) => {
                let links = self.links.iter().filter(|(real, _)| programs.contains(real));
                Requester::Known(
                    programs.iter().chain(links.map(|(_, name)| name)).cloned().collect(),
                )
            }
            _ => Requester::Unknown,
        };
        self.policy.connect(host, port, &client)
    }

    /// Any of the addresses may be the one in use, so all must pass.
    fn route(&self, target: &Target) -> Result<Route, Denial> {
        let connection = self.connect(&target.session, &target.host, target.port)?;
        let mut routes = target.addresses.iter().map(|address| connection.dial(*address));
        let first = routes.next().unwrap_or_else(|| connection.dial(Address::Unknown))?;
        routes.try_for_each(|route| route.map(drop)).map(|()| first)
    }
}

pub struct Gate {
    pub sink: Sink,
    state: Arc<Mutex<State>>,
    network: Network,
}

impl Gate {
    pub fn new(policy: Arc<Policy>, sink: Sink, network: Network) -> Self {
        let state = State { rules: Rules::new(policy), uses: HashMap::new(), issued: 0 };
        Self { sink, state: Arc::new(Mutex::new(state)), network }
    }

    pub fn policy(&self) -> Arc<Policy> {
        Arc::clone(&self.state.lock().rules.policy)
    }

    pub fn has_admitted_any(&self) -> bool {
        self.state.lock().issued > 0
    }

    async fn identify(&self, policy: &Policy, session: &Session, host: &Host, port: u16) {
        if policy.needs_client(host, port) {
            let (network, ends) = (self.network.clone(), session.ends);
            let search = || tokio::task::spawn_blocking(move || peer::programs(&network, ends));
            session.programs.get_or_init(|| async { search().await.ok().flatten() }).await;
        }
    }

    /// Finds where `host` is, if the session may go there. A denied name is not looked up.
    pub async fn locate(
        &self,
        dialer: &Dialer,
        session: &Arc<Session>,
        (host, port): (Host, u16),
        via: Option<Via>,
    ) -> Result<Arc<Target>, Refusal> {
        self.sink.check_room()?;
        self.identify(&self.policy(), session, &host, port).await;
        let mut target =
            Target { session: Arc::clone(session), host, port, addresses: vec![], via };
        let connection = self.state.lock().rules.connect(session, &target.host, port);
        let connection = connection.map_err(|denial| self.deny(&target, None, denial))?;

        let is_delegated = target.via.is_some() && !connection.depends_on_address();
        let mut denials = Vec::new();
        for address in dialer.addresses(&target.host, is_delegated).await? {
            match connection.dial(address) {
                Ok(_) => target.addresses.push(address),
                Err(denial) => denials.push((denial, address)),
            }
        }
        // Another address might be let through by another rule, with other requests.
        if connection.depends_on_address() {
            target.addresses.truncate(1);
        }
        match denials.into_iter().next() {
            Some((denial, address)) if target.addresses.is_empty() => {
                let _ = self.sink.record(Decision {
                    address: address.private(),
                    ..decision(&target, None, Verdict::Deny(denial.clone()))
                });
                Err(Refusal::Denied(denial))
            }
            _ => Ok(Arc::new(target)),
        }
    }

    /// The connection itself. Where it is inspected, its requests are recorded in its place.
    pub fn admit(&self, target: &Arc<Target>) -> Result<Ticket, Refusal> {
        let mut state = self.state.lock();
        let route = state.rules.route(target).map_err(|denial| self.deny(target, None, denial))?;
        if route.mode() == Mode::Tunnel {
            self.sink.record(decision(target, None, Verdict::Allow(route.rule().clone())))?;
        }
        Ok(self.issue(&mut state, target, Use::Connection(route.mode()), route))
    }

    pub async fn admit_request(
        &self,
        target: &Arc<Target>,
        request: &HttpRequest,
    ) -> Result<Ticket, Refusal> {
        self.identify(&self.policy(), &target.session, &target.host, target.port).await;
        let mut state = self.state.lock();
        let route = state.rules.route(target).map_err(|denial| self.deny(target, None, denial))?;
        match route.request(request) {
            Verdict::Deny(denial) => return Err(self.deny(target, Some(request), denial)),
            verdict => self.sink.record(decision(target, Some(request), verdict))?,
        }
        Ok(self.issue(&mut state, target, Use::Request(request.clone()), route))
    }

    fn issue(&self, state: &mut State, target: &Arc<Target>, what: Use, route: Route) -> Ticket {
        state.issued += 1;
        state.uses.insert(state.issued, (Arc::clone(target), what));
        Ticket { route, number: state.issued, state: Arc::clone(&self.state) }
    }

    pub fn deny(&self, target: &Target, request: Option<&HttpRequest>, denial: Denial) -> Refusal {
        let _ = self.sink.record(decision(target, request, Verdict::Deny(denial.clone())));
        Refusal::Denied(denial)
    }

    /// Returns when every session that `policy` does not allow has been closed.
    pub async fn swap(&self, policy: Arc<Policy>) {
        let open: Vec<_> = self.state.lock().uses.values().map(|(at, _)| Arc::clone(at)).collect();
        for target in open {
            self.identify(&policy, &target.session, &target.host, target.port).await;
        }
        let rules = Rules::new(policy);
        let mut closed: Vec<Arc<Session>> = Vec::new();
        {
            let mut state = self.state.lock();
            state.rules = rules;
            for (target, what) in state.uses.values() {
                let is_closed = closed.iter().any(|session| Arc::ptr_eq(session, &target.session));
                if !is_closed && !self.still_allows(&state.rules, target, what) {
                    closed.push(Arc::clone(&target.session));
                }
            }
        }
        closed.iter().for_each(|session| session.tasks.cancel());
        for session in closed {
            session.tasks.ended().await;
        }
    }

    fn still_allows(&self, rules: &Rules, target: &Target, what: &Use) -> bool {
        let (request, denial) = match (rules.route(target), what) {
            (Err(denial), _) => (None, denial),
            // What is in a tunnel cannot be inspected after the fact. The client will reconnect.
            (Ok(route), Use::Connection(was)) => {
                return *was == Mode::Inspect || route.mode() == *was;
            }
            (Ok(route), Use::Request(request)) => match route.request(request) {
                Verdict::Deny(denial) => (Some(request), denial),
                _ => return true,
            },
        };
        self.deny(target, request, denial);
        false
    }
}

fn decision(target: &Target, request: Option<&HttpRequest>, verdict: Verdict) -> Decision {
    let programs = target.session.programs.get().and_then(Option::as_ref);
    Decision {
        host: target.host.clone(),
        port: Some(target.port),
        address: None,
        request: request.and_then(summarise),
        program: programs.and_then(|programs| HostPath::new(programs.first()?).ok()),
        verdict,
    }
}

/// A denial that is the proxy's own, and that no grant changes.
pub fn objection(route: &Route, reason: String, hint: &str) -> Denial {
    Denial { rule: Some(route.rule().clone()), reason, hint: hint.to_owned(), grantable: false }
}
