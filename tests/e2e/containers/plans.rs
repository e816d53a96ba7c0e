//! Plans over a devcontainer with a volume, and a second directory.

use sandkeep_testkit::Docker;
use sandkeep_testkit::Image::Glibc;
use sandkeep_tests::{Signal, World, cases, column, json, wait_until};

use super::{BUSYBOX, create_with_a_volume, describe_a_volume, has_engine, read_all, write_all};
use crate::agents::{Cli, model_and_clis};

cases![
    all_four_changes_hold_until_the_applied_plan_is_rolled_back: AS_ROOT_TOO,
    a_failure_in_any_phase_takes_all_four_back,
    a_merge_conflict_takes_the_container_back: EMBEDDED_ONLY,
    a_crash_during_apply_takes_all_four_back,
    a_rollback_to_a_step_keeps_what_that_step_did: EMBEDDED_ONLY,
    what_the_user_did_while_it_waited_is_not_rolled_back: EMBEDDED_ONLY,
    a_container_resource_is_made_if_there_is_none: EMBEDDED_ONLY,
    a_container_that_is_there_is_used_with_a_note_if_it_is_another_kind: EMBEDDED_ONLY,
    an_agents_step_in_a_container_is_rolled_back: EMBEDDED_ONLY,
];

const RUN: &str = "plan run ../plan.yaml";

fn prepare(w: &World) -> bool {
    w.host("git init -q; mkdir ../docs; echo old > ../docs/page");
    create_with_a_volume(w)
}

/// Each script ends its phase.
fn write_plan(w: &World, [step, verify, apply]: [&str; 3]) {
    let bump = write_all("new");
    w.write(
        "../plan.yaml",
        format!(
            "name: upgrade
resources:
  repo: {{type: git-checkout, path: project}}
  dev: {{type: devcontainer-instance, path: project}}
  docs: {{type: fs-directory, path: docs}}
steps:
  - {{name: bump, on: dev, run: '{bump}'}}
  - {{name: notes, on: docs, run: echo new > page}}
  - {{name: late, on: repo, run: 'touch late /etc/late /data/late; {step}'}}
verify: [{{on: dev, run: 'grep -q new /etc/file; {verify}'}}]
apply: [{{on: dev, run: 'touch applied /etc/applied /data/applied; {apply}'}}]"
        ),
    );
}

/// The four files, and then the marks that the later steps left.
#[track_caller]
fn state(w: &World) -> String {
    let marks = w.run("ls . /etc /data | grep -x -e late -e applied | sort -u | xargs");
    format!("{} {} {marks}", read_all(w, ""), w.read("../docs/page")).trim_end().to_owned()
}

#[track_caller]
fn assert_rolled_back(w: &World) {
    assert_eq!(w.json("plan status upgrade")["state"], "rolled_back");
    assert_eq!((state(w), w.containers().len()), ("old old old old".into(), 1));
}

fn all_four_changes_hold_until_the_applied_plan_is_rolled_back(w: &mut World) {
    if !prepare(w) {
        return;
    }
    write_plan(w, ["true"; 3]);
    let resources = &w.json("plan explain ../plan.yaml")["resources"];
    let explained = ["repo", "dev", "docs"].map(|name| &resources[name]);
    assert_eq!(explained.map(|one| &one["boundary"]), ["dev", "dev", "docs"]);
    assert_eq!(explained.map(|one| &one["strategy"]), ["snapshot", "snapshot", "copy_on_write"]);

    assert_eq!(w.json(RUN)["state"], "applied");
    assert_eq!(state(w), "new new new new applied late");
    w.write("mine", "a later edit");
    w.sandkeep("plan rollback upgrade").exits(0);
    assert_rolled_back(w);
    assert_eq!(w.read("mine"), "a later edit");
}

fn a_failure_in_any_phase_takes_all_four_back(w: &mut World) {
    if !prepare(w) {
        return;
    }
    for failing in 0..3 {
        let fail = "echo saw $(cat file /etc/file /data/file); exit 3";
        write_plan(w, std::array::from_fn(|at| if at == failing { fail } else { "true" }));
        let before = w.tree(".");
        let ran = w.sandkeep(&format!("--json {RUN}"));
        assert_eq!(ran.exits(1).says("saw new new new").json()["state"], "rolled_back");
        assert_rolled_back(w);
        w.assert_tree(".", &before);
    }
}

fn a_merge_conflict_takes_the_container_back(w: &mut World) {
    if !prepare(w) {
        return;
    }
    write_plan(w, ["true"; 3]);
    assert_eq!(w.json(&format!("{RUN} --no-apply"))["state"], "executed");
    assert_eq!(state(w), "new new new old late");
    w.write("../docs/page", "mine\n");
    w.sandkeep("plan apply upgrade").exits(1).says("page");
    assert_eq!(w.json("plan status upgrade")["state"], "rolled_back");
    assert_eq!(state(w), "old old old mine");
}

fn a_crash_during_apply_takes_all_four_back(w: &mut World) {
    if !prepare(w) {
        return;
    }
    let busy =
        "echo is-$((1+1)); while touch applied /etc/applied /data/applied; do sleep 0.01; done";
    write_plan(w, ["true", "true", busy]);
    for kills_the_services in [true, false] {
        let mut driver = w.spawn(&format!("exec sandkeep {RUN}"));
        driver.wait_for("is-2");
        assert_eq!(w.json("plan status upgrade")["state"], "applying");
        assert_eq!(w.host("cat file ../docs/page | xargs"), "new new");
        if kills_the_services {
            w.restart_services(Signal::KILL)
        } else {
            driver.signal(Signal::KILL)
        }
        wait_until("the plan is rolled back", || {
            w.json("plan status upgrade")["state"] == "rolled_back"
        });
        driver.finish().exits(if kills_the_services { 1 } else { 137 });
        assert_rolled_back(w);
    }
}

fn a_rollback_to_a_step_keeps_what_that_step_did(w: &mut World) {
    if !prepare(w) {
        return;
    }
    write_plan(w, ["true"; 3]);
    w.sandkeep(&format!("{RUN} --no-apply")).exits(0);
    w.sandkeep("plan rollback upgrade --to nothing").refuses(1, "bump, notes, late");
    assert_eq!(state(w), "new new new old late");
    let plan = w.json("plan rollback upgrade --to bump");
    assert_eq!(column(&plan["steps"], "name"), json!(["bump"]));
    assert_eq!(state(w), "new new new old");
    assert_eq!(w.json("plan apply upgrade")["state"], "applied");
    assert_eq!(state(w), "new new new old applied");
}

fn a_container_resource_is_made_if_there_is_none(w: &mut World) {
    if !has_engine() {
        return;
    }
    describe_a_volume(w);
    w.host("mkdir ../tools");
    w.write(
        "../plan.yaml",
        format!(
            "name: fresh
resources:
  dev: {{type: devcontainer-instance, path: project}}
  tools: {{type: container-instance, image: {BUSYBOX}, path: tools}}
steps:
  - {{name: one, on: dev, run: '{}'}}
  - {{name: two, on: tools, run: echo $FROM_IMAGE > /etc/file}}",
            write_all("new")
        ),
    );
    assert_eq!(w.json(RUN)["state"], "applied");
    assert_eq!(column(&w.json("list"), "backend"), json!(["container", "container"]));
    assert_eq!(read_all(w, ""), "new new new");
    assert_eq!(w.host("cd ../tools; sandkeep run -- cat /etc/file"), "yes");
}

fn an_agents_step_in_a_container_is_rolled_back(w: &mut World) {
    let (Some(model), Some(_)) = (model_and_clis(w), Docker::with(Glibc)) else { return };
    w.configure("agent: {model: 'cli:claude'}");
    let turns = vec![Cli::Claude.shell("echo by-agent | tee file /etc/file")];
    model.script(Cli::Claude.provider(), turns);
    w.write(
        "../plan.yaml",
        format!(
            "name: delegate
resources: {{dev: {{type: container-instance, image: {}, path: project}}}}
steps: [{{name: work, on: dev, agent: go}}]
verify: [{{on: dev, run: 'echo saw $(cat file /etc/file); exit 3'}}]",
            Glibc.name()
        ),
    );
    w.sandkeep(RUN).exits(1).says("saw by-agent by-agent");
    assert_eq!(w.json("plan status delegate")["state"], "rolled_back");
    assert_eq!(w.run("ls . /etc | grep -cx file || true"), "0");
}

fn what_the_user_did_while_it_waited_is_not_rolled_back(w: &mut World) {
    if !prepare(w) {
        return;
    }
    write_plan(w, ["true"; 3]);
    let stage = || w.sandkeep(&format!("{RUN} --no-apply")).ok();
    stage();
    w.run("echo mine > /data/mine");
    w.sandkeep("plan rollback upgrade").refuses(1, "/data");
    assert_eq!(w.run("cat /data/mine"), "mine");
    w.host("sandkeep undo; echo mine > by-hand; sandkeep plan rollback upgrade --to bump");
    assert_eq!(read_all(w, ""), "new new new");
    assert!(w.exists("by-hand") && !w.exists("late"));
    w.host("sandkeep plan rollback upgrade");
    assert_rolled_back(w);

    stage();
    w.run("echo mine > by-a-run");
    w.host("sandkeep plan apply upgrade; sandkeep plan rollback upgrade");
    assert_rolled_back(w);
    assert!(w.exists("by-hand") && w.exists("by-a-run"));
}

fn a_container_that_is_there_is_used_with_a_note_if_it_is_another_kind(w: &mut World) {
    if !super::create(w, sandkeep_testkit::Image::Busybox) {
        return;
    }
    for (resource, note) in [
        (format!("container-instance, image: {BUSYBOX}"), None),
        ("container-instance, image: other".to_owned(), Some("not made from the image other")),
        ("devcontainer-instance".to_owned(), Some("not made from a devcontainer")),
    ] {
        let resources = format!("resources: {{dev: {{path: project, type: {resource}}}}}");
        let steps = "steps: [{name: count, on: dev, run: echo >> /etc/count}]";
        w.write("../plan.yaml", format!("name: count\n{resources}\n{steps}"));
        let ran = w.sandkeep(RUN);
        assert_eq!(
            ran.exits(0).stderr.contains(note.unwrap_or("not made")),
            note.is_some(),
            "{ran}"
        );
    }
    assert_eq!(w.run("wc -l < /etc/count"), "3");
}
