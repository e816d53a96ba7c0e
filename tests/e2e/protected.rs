//! `accept`, and protected paths in a run that has no write broker.

use sandkeep_tests::{Signal, World, cases, json, wait_until};

use crate::projects;

cases![
    a_new_hook_or_envrc_is_set_aside_until_it_is_accepted: AS_ROOT_TOO,
    without_a_broker_those_that_exist_cannot_be_changed_moved_or_removed: AS_ROOT_TOO,
    without_a_broker_what_a_killed_run_planted_is_set_aside_unasked,
    without_a_broker_an_agents_worktree_is_writable: EMBEDDED_ONLY,
    what_a_run_planted_while_nothing_served_it_is_set_aside_first_thing,
    undo_and_redo_bring_in_nothing_that_was_set_aside,
    accept_does_not_overwrite_the_users_own_file_unless_forced,
    a_new_repository_loses_only_the_settings_that_run_programs,
    without_a_broker_an_overlapping_run_does_not_bless_what_another_planted,
    one_that_is_a_link_protects_its_target,
    a_link_and_a_directory_in_a_protected_one_are_set_aside_and_accepted_whole: EMBEDDED_ONLY,
];

/// A broker needs a later version of Landlock.
fn without_a_broker(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
}

fn a_new_hook_or_envrc_is_set_aside_until_it_is_accepted(w: &mut World) {
    let before = projects::repository(w);
    let plant = "echo planted > .envrc; echo planted > .git/hooks/pre-commit || true";
    w.try_run("", plant).exits(0).says("set aside").says("sandkeep accept");
    w.assert_tree(".", &before);
    assert!(w.json("status")["set_aside"].as_array().unwrap().contains(&json!(".envrc")));
    w.sandkeep("accept --dry-run .envrc").exits(0).says("+planted");
    w.sandkeep("accept tracked").refuses(1, "nothing was set aside");
    w.assert_tree(".", &before);
    assert_eq!(w.json("accept .envrc")["files"], json!([".envrc"]));
    assert_eq!(w.run("cat .envrc"), "planted");

    w.run(
        "git init -q new; echo planted > new/.git/hooks/pre-push; chmod +x new/.git/hooks/pre-push",
    );
    assert!(!w.exists("new/.git/hooks/pre-push"));
    w.host("sandkeep accept new/.git/hooks/pre-push; test -x new/.git/hooks/pre-push");
}

fn without_a_broker_those_that_exist_cannot_be_changed_moved_or_removed(w: &mut World) {
    without_a_broker(w);
    projects::repository(w);
    w.host("mkdir .vscode; echo mine | tee .envrc .vscode/tasks.json .git/hooks/pre-push");
    let before = w.tree(".");
    for path in [".envrc", ".git/config", ".vscode/tasks.json", ".git/hooks/pre-push"] {
        w.try_run("", &format!("echo x >> {path}")).exits(2);
        for attempt in ["rm -f", "chmod 777", "mv -t /tmp"] {
            w.try_run("", &format!("{attempt} {path}")).exits(1);
        }
    }
    w.try_run("", "touch .vscode/new").exits(1).says("Read-only");
    w.try_run("", "mv .git moved").exits(1);
    w.assert_tree(".", &before);
    w.run("echo x >> tracked; chmod 777 tracked; mv tracked moved; rm -f untracked");
}

fn without_a_broker_an_agents_worktree_is_writable(w: &mut World) {
    without_a_broker(w);
    w.host("mkdir -p .claude/worktrees");
    w.run(
        "cd .claude; ! touch settings.json; mkdir worktrees/x; cd worktrees/x; touch work .envrc",
    );
    assert_eq!(w.host("find .claude -type f"), ".claude/worktrees/x/work");
    assert_eq!(w.json("status")["set_aside"], json!([".claude/worktrees/x/.envrc"]));
}

fn without_a_broker_what_a_killed_run_planted_is_set_aside_unasked(w: &mut World) {
    without_a_broker(w);
    let mut run =
        w.start_run("", "git init -q; echo x | tee .git/hooks/pre-commit .envrc work", "");
    assert!(w.exists(".git/hooks/pre-commit"));
    run.signal(Signal::KILL);
    run.finish().exits(137);
    wait_until("both are gone", || !w.exists(".git/hooks/pre-commit") && !w.exists(".envrc"));
    assert_eq!(w.json("log")[0]["set_aside"], json!([".envrc", ".git/hooks/pre-commit"]));
    assert_eq!(w.host("sandkeep undo --force >&2; ls -A"), "");
}

fn what_a_run_planted_while_nothing_served_it_is_set_aside_first_thing(w: &mut World) {
    let mut run = w.start_run("", "echo x | tee .envrc work", "");
    w.halt_services(Signal::KILL);
    run.signal(Signal::KILL);
    run.finish().exits(137);
    w.start_services();
    assert_eq!(w.run("ls -A"), "work");
}

fn undo_and_redo_bring_in_nothing_that_was_set_aside(w: &mut World) {
    w.run("echo x | tee .envrc work");
    assert_eq!(w.host("sandkeep undo >&2; ls -A"), "");
    assert_eq!(w.host("sandkeep redo >&2; ls -A"), "work");
}

fn accept_does_not_overwrite_the_users_own_file_unless_forced(w: &mut World) {
    w.run("echo run > .envrc");
    w.write(".envrc", "mine\n");
    w.sandkeep("accept .envrc").refuses(1, "--force");
    assert_eq!(w.host("cat .envrc; sandkeep accept --force .envrc >&2; cat .envrc"), "mine\nrun");
}

fn a_new_repository_loses_only_the_settings_that_run_programs(w: &mut World) {
    let script = "git init -q; git config pull.rebase true; git config core.fsmonitor 'touch ran'";
    w.try_run("", script).exits(0).says(".git/config");
    assert_eq!(w.host("git status -s; git config pull.rebase; ls"), "true");
    w.host("sandkeep accept .git/config; git config core.fsmonitor");
}

fn without_a_broker_an_overlapping_run_does_not_bless_what_another_planted(w: &mut World) {
    without_a_broker(w);
    let planter = w.start_run("", "echo x > .envrc", "");
    let other = w.start_run("", "cat .envrc", "");
    planter.finish().exits(0);
    other.finish().exits(0);
    assert!(!w.exists(".envrc"));
}

fn one_that_is_a_link_protects_its_target(w: &mut World) {
    w.host("echo mine > settings; ln -s settings .envrc; ln -s ~/absent .vscode");
    let before = w.tree(".");
    assert_eq!(w.run("echo x > settings; cat .envrc"), "x");
    w.run("ln -sf other .envrc");
    without_a_broker(w);
    w.try_run("", "echo x > settings").exits(2).says("Read-only");
    w.try_run("", "ln -sf other .envrc").exits(1);
    w.assert_tree(".", &before);
}

fn a_link_and_a_directory_in_a_protected_one_are_set_aside_and_accepted_whole(w: &mut World) {
    w.host("mkdir .vscode; touch .vscode/a; ln -s a .vscode/old");
    let before = w.tree(".");
    w.run("test -L .vscode/old; mkdir .vscode/inner; echo text > .vscode/inner/b; ln -s inner/b .vscode/new");
    w.assert_tree(".", &before);
    w.host("sandkeep accept .vscode");
    assert_eq!(w.host("readlink .vscode/old .vscode/new; cat .vscode/new"), "a\ninner/b\ntext");
}
