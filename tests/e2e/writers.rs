//! Whose write it is: the user, runs, services and tool calls in one directory at one time.

use sandkeep_tests::{Signal, World, cases, column, effort, json, quote, text, wait_until};

use crate::calls::{after, bash, before};

cases![
    what_the_user_saves_makes_and_deletes_during_a_run_stays,
    the_users_line_between_two_of_the_runs_stays,
    a_line_that_both_changed_stops_it_until_forced,
    a_file_that_the_user_saved_just_before_the_run_destroyed_it_comes_back_as_saved,
    the_users_edit_in_a_directory_that_the_run_renamed_moves_back_with_it,
    the_users_commit_and_remote_during_a_run_stay,
    a_commit_of_the_users_on_top_of_the_runs_keeps_the_repository,
    an_interrupted_call_ends_with_its_processes_and_takes_no_later_edit,
    a_background_job_adds_to_the_call_that_started_it,
    what_the_user_makes_after_a_crash_stays,
    overlapping_runs_are_each_undone_alone,
    twenty_runs_at_once_each_undo_their_own_file,
    two_sandboxes_in_one_directory_are_each_undone_alone,
    a_services_open_files_stay_when_a_run_beside_it_is_undone,
    a_snapshot_during_a_run_divides_its_writes,
    a_run_can_be_undone_after_a_prune,
    a_step_of_very_many_paths_is_one_small_event: EMBEDDED_ONLY,
    held_files_merge_into_the_users_later_edits,
    held_files_outlast_a_crash_and_retention,
    a_mount_point_is_in_no_snapshot_and_no_restore_removes_it,
    a_run_at_a_terminal_offers_what_it_held: EMBEDDED_ONLY,
];

fn what_the_user_saves_makes_and_deletes_during_a_run_stays(w: &mut World) {
    w.host("echo old > saved; echo old > deleted");
    let run = w.start_run("", "echo x > x", "true");
    w.host("echo mine > saved; echo mine > made; rm deleted");
    assert_eq!(column(&w.json("log"), "files"), json!([["x"]]));
    run.finish().exits(0).says("changed 1 file");
    assert_eq!(column(&w.json("log"), "files"), json!([["x"]]));
    assert_eq!(column(&w.json("diff")["files"], "path"), json!(["x"]));
    assert_eq!(w.json("undo --all")["files"], json!(["x"]));
    assert_eq!(w.host("grep . *"), "made:mine\nsaved:mine");
}

fn the_users_line_between_two_of_the_runs_stays(w: &mut World) {
    let in_place = |line| format!("text=$(sed {line}s/.*/new/ lines); echo \"$text\" > lines");
    let by_rename = |line| format!("sed -i {line}s/.*/new/ lines");
    for edit in [&in_place as &dyn Fn(u32) -> String, &by_rename] {
        w.host("seq 40 > lines");
        let run = w.start_run("", &edit(2), &edit(38));
        w.host(&edit(20));
        run.finish().exits(0);
        assert_eq!(w.json("diff")["files"][0]["added"], 2);
        w.host("sandkeep undo");
        assert_eq!(w.host("grep -n new lines"), "20:new");
        w.host("sandkeep redo");
        assert_eq!(w.host("grep -c new lines"), "3");
    }
}

fn a_line_that_both_changed_stops_it_until_forced(w: &mut World) {
    w.host("echo old > both");
    let run = w.start_run("", "echo run > both; echo run > new; touch other", "true");
    w.host("echo mine > both; echo mine >> new");
    run.finish().exits(0);
    let mine = w.tree(".");
    w.sandkeep("undo").refuses(1, "both, new").says("--force");
    w.assert_tree(".", &mine);
    assert_eq!(w.json("undo -- other")["files"], json!(["other"]));
    assert_eq!(w.json("undo --force")["conflicts"], json!(["both", "new"]));
    assert_eq!(w.host("ls; cat both"), "both\nold");
    assert_eq!(w.host("sandkeep redo >&2; cat both new"), "mine\nrun\nmine");
}

fn a_file_that_the_user_saved_just_before_the_run_destroyed_it_comes_back_as_saved(w: &mut World) {
    w.host("echo old > overwritten; echo old > deleted");
    let run = w.start_run("", "true", "echo run > overwritten; rm -r deleted new large");
    w.host("mkdir new; for f in overwritten deleted new/file; do echo mine > $f; done");
    w.host("seq 500000 > large");
    let mine = w.tree(".");
    run.finish().exits(0);
    w.host("sandkeep undo");
    w.assert_tree(".", &mine);
}

fn the_users_edit_in_a_directory_that_the_run_renamed_moves_back_with_it(w: &mut World) {
    w.host("mkdir src docs; echo old > src/a; echo old > src/b; echo old > docs/c");
    let run = w.start_run("", "mv src lib; echo run > lib/a", "rm manual/c");
    w.host("echo mine > lib/b; mv docs manual");
    run.finish().exits(0);
    w.host("sandkeep undo");
    assert_eq!(w.host("grep . */*; echo *"), "manual/c:old\nsrc/a:old\nsrc/b:mine\nmanual src");
}

const REPOSITORY: &str = "git init -q; echo 1 > file; git add file; git commit -qm first";

fn the_users_commit_and_remote_during_a_run_stay(w: &mut World) {
    w.host(REPOSITORY);
    let run = w.start_run("", "touch file x; git status", "touch file; git status");
    w.host("echo 2 > file; git commit -qam mine; git remote add origin https://a.test/r");
    run.finish().exits(0);
    let undone = w.json("undo");
    assert_eq!((&undone["files"], &undone["kept_repositories"]), (&json!(["x"]), &json!([])));
    assert_eq!(w.host("git log --format=%s; git remote; git status -s"), "mine\nfirst\norigin");
}

fn a_commit_of_the_users_on_top_of_the_runs_keeps_the_repository(w: &mut World) {
    w.host(REPOSITORY);
    let commit = "touch x; git add x; git commit -qm run";
    let run = w.start_run("", commit, "true");
    w.host("touch file; git status");
    run.finish().exits(0);
    assert_eq!(w.host("sandkeep undo >&2; git log --format=%s; git status -s"), "first");

    let run = w.start_run("", commit, "true");
    w.host("echo 2 > file; git commit -qam mine");
    run.finish().exits(0);
    assert_eq!(w.json("undo")["kept_repositories"], json!([".git"]));
    assert_eq!(
        w.host("git log --format=%s; git status -s; git fsck --no-dangling"),
        "mine\nrun\nfirst\n D x"
    );
}

fn an_interrupted_call_ends_with_its_processes_and_takes_no_later_edit(w: &mut World) {
    let call = before(1, "Bash", "command", "touch early") + "sh -c 'touch early'";
    let run = w.start_run("", &call, &bash(2, "touch late"));
    wait_until("the step ends", || !w.json("log")[0]["version"].is_null());
    w.host("touch mine");
    run.finish().exits(0);
    assert_eq!(column(&w.json("log"), "files"), json!([["early"], ["late"]]));
    assert_eq!(w.host("sandkeep undo >&2; ls"), "mine");
}

fn a_background_job_adds_to_the_call_that_started_it(w: &mut World) {
    let job = "touch started; read -r _ < /tmp/go; touch job";
    let script = [
        "mkfifo /tmp/go\n".to_owned(),
        before(1, "Bash", "command", job),
        format!("sh -c {} &\nuntil test -e started; do sleep 0.01; done\n", quote(job)),
        after(1),
        bash(2, "echo > /tmp/go; wait; touch second"),
    ];
    w.run(&script.concat());
    let log = w.json("log");
    assert_eq!(column(&log, "files"), json!([["job", "started"], ["second"]]));
    w.host(&format!("sandkeep undo v{}", log[0]["version"]));
    assert_eq!(column(&w.json("log"), "undone"), json!(["yes", "no"]));
    assert_eq!(w.host("ls"), "second");
}

/// Kills the services, and then a run that has done `script`.
fn crash(w: &mut World, script: &str) {
    let mut run = w.start_run("", script, "true");
    w.halt_services(Signal::KILL);
    run.signal(Signal::KILL);
    run.finish().exits(137);
}

fn what_the_user_makes_after_a_crash_stays(w: &mut World) {
    w.host("echo old > file");
    crash(w, "echo run > file; touch x");
    w.host("touch mine");
    w.start_services();
    wait_until("the run is closed", || !w.json("log")[0]["version"].is_null());
    assert_eq!(w.json("undo")["files"], json!(["file", "x"]));
    assert_eq!(w.host("ls; cat file; ls $SANDKEEP_HOME/sandboxes/*/writes"), "file\nmine\nold");
}

fn overlapping_runs_are_each_undone_alone(w: &mut World) {
    w.host("seq 9 > lines");
    let first = w.start_run("", "touch a1; sed -i s/1/a/ lines", "touch a2");
    let second = w.start_run("", "touch b1; sed -i s/9/b/ lines", "touch b2");
    first.finish().exits(0);
    second.finish().exits(0);
    let log = w.json("log");
    assert_eq!(column(&log, "files"), json!([["a1", "a2", "lines"], ["b1", "b2", "lines"]]));
    w.host(&format!("sandkeep undo --run {}", text(&log[0]["run"])));
    assert_eq!(w.host("echo * $(cat lines)"), "b1 b2 lines 1 2 3 4 5 6 7 8 b");
    assert_eq!(w.host("sandkeep undo >&2; echo * $(cat lines)"), "lines 1 2 3 4 5 6 7 8 9");
}

fn twenty_runs_at_once_each_undo_their_own_file(w: &mut World) {
    w.run("true");
    let one = |n| w.spawn(&format!("sandkeep run -- touch c{n} k{n}; sandkeep undo -- c{n}"));
    for process in Vec::from_iter((0..20).map(one)) {
        process.finish().exits(0);
    }
    assert_eq!(w.host("ls | wc -l; ls k* | wc -l"), "20\n20");
}

fn two_sandboxes_in_one_directory_are_each_undone_alone(w: &mut World) {
    w.host("sandkeep create one; sandkeep create two");
    let first = w.start_run("-n one", "touch a1", "touch a2");
    w.try_run("-n two", "touch b").exits(0);
    assert_eq!(w.json("-n two undo")["files"], json!(["b"]));
    w.try_run("-n two", "touch c").exits(0);
    first.finish().exits(0);
    assert_eq!(w.json("-n one undo")["files"], json!(["a1", "a2"]));
    assert_eq!(w.host("ls"), "c");
}

fn a_services_open_files_stay_when_a_run_beside_it_is_undone(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.write(
        "server.py",
        "import sqlite3, sys
log, db = open('dev.log', 'a', 1), sqlite3.connect('db', isolation_level=None)
db.execute('pragma journal_mode=wal'); db.execute('create table t(x)')
for line in sys.stdin:
    log.write(line); db.execute('insert into t values(1)'); print('served', line, flush=True)
print(*db.execute('select count(*) from t').fetchone(), 'rows')",
    );
    w.host("mkdir src; echo old > src/a");
    let mut service = w.spawn("exec sandkeep run --service -- python3 server.py");
    let mut serve = |request: &str| {
        service.send(request);
        service.wait_for(&format!("served {request}"));
    };
    serve("before");
    let run = w.start_run("", "echo run > src/a", "true");
    serve("during");
    run.finish().exits(0);
    serve("after");
    assert_eq!(w.json("undo")["files"], json!(["src/a"]));
    serve("last");
    service.finish().exits(0).says("4 rows").says("undo --run");
    assert_eq!(w.host("cat src/a dev.log | xargs"), "old before during after last");

    w.sandkeep("undo").refuses(1, "dev.log");
    let log = w.json("log");
    w.host(&format!("sandkeep undo --run {}", text(&log[1]["run"])));
    assert_eq!(w.host("echo *"), "server.py src");
}

fn a_snapshot_during_a_run_divides_its_writes(w: &mut World) {
    let run = w.start_run("", "touch early", "touch late");
    w.host("sandkeep snapshot create --label middle");
    run.finish().exits(0);
    assert_eq!(w.json("undo --since middle --dry-run")["files"], json!(["late"]));
    w.host("sandkeep snapshot restore middle");
    assert_eq!(w.json("log")[0]["undone"], "partly");
    assert_eq!(w.json("undo")["files"], json!(["early"]));
}

fn a_run_can_be_undone_after_a_prune(w: &mut World) {
    let run = w.start_run("", "true", "rm saved");
    w.host("echo 'in no checkpoint' > saved");
    run.finish().exits(0);
    w.host("sandkeep snapshot prune; sandkeep snapshot verify");
    w.restart_services(Signal::TERM);
    assert_eq!(w.host("sandkeep undo >&2; cat saved"), "in no checkpoint");
}

fn a_step_of_very_many_paths_is_one_small_event(w: &mut World) {
    let count = effort(3000, 100_000);
    let run = w.start_run("", "mkdir many", &format!("cd many; seq {count} | xargs touch"));
    w.host("touch many/mine");
    run.finish().exits(0);
    assert_eq!(w.json("log")[0]["files"].as_array().unwrap().len(), count);
    let events = w.events("");
    assert!(events.iter().all(|event| event.to_string().len() < 8000));
    assert_eq!(w.host("sandkeep undo > /dev/null; ls many"), "mine");
}

fn held_files_merge_into_the_users_later_edits(w: &mut World) {
    w.host("seq 9 > .envrc; echo {} > .mcp.json");
    let large = "mkdir -p .git/hooks; seq 400000 > .git/hooks/large; chmod 0 .git/hooks/large";
    w.host("git init -q");
    let ran = w.try_run("--json", &format!("sed -i s/1/run/ .envrc; rm .mcp.json; {large}"));
    let held = json!([".envrc", ".git/hooks/large", ".mcp.json"]);
    assert_eq!(ran.exits(0).json()["set_aside"], held);
    assert_eq!((&w.json("log")[0]["set_aside"], &w.json("status")["set_aside"]), (&held, &held));
    w.host("sed -i s/9/mine/ .envrc; test -e .mcp.json; sandkeep accept .");
    assert_eq!(w.host("test ! -e .mcp.json; xargs < .envrc"), "run 2 3 4 5 6 7 8 mine");
    assert_eq!(
        w.host("cd .git/hooks; stat -c %a large; chmod u+r large; wc -l < large"),
        "0\n400000"
    );
    assert_eq!(w.json("status")["set_aside"], json!([]));
}

fn held_files_outlast_a_crash_and_retention(w: &mut World) {
    w.configure("retention: {checkpoints: 0s, safety: 0s, runs: 1}");
    crash(w, "echo run > .envrc");
    w.start_services();
    wait_until("the run is closed", || !w.json("log")[0]["version"].is_null());
    assert_eq!(w.host("ls -A"), "");
    w.run("touch later");
    assert_eq!(
        w.host("sandkeep snapshot prune >&2; sandkeep accept .envrc >&2; cat .envrc"),
        "run"
    );
}

fn a_mount_point_is_in_no_snapshot_and_no_restore_removes_it(w: &mut World) {
    w.host("echo mine > .envrc; sandkeep snapshot create --label with; rm .envrc");
    w.host("sandkeep snapshot create --label without");
    let run = w.start_run("", "echo run > .envrc; touch x", "grep -q run .envrc");
    w.host("sandkeep snapshot create --label during; sandkeep snapshot restore without");
    w.sandkeep("snapshot restore with").refuses(1, "a live run has its own .envrc");
    run.finish().exits(0);
    assert_eq!(w.host("sandkeep snapshot restore during >&2; ls -A"), "x");
    assert_eq!(w.host("sandkeep snapshot restore with >&2; cat .envrc"), "mine");
}

fn a_run_at_a_terminal_offers_what_it_held(w: &mut World) {
    let Some(terminal) = w.terminal() else { return };
    for (answer, is_accepted) in [("", false), ("y", true)] {
        let name = format!("text{answer}");
        terminal.enter(&format!(
            "clear; sandkeep run -- sh -c 'echo {name} > .envrc'; echo ended $?{answer}"
        ));
        terminal.wait_for(&format!("+{name}"));
        terminal.wait_for("[y/N]");
        terminal.enter(answer);
        terminal.wait_for(&format!("ended 0{answer}"));
        assert_eq!(w.exists(".envrc"), is_accepted);
    }
}
