//! Keeps the files that are generated from this crate up to date.

use std::fmt::Write;

use crate::{
    Service, container, event, guard, node, plan, policy, runs, runtime, snapshot, subject,
    supervisor, transfer, wire,
};

/// Its service, operation, type and reply.
pub type Request = (Service, &'static str, &'static str, &'static str);

pub struct Message {
    pub name: &'static str,
    pub attributes: &'static [&'static str],
    pub fields: &'static [(&'static str, &'static str, &'static [&'static str])],
}

const INTRODUCTION: &str = "# Subjects and events

Generated from `crates/protocol` by `UPDATE=1 cargo test -p sandkeep-protocol`.

Payloads are MessagePack maps. Fields and types are only ever added, so pass over those that you do not know. In a name that
is a token of a subject, `_` is written `__` and `.` is `_d`. Ids, digests and times are strings; a path is a string, or binary
if it is not UTF-8. A type that is not listed here is in `cargo doc -p sandkeep-protocol`.

## Events

Each has the fields of [Header](#header), and `data`. `ID` is a sandbox's or a plan's; all zeros has the user-wide layers.

| Type | Subject | Written by | `data` |
|---|---|---|---|
";
const REQUESTS: &str = "
## Requests

A request may add `trace`, 32 hex digits. Its reply is `{\"Ok\": …}` or `{\"Err\": {kind, message, hint}}`, on a subject under
`_INBOX`. Until then messages with the header `Sandkeep-Answer` may come there: `alive` each second, `progress`, or a last
`failed` with an error in JSON.

| Subject | Request | Reply |
|---|---|---|
";

fn comment(attributes: &[&str]) -> String {
    let lines = attributes.iter().filter(|one| one.starts_with("doc"));
    let lines = lines.filter_map(|one| Some(one.split_once('"')?.1.rsplit_once('"')?.0.trim()));
    lines.collect::<Vec<_>>().join(" ").replace("[`", "`").replace("`]", "`").replace("crate::", "")
}

fn page() -> Result<String, std::fmt::Error> {
    macro_rules! all {
        ($list:ident: $($module:ident)*) => { [$($module::$list),*].into_iter().flatten() };
    }
    let messages: Vec<_> =
        all!(MESSAGES: event container guard node plan policy runs runtime snapshot supervisor transfer wire).collect();
    let link = |name: &str| match messages.iter().filter(|one| one.name == name).count() {
        1 => format!("[{name}](#{})", name.to_lowercase()),
        _ => format!("`{name}`"),
    };
    let mut page = INTRODUCTION.to_owned();
    for (kind, owner, data) in event::TYPES {
        let subject = subject::event_at(kind, "ID", "NAME", "NODE");
        // These only give a second name to a type.
        let data = if data.starts_with("Egress") {
            "Egress"
        } else if data.starts_with("Tool") {
            "ToolUse"
        } else {
            data
        };
        writeln!(page, "| `{kind}` | `{subject}` | {owner} | {} |", link(data))?;
    }
    page.push_str(REQUESTS);
    for (service, operation, request, reply) in
        all!(CALLS: policy guard runtime runs container plan node snapshot transfer supervisor)
    {
        let place = if *service == Service::Supervisor { "RUN" } else { "NODE" };
        let subject = subject::rpc_at(*service, place, operation);
        writeln!(page, "| `{subject}` | {} | {} |", link(request), link(reply))?;
    }
    page.push_str("\n## Types\n");
    for Message { name, attributes, fields } in &messages {
        let fields = fields.iter().map(|(name, kind, attributes)| {
            let renamed = attributes.iter().find(|one| one.starts_with("serde(rename"));
            let name = renamed.and_then(|one| one.split('"').nth(1)).unwrap_or(name);
            let field = match attributes.contains(&"serde(flatten)") {
                true => format!("all of {}", link(kind)),
                false => format!("`{name}`: {}", link(kind)),
            };
            match comment(attributes).trim_end_matches('.') {
                "" => field,
                comment => format!("{field} ({comment})"),
            }
        });
        let text = format!("{} {}", comment(attributes), fields.collect::<Vec<_>>().join("; "));
        writeln!(page, "\n### {name}\n{}", text.trim())?;
    }
    Ok(page)
}

fn check(name: &str, wanted: &str) {
    let path = format!("{}/../../{name}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(&path, wanted).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == wanted, "{name} is stale: run with UPDATE=1");
}

#[test]
fn the_reference_page_is_current() {
    check("docs/protocol.md", &page().unwrap());
}

#[test]
fn the_accounts_of_nats_are_current() {
    check("deploy/nats-accounts.conf", &crate::access::accounts());
}
