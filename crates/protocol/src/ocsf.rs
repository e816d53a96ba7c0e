//! Events in the Open Cybersecurity Schema Framework.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::event::{
    Data, Egress, EgressAllowed, EgressDenied, Event, Header, ToolAllowed, ToolDenied,
};

/// The first in which API activity has the profiles `host` and `security_control`.
const VERSION: &str = "1.4.0";
const PROCESS_ACTIVITY: u64 = 1007;
const NETWORK_ACTIVITY: u64 = 4001;
const API_ACTIVITY: u64 = 6003;
const OTHER: u64 = 99;

/// Runs are process activity, traffic is network activity, and all else is API activity. The
/// event's own data is under `unmapped`.
pub fn of(Event { seq, header, data, .. }: &Event) -> Value {
    let Header { time, sandbox, sandbox_id, node, kind, trace, caller, .. } = header;
    let api = |operation: &str| json!({ "api": { "operation": operation }, "src_endpoint": { "name": node } });
    let (class, activity, is_denied, mut item) = match data {
        Data::RunStarted(run) => {
            let process = json!({ "uid": run.run, "cmd_line": run.command.join(" ") });
            (PROCESS_ACTIVITY, 1, None, json!({ "process": process }))
        }
        Data::RunFinished(run) => (
            PROCESS_ACTIVITY,
            2,
            None,
            json!({ "process": { "uid": run.run }, "exit_code": run.exit_code }),
        ),
        Data::EgressAllowed(EgressAllowed(one)) | Data::EgressDenied(EgressDenied(one)) => {
            let activity = if one.is_denied() { 5 } else { 1 };
            (
                NETWORK_ACTIVITY,
                activity,
                Some(one.is_denied()),
                json!({ "dst_endpoint": endpoint(one) }),
            )
        }
        Data::ToolAllowed(ToolAllowed(call)) | Data::ToolDenied(ToolDenied(call)) => {
            (API_ACTIVITY, OTHER, Some(call.denial.is_some()), api(&call.tool))
        }
        _ => (API_ACTIVITY, OTHER, None, api(kind)),
    };
    let mut metadata = json!({
        "version": VERSION,
        "product": { "name": "Sandkeep", "vendor_name": "Sandkeep" },
        "uid": seq.to_string(),
        "event_code": kind,
        "correlation_uid": trace,
        "profiles": if is_denied.is_some() { ["host", "security_control"].as_slice() } else { &["host"] },
    });
    drop_nulls(&mut metadata);
    let user = caller.as_ref().map(|name| json!({ "name": name }));
    let mut actor = json!({ "app_name": sandbox, "app_uid": sandbox_id, "user": user });
    drop_nulls(&mut actor);
    // The data of a later release's event may be anything, and `unmapped` must be an object.
    let unmapped = match json!(data) {
        fields @ Value::Object(_) => fields,
        other => json!({ "data": other }),
    };
    // Allowed is 1 and denied 2, as an action, a disposition and a severity.
    let verdict = is_denied.map(|is_denied| 1 + u8::from(is_denied));
    for (name, value) in [
        ("class_uid", json!(class)),
        ("category_uid", json!(class / 1000)),
        ("activity_id", json!(activity)),
        ("activity_name", json!((activity == OTHER).then_some(kind))),
        ("type_uid", json!(class * 100 + activity)),
        ("time", json!(time.millis())),
        ("severity_id", json!(verdict.unwrap_or(1))),
        ("action_id", json!(verdict)),
        ("disposition_id", json!(verdict)),
        ("metadata", metadata),
        ("actor", actor),
        ("device", json!({ "type_id": 0, "name": node })),
        ("unmapped", unmapped),
    ] {
        item[name] = value;
    }
    drop_nulls(&mut item);
    item
}

fn endpoint(Egress { host, port, .. }: &Egress) -> Value {
    // An address is written in its short form, since the schema allows 40 characters.
    let mut endpoint = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => json!({ "ip": address, "port": port }),
        Err(_) => json!({ "hostname": host, "port": port }),
    };
    drop_nulls(&mut endpoint);
    endpoint
}

fn drop_nulls(object: &mut Value) {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, one| !one.is_null()));
}
