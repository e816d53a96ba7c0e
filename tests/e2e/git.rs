//! Everyday work with git, and undo beside it.

use sandkeep_tests::{Signal, World, cases, json};

use crate::projects;

cases![
    a_commit_has_the_users_name_and_undo_takes_it_back,
    undo_redo_and_restore_name_the_refs_and_commits_that_they_move,
    undo_leaves_the_index_as_it_was,
    a_later_commit_on_the_host_stays_on_the_branch,
    a_commit_on_top_of_the_runs_own_stays_whole,
    a_repack_does_not_keep_undo_from_working,
    a_clone_that_the_user_has_committed_in_is_a_conflict: EMBEDDED_ONLY,
    a_clone_goes_whole_after_the_undo_of_a_commit_in_it: EMBEDDED_ONLY,
    a_linked_worktree_commits_and_the_shared_settings_stay_protected,
    a_submodule_commits_and_its_settings_stay_protected,
    init_clone_and_a_later_fetch_need_nothing_accepted,
    pruning_inside_spares_the_worktrees_elsewhere,
    checking_out_a_change_to_a_protected_file_completes_or_changes_nothing,
    the_host_sees_nothing_of_ours_during_a_run_or_after_a_kill,
    hundreds_of_worktrees_do_not_keep_it_from_starting,
    links_for_dotfiles_and_for_the_workspace_do_not_either,
    without_a_broker_what_a_run_plants_in_a_git_directory_outside_is_moved_aside: EMBEDDED_ONLY,
];

fn a_commit_has_the_users_name_and_undo_takes_it_back(w: &mut World) {
    projects::repository(w);
    w.run("echo more >> tracked; git commit -qam second");
    assert_eq!(
        w.host("git log -1 --format='%an %s'; git status -s"),
        "Tester second\n?? untracked"
    );
    w.host("sandkeep undo; git fsck");
    assert_eq!(w.host("git log --format=%s; git status -s"), "first\n?? untracked");
    w.host("sandkeep redo; git fsck");
    assert_eq!(w.host("git log --format=%s; git status -s"), "second\nfirst\n?? untracked");
}

fn undo_redo_and_restore_name_the_refs_and_commits_that_they_move(w: &mut World) {
    projects::repository(w);
    // The pack is stored in many chunks, and the commits are read from there.
    w.host("head -c 3000000 /dev/urandom > big; git add big; git commit -qm big; git gc -q");
    w.host("sandkeep snapshot create --label before");
    w.run(
        r#"git commit -q --allow-empty -m second; git tag v1; git checkout -qb topic
        git commit -q --allow-empty -m "$(printf 'third \033[2J')"; git repack -qad"#,
    );
    let id = |name: &str| w.host(&format!("git rev-parse --short=7 {name}"));
    let (old, new, topic) = (id("main~"), id("main"), id("topic"));
    for command in ["undo --dry-run", "snapshot restore --dry-run before"] {
        let told = w.sandkeep(command);
        told.says(&format!("branch main moves from {new} to {old}, and loses 1 commit"));
        told.says(&format!("- {new} second")).says(&format!("- {topic} third"));
        told.says("HEAD moves from branch topic to branch main").says("tag v1 is deleted");
        assert!(!told.stdout.contains('\x1b'), "{told}");
    }
    w.sandkeep("log").says("branch main, branch topic");
    let main = &w.json("undo")["git"]["changed"][0]["difference"]["refs"][1];
    assert_eq!(main["name"], "refs/heads/main");
    assert_eq!(main["lost"]["newest"][0]["subject"], "second");
    w.sandkeep("redo").says("branch topic is made").says(&format!("+ {new} second"));
}

fn undo_leaves_the_index_as_it_was(w: &mut World) {
    projects::repository(w);
    let index = "git ls-files --stage; git status -s";
    let staged = w.host(&format!("echo staged > tracked; git add tracked; {index}"));
    w.run("git reset -q --hard; git add untracked");
    w.host("touch src/lines; git status; sandkeep undo");
    assert_eq!(w.host(index), staged);
}

fn a_later_commit_on_the_host_stays_on_the_branch(w: &mut World) {
    projects::repository(w);
    w.run("echo run > tracked");
    w.host("git add -A; git commit -qm mine; sandkeep undo");
    assert_eq!(w.host("git fsck 2>&1; git log --format=%s; cat tracked"), "mine\nfirst\ntracked");
}

fn a_commit_on_top_of_the_runs_own_stays_whole(w: &mut World) {
    projects::repository(w);
    w.run("echo run > tracked; git commit -qam run");
    w.host("git add untracked; git commit -qm mine");
    assert_eq!(w.json("undo")["kept_repositories"], json!([".git"]));
    let state = w.host("git fsck 2>&1; git log --format=%s; git status -s");
    assert_eq!(state, "mine\nrun\nfirst\n M tracked");
}

fn a_repack_does_not_keep_undo_from_working(w: &mut World) {
    projects::repository(w);
    w.run("git commit -q --amend -m rewritten; git reflog expire --expire=now --all; git gc -q --prune=now");
    assert_eq!(w.host("sandkeep undo >&2; git fsck >&2; git log --format=%s"), "first");
}

fn commits_and_cannot_change(w: &World, directory: &str) {
    let inside =
        |script: &str| w.try_host(&format!("cd {directory}; sandkeep run -- sh -ec '{script}'"));
    inside("touch new; git add new; git commit -qm second").exits(0);
    assert_eq!(w.host(&format!("git -C {directory} log -1 --format='%an %s'")), "Tester second");
    inside("echo x > $(git rev-parse --git-path hooks)/pre-push || true; git config core.pager x || true")
        .exits(0);
    w.host(&format!("cd {directory}; test ! -e $(git rev-parse --git-path hooks)/pre-push"));
    w.try_host(&format!("git -C {directory} config core.pager")).exits(1);
}

fn a_linked_worktree_commits_and_the_shared_settings_stay_protected(w: &mut World) {
    projects::repository(w);
    w.host("git worktree add -q ../linked");
    commits_and_cannot_change(w, "../linked");
    w.try_host("cd ../linked; sandkeep status").exits(0).says("the workspace and /");
}

fn a_submodule_commits_and_its_settings_stay_protected(w: &mut World) {
    projects::repository(w);
    w.host(
        "git clone -q . ../part; git -c protocol.file.allow=always submodule -q add ../part part",
    );
    commits_and_cannot_change(w, "part");
    w.run("cd part; git commit -q --allow-empty -m third; git config core.pager x || true");
    assert_eq!(w.host("cd part; git config core.pager || git log -1 --format=%s"), "third");
}

fn init_clone_and_a_later_fetch_need_nothing_accepted(w: &mut World) {
    w.run(
        "git init -q origin; git -C origin commit -q --allow-empty -m a; git clone -q origin copy",
    );
    w.run("git -C origin commit -q --allow-empty -m b; git -C copy fetch -q");
    assert_eq!(w.host("git -C copy log -1 --format=%s origin/main"), "b");
    assert_eq!(w.json("status")["set_aside"], json!([]));
}

fn pruning_inside_spares_the_worktrees_elsewhere(w: &mut World) {
    projects::repository(w);
    w.host("git worktree add -q ../linked");
    w.run("test ! -e ../linked; git worktree prune || true; git gc -q || true");
    assert_eq!(
        w.host("cd ../linked; git status -sb; git commit -q --allow-empty -m a"),
        "## linked"
    );
}

fn checking_out_a_change_to_a_protected_file_completes_or_changes_nothing(w: &mut World) {
    projects::repository(w);
    w.host(
        "mkdir .vscode; echo main > .vscode/settings.json; git add -A; git commit -qm main
        git checkout -qb other; echo other | tee .vscode/settings.json tracked; git commit -qam other
        git checkout -q main",
    );
    let ran = w.try_run("", "git checkout -q other");
    if ran.stderr.contains("sandkeep accept") {
        w.host("sandkeep accept .vscode");
    }
    let branch = if ran.code == 0 { "## other" } else { "## main" };
    assert_eq!(w.host("git status -sb"), branch, "{ran}");
}

fn the_host_sees_nothing_of_ours_during_a_run_or_after_a_kill(w: &mut World) {
    let before = projects::repository(w);
    let mut run = w.start_run("", "true", "");
    w.assert_tree(".", &before);
    run.signal(Signal::KILL);
    run.finish().exits(137);
    w.assert_tree(".", &before);
    assert_eq!(w.host("git status -s --ignored"), "?? untracked\n!! ignored.log");
}

fn hundreds_of_worktrees_do_not_keep_it_from_starting(w: &mut World) {
    projects::repository(w);
    w.host("for n in $(seq 200); do git worktree add -q --no-checkout --detach ../trees/$n; done");
    let mounts: usize = w.run("git status >&2; wc -l < /proc/self/mountinfo").parse().unwrap();
    assert!(mounts < 200, "the work grows with the worktrees: {mounts} mounts");
}

fn links_for_dotfiles_and_for_the_workspace_do_not_either(w: &mut World) {
    projects::repository(w);
    w.host(
        "cd; mkdir dotfiles; mv .gitconfig dotfiles; ln -s dotfiles/.gitconfig; ln -s project link",
    );
    let inside = "cd ~/link; sandkeep run -- sh -c 'touch new; git config user.name'";
    assert_eq!(w.host(inside), "Tester");
    w.host("cd ~/link; sandkeep undo -- ~/link/new; test ! -e new");
    assert_eq!(w.json("list").as_array().unwrap().len(), 1);
}

fn without_a_broker_what_a_run_plants_in_a_git_directory_outside_is_moved_aside(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    if !w.has("git") {
        return;
    }
    w.host(
        "git init -q ../main; cd ../main
        git -c user.name=Tester -c user.email=a@a.test commit -qm first --allow-empty
        git worktree add -q ../project",
    );
    let planted = "../main/.git/worktrees/project/config.worktree";
    w.try_run("", &format!("echo '[core] pager = x' > {planted}; touch file"))
        .exits(0)
        .says("aside");
    assert!(!w.exists(planted));
    assert_eq!(w.host(&format!("cat {planted}.set-aside-*")), "[core] pager = x");
}

fn a_clone_that_the_user_has_committed_in_is_a_conflict(w: &mut World) {
    projects::repository(w);
    w.run("git clone -q . copy");
    w.host("cd copy; echo mine >own; git add own; git commit -qm own");
    w.sandkeep("undo").refuses(1, "copy/.git");
    assert_eq!(w.host("git -C copy status --short"), "");
    w.sandkeep("undo --force").exits(0).says("so this stays: copy/.git");
    assert_eq!(w.host("git -C copy log -1 --format=%s"), "own");
}

fn a_clone_goes_whole_after_the_undo_of_a_commit_in_it(w: &mut World) {
    projects::repository(w);
    w.run("git clone -q . copy");
    w.run("cd copy; echo new >new; git add new; git commit -qm new");
    w.host("sandkeep undo; sandkeep undo; test ! -e copy; sandkeep redo; sandkeep redo");
    assert_eq!(w.host("cd copy; git fsck; git log -1 --format=%s"), "new");
}
