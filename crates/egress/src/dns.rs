//! The sandbox's name server. It answers from the policy alone, and asks nobody.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sandkeep_policy::{Denial, Host, Ports, Requester, Verdict};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;

use crate::proxy::Shared;
use crate::stand_ins::USUAL_PORTS;
use crate::wanted_port::{program_of, wanted_port};
use crate::{Decision, peer};

const TTL_SECONDS: u32 = 5;
/// A resolver asks for each type of record, and then again. That is recorded once.
const ONE_LOOKUP: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
enum Answer {
    Address(Ipv4Addr),
    /// The name exists, with no record of that type.
    Nothing,
    Denied,
}

pub async fn serve(shared: Arc<Shared>, socket: UdpSocket) {
    let (mut stub, mut query) = (Stub { shared, last_denied: None }, [0; 1232]);
    loop {
        let Ok((length, client)) = socket.recv_from(&mut query).await else { continue };
        if let Some(reply) =
            reply(&query[..length], |host, is_a| stub.decide(host, is_a, client.port()))
        {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

struct Stub {
    shared: Arc<Shared>,
    last_denied: Option<(Host, Instant)>,
}

impl Stub {
    fn decide(&mut self, host: Host, wants_address: bool, client: u16) -> Answer {
        let shared = &self.shared;
        if host.name().is_some_and(|name| name.rsplit('.').next() == Some("localhost")) {
            return if wants_address {
                Answer::Address(Ipv4Addr::LOCALHOST)
            } else {
                Answer::Nothing
            };
        }
        let command = || peer::command_at(&shared.network, client).unwrap_or_default();
        let ports = match shared.gate.policy().resolve(&host) {
            Ok(ports) => ports,
            // The question comes with the connection, which has a port.
            // A yes would give ssh neither a key nor its host's settings.
            Err(denial)
                if shared.asker.as_ref().is_some_and(|asker| asker.would_ask(&denial))
                    && program_of(&command()) != "ssh" =>
            {
                Ports::Only(USUAL_PORTS.into_iter().chain(wanted_port(&command(), &host)).collect())
            }
            Err(denial) => {
                if !self
                    .last_denied
                    .as_ref()
                    .is_some_and(|(last, at)| *last == host && at.elapsed() < ONE_LOOKUP)
                {
                    self.last_denied = Some((host.clone(), Instant::now()));
                    report(shared, host, denial, &command());
                }
                return Answer::Denied;
            }
        };
        match wants_address.then(|| shared.stand_ins.lock().for_name(shared, host, &ports)) {
            Some(IpAddr::V4(ip)) => Answer::Address(ip),
            _ => Answer::Nothing,
        }
    }
}

/// With the port that `command` wants, so that the hint allows the connection too.
fn report(shared: &Shared, host: Host, denial: Denial, command: &[String]) {
    let port = wanted_port(command, &host);
    let at_port =
        port.and_then(|port| shared.gate.policy().connect(&host, port, &Requester::Any).err());
    let mut denial = at_port.unwrap_or(denial);
    if program_of(command) == "ssh" && denial.grantable {
        denial.hint = ssh_hint(&host, port);
    }
    let _ = shared.gate.sink.record(Decision::on_host(host, port, Verdict::Deny(denial)));
}

pub(crate) fn ssh_hint(host: &Host, port: Option<u16>) -> String {
    let to = port.filter(|port| *port != 22).map_or(host.to_string(), |port| host.authority(port));
    format!("run with `--ssh {to}`, which keeps your keys outside")
}

fn reply(query: &[u8], decide: impl FnOnce(Host, bool) -> Answer) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    let [question] = &query.questions[..] else { return None };
    reply.questions.push(question.clone());
    let host = question.qname.to_string().parse().ok().filter(|host: &Host| host.name().is_some());
    let wants_address = question.qtype == QTYPE::TYPE(TYPE::A);
    match host.map_or(Answer::Denied, |host| decide(host, wants_address)) {
        Answer::Address(ip) => {
            let (name, data) = (question.qname.clone(), RData::A(ip.into()));
            reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, data));
        }
        Answer::Nothing => {}
        Answer::Denied => *reply.rcode_mut() = RCODE::NameError,
    }
    reply.build_bytes_vec_compressed().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01A\x04test\0\0\x01\0\x01";

    #[test]
    fn a_query_is_answered_and_no_damage_to_it_is_fatal() {
        let found = |host: Host, _| {
            assert_eq!(host.to_string(), "a.test");
            Answer::Address([127, 64, 0, 1].into())
        };
        assert!(reply(QUERY, found).unwrap().ends_with(&[127, 64, 0, 1]));
        for at in 0..QUERY.len() {
            reply(&QUERY[..at], |_, _| Answer::Nothing);
            for byte in 0..=u8::MAX {
                let mut damaged = QUERY.to_vec();
                damaged[at] = byte;
                reply(&damaged, |_, _| Answer::Nothing);
            }
        }
    }
}
