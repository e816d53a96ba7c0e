//! A rolling upgrade from an earlier commit. `cargo xtask upgrade` builds that, and runs this.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use sandkeep_tests::{
    Case, Process, Signal, Value, World, cases, column, json, quote, repository, text, wait_until,
};

use crate::projects::noise;

cases![a_cluster_is_upgraded_one_process_at_a_time_while_runs_go_on: NATS_ONLY];

/// Each service with its node, in the order of the manual. Policy and guard have two replicas.
const ORDER: [(&str, &str); 8] = [
    ("policy", "test"),
    ("policy", "other"),
    ("guard", "test"),
    ("guard", "other"),
    ("snapshot", "test"),
    ("runtime", "test"),
    ("snapshot", "other"),
    ("runtime", "other"),
];

/// Adds a line to `$1` for each that it is asked for, until it is told to stop. Then it is denied a
/// connection.
const COUNTER: &str = "n=0; : > $1; until [ -e stop ]; do
    if [ -e ask-$n ]; then echo $n >> $1; n=$((n + 1)); else sleep 0.05; fi; done
    curl -s http://denied.test/ > /dev/null || true";

fn earlier() -> Option<PathBuf> {
    std::env::var_os("SANDKEEP_TEST_EARLIER").map(Into::into)
}

pub fn cases() -> &'static [Case] {
    earlier().map_or(&[], |_| CASES)
}

#[derive(Clone, Copy)]
enum Release {
    Earlier,
    Present,
}

impl Release {
    /// An assignment for the shell, with which a command and its children are of this release.
    fn path(self) -> &'static str {
        match self {
            Self::Earlier => "PATH=$TOP/earlier:$PATH",
            Self::Present => "PATH=$PATH",
        }
    }

    #[track_caller]
    fn host(self, w: &World, script: &str) -> String {
        w.host(&format!("export {}; {script}", self.path()))
    }

    fn events(self, w: &World) -> Vec<Value> {
        let lines = self.host(w, "sandkeep events --all --json");
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The guard answers, and by the rule that the earlier release stored.
    #[track_caller]
    fn assert_judges(self, w: &World) {
        let ask = |command: &str| {
            let call = json!({ "tool_name": "Bash", "tool_input": { "command": command } });
            self.host(w, &format!("echo '{call}' | sandkeep guard hook --agent claude"))
        };
        assert!(ask("rm file").contains("denied this"));
        assert!(!ask("ls").contains("\"deny\""));
    }
}

#[derive(Default)]
struct Services(BTreeMap<(&'static str, &'static str), Process>);

impl Services {
    fn stop(&mut self, which: (&'static str, &'static str)) {
        if let Some(mut before) = self.0.remove(&which) {
            before.signal(Signal::TERM);
            wait_until("it has stopped", || before.has_ended());
        }
    }

    fn replace(&mut self, w: &World, which: (&'static str, &'static str), release: Release) {
        self.stop(which);
        let (service, node) = which;
        let home = if node == "test" { "state" } else { node };
        let variables =
            format!("{} SANDKEEP_NODE={node} SANDKEEP_HOME=$TOP/{home}", release.path());
        let mut process = w.spawn_service(service, &variables);
        process.wait_for("is ready");
        self.0.insert(which, process);
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        for (which, process) in self.0.iter().filter(|_| std::thread::panicking()) {
            eprintln!("{which:?}: {}", process.output());
        }
    }
}

/// A live run of [`COUNTER`].
struct Counter {
    workspace: String,
    asked: usize,
}

impl Counter {
    fn command() -> String {
        format!("sh -ec {} counter counted", quote(COUNTER))
    }

    fn within(w: &World, workspace: &str) -> Self {
        wait_until("the run has started", || w.exists(&format!("{workspace}/counted")));
        Self { workspace: workspace.into(), asked: 0 }
    }

    fn assert_goes_on(&mut self, w: &World) {
        w.write(&format!("{}/ask-{}", self.workspace, self.asked), "");
        self.asked += 1;
        let counted = || w.read(&format!("{}/counted", self.workspace)).lines().count();
        wait_until("the run has answered", || counted() == self.asked);
    }

    fn stop(&self, w: &World) {
        w.write(&format!("{}/stop", self.workspace), "");
    }
}

/// The server's configuration in `directory`, with its accounts in place.
fn nats_config(directory: PathBuf) -> String {
    let read = |name| fs::read_to_string(directory.join(name)).unwrap();
    read("nats-server.conf").replace("include nats-accounts.conf", &read("nats-accounts.conf"))
}

fn start_earlier_cluster(w: &mut World) -> Services {
    let earlier = earlier().unwrap();
    w.halt_services(Signal::TERM);
    w.host("rm -r $TOP/state; mkdir $TOP/state $TOP/earlier");
    for entry in fs::read_dir(&earlier).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), w.top().join("earlier").join(entry.file_name())).unwrap();
    }
    let nats = w.nats.as_mut().unwrap();
    nats.wipe();
    nats.reconfigure(&nats_config(earlier));
    let mut services = Services::default();
    ORDER.into_iter().for_each(|which| services.replace(w, which, Release::Earlier));
    services
}

fn a_cluster_is_upgraded_one_process_at_a_time_while_runs_go_on(w: &mut World) {
    use Release::{Earlier, Present};
    let mut services = start_earlier_cluster(w);
    let version = Earlier.host(w, "sandkeep --version").replace("sandkeep ", "");
    let nodes: Value = serde_json::from_str(&Earlier.host(w, "sandkeep nodes --json")).unwrap();
    assert_eq!(column(&nodes, "version"), json!([version, version]));
    w.write("../deny.yaml", "preset: {name: deny}\ntools: {deny: [{command: rm}]}");
    w.host(&format!("echo first > file; {}", noise("large", 500)));
    let first = w.tree(".");
    Earlier.host(
        w,
        "sandkeep policy add --from-file ../deny.yaml
        sandkeep snapshot create --label first; sandkeep snapshot push first
        sandkeep run -- sh -c 'echo second > file; rm large'
        sandkeep create far --node other; sandkeep -n far run -- sh -c 'echo there > file'
        sandkeep events --all --cursor audit",
    );
    let second = w.tree(".");
    let stored = Earlier.events(w);

    // The earlier release has no `--detach`, so its run is one that was started on its own node.
    w.host("mkdir ../long");
    let script =
        format!("cd ../long; {} exec sandkeep run -- {}", Earlier.path(), Counter::command());
    let earlier_run = w.spawn(&script);
    let mut counters = vec![Counter::within(w, "../long")];

    w.nats.as_mut().unwrap().reconfigure(&nats_config(repository().join("deploy")));
    wait_until("the services have reconnected", || {
        let nodes = w.try_host(&format!("{} sandkeep nodes --json", Earlier.path()));
        nodes.code == 0 && column(&nodes.json(), "up") == json!([true, true])
    });
    let (mut client, mut detached) = (Earlier, String::new());
    for (step, which) in ORDER.into_iter().enumerate() {
        match which {
            // Replicas of two releases would give a sandbox two different base layers.
            ("policy", "test") => services.stop(("policy", "other")),
            // A node's two services understand each other only within a release.
            ("snapshot", node) => services.stop(("runtime", node)),
            _ => {}
        }
        services.replace(w, which, Present);
        if which == ("runtime", "test") {
            client = Present;
            w.host("mkdir ../detached");
            let start = format!("cd ../detached; sandkeep run --detach -- {}", Counter::command());
            detached = w.host(&start);
            counters.push(Counter::within(w, "../detached"));
        }
        counters.iter_mut().for_each(|counter| counter.assert_goes_on(w));
        if !services.0.contains_key(&("runtime", "test")) {
            continue;
        }
        client.assert_judges(w);
        let work = format!(
            "mkdir ../job{step}; cd ../job{step}; sandkeep run -- touch made; sandkeep undo"
        );
        client.host(w, &format!("{work}; test ! -e made"));
    }
    // The detached run also outlasts the services of its own node.
    for which in [("snapshot", "test"), ("runtime", "test")] {
        services.replace(w, which, Present);
        counters.iter_mut().for_each(|counter| counter.assert_goes_on(w));
    }

    counters.iter().for_each(|counter| counter.stop(w));
    let ended = earlier_run.finish();
    assert!(!ended.exits(0).stderr.contains("error"), "{ended}");
    w.sandkeep(&format!("wait {detached}")).exits(0);
    assert_eq!(w.events("--all --type egress.denied").len(), 2);
    w.host("cd ../long; sandkeep undo --force; test ! -e counted");
    w.host("cd ../detached; sandkeep undo; test ! -e counted; test -e stop");

    let all = Present.events(w);
    let identity = |event: &Value| json!([event["seq"], event["type"], event["time"]]);
    assert!(all.iter().take(stored.len()).map(identity).eq(stored.iter().map(identity)));
    assert_eq!(w.events("--all --cursor audit"), all[stored.len()..]);
    assert_eq!(column(&w.json("nodes"), "version"), json!(vec![env!("CARGO_PKG_VERSION"); 2]));
    w.host("sandkeep snapshot verify; sandkeep --node other snapshot verify");
    w.assert_tree(".", &second);
    w.host("sandkeep undo --force");
    w.assert_tree(".", &first);
    assert_eq!(w.try_run("-n far", "cat file").ok(), "there");

    // What the earlier release pushed is whole without its node.
    services
        .0
        .retain(|(service, node), _| *node == "other" || ["policy", "guard"].contains(service));
    let restored = w.json("--node other -n project snapshot restore first --to saved");
    w.assert_tree(text(&restored["workspace"]), &first);
}
