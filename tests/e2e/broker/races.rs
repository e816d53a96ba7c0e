//! A thread that swaps a call's path, or a link on it, gains nothing.

use sandkeep_tests::{World, cases, effort, quote};

use super::{TOOLS, install_tools};

cases![
    a_swapped_path_reaches_nothing_from_a_project_under_the_home: AS_USER_AND_ROOT,
    nor_from_one_in_tmp: EMBEDDED_ONLY,
    nor_from_one_in_a_granted_directory: EMBEDDED_ONLY,
    nor_from_one_in_dev_shm: EMBEDDED_ONLY,
    the_broker_is_no_way_into_the_first_process: AS_USER_AND_ROOT,
    the_way_to_the_workspace_cannot_be_renamed: EMBEDDED_ONLY,
    what_is_moved_in_from_a_granted_directory_is_judged_and_undone: EMBEDDED_ONLY,
    a_program_is_told_that_its_own_landlock_rules_would_not_hold: EMBEDDED_ONLY,
    a_setting_that_goes_through_is_merged_with_one_that_the_user_made_meanwhile: EMBEDDED_ONLY,
];

/// The ordinary file is written, and only on record. The others stay as they are.
fn race(w: &mut World, project: &str, flags: &str) {
    if !install_tools(w) {
        return;
    }
    let enter = format!("mkdir -p {project}; cd {project}; STORE=../../store");
    let host = |script: &str| w.host(&format!("{enter}; {script}"));
    host(
        "mkdir $TOP/shown; echo mine | tee ordinary .envrc denied $TOP/shown/file $STORE; ln $STORE linked",
    );
    host("echo 'filesystem: {deny_write: [denied]}' > sandkeep.yaml");
    let look = |names: &str| host(&format!("stat -c %a {names}; cat {names}; test ! -e .mcp.json"));
    let (kept, ordinary) = (".envrc denied $TOP/shown/file $STORE", "ordinary linked");
    let before = [kept, ordinary].map(look);
    let rounds = effort(150, 5000);
    let script = format!(
        "python3 $TOP/tools/probes.py race {rounds} ordinary .envrc .mcp.json denied linked $TOP/shown/file"
    );
    for abi in ["2", "99"] {
        let run =
            format!("sandkeep run {TOOLS} --read $TOP/shown {flags} -- sh -c {}", quote(&script));
        assert_eq!(host(&format!("SANDKEEP_LANDLOCK_ABI={abi} {run}")), "raced");
        assert_eq!(look(kept), before[0]);
        assert_ne!(look(ordinary), before[1], "the race was never won");
        host("sandkeep undo; ln -f $STORE linked");
        assert_eq!([kept, ordinary].map(look), before);
    }
}

fn a_swapped_path_reaches_nothing_from_a_project_under_the_home(w: &mut World) {
    race(w, "~/project", "");
}

fn nor_from_one_in_tmp(w: &mut World) {
    race(w, "$TOP/code/project", "");
}

fn nor_from_one_in_a_granted_directory(w: &mut World) {
    race(w, "$TOP/code/project", "--write ..");
}

fn nor_from_one_in_dev_shm(w: &mut World) {
    w.mount("-t tmpfs shm /dev/shm");
    race(w, "/dev/shm/code/project", "");
}

fn the_broker_is_no_way_into_the_first_process(w: &mut World) {
    if install_tools(w) {
        assert_eq!(w.try_run(TOOLS, "python3 $TOP/tools/probes.py first_process").ok(), "0\nok");
    }
}

fn the_way_to_the_workspace_cannot_be_renamed(w: &mut World) {
    w.host("mkdir -p ~/code/app ~/code/other");
    let run = |flags: &str, script: &str| {
        w.try_host(&format!("cd ~/code/app; sandkeep run {flags} -- sh -ec {}", quote(script)))
    };
    run("", "mv ~/code ~/moved").says("busy").exits(1);
    run("--write ..", "mv ../app ../moved").says("busy").exits(1);
    run("--write ..", "rmdir ../app").says("busy").exits(1);
    run("--write ..", "mv ../other ../moved").exits(0);
}

fn what_is_moved_in_from_a_granted_directory_is_judged_and_undone(w: &mut World) {
    w.host("mkdir -p $TOP/code/app $TOP/code/new/.git/hooks; echo run | tee $TOP/code/new/file $TOP/code/new/.git/hooks/pre-commit");
    let listed = w.host("cd $TOP/code/app; sandkeep run --write .. -- mv ../new new; find . -type f; sandkeep undo >&2; ls");
    assert_eq!(listed, "./new/file");
}

fn a_program_is_told_that_its_own_landlock_rules_would_not_hold(w: &mut World) {
    let version = "perl -e 'print syscall(444, 0, 0, 1) > 0 ? q(yes) : $!'";
    assert_eq!([w.host(version), w.run(version)], ["yes", "Operation not supported"]);
}

fn a_setting_that_goes_through_is_merged_with_one_that_the_user_made_meanwhile(w: &mut World) {
    if !w.has("git") {
        return;
    }
    w.host(
        "git init -q; git config user.name Old; git config color.ui auto; git config pull.ff only",
    );
    let run = w.start_run("", "git config core.pager planted", "git config pull.rebase true");
    w.host("git config user.name New");
    run.finish().exits(0);
    assert_eq!(
        w.host("git config user.name; git config pull.rebase; ! git config core.pager"),
        "New\ntrue"
    );
}
