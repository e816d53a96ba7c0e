//! What the services tell Prometheus, and the alert rules, through its own `promtool`.

use std::path::PathBuf;
use std::process::Command;

use sandkeep_testkit::installed;
use sandkeep_tests::{Process, Signal, World, cases, missing, repository, wait_until};

use crate::projects::noise;

cases![
    metrics_follow_sandboxes_runs_denials_the_store_and_the_log: NATS_ONLY,
    the_alert_rules_fire_on_trouble_and_name_real_metrics: NATS_ONLY,
];

struct Scraped {
    addresses: [String; 4],
    _services: [Process; 4],
}

impl Scraped {
    fn start(w: &mut World) -> Self {
        w.halt_services(Signal::TERM);
        let mut services = ["policy", "guard", "snapshot", "runtime"]
            .map(|name| w.spawn_service(name, "SANDKEEP_METRICS=127.0.0.1:0"));
        let addresses = services.each_mut().map(|service| {
            service.wait_for("is ready");
            service.output().split(" are at ").nth(1).unwrap().lines().next().unwrap().to_owned()
        });
        Self { addresses, _services: services }
    }

    /// What all four say now.
    fn scrape(&self, w: &World) -> Exposition {
        let asked = self.addresses.each_ref().map(|at| w.spawn(&format!("curl -fsS {at}/metrics")));
        Exposition(asked.map(|one| one.finish().ok()).join("\n"))
    }
}

struct Exposition(String);

impl Exposition {
    /// From each service that has it.
    fn all(&self, name: &str) -> Vec<f64> {
        let lines = self.0.lines().filter(|line| line.starts_with(&format!("sandkeep_{name}{{")));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
    }

    #[track_caller]
    fn one(&self, name: &str) -> f64 {
        let values = self.all(name);
        assert_eq!(values.len(), 1, "{name} in\n{}", self.0);
        values[0]
    }
}

fn metrics_follow_sandboxes_runs_denials_the_store_and_the_log(w: &mut World) {
    const COUNTS: [&str; 8] = [
        "sandboxes",
        "runs_total",
        "live_runs",
        "egress_verdicts_total",
        "egress_denials_total",
        "tool_calls_total",
        "tool_denials_total",
        "store_losses_total",
    ];
    let services = Scraped::start(w);
    let counts = |now: &Exposition| COUNTS.map(|name| now.one(name) as u64);
    let blank = services.scrape(w);
    assert_eq!(counts(&blank), [0; 8]);

    w.configure("snapshot: {max_size: 5000000}");
    w.write("../deny.yaml", "preset: {name: deny}\ntools: {deny: [{command: rm}]}");
    w.host(&format!("{}; sandkeep policy add --from-file ../deny.yaml", noise("large", 300)));
    w.host("sandkeep create second --workspace $(mktemp -dp ~)");
    w.run("curl -s http://denied.test/ >/dev/null || true");
    for command in ["rm file", "ls", "ls"] {
        let call = format!(r#"{{"tool_name": "Bash", "tool_input": {{"command": "{command}"}}}}"#);
        w.host(&format!("echo '{call}' | sandkeep guard hook --agent claude"));
    }
    let run = w.start_run("", "true", "true");
    let busy = services.scrape(w);
    assert_eq!(counts(&busy), [2, 2, 1, 1, 1, 3, 1, 0]);
    assert!(busy.one("store_bytes") > blank.one("store_bytes") + 300_000.0);
    assert!(busy.one("store_cap_bytes") == 5e6 && busy.one("store_free_bytes") > 0.0);
    run.finish().exits(0);
    w.host("sandkeep destroy second; rm $TOP/state/store/*.pack; sandkeep run -- true");
    let later = services.scrape(w);
    assert_eq!(counts(&later)[..3], [1, 3, 0]);
    assert!(later.one("store_losses_total") > 0.0);

    let lags = |w: &World| services.scrape(w).all("log_lag_seconds");
    let are_current = |w: &World| lags(w).iter().filter(|lag| **lag < 1.0).count() == 4;
    wait_until("none lags", || are_current(w));
    w.nats.as_mut().unwrap().kill();
    wait_until("each lags", || lags(w).iter().filter(|lag| **lag > 1.0).count() == 4);
    w.nats.as_mut().unwrap().restart();
    wait_until("none lags any more", || are_current(w));
}

fn promtool() -> Option<PathBuf> {
    let program = installed().join("servers/bin/promtool");
    if !program.exists() {
        missing("promtool (.ci/install-servers installs it)");
    }
    program.exists().then_some(program)
}

fn the_alert_rules_fire_on_trouble_and_name_real_metrics(w: &mut World) {
    let Some(promtool) = promtool() else { return };
    let mut test = Command::new(&promtool);
    test.args(["test", "rules", "tests/fixtures/alerts-test.yaml"]).current_dir(repository());
    let tested = test.output().unwrap();
    assert!(tested.status.success(), "{tested:?}");

    let services = Scraped::start(w);
    for address in &services.addresses {
        w.host(&format!("curl -fsS {address}/metrics | {} check metrics", promtool.display()));
    }
    let Exposition(real) = services.scrape(w);
    let rules = std::fs::read_to_string(repository().join("deploy/alerts.yaml")).unwrap();
    let words = rules.split(|one: char| one.is_whitespace() || "(){}[],".contains(one));
    let is_selector = |word: &&str| {
        ["sandkeep_", "operation=", "service="].iter().any(|start| word.starts_with(start))
    };
    let selectors: Vec<_> = words.filter(is_selector).collect();
    assert!(selectors.len() > 10);
    for selector in selectors {
        assert!(real.contains(selector), "no service has {selector}");
    }
}
