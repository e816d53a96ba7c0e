//! `doctor`, on a machine that has it all and on ones that lack something.

use std::fs;

use sandkeep_tests::{Ran, Setup, Signal, Value, World, cases, json, repository, text};

cases![
    a_fit_machine_is_ready_and_keeps_no_trace: AS_ROOT_TOO,
    a_checkout_around_the_scratch_directory_is_left_alone: EMBEDDED_ONLY,
    without_landlock_it_fails_with_the_cure: EMBEDDED_ONLY,
    without_user_namespaces_it_fails_with_the_cure: EMBEDDED_ONLY,
    few_watches_are_a_warning_and_none_a_failure: EMBEDDED_ONLY,
    a_small_disk_is_a_warning_and_a_full_one_a_failure: EMBEDDED_ONLY,
    settings_that_cannot_be_read_are_a_failure: EMBEDDED_ONLY,
    only_the_trial_finds_that_a_command_cannot_start: EMBEDDED_ONLY,
    a_missing_service_or_a_refusing_server_is_named_but_no_password: NATS_ONLY,
    docker_is_tried_but_not_needed: EMBEDDED_ONLY,
    an_agent_is_started_confined_and_a_broken_one_is_a_warning: EMBEDDED_ONLY,
    the_cure_is_this_distributions: EMBEDDED_ONLY,
    it_prints_the_apparmor_profile: EMBEDDED_ONLY,
];

/// The check called `name`, which must be in `state`.
#[track_caller]
fn check(ran: &Ran, name: &str, state: &str) -> Value {
    let report = ran.json();
    let found = report["checks"].as_array().unwrap().iter().find(|one| one["name"] == name);
    assert!(found.is_some_and(|one| one["state"] == state), "{name} is not {state}: {report:#}");
    assert_eq!(report["ready"], ran.code == 0);
    found.unwrap().clone()
}

#[track_caller]
fn assert_cure(ran: &Ran, name: &str, state: &str, cure: &str) {
    let found = check(ran, name, state);
    assert!(text(&found["cure"]).contains(cure), "{found}");
}

/// The limit belongs to the new namespace, and ends with it.
fn under_limit(w: &World, limit: &str, value: u32) -> Ran {
    w.try_host(&format!(
        "unshare --user --map-current-user --keep-caps sh -ec '
        echo {value} > /proc/sys/user/{limit}; exec sandkeep doctor --json'"
    ))
}

fn a_fit_machine_is_ready_and_keeps_no_trace(w: &mut World) {
    w.host("mkdir ../tmp");
    w.set("TMPDIR", "$TOP/home/tmp");
    let before = w.tree(".");
    let ran = w.sandkeep("doctor --json");
    for name in ["namespaces", "landlock", "seccomp", "settings", "services", "run"] {
        check(ran.exits(0), name, "ok");
    }
    check(&ran, "nats", if w.setup == Setup::Nats { "ok" } else { "absent" });
    w.sandkeep("doctor").exits(0).says("cgroups").says("Ready");

    w.assert_tree(".", &before);
    assert_eq!(w.json("list --all"), json!([]));
    assert!(w.events("--all").iter().all(|event| event["type"] != "run.started"));
    assert_eq!(w.host("ls -A $TMPDIR"), "");
}

fn a_checkout_around_the_scratch_directory_is_left_alone(w: &mut World) {
    w.host("mkdir .git tmp; echo mine > file");
    let before = w.tree(".");
    check(w.try_host("TMPDIR=$PWD/tmp sandkeep doctor --json").exits(0), "run", "ok");
    w.assert_tree(".", &before);
}

fn without_landlock_it_fails_with_the_cure(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "0");
    let ran = w.sandkeep("doctor --json");
    assert_cure(ran.exits(1), "landlock", "failed", "5.13");
    check(&ran, "namespaces", "ok");
    check(&ran, "run", "skipped");
    w.sandkeep("doctor").exits(1).says("cure: it takes Linux 5.13").says("Not ready");
}

fn without_user_namespaces_it_fails_with_the_cure(w: &mut World) {
    let ran = under_limit(w, "max_user_namespaces", 0);
    assert_cure(ran.exits(1), "namespaces", "failed", "max_user_namespaces=");
    check(&ran, "landlock", "ok");
}

fn few_watches_are_a_warning_and_none_a_failure(w: &mut World) {
    let cure = "max_user_watches=";
    assert_cure(under_limit(w, "max_inotify_watches", 100).exits(0), "watches", "warning", cure);
    assert_cure(under_limit(w, "max_inotify_watches", 0).exits(1), "watches", "failed", cure);
    let ran = under_limit(w, "max_inotify_instances", 0);
    assert_cure(ran.exits(1), "watches", "failed", "max_user_instances=");
}

fn a_small_disk_is_a_warning_and_a_full_one_a_failure(w: &mut World) {
    w.small_disk("$SANDKEEP_HOME", "32M");
    assert_cure(w.sandkeep("doctor --json").exits(0), "disk", "warning", "snapshot prune");
    w.host("! cat /dev/zero > $SANDKEEP_HOME/filler");
    assert_cure(w.sandkeep("doctor --json").exits(1), "disk", "failed", "free some space");
}

fn settings_that_cannot_be_read_are_a_failure(w: &mut World) {
    w.configure("retension: {}");
    let found = check(w.sandkeep("doctor --json").exits(1), "settings", "failed");
    assert!(text(&found["detail"]).contains("retension"), "{found}");
    w.configure("retention: {runs: 5}");
    check(w.sandkeep("doctor --json").exits(0), "settings", "ok");
}

/// Docker hides parts of `/proc` in the same way, and the kernel then refuses a fresh one.
fn only_the_trial_finds_that_a_command_cannot_start(w: &mut World) {
    w.small_disk("/proc/irq", "4k");
    let ran = w.sandkeep("doctor --json");
    check(ran.exits(1), "namespaces", "ok");
    assert_cure(&ran, "run", "failed", "systempaths=unconfined");
    w.try_run("", "true").exits(125);
}

fn a_missing_service_or_a_refusing_server_is_named_but_no_password(w: &mut World) {
    w.kill_service("policy");
    assert_cure(w.sandkeep("doctor --json").exits(1), "services", "failed", "sandkeep-policy");
    w.halt_services(Signal::KILL);
    let nats = w.nats.as_ref().unwrap();
    let url = format!("nats://client:wrong-secret@{}", nats.address());
    w.set("SANDKEEP_NATS_URL", &url);
    let ran = w.sandkeep("doctor --json");
    assert_cure(ran.exits(1), "nats", "failed", "SANDKEEP_NATS_CREDS");
    check(&ran, "services", "skipped");
    assert!(!ran.stdout.contains("wrong-secret") && !ran.stderr.contains("wrong-secret"));
}

fn docker_is_tried_but_not_needed(w: &mut World) {
    let ran = w.try_host("DOCKER_HOST=unix://$TOP/no-engine sandkeep doctor --json");
    assert_cure(ran.exits(0), "docker", "absent", "DOCKER_HOST");
    match sandkeep_testkit::Docker::given() {
        Some(_) => drop(check(&w.sandkeep("doctor --json"), "docker", "ok")),
        None => sandkeep_tests::missing("a Docker engine"),
    }
}

/// With nothing else on `PATH`, so that no real CLI is found.
fn with_only(w: &World, directory: &str) -> Ran {
    w.try_host(&format!("own=$(command -v sandkeep); PATH={directory} exec \"$own\" doctor --json"))
}

fn an_agent_is_started_confined_and_a_broken_one_is_a_warning(w: &mut World) {
    w.host("mkdir -p ../tools/bin; touch ../sentinel");
    w.write("../tools/bin/claude", "#!/bin/sh\ntest -e ~/sentinel || echo \"9.9 for $1\"");
    w.write("../tools/bin/codex", "#!/bin/sh\necho it lacks a library >&2; exit 3");
    w.host("chmod +x ../tools/bin/*");
    let ran = with_only(w, "$HOME/tools/bin");
    let claude = check(ran.exits(0), "claude", "ok");
    assert!(text(&claude["detail"]).ends_with("9.9 for --version"), "{claude}");
    let codex = check(&ran, "codex", "warning");
    assert!(text(&codex["detail"]).contains("it lacks a library"), "{codex}");
    assert_cure(&ran, "gemini", "absent", "npm install -g @google/gemini-cli");
}

fn the_cure_is_this_distributions(w: &mut World) {
    w.write("../os-release", "PRETTY_NAME=\"Fedora Linux 43\"\nID=fedora\n");
    w.mount("--bind ../os-release /etc/os-release");
    w.set("DOCKER_HOST", "unix://$TOP/no-engine");
    let ran = with_only(w, "$HOME/nothing");
    assert_eq!(ran.json()["distribution"], "Fedora Linux 43");
    assert_cure(&ran, "docker", "absent", "sudo dnf install moby-engine");
    assert_cure(&ran, "claude", "absent", "sudo dnf install npm");
}

fn it_prints_the_apparmor_profile(w: &mut World) {
    let profile = fs::read_to_string(repository().join("deploy/apparmor/sandkeep")).unwrap();
    assert_eq!(w.sandkeep("doctor --apparmor-profile").exits(0).stdout, profile);
    assert_eq!(w.daemon(), None);
}
