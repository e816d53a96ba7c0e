//! What scripts read. `fixtures/json/` has each command's JSON, with a type in each value's place.
//!
//! Fields are only ever added: `UPDATE=1` writes new ones there, and takes none away.

use std::fs;

use sandkeep_tests::{Value, World, cases, json, quote, repository, text, wait_until};

use crate::calls::before;

cases![every_command_prints_the_fields_that_it_always_has: EMBEDDED_ONLY];

/// In the order in which they are run.
const COMMANDS: &[(&str, &str)] = &[
    ("doctor", "doctor"),
    ("doctor-apparmor-profile", "doctor --apparmor-profile"),
    ("init", "init"),
    ("create", "create project"),
    ("policy-add", "policy add npm"),
    ("policy-allow", "policy allow a.test"),
    ("policy-list", "policy list"),
    ("policy-list-available", "policy list --available"),
    ("policy-show", "policy show"),
    ("policy-check", "policy check a.test"),
    ("policy-check-denied", "policy check b.test"),
    ("policy-remove", "policy remove npm"),
    ("trust", "trust"),
    ("snapshot-create", "snapshot create --label first"),
    ("run", "run -- sh -c 'echo new | tee file > .envrc; curl -s http://b.test > /dev/null'"),
    ("policy-suggest", "policy suggest"),
    ("status", "status"),
    ("log", "log"),
    ("diff", "diff"),
    ("undo", "undo"),
    ("redo", "redo"),
    ("accept", "accept .envrc"),
    ("snapshot-list", "snapshot list"),
    ("snapshot-show", "snapshot show v2"),
    ("snapshot-restore", "snapshot restore first"),
    ("snapshot-restore-to", "snapshot restore --to fork"),
    ("run-in-a-fork", "-n fork run -- touch forked"),
    ("apply", "apply fork"),
    ("list", "list"),
    ("destroy", "destroy fork"),
    ("rebuild", "rebuild"),
    ("snapshot-delete", "snapshot delete first"),
    ("snapshot-prune", "snapshot prune"),
    ("snapshot-verify", "snapshot verify"),
    ("plan-explain", "plan explain ../plan.yaml"),
    ("plan-run", "plan run ../plan.yaml --no-apply"),
    ("plan-status", "plan status a"),
    ("plan-apply", "plan apply a"),
    ("plan-rollback", "plan rollback a"),
    ("agent", "agent --dry-run --model claude/opus,cli:codex hello"),
    ("nodes", "nodes"),
    ("daemon-status", "daemon status"),
    ("completions", "completions bash"),
    ("daemon-stop", "daemon stop"),
    ("error", "snapshot show absent"),
];

/// A list has one item, with the fields of all.
fn shape(value: &Value) -> Value {
    match value {
        Value::Null => Value::Null,
        Value::Bool(_) => json!("boolean"),
        Value::Number(_) => json!("number"),
        Value::String(_) => json!("string"),
        Value::Array(items) => items.iter().map(shape).reduce(union).into_iter().collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, one)| (name.clone(), shape(one))).collect()
        }
    }
}

/// Where they disagree, the first holds.
fn union(first: Value, second: Value) -> Value {
    match (first, second) {
        (Value::Null, second) => second,
        (Value::Array(first), Value::Array(second)) => {
            first.into_iter().chain(second).reduce(union).into_iter().collect()
        }
        (Value::Object(mut first), Value::Object(second)) => {
            for (name, one) in second {
                let known = first.entry(name).or_insert(Value::Null);
                *known = union(known.take(), one);
            }
            first.into()
        }
        (first, _) => first,
    }
}

fn every_command_prints_the_fields_that_it_always_has(w: &mut World) {
    if !w.has("curl") {
        return;
    }
    w.write("file", "old\n");
    w.write("Cargo.lock", "");
    w.write("sandkeep.yaml", "env: {allow: [WORD]}");
    let plan = "{name: a, resources: {r: {type: fs-directory, path: project}}, steps: [{on: r, run: touch planned}]}";
    w.write("../plan.yaml", plan);
    COMMANDS.iter().for_each(|(name, command)| check(w, name, command));

    w.write("sandkeep.yaml", "tools: {ask: [{command: git push}]}");
    let run = w.start_run("", "true", "");
    check(w, "publish", "publish 8000");
    check(w, "ps", "ps");
    check(w, "run-detach", "run --detach -- sleep 600");
    check(w, "output", "output");
    check(w, "stop", &format!("stop {}", w.json("ps")[1]["run"]));
    run.finish().exits(0);
    for answer in ["allow", "deny"] {
        let call = quote(&before(1, "Bash", "command", "git push"));
        let run = w.spawn(&format!("sandkeep run -- sh -ec {call}"));
        wait_until("the call waits", || w.json("approvals list") != json!([]));
        check(w, "approvals-list", "approvals list");
        let id = w.json("approvals list")[0]["id"].clone();
        check(w, &format!("approvals-{answer}"), &format!("approvals {answer} {}", text(&id)));
        run.finish().exits(0);
    }
}

fn check(w: &World, name: &str, command: &str) {
    let ran = w.sandkeep(&format!("--json {command}"));
    let found =
        shape(&ran.exits(i32::from(matches!(name, "error" | "policy-check-denied"))).json());
    let path = repository().join(format!("tests/fixtures/json/{name}.json"));
    let golden =
        fs::read(&path).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap());
    if std::env::var_os("UPDATE").is_some() {
        return fs::write(&path, format!("{:#}\n", union(golden, found))).unwrap();
    }
    assert_eq!(found, golden, "{command}");
}
