//! A thousand short jobs through a gateway, while a node is drained, another is killed and a server of NATS
//! restarts.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Process, Value, World, cases, column, json, report, text, wait_until};

use crate::cluster::{Up, directories};
use crate::gateway::{serve, user};

cases![each_job_ends_once_or_fails_clearly_and_nothing_is_left: EMBEDDED_ONLY];

const AT_ONCE: usize = 50;
const EACH: usize = 20;
/// Of the sandboxes that are made through E2B's routes.
const TIMEOUT: Duration = Duration::from_secs(180);
const NODES: &str = "home/.local/share/sandkeep-cluster";

/// Prints a line for each job: its name, `done` or `failed`, its sandbox's id if it got one, and any error.
/// Half go through the command line, the first worker's in containers, and half through E2B's routes. Each keeps asking until its sandbox is gone.
const JOBS: &str = r#"set +e
api() { curl -sS --fail-with-body --noproxy '*' -m 300 -H "X-API-KEY: $E2B_API_KEY" "$@" 2>&1; }
field() { echo "$said" | sed -n "s/.*\"$1\": *\"\([^\"]*\)\".*/\1/p" | head -n 1; }
typed() {
    said=$($CI sandkeep create $job --json $image 2>&1) && id=$(field id) &&
    said=$($CI sandkeep -n $job run -- sh -c "echo $job >>file; cat file" 2>&1 </dev/null) &&
    [ "$(echo "$said" | grep -c "^$job\$")" = 1 ]
}
destroyed() { gone=$($CI sandkeep destroy --purge --force $job 2>&1) || echo "$gone" | grep -q 'no sandbox named'; }
posted() {
    said=$(api -d "{\"timeout\": $TIMEOUT}" $E2B_API_URL/sandboxes) && id=$(field sandboxID) && key=$(field envdAccessToken) &&
    set -- -H "E2b-Sandbox-Id: $id" -H "X-Access-Token: $key" "$E2B_API_URL/files?path=file" &&
    said=$(echo $job | api -F file=@- "$@") && said=$(api "$@") && [ "$said" = $job ]
}
killed() { [ -z "$id" ] || gone=$(api -X DELETE $E2B_API_URL/sandboxes/$id) || echo "$gone" | grep -q 'was not found'; }
for number in $(seq $EACH); do
    job=job-$worker-$number id= image=
    [ $worker = 1 ] && image=$IMAGE
    if [ $((worker % 2)) = 1 ]; then work=typed end=destroyed; else work=posted end=killed; fi
    if $work; then outcome=done said=; else outcome=failed; fi
    until $end; do sleep 1; done
    echo "$job $outcome ${id:--} $(echo "$said" | tr '\n' ' ')"
done"#;

fn each_job_ends_once_or_fails_clearly_and_nothing_is_left(w: &mut World) {
    if !w.has("curl") || Docker::with(Image::Busybox).is_none() {
        return;
    }
    let Some(up) = Up::new(w, "--nodes 4 --nats-replicas 3") else { return };
    let _gateway = serve(up.0);
    let (ci, key) = (user(up.0, "ci"), up.0.sandkeep("token create sdk").ok());
    let image = format!("--image {}", Image::Busybox.name());
    for (name, value) in [
        ("CI", ci),
        ("E2B_API_KEY", key),
        ("IMAGE", image),
        ("TIMEOUT", TIMEOUT.as_secs().to_string()),
        ("EACH", EACH.to_string()),
    ] {
        up.0.set(name, &value.replace("$E2B_API_URL", &up.0.host("echo $E2B_API_URL")));
    }
    let registry = Image::Busybox.name().split('/').next().unwrap();
    up.0.host(&format!("for n in $TOP/{NODES}/node?; do echo 'hosted: {{registries: [{registry}]}}' > $n/config.yaml; done"));
    let (w, began) = (&*up.0, Instant::now());
    let workers = Vec::from_iter((1..=AT_ONCE).map(|n| w.spawn(&format!("worker={n}\n{JOBS}"))));
    let reach = |count: usize| {
        let ended = || workers.iter().map(|one| one.output().lines().count()).sum::<usize>();
        while ended() < count {
            let before = ended();
            wait_until("another job ends", || ended() > before || before >= count);
        }
    };

    reach(150);
    let drained = w.json("nodes drain node2");
    assert_eq!(directories_of(w, "node2"), "");
    reach(400);
    w.host("xtask cluster kill runtime3; xtask cluster kill snapshot3");
    let forgotten = w.json("nodes forget node3");
    reach(650);
    w.host("xtask cluster kill nats1");
    reach(700);
    w.host("xtask cluster start nats1");
    reach(AT_ONCE * EACH);
    let count = |list: &Value| list.as_array().unwrap().len();
    report(format_args!(
        "{:.0?}: the drain moved {}, and {} were lost with the node",
        began.elapsed(),
        count(&drained["moved"]),
        count(&forgotten["lost"])
    ));
    let lines = String::from_iter(workers.into_iter().map(Process::finish).map(|ran| ran.stdout));
    check_outcomes(w, &lines);
    assert!(
        lines.lines().any(|line| line.starts_with("job-1-") && line.contains(" done ")),
        "no container ran"
    );

    // One whose create failed after it was made ends at its timeout.
    let ended = Instant::now();
    while w.json("list --all") != json!([]) && ended.elapsed() < 2 * TIMEOUT {
        std::thread::sleep(Duration::from_millis(500));
    }
    assert_eq!(w.json("list --all"), json!([]));
    wait_until("no directory is left", || directories_of(w, "node1 node2 node4").is_empty());
    let is_of_a_live_node =
        |id: &String| !w.host(&format!("docker inspect {id}")).contains("/node3/");
    assert_eq!(w.containers().into_iter().filter(is_of_a_live_node).count(), 0);
    for job in lines
        .lines()
        .filter(|line| line.contains(" failed "))
        .filter_map(|line| line.split(' ').next())
    {
        w.host(&format!("$CI sandkeep create {job}; $CI sandkeep destroy --purge {job}"));
    }
    assert_eq!(column(&w.json("nodes"), "sandboxes"), json!([0, 0, 0]));
    w.host("for n in node1 node2 node4; do sandkeep --node $n snapshot prune; done");
}

fn directories_of(w: &World, nodes: &str) -> String {
    directories(w, &String::from_iter(nodes.split(' ').map(|node| format!("{NODES}/{node} "))))
}

/// Against the log.
fn check_outcomes(w: &World, lines: &str) {
    let mut events = HashMap::<_, usize>::new();
    for kind in ["sandbox", "run"] {
        for event in w.events(&format!("--all --type {kind}")) {
            *events
                .entry([text(&event["sandbox_id"]).to_owned(), text(&event["type"]).to_owned()])
                .or_default() += 1;
        }
    }
    let (mut done, mut failures) = (0, BTreeMap::<_, usize>::new());
    for line in lines.lines() {
        let [job, outcome, id, error] = Vec::from_iter(line.splitn(4, ' ')).try_into().expect(line);
        let count =
            |kind: &str| events.get(&[id.to_owned(), kind.to_owned()]).copied().unwrap_or(0);
        if id != "-" {
            assert_eq!([count("sandbox.created"), count("sandbox.destroyed")], [1, 1], "{line}");
        }
        let is_typed = job.split('-').nth(1).unwrap().parse::<u32>().unwrap() % 2 == 1;
        assert!(!is_typed || count("run.started") <= 1, "{line}");
        if outcome == "done" {
            done += 1;
            assert!(
                count("run.started") > 0 && (!is_typed || count("run.finished") == 1),
                "{line}"
            );
        } else {
            assert!(
                error.contains("sandkeep: ") || error.contains("\"message\""),
                "unclear: {line}"
            );
            *failures
                .entry(error.replace(job, "JOB").replace(&format!("{id:-<24}"), "ID"))
                .or_default() += 1;
        }
    }
    report(format_args!(
        "{done} of {} jobs were done; the others said: {failures:#?}",
        AT_ONCE * EACH
    ));
    assert!(done * 10 >= AT_ONCE * EACH * 9, "{failures:#?}");
}
