//! The cluster that `cargo xtask cluster up` starts, with its parts killed.

use std::collections::BTreeSet;

use sandkeep_tests::{Signal, Value, World, cases, column, json, text, wait_until};

use crate::agents::{Cli, model_and_clis};

cases![
    the_printed_variables_are_enough_and_replicas_can_be_replaced: EMBEDDED_ONLY,
    nothing_that_was_acknowledged_is_lost_when_each_part_is_killed: EMBEDDED_ONLY,
];

/// Takes the cluster down when dropped.
pub struct Up<'a>(pub &'a mut World);

impl<'a> Up<'a> {
    pub fn new(w: &'a mut World, flags: &str) -> Option<Self> {
        w.has("nats-server xtask").then_some(())?;
        let exports = w.host(&format!(
            "xtask cluster up --binaries $(dirname $(command -v sandkeep)) {flags}"
        ));
        for name in [
            "SANDKEEP_NATS_URL",
            "SANDKEEP_AUDITOR_URL",
            "SANDKEEP_NODE",
            "SANDKEEP_HOME",
            "E2B_API_URL",
        ] {
            let value = w.host(&format!("{exports}\necho ${name}"));
            w.set(name, &value);
        }
        Some(Self(w))
    }
}

impl Drop for Up<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0.try_host("xtask cluster logs | grep -v INF | tail -40").stdout);
        }
        let _ = self.0.try_host("xtask cluster down");
    }
}

fn the_printed_variables_are_enough_and_replicas_can_be_replaced(w: &mut World) {
    let Some(model) = model_and_clis(w) else { return };
    let Some(up) = Up::new(w, "") else { return };
    let w = &*up.0;
    w.try_host("xtask cluster up --binaries .").exits(1).says("already");
    Cli::Claude.play(w, &model, "", vec![Cli::Claude.shell("touch by-agent")]).exits(0);
    assert_eq!(w.json("undo")["files"], json!(["by-agent"]));
    w.write("../plan.yaml", "name: p\nresources: {a: {type: fs-directory, path: project}}\nsteps: [{name: s, on: a, run: touch made}]");
    assert_eq!(w.json("plan run ../plan.yaml")["state"], "applied");

    let presets =
        ["npm", "pypi", "github", "gitlab", "huggingface", "debian", "anthropic", "openai"];
    for adding in presets.map(|name| w.spawn(&format!("sandkeep policy add {name}"))) {
        adding.finish().exits(0);
    }
    assert_eq!(w.json("policy list").as_array().unwrap().len(), 1 + presets.len());
    let taken = w.json("snapshot create");
    w.host("xtask cluster kill policy1; xtask cluster kill policy2");
    w.try_host("xtask cluster status").exits(1).says("down");
    w.host("xtask cluster start policy2");
    let restored = w.json("snapshot restore --to copy --node node2");
    w.assert_tree(text(&restored["workspace"]), &w.tree("."));
    assert_eq!(w.json("-n copy policy show")["digest"], taken["policy_digest"]);

    let status = w.try_host("xtask cluster status").stdout;
    let pids: Vec<u32> = status.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    w.host("xtask cluster down");
    assert_eq!(pids.len(), 9, "{status}");
    assert!(!pids.into_iter().any(sandkeep_tests::is_running));
}

/// Each prints what was acknowledged, until `stop` exists.
const LOAD: [&str; 2] = [
    "n=0; while [ ! -e ../stop ]; do n=$((n+1)); echo $n > file
        if sandkeep snapshot create --label s$n >/dev/null 2>&1; then echo $n; fi; done",
    r#"while [ ! -e ../stop ]; do
        echo '{"tool_name": "Bash", "tool_input": {"command": "rm x"}}' | sandkeep guard hook --agent claude; echo .
    done"#,
];

fn nothing_that_was_acknowledged_is_lost_when_each_part_is_killed(w: &mut World) {
    let Some(up) = Up::new(w, "--nodes 1 --nats-replicas 3") else { return };
    let w = &*up.0;
    w.write("../deny.yaml", "preset: {name: deny}\ntools: {deny: [{command: rm}]}");
    w.host("sandkeep policy add --from-file ../deny.yaml");
    let audit = "SANDKEEP_NATS_URL=$SANDKEEP_AUDITOR_URL exec sandkeep events --all --cursor audit";
    let (mut heard, load) = (String::new(), LOAD.map(|script| w.spawn(script)));
    let progress =
        || [load[0].output().lines().count(), load[1].output().matches("denied this").count()];
    for name in ["policy1", "guard1", "snapshot1", "runtime1", "nats1", "nats2", "nats3"] {
        let mut auditor = w.spawn(&format!("{audit} --follow"));
        w.host(&format!("xtask cluster kill {name}"));
        let is_needed = name.starts_with(['s', 'r']);
        is_needed.then(|| w.host(&format!("xtask cluster start {name}")));
        let before = progress();
        wait_until("the load goes on", || {
            progress().iter().zip(before).all(|(now, was)| *now > was + 2)
        });
        (!is_needed).then(|| w.host(&format!("xtask cluster start {name}")));
        auditor.signal(Signal::KILL);
        let said = auditor.finish().stdout;
        heard += &said[..said.rfind('\n').map_or(0, |end| end + 1)];
    }
    w.write("../stop", "");
    let [snapshots, verdicts] = load.map(|one| one.finish().stdout);

    let labels = column(&w.json("snapshot list"), "label");
    assert!(
        snapshots.lines().all(|n| labels.as_array().unwrap().contains(&json!(format!("s{n}"))))
    );
    w.host("sandkeep snapshot verify");
    let first = snapshots.lines().next().unwrap();
    assert_eq!(w.host(&format!("sandkeep snapshot restore s{first} >/dev/null; cat file")), first);
    assert_eq!(
        verdicts.matches("\"deny\"").count(),
        verdicts.lines().filter(|line| *line == ".").count()
    );
    assert!(w.events("--type tool.denied").len() >= verdicts.matches("denied this").count());

    heard += &w.host(audit);
    let mut once = BTreeSet::new();
    let heard = heard.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    let heard: Vec<_> = heard.filter(|event| once.insert(event["seq"].as_u64())).collect();
    assert!(heard == w.events("--all"));
}
