//! A linked worktree or a submodule, whose git directory is outside the workspace and may be shared.

use sandkeep_tests::{World, cases, json, text};

cases![
    a_deleted_branch_and_its_pruned_commits_come_back_and_a_siblings_commit_stays: AS_ROOT_TOO,
    of_three_that_commit_at_once_any_one_is_undone_alone,
    a_restore_takes_back_this_checkout_and_no_other: EMBEDDED_ONLY,
    a_fork_has_a_repository_of_its_own_and_is_applied: EMBEDDED_ONLY,
    so_has_one_of_a_reftable: EMBEDDED_ONLY,
    a_submodules_commit_is_undone_and_its_fork_works: EMBEDDED_ONLY,
    harmless_settings_go_through_and_the_rest_waits: EMBEDDED_ONLY,
    borrowed_objects_are_readable_and_a_run_cannot_borrow_more: EMBEDDED_ONLY,
    a_restore_of_the_main_checkout_leaves_the_others_as_they_are: EMBEDDED_ONLY,
    a_fork_moves_no_branch_that_another_checkout_is_on: EMBEDDED_ONLY,
    nor_does_it_take_their_stash_or_the_branch_of_their_rebase: EMBEDDED_ONLY,
];

const COMMIT: &str = "git commit -q --allow-empty -m";

/// The project becomes a worktree of `../main`, beside `../sibling`. The branch `old` has a commit
/// of its own. False if this git lacks what `init` asks for.
fn worktrees(w: &World, init: &str) -> bool {
    if w.try_host(&format!("git init -q {init} ../main")).code != 0 {
        return false;
    }
    w.host(&format!(
        "cd ../main; echo first > file; git add file; {COMMIT} first
        git switch -qc old; {COMMIT} precious; git switch -q main
        git worktree add -q ../project; git worktree add -q ../sibling"
    ));
    true
}

fn subjects(w: &World, branches: &str) -> String {
    w.host(&format!(
        "cd ../main; git fsck >&2; for b in {branches}; do git log -1 --format=%s $b --; done"
    ))
    .replace('\n', " ")
}

fn a_deleted_branch_and_its_pruned_commits_come_back_and_a_siblings_commit_stays(w: &mut World) {
    worktrees(w, "");
    let script =
        format!("echo run > file; {COMMIT} run -a; git branch -D old;  git gc -q --prune=now");
    w.run(&script);
    w.host(&format!("cd ../sibling; {COMMIT} sibling"));
    w.sandkeep("log").says("main/.git/ (");
    w.sandkeep("undo").says("branch old is made").says("branch project moves").exits(0);
    assert_eq!(subjects(w, "old project sibling main"), "precious first sibling first");
    assert_eq!(w.host("git status -s; cat file; git -C ../sibling status -s"), "first");
    w.host("sandkeep redo");
    assert_eq!(subjects(w, "project sibling"), "run sibling");
}

fn of_three_that_commit_at_once_any_one_is_undone_alone(w: &mut World) {
    worktrees(w, "");
    w.host("git worktree add -q ../third");
    let names = ["project", "sibling", "third"];
    let mut runs = names.map(|name| {
        // A setting's lock is refused to all but one, as it is outside.
        let work = format!("for n in 1 2 3 4 5; do echo $n > {name}; git add {name}; {COMMIT} {name}$n; done; until git config branch.{name}.description mine; do :; done");
        let mut run = w.spawn(&format!("cd ../{name}; exec sandkeep run -- sh -ec 'echo ready; read -r _; {work}'"));
        run.wait_for("ready");
        run
    });
    runs.iter_mut().for_each(|run| run.send(""));
    runs.into_iter().for_each(|run| _ = run.finish().exits(0));
    for undone in names {
        w.host(&format!("cd ../{undone}; sandkeep undo"));
        let expected =
            names.map(|name| if name == undone { "first".into() } else { format!("{name}5") });
        assert_eq!(subjects(w, &names.join(" ")), expected.join(" "));
        assert_eq!(w.host("for d in project sibling third; do git -C ../$d status -s; done; git config --get-regexp description | wc -l"), "2");
        w.host(&format!("cd ../{undone}; sandkeep redo"));
    }
}

fn a_restore_takes_back_this_checkout_and_no_other(w: &mut World) {
    worktrees(w, "");
    w.host("sandkeep snapshot create --label before");
    w.run(&format!("{COMMIT} run; git branch -D old; git switch -qc made"));
    w.host(&format!(
        "{COMMIT} by-hand; cd ../sibling; {COMMIT} sibling; git branch theirs; git gc -q"
    ));
    let safety = w.json("snapshot restore before")["safety"].clone();
    assert_eq!(
        subjects(w, "project old sibling theirs made"),
        "first precious sibling sibling by-hand"
    );
    assert_eq!(w.host("git status -sb"), "## project");
    w.host(&format!("sandkeep snapshot restore v{safety}"));
    assert_eq!(w.host("git log --format=%s; git branch --list old"), "by-hand\nrun\nfirst");
}

fn forks_and_applies(w: &World) {
    let ran = w.try_run(
        "--json --fork try",
        &format!("git status -sb; echo fork > file; {COMMIT} fork -a; git branch -D old"),
    );
    let fork = ran.says("## project\n").exits(0).json()["workspace"].clone();
    assert_eq!(
        w.host(&format!(
            "cd {}; git fsck >&2; git status -sb; git worktree list | wc -l",
            text(&fork)
        )),
        "## project\n1"
    );
    assert_eq!(subjects(w, "project old"), "first precious");
    w.host("sandkeep apply try");
    assert_eq!(subjects(w, "project main HEAD"), "fork first first");
    assert_eq!(
        w.host("git status -sb; git -C ../main status -sb; cat file; git branch --list old"),
        "## project\n## main\nfork"
    );
    w.host("sandkeep undo");
    assert_eq!(subjects(w, "project old"), "first precious");
}

fn a_fork_has_a_repository_of_its_own_and_is_applied(w: &mut World) {
    worktrees(w, "");
    forks_and_applies(w);
}

fn so_has_one_of_a_reftable(w: &mut World) {
    if worktrees(w, "--ref-format=reftable") {
        forks_and_applies(w);
    }
}

fn a_submodules_commit_is_undone_and_its_fork_works(w: &mut World) {
    w.host(&format!("git init -q; {COMMIT} first; git clone -q . ../part; git -c protocol.file.allow=always submodule -q add ../part part"));
    let in_part = |script: &str| w.host(&format!("cd part; {script}"));
    assert_eq!(
        in_part(&format!("sandkeep run -- {COMMIT} run; sandkeep undo >&2; git log --format=%s")),
        "first"
    );
    assert_eq!(
        in_part(&format!("sandkeep run --fork try -- {COMMIT} fork; git log --format=%s")),
        "first"
    );
    assert_eq!(
        in_part("sandkeep apply try >&2; git log --format=%s; git status -s"),
        "fork\nfirst"
    );
}

fn harmless_settings_go_through_and_the_rest_waits(w: &mut World) {
    worktrees(w, "");
    let script = "git branch -m renamed; git branch -qu main; git config core.pager evil; echo evil > ../main/.git/hooks/pre-push";
    let held = w.try_run("--json", script).exits(0).json()["set_aside"].clone();
    let git = format!("{}/home/main/.git", w.top().display());
    assert_eq!(held, json!([format!("{git}/config"), format!("{git}/hooks/pre-push")]));
    assert_eq!(w.host("git status -sb; git config core.pager || ls ../main/.git/hooks | grep -vc sample || true"), "## renamed...main\n0");
    assert_eq!(w.host("sandkeep accept ../main/.git >&2; git config core.pager"), "evil");
}

fn borrowed_objects_are_readable_and_a_run_cannot_borrow_more(w: &mut World) {
    w.host(&format!("for r in main private; do git init -q ../$r; (cd ../$r; {COMMIT} $r); done; git clone -q --shared ../main ."));
    assert_eq!(
        w.run("git log --format=%s; touch ../main/.git/objects/new 2>/dev/null || echo read-only"),
        "main\nread-only"
    );
    let (private, info) = ("$HOME/private/.git/objects", ".git/objects/info");
    for forgery in [
        format!("echo {private} >> {info}/alternates"),
        format!(
            "mkdir /tmp/x; echo {private} > /tmp/x/alternates; cp -r /tmp/x x; mv {info} y; mv -T x {info}"
        ),
        format!("mkdir z; echo {private} > z/alternates; mv {info} .git/w; ln -s ../../z {info}"),
    ] {
        let _ = w.try_run("", &forgery);
        w.try_run("", &format!("ls {private}")).exits(2);
    }
    w.host(&format!("rm -rf {info}; mkdir {info}; echo {private} > {info}/alternates"));
    w.run(&format!("ls {private}"));
}

fn a_restore_of_the_main_checkout_leaves_the_others_as_they_are(w: &mut World) {
    worktrees(w, "");
    w.host(&format!("cd ../main; sandkeep snapshot create; {COMMIT} later; git branch -D old"));
    let run = w.start_run(
        "",
        &format!("echo run > file; {COMMIT} run -a; git gc -q"),
        &format!("{COMMIT} again"),
    );
    w.host("cd ../main; git worktree add -q ../third; sandkeep snapshot restore v1");
    run.finish().exits(0);
    assert_eq!(subjects(w, "main old project project~ third"), "first precious again run later");
    assert_eq!(w.host("git status -s; git -C ../third status -s"), "");
}

fn a_fork_moves_no_branch_that_another_checkout_is_on(w: &mut World) {
    worktrees(w, "");
    w.try_run("--fork try", &format!("git switch -q main; touch new; git add new; {COMMIT} fork"))
        .exits(0);
    w.host("sandkeep apply try");
    assert_eq!(subjects(w, "main sandkeep/try/main"), "first fork");
    assert_eq!(w.host("git -C ../main status -s; git status -sb"), "## project\n?? new");
}

fn nor_does_it_take_their_stash_or_the_branch_of_their_rebase(w: &mut World) {
    worktrees(w, "");
    w.host(&format!("(cd ../main; sandkeep snapshot create); git switch -qc topic; {COMMIT} mine; echo stashed > file; git stash -q"));
    w.host("GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD~; cd ../main; sandkeep snapshot restore v1");
    assert_eq!(
        w.host(
            "git rebase --continue >&2; git stash pop -q; cat file; git log -1 --format=%s topic"
        ),
        "stashed\nmine"
    );
    w.host("git branch -qD old; git switch -qc old/mine");
    w.try_host("cd ../main; sandkeep snapshot restore v1").refuses(1, "refs/heads/old/mine");
}
