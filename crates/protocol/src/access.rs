//! Who may do what on NATS, as the server's configuration.

use sandkeep_types::Partition;

use crate::Service;
use crate::event::TYPES;
use crate::subject::{self, BUCKET, STREAM};

const SERVICES: [Service; 4] =
    [Service::Policy, Service::Guard, Service::Snapshot, Service::Runtime];
const INBOXES: &str = "_INBOX.>";
/// Where replies to another account go.
const REPLIES: &str = "_R_.>";
const JETSTREAM: &str = "$JS.API.>";
const DISCOVERY: &str = "$SRV.>";

fn rpc(service: Service) -> String {
    subject::rpc_at(service, "*", "*")
}

fn api(verbs: &[&str], stream: &str) -> Vec<String> {
    verbs.iter().map(|verb| format!("$JS.API.{}", verb.replace('%', stream))).collect()
}

fn reading(stream: &str) -> Vec<String> {
    let verbs = [
        "STREAM.INFO.%",
        "STREAM.MSG.GET.%",
        "CONSUMER.CREATE.%",
        "CONSUMER.MSG.NEXT.%.*",
        "CONSUMER.DELETE.%.*",
    ];
    api(&verbs, stream)
}

fn service(service: Service) -> String {
    let events = TYPES.iter().filter(|(_, owner, _)| *owner == service);
    let events = events.map(|(kind, ..)| subject::everyones(kind));
    let mut publish: Vec<_> =
        events.flat_map(|first| [subject::within("*", &first), first]).collect();
    publish.extend(reading("*").into_iter().chain(api(&["STREAM.CREATE.%"], STREAM)));
    publish.extend([INBOXES, REPLIES].map(String::from));
    let mut subscribe = vec![rpc(service), INBOXES.into(), DISCOVERY.into()];
    match service {
        Service::Policy => {
            let further = (1..Partition::MAX_COUNT).map(|number| format!("{STREAM}_{number}"));
            publish.extend(further.flat_map(|stream| api(&["STREAM.CREATE.%"], &stream)));
        }
        Service::Snapshot => {
            publish.extend(api(&["STREAM.MSG.DELETE.%"], "*"));
            let verbs = [
                "STREAM.*.%",
                "STREAM.MSG.GET.%",
                "DIRECT.GET.%.>",
                "CONSUMER.*.%",
                "CONSUMER.*.%.>",
            ];
            publish.extend(api(&verbs, &format!("OBJ_{BUCKET}")));
            publish.extend([format!("$O.{BUCKET}.>"), format!("$JS.FC.OBJ_{BUCKET}.>")]);
        }
        // It starts commands, which are clients, with its own credentials.
        Service::Runtime => {
            publish.extend(SERVICES.into_iter().chain([Service::Supervisor]).map(rpc));
            subscribe.push(rpc(Service::Supervisor));
        }
        _ => {}
    }
    user(&service.to_string(), &publish, &subscribe)
}

fn user(name: &str, publish: &[String], subscribe: &[String]) -> String {
    let list = |subjects: &[String]| -> String {
        subjects.iter().map(|subject| format!("\n          \"{subject}\"")).collect()
    };
    // No wildcard can stand for just the log's streams.
    let is_snapshot = name == Service::Snapshot.to_string();
    let denied = if is_snapshot { Vec::new() } else { reading(&format!("OBJ_{BUCKET}")) };
    format!(
        "      {{ user: {name}, password: $SANDKEEP_{}_PASSWORD, permissions: {{\n        \
         publish: {{ allow: [{}\n        ], deny: [{}\n        ] }}\n        subscribe: [{}\n        ]\n      }} }}\n",
        name.to_uppercase(),
        list(publish),
        list(&denied),
        list(subscribe)
    )
}

/// A request with its replies, which go on for as long as the work does.
fn export(subject: &str, longest: &str) -> String {
    format!(
        "      {{ service: \"{subject}\", response_type: stream, response_threshold: \"{longest}\" }}\n"
    )
}

fn import(account: &str, subject: &str) -> String {
    format!("      {{ service: {{ account: {account}, subject: \"{subject}\" }} }}\n")
}

/// The text of `deploy/nats-accounts.conf`.
pub fn accounts() -> String {
    let (requests, supervisors) = (SERVICES.map(rpc), rpc(Service::Supervisor));
    let offered: Vec<_> =
        [JETSTREAM, DISCOVERY].map(String::from).into_iter().chain(requests.clone()).collect();
    let longest = |subject: &str| if subject.starts_with('$') { "1m" } else { "24h" };
    let exports: String = offered.iter().map(|one| export(one, longest(one))).collect();
    let imports =
        |count| offered.iter().take(count).map(|one| import("SERVICES", one)).collect::<String>();

    let mut publish = [reading("*"), vec![DISCOVERY.into()]].concat();
    let auditor = user("auditor", &publish, &[INBOXES.into()]);
    publish.extend(requests.into_iter().chain([
        supervisors.clone(),
        INBOXES.into(),
        REPLIES.into(),
    ]));
    let client = user("client", &publish, &[supervisors.clone(), INBOXES.into()]);
    let account = |name: &str, parts: &[(&str, String)], more: &str| {
        let parts = parts.iter().map(|(key, items)| format!("    {key}: [\n{items}    ]\n"));
        format!("  {name} {{\n{more}{}  }}\n", parts.collect::<String>())
    };
    let services = [
        ("users", SERVICES.map(service).concat()),
        ("exports", exports),
        ("imports", import("CLIENTS", &supervisors)),
    ];
    let clients = [
        ("users", client),
        ("exports", export(&supervisors, "1m")),
        ("imports", imports(usize::MAX)),
    ];
    format!(
        "# Generated by `UPDATE=1 cargo test -p sandkeep-protocol`.\n#\n\
         # NATS does not check the subject that a request wants its reply on. Clients and auditors have\n\
         # accounts of their own, so that they cannot have the server write to the log for them.\n\n\
         accounts {{\n{}{}{}}}\n",
        account("SERVICES", &services, "    jetstream: enabled\n"),
        account("CLIENTS", &clients, ""),
        account("AUDITORS", &[("users", auditor), ("imports", imports(2))], "")
    )
}
