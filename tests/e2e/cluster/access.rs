//! What each user of NATS can and cannot do, tried in the server's own protocol.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use nkeys::KeyPair;
use sandkeep_testkit::{DEADLINE, NatsServer};
use sandkeep_tests::{Value, World, cases, json, missing, repository, text};

use super::url;

cases![
    nobody_but_its_owner_writes_an_event_or_changes_the_stream: NATS_ONLY,
    a_message_that_does_not_decode_is_answered_and_services_can_be_found: NATS_ONLY,
    a_process_in_a_sandbox_cannot_reach_the_bus: NATS_ONLY,
    wrong_credentials_and_a_missing_service_are_named: NATS_ONLY,
    tls_is_checked_on_both_sides: EMBEDDED_ONLY,
    a_creds_file_is_a_login: EMBEDDED_ONLY,
];

const STREAM: &str = "SANDKEEP_EVENTS";

struct Raw(BufReader<TcpStream>);

impl Raw {
    fn connect(w: &World, user: &str) -> Self {
        let stream = TcpStream::connect(w.nats.as_ref().unwrap().address()).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut raw = Self(BufReader::new(stream));
        let options =
            json!({ "user": user, "pass": "only-for-tests", "verbose": false, "headers": true });
        raw.send(&format!("CONNECT {options}\r\nSUB _INBOX.{user} 1"));
        raw
    }

    /// Returns what the server said until it had dealt with that.
    fn send(&mut self, lines: &str) -> String {
        write!(self.0.get_mut(), "{lines}\r\nPING\r\n").unwrap();
        std::iter::repeat_with(|| self.line()).take_while(|line| line != "PONG").collect()
    }

    fn line(&mut self) -> String {
        let mut line = Vec::new();
        assert!(self.0.read_until(b'\n', &mut line).unwrap() > 0);
        String::from_utf8_lossy(&line).trim_end().to_owned()
    }

    fn publish(&mut self, subject: &str, reply: &str, body: &str) -> String {
        self.send(&format!("PUB {subject} {reply} {}\r\n{body}", body.len()))
    }

    fn request(&mut self, user: &str, subject: &str, body: &str) -> String {
        write!(self.0.get_mut(), "PUB {subject} _INBOX.{user} {}\r\n{body}\r\n", body.len())
            .unwrap();
        let head =
            std::iter::repeat_with(|| self.line()).find(|line| line.starts_with("MSG")).unwrap();
        let mut reply = vec![0; head.rsplit(' ').next().unwrap().parse().unwrap()];
        self.0.read_exact(&mut reply).unwrap();
        String::from_utf8_lossy(&reply).into_owned()
    }
}

fn nobody_but_its_owner_writes_an_event_or_changes_the_stream(w: &mut World) {
    w.run("true");
    let before = w.events("--all");
    let event = format!("sandkeep.v1.evt.{}.policy.changed", text(&before[1]["sandbox_id"]));
    let api = |verb: &str| format!("$JS.API.{verb}.{STREAM}");
    for user in ["auditor", "client", "guard"] {
        let mut raw = Raw::connect(w, user);
        let changes =
            ["STREAM.DELETE", "STREAM.PURGE", "STREAM.UPDATE", "STREAM.MSG.DELETE"].map(api);
        for subject in changes.iter().chain([&event]) {
            assert!(
                raw.publish(subject, "", "").contains("Permissions Violation"),
                "{user} {subject}"
            );
        }
    }
    let refusal = Raw::connect(w, "auditor").publish("sandkeep.v1.rpc.policy.change", "", "");
    assert!(refusal.contains("Permissions Violation"));

    // Nor by having the server, or a service, send a reply or a delivery there.
    for user in ["auditor", "client"] {
        let mut raw = Raw::connect(w, user);
        raw.publish(&api("STREAM.INFO"), &event, "");
        raw.publish("$SRV.PING", &event, "");
        raw.publish("sandkeep.v1.rpc.policy.get", &event, "");
        for target in [event.clone(), api("STREAM.PURGE"), api("STREAM.DELETE")] {
            let config =
                json!({ "deliver_subject": target, "headers_only": true, "ack_policy": "none" });
            let create = json!({ "stream_name": STREAM, "config": config }).to_string();
            Raw::connect(w, user).request(user, &api("CONSUMER.CREATE"), &create);
        }
    }
    w.json("policy list");
    w.set("SANDKEEP_NATS_URL", &url(w, "auditor"));
    assert_eq!(w.events("--all"), before);
    w.try_host("sandkeep nodes").exits(1).says("may not use");
    w.try_host("SANDKEEP_TRACE=zz sandkeep events --all").exits(2).says("SANDKEEP_TRACE");
    assert!(Raw::connect(w, "policy").request("policy", &event, "").contains("\"seq\""));
}

fn a_message_that_does_not_decode_is_answered_and_services_can_be_found(w: &mut World) {
    for subject in ["policy.get", "guard.judge", "snapshot.test.find", "runtime.test.undo"] {
        let reply = Raw::connect(w, "client").request(
            "client",
            &format!("sandkeep.v1.rpc.{subject}"),
            "\u{c1}",
        );
        assert!(reply.contains("cannot decode"), "{reply}");
    }
    w.run("true");
    let stats = Raw::connect(w, "auditor").request("auditor", "$SRV.STATS.sandkeep-runtime", "");
    let stats: Value = serde_json::from_str(&stats).unwrap();
    let of = |name| {
        stats["endpoints"].as_array().unwrap().iter().find(|one| one["name"] == name).unwrap()
    };
    assert_eq!(
        json!([
            stats["metadata"]["node"],
            of("start_run")["num_requests"],
            of("undo")["num_errors"]
        ]),
        json!(["test", 1, 1])
    );
}

fn a_process_in_a_sandbox_cannot_reach_the_bus(w: &mut World) {
    let address = w.nats.as_ref().unwrap().address().replace(':', "/");
    let greeting = format!("bash -c 'head -c 4 < /dev/tcp/{address}'");
    assert_eq!(w.host(&greeting), "INFO");
    w.try_run("", &greeting).exits(1).says("refused");
    w.write("../urls.yaml", "preset: {name: urls}\nenv: {allow: ['*_URL']}");
    w.set("OTHER_URL", "passed");
    w.host("sandkeep policy add --from-file ../urls.yaml");
    assert_eq!(w.run("echo $OTHER_URL"), "passed");
    assert!(!w.run("env; cat /proc/[0-9]*/environ 2>/dev/null || true").contains("only-for-tests"));
}

fn wrong_credentials_and_a_missing_service_are_named(w: &mut World) {
    w.run("true");
    w.kill_service("policy");
    w.sandkeep("policy allow a.test").refuses(1, "the policy service is not running");
    w.set("SANDKEEP_NATS_URL", &url(w, "nobody"));
    w.sandkeep("list").refuses(1, "did not accept the credentials");
    w.set("SANDKEEP_NATS_CREDS", "absent.creds");
    w.sandkeep("list").exits(1).says("absent.creds");
    assert!(!w.exists("../../state/daemon"));
}

fn tls_is_checked_on_both_sides(w: &mut World) {
    if !w.has("openssl") {
        return;
    }
    w.host(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1'
        for name in ca other; do $new -subj /CN=$name -keyout $name.key -out $name.pem; done
        $new -subj /CN=leaf -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
        chmod 644 *",
    );
    let at = w.path("").display().to_string();
    let tls = format!(
        "tls {{ cert_file: '{at}leaf.pem', key_file: '{at}leaf.key', ca_file: '{at}ca.pem', verify: true }}"
    );
    let (Some(secure), Some(plain)) =
        (NatsServer::start_with(&format!("jetstream {{}}\n{tls}")), NatsServer::start())
    else {
        return;
    };
    w.set("SANDKEEP_NATS_URL", &format!("tls://{}", secure.address()));
    let ours = "SANDKEEP_NATS_CERT=leaf.pem SANDKEEP_NATS_KEY=leaf.key";
    let mut service = w.spawn(&format!("SANDKEEP_NATS_CA=ca.pem {ours} exec sandkeep-policy"));
    service.wait_for("is ready");
    let events = |variables: &str| w.try_host(&format!("{variables} sandkeep events --all"));
    events(&format!("SANDKEEP_NATS_CA=ca.pem {ours}")).exits(0);
    events(&format!("SANDKEEP_NATS_CA=other.pem {ours}")).refuses(1, "TLS");
    events("SANDKEEP_NATS_CA=ca.pem").refuses(1, "TLS");
    let python = crate::agents::installed().join("python/bin/python");
    if python.exists() {
        w.write("audit.py", std::fs::read(repository().join("examples/audit.py")).unwrap());
        let subscriber = format!(
            "SANDKEEP_NATS_CA=ca.pem {ours} {} audit.py $SANDKEEP_NATS_URL 9",
            python.display()
        );
        w.try_host(&subscriber).exits(1).says("SANDKEEP_EVENTS ends before 9");
    } else {
        missing("the Python that .ci/install-python sets up");
    }
    events(&format!("SANDKEEP_NATS_CA=ca.pem SANDKEEP_NATS_URL={}", plain.url())).exits(1);
}

fn token(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let body = json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "iat": 1, "nats": claims });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body];
    let signed = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

fn a_creds_file_is_a_login(w: &mut World) {
    let (operator, user) = (KeyPair::new_operator(), KeyPair::new_user());
    let [system, ours] = [(); 2].map(|()| KeyPair::new_account());
    let account = |key: &KeyPair, disk: i8| {
        let limits = json!({ "conn": -1, "subs": -1, "data": -1, "payload": -1, "disk_storage": disk, "streams": -1, "consumer": -1 });
        format!(
            "{}: \"{}\"",
            key.public_key(),
            token(&operator, key, json!({ "type": "account", "limits": limits }))
        )
    };
    let config = format!(
        "jetstream {{}}\noperator: \"{}\"\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{ {}, {} }}",
        token(&operator, &operator, json!({ "type": "operator" })),
        system.public_key(),
        account(&system, 0),
        account(&ours, -1)
    );
    let Some(server) = NatsServer::start_with(&config) else { return };
    let login =
        token(&ours, &user, json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 }));
    let block =
        |name, text| format!("-----BEGIN {name}-----\r\n{text}\r\n------END {name}------\r\n\r\n");
    w.write(
        "user.creds",
        block("NATS USER JWT", login) + &block("USER NKEY SEED", user.seed().unwrap()),
    );
    w.set("SANDKEEP_NATS_URL", &server.address());
    w.sandkeep("events --all").refuses(1, "did not accept the credentials");
    w.set("SANDKEEP_NATS_CREDS", "user.creds");
    let mut service = w.spawn("exec sandkeep-policy");
    service.wait_for("is ready");
    w.sandkeep("events --all").exits(0);
}
