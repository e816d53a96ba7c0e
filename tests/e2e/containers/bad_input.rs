//! A clear error before anything runs, and never a fallback to another backend.

use sandkeep_testkit::Image::Busybox;
use sandkeep_tests::{Signal, World, cases, json};

use super::{
    BUSYBOX, assert_nothing_is_made, create, create_with_a_volume, describe, has_engine, read_all,
    snapshot, write_all,
};

cases![
    without_an_engine_nothing_is_made: EMBEDDED_ONLY,
    a_run_does_not_start_while_the_engine_is_away: EMBEDDED_ONLY,
    a_missing_image_is_named: EMBEDDED_ONLY,
    a_devcontainer_that_cannot_work_says_why: EMBEDDED_ONLY,
    a_plan_that_cannot_work_runs_no_step: EMBEDDED_ONLY,
    a_restore_whose_image_has_gone_changes_nothing,
];

const ABSENT: &str = "fixture.test/absent";

fn use_engine(w: &mut World, host: &str) {
    w.set("DOCKER_HOST", host);
    w.restart_services(Signal::TERM);
}

/// Its first step needs no container, and would say so if it ran.
#[track_caller]
fn assert_plan_is_refused(w: &World, container: &str, on: &str, cause: &str) {
    w.host("mkdir -p ../docs");
    w.write(
        "../plan.yaml",
        format!(
            "name: broken
resources:
  docs: {{type: fs-directory, path: docs}}
  dev: {{{container}, path: project}}
steps:
  - {{name: first, on: docs, run: echo ran-$((1+1))}}
  - {{name: second, on: {on}, run: touch ran}}"
        ),
    );
    let ran = w.sandkeep("plan run ../plan.yaml");
    ran.exits(1).says(cause);
    assert!(!ran.to_string().contains("ran-2") && !w.exists("ran"), "{ran}");
}

fn without_an_engine_nothing_is_made(w: &mut World) {
    use_engine(w, "unix://$TOP/no-engine");
    describe(w, json!({}));
    for kind in [&format!("--image {BUSYBOX}"), "--devcontainer"] {
        w.sandkeep(&format!("create box {kind}")).refuses(1, "no-engine");
        assert_nothing_is_made(w);
    }
    assert_plan_is_refused(w, "type: devcontainer-instance", "dev", "no-engine");
}

fn a_run_does_not_start_while_the_engine_is_away(w: &mut World) {
    // Through a link of its own, since the other tests still need the engine.
    w.host("ln -s ${DOCKER_HOST#unix://} $TOP/engine");
    use_engine(w, "unix://$TOP/engine");
    if !create(w, Busybox) {
        return;
    }
    w.run("touch /etc/file");
    w.halt_services(Signal::TERM);
    w.host("mv $TOP/engine $TOP/away");
    w.try_run("", "touch ran").refuses(125, "/engine");
    assert!(!w.exists("ran"));
    w.host("mv $TOP/away $TOP/engine");
    assert_eq!(w.run("touch ran; ls /etc/file"), "/etc/file");
}

fn a_missing_image_is_named(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.sandkeep(&format!("create box --image {ABSENT}")).refuses(1, ABSENT);
    w.write(".devcontainer.json", json!({ "image": ABSENT }).to_string());
    w.sandkeep("create box --devcontainer").refuses(1, ABSENT);
    w.sandkeep(&format!("create box --image {BUSYBOX} --devcontainer")).exits(2);
    assert_nothing_is_made(w);
    assert!(create(w, Busybox), "the name is still free");
}

fn a_devcontainer_that_cannot_work_says_why(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.sandkeep("create box --devcontainer").refuses(1, "devcontainer.json");
    let image = format!("\"image\": \"{BUSYBOX}\"");
    for (content, cause) in [
        (format!("{{\n  {image},\n  \"remoteUser\": oops\n}}"), "other.json: line 3"),
        (format!("{{\n  {image},\n  \"forwardPorts\": 80\n}}"), "line 3: `forwardPorts`"),
        (r#"{"dockerComposeFile": "compose.yaml", "service": "app"}"#.to_owned(), "Compose"),
        (format!("{{{image}}}{}", " ".repeat(300_000)), "256 KiB"),
    ] {
        w.write("other.json", content);
        w.sandkeep("create box --devcontainer=other.json").exits(1).says(cause);
        assert_nothing_is_made(w);
    }
    w.write("other.json", format!("{{{image}, \"postCreateCommand\": \"test -e mended\",}}"));
    let failed = w.sandkeep("create box --devcontainer=other.json");
    failed.exits(1).says("postCreateCommand failed").says("rebuild");
    w.run("touch mended");
    w.sandkeep("rebuild").exits(0);
}

fn a_plan_that_cannot_work_runs_no_step(w: &mut World) {
    if !has_engine() {
        return;
    }
    let of = |image| format!("type: container-instance, image: {image}");
    assert_plan_is_refused(w, &of(ABSENT), "dev", ABSENT);
    assert_plan_is_refused(w, &of(BUSYBOX), "nobody", "nobody");
    assert_plan_is_refused(w, "type: container", "dev", "line 4");
    assert_plan_is_refused(w, "type: devcontainer-instance", "dev", "devcontainer.json");
    describe(w, json!({ "initializeCommand": "touch ran" }));
    assert_plan_is_refused(w, "type: devcontainer-instance", "dev", "sandkeep trust");
    assert_eq!(w.containers(), [""; 0]);

    // A native sandbox does not take a container's place.
    w.run("true");
    w.host("sandkeep trust");
    w.sandkeep("plan run ../plan.yaml").exits(0).says("ran-2");
    assert_eq!(w.containers().len(), 1);
}

fn a_restore_whose_image_has_gone_changes_nothing(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let image = snapshot(w, "first");
    w.run(&write_all("new"));
    w.host("sandkeep policy allow a.test");
    w.host(&format!("docker rmi --force {image}"));
    let state = || (w.containers(), w.json("policy list"), w.json("snapshot list"), w.json("list"));
    let before = state();
    for command in ["snapshot restore first", "undo --force", "snapshot restore first --to copy"] {
        w.sandkeep(command).refuses(1, "image");
        assert_eq!(state(), before, "{command}");
    }
    assert_eq!(read_all(w, ""), "new new new");
}
