//! Plans over two directories.

use sandkeep_tests::{Signal, Tree, World, cases, column, json, text, wait_until};

cases![
    a_plan_that_passes_changes_every_resource_and_can_be_rolled_back,
    a_failure_in_any_phase_leaves_every_resource_as_it_was,
    a_conflict_in_one_resource_keeps_the_other_from_being_merged,
    a_crash_during_apply_rolls_it_back,
    staged_changes_go_back_to_a_step_and_are_verified_again,
    a_plan_that_cannot_work_is_refused_before_anything_runs: EMBEDDED_ONLY,
    only_a_staged_plan_goes_back_to_a_step: EMBEDDED_ONLY,
    a_resource_that_cannot_be_staged_leaves_no_fork: EMBEDDED_ONLY,
];

fn write_plan(w: &World, [step, verify, apply]: [&str; 3]) -> [Tree; 2] {
    w.host("git init -q; mkdir -p src ../docs; seq 9 | tee src/code > ../docs/page");
    w.write(
        "../plan.yaml",
        format!(
            "name: upgrade
resources:
  docs: {{type: fs-directory, path: docs}}
  repo: {{type: git-checkout, path: project}}
  code: {{type: fs-file, path: project/src/code}}
steps:
  - {{name: bump, on: code, run: sed -i s/1/one/ code}}
  - {{name: notes, on: docs, run: 'sed -i s/1/one/ page; {step}'}}
verify: [{{on: repo, run: 'grep -q one src/code; {verify}'}}]
apply: [{{on: repo, run: 'grep -q one src/code; touch migrated; {apply}'}}]"
        ),
    );
    trees(w)
}

fn trees(w: &World) -> [Tree; 2] {
    [w.tree("."), w.tree("../docs")]
}

#[track_caller]
fn assert_rolled_back(w: &World, [project, docs]: &[Tree; 2]) {
    assert_eq!(w.json("plan status upgrade")["state"], "rolled_back");
    w.assert_tree(".", project);
    w.assert_tree("../docs", docs);
    assert_eq!(column(&w.json("list"), "name"), json!(["docs", "project"]));
    assert_eq!(w.host("ls $SANDKEEP_HOME/forks"), "");
}

fn a_plan_that_passes_changes_every_resource_and_can_be_rolled_back(w: &mut World) {
    write_plan(w, ["echo noise", "true", "true"]);
    let code = json!({ "type": "fs-file", "strategy": "copy_on_write", "boundary": "repo" });
    assert_eq!(w.json("plan explain ../plan.yaml")["resources"]["code"], code);
    let ran = w.sandkeep("--json plan run ../plan.yaml");
    // The fork in which a step ran is gone, so no command is offered for it.
    assert!(!ran.says("changed 1 file\n").stderr.contains("undo"));
    let ran = ran.exits(0).json();
    assert_eq!(ran["state"], "applied");
    let firsts = "head -qn1 src/code ../docs/page; ls";
    assert_eq!(w.host(firsts), "one\none\nmigrated\nsrc");

    w.host("sed -i s/one/uno/ src/code; sandkeep run -- touch later");
    w.sandkeep("plan rollback upgrade").refuses(1, "src/code");
    assert_eq!(w.host(firsts), "uno\none\nlater\nmigrated\nsrc");
    w.host("sed -i 's/uno/one/; s/9/nine/' src/code");
    assert_eq!(w.json(&format!("plan rollback {}", text(&ran["id"])))["state"], "rolled_back");
    assert_eq!(w.host(&format!("{firsts}; tail -1 src/code")), "1\n1\nlater\nsrc\nnine");
}

fn a_failure_in_any_phase_leaves_every_resource_as_it_was(w: &mut World) {
    for (failing, name) in ["notes", "verify-1", "apply-1"].into_iter().enumerate() {
        let before =
            write_plan(w, std::array::from_fn(|at| if at == failing { "exit 3" } else { "true" }));
        w.sandkeep("plan run ../plan.yaml")
            .says(&format!("{name} ended with status 3"))
            .says("not undone")
            .exits(1);
        assert_rolled_back(w, &before);
    }
}

fn a_conflict_in_one_resource_keeps_the_other_from_being_merged(w: &mut World) {
    write_plan(w, ["true"; 3]);
    assert_eq!(w.json("plan run ../plan.yaml --no-apply")["state"], "executed");
    w.host("sed -i s/1/mine/ src/code");
    let before = trees(w);
    w.sandkeep("plan apply upgrade").says("src/code").exits(1);
    assert_rolled_back(w, &before);
}

fn a_crash_during_apply_rolls_it_back(w: &mut World) {
    for (kills_the_services, has_written) in [(true, false), (true, true), (false, true)] {
        let before = write_plan(
            w,
            ["true", "true", "echo is-applying; while touch again; do sleep 0.01; done"],
        );
        let mut driver = w.spawn("exec sandkeep plan run ../plan.yaml");
        // The step's title has that too, and comes before its process.
        driver.wait_for("is-applying");
        wait_until("the step has written", || !has_written || w.exists("again"));
        assert_eq!(w.json("plan status upgrade")["state"], "applying");
        if kills_the_services {
            w.restart_services(Signal::KILL)
        } else {
            driver.signal(Signal::KILL)
        }
        wait_until("the plan is rolled back", || {
            w.json("plan status upgrade")["state"] == "rolled_back"
        });
        driver.finish().exits(if kills_the_services { 1 } else { 137 });
        assert_rolled_back(w, &before);
    }
}

fn staged_changes_go_back_to_a_step_and_are_verified_again(w: &mut World) {
    let [project, docs] = write_plan(w, ["true"; 3]);
    w.host("sandkeep plan run ../plan.yaml --no-apply");
    w.assert_tree(".", &project);
    w.sandkeep("plan rollback upgrade --to nothing").refuses(1, "bump, notes");
    assert_eq!(
        column(&w.json("plan rollback upgrade --to bump")["steps"], "name"),
        json!(["bump"])
    );
    w.restart_services(Signal::TERM);
    assert_eq!(
        column(&w.json("plan apply upgrade")["steps"], "name"),
        json!(["bump", "verify-1", "apply-1"])
    );
    assert_eq!(w.host("head -1 src/code"), "one");
    w.assert_tree("../docs", &docs);
    w.sandkeep("plan apply upgrade").refuses(1, "applied");
}

fn a_plan_that_cannot_work_is_refused_before_anything_runs(w: &mut World) {
    for (resource, cause) in [
        ("{type: git-checkout, path: .}", "is no git-checkout"),
        ("{type: fs-directory, path: nowhere}", "nowhere"),
        ("{type: fs-file, path: plan.yaml}", "no strategy"),
        ("{type: devcontainer-instance, path: .}", "no devcontainer.json"),
        ("{type: directory}", "line 2"),
    ] {
        w.write(
            "plan.yaml",
            format!("name: a\nresources: {{a: {resource}}}\napply: [{{on: a, run: touch ran}}]"),
        );
        w.sandkeep("plan run plan.yaml").says(cause).exits(1);
        assert!(!w.exists("ran"));
    }
}

fn only_a_staged_plan_goes_back_to_a_step(w: &mut World) {
    write_plan(w, ["true"; 3]);
    w.host("sandkeep plan run ../plan.yaml");
    w.sandkeep("plan rollback upgrade --to bump").refuses(1, "`--to` is for a plan whose changes");
    assert_eq!(w.json("plan status upgrade")["state"], "applied");
    for _ in 0..2 {
        assert_eq!(w.json("plan rollback upgrade")["state"], "rolled_back");
        assert_eq!(w.host("head -1 src/code"), "1");
    }
}

fn a_resource_that_cannot_be_staged_leaves_no_fork(w: &mut World) {
    write_plan(w, ["true"; 3]);
    w.configure("node: {capacity: {sandboxes: 3}}");
    w.sandkeep("plan run ../plan.yaml").refuses(1, "cannot stage repo");
    assert_eq!(column(&w.json("list"), "name"), json!(["docs", "project"]));
    assert_eq!(w.host("ls $SANDKEEP_HOME/forks; head -1 src/code"), "1");
    w.configure("");
    assert_eq!(w.json("plan run ../plan.yaml")["state"], "applied");
}
