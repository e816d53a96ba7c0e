//! Refs go back by value, and only those that the run moved.

use sandkeep_tests::{World, cases, column, json};

use crate::projects::repository;

cases![
    refs_go_back_whatever_the_host_has_packed_since,
    and_whatever_it_packed_during_the_run: EMBEDDED_ONLY,
    so_do_those_of_a_reftable: EMBEDDED_ONLY,
    a_run_whose_branch_has_moved_on_is_only_partly_undone: EMBEDDED_ONLY,
    a_ref_in_the_way_keeps_a_deleted_one_from_coming_back: EMBEDDED_ONLY,
    a_lock_never_comes_back_and_the_runs_own_goes: EMBEDDED_ONLY,
    the_commits_of_a_second_fork_get_a_branch: EMBEDDED_ONLY,
    a_reset_a_stash_or_a_gc_of_the_users_does_not_keep_the_runs_commit: EMBEDDED_ONLY,
    the_index_goes_back_path_by_path: EMBEDDED_ONLY,
    stashes_come_back_beside_the_users_later_ones: EMBEDDED_ONLY,
    a_config_is_merged_by_key_and_keeps_its_comments: EMBEDDED_ONLY,
    a_forks_commits_take_no_branch_of_the_users: EMBEDDED_ONLY,
    the_stash_keeps_its_order_and_its_newest_entry_when_the_user_drops_one: EMBEDDED_ONLY,
];

const COMMIT: &str = "git commit -q --allow-empty -m";
const REFS: &str = "git fsck >&2; git for-each-ref --format='%(refname:short) %(subject)%(*subject)'; git status -sb | head -1";

fn with_branches(w: &World) -> String {
    w.host(&format!("{COMMIT} first; git switch -qc old; {COMMIT} precious; git tag -a -m note kept; git switch -q main; git branch packed; git pack-refs --all; git branch loose; {REFS}"))
}

fn moves_refs() -> String {
    format!(
        "{COMMIT} run; {COMMIT} again; git branch -D old loose; git tag -d kept; git branch -f packed; git switch -qc made/deep"
    )
}

fn goes_back_after_a_gc(w: &World) {
    let before = with_branches(w);
    w.run(&moves_refs());
    let after =
        w.host(&format!("git reflog expire --expire=now --all; git gc -q --prune=now; {REFS}"));
    w.host("git branch users packed~2");
    w.sandkeep("undo").says("branch old is made").exits(0);
    w.host("git branch -D users; git ls-remote . | grep -F 'kept^{}'");
    assert_eq!(w.host(REFS), before);
    assert_eq!(column(&w.json("log"), "undone"), json!(["yes"]));
    assert_eq!(w.host(&format!("git gc -q; sandkeep redo >&2; {REFS}")), after);
}

fn refs_go_back_whatever_the_host_has_packed_since(w: &mut World) {
    w.host("git init -q");
    goes_back_after_a_gc(w);
}

fn and_whatever_it_packed_during_the_run(w: &mut World) {
    w.host("git init -q");
    let before = with_branches(w);
    let run = w.start_run("", &moves_refs(), &format!("{COMMIT} last"));
    w.host("git branch users main~2; git gc -q");
    run.finish().exits(0);
    w.host("sandkeep undo; git branch -D users");
    assert_eq!(w.host(REFS), before);
}

fn so_do_those_of_a_reftable(w: &mut World) {
    for hash in ["sha1", "sha256"] {
        if w.try_host(&format!("git init -q --ref-format=reftable --object-format={hash}")).code
            == 0
        {
            goes_back_after_a_gc(w);
            w.host("sandkeep destroy --purge project; rm -rf .git");
        }
    }
}

fn a_run_whose_branch_has_moved_on_is_only_partly_undone(w: &mut World) {
    w.host("git init -q");
    let before = with_branches(w);
    let run =
        w.try_run("--json", &format!("{COMMIT} run; git branch -D old")).json()["run"].clone();
    w.host(&format!("{COMMIT} mine"));
    assert_eq!(w.json("undo")["kept_repositories"], json!([".git"]));
    assert_eq!(
        w.host("git log --format=%s main; git log -1 --format=%s old"),
        "mine\nrun\nfirst\nprecious"
    );
    assert_eq!(column(&w.json("log"), "undone"), json!(["partly"]));
    w.sandkeep("undo").refuses(1, "nothing to undo");
    w.host(&format!("git update-ref refs/heads/main main~; sandkeep undo --run {run}"));
    assert_eq!((w.host(REFS), column(&w.json("log"), "undone")), (before, json!(["yes"])));
}

fn a_ref_in_the_way_keeps_a_deleted_one_from_coming_back(w: &mut World) {
    w.host("git init -q");
    with_branches(w);
    w.run("git branch -D old loose");
    w.host("git branch old/mine; git pack-refs --all");
    w.sandkeep("undo").says("have moved since").says(".git/refs/heads/old").exits(0);
    assert_eq!(
        w.host("git fsck >&2; git branch --format='%(refname:short)'"),
        "loose\nmain\nold/mine\npacked"
    );
}

fn a_lock_never_comes_back_and_the_runs_own_goes(w: &mut World) {
    repository(w);
    w.host("touch .git/index.lock .git/refs/heads/main.lock Cargo.lock; sandkeep snapshot create --label locked");
    w.run("rm .git/index.lock .git/refs/heads/main.lock Cargo.lock; git commit -qam run --allow-empty; touch .git/HEAD.lock");
    for back in ["undo", "snapshot restore locked"] {
        assert_eq!(w.host(&format!("sandkeep {back} >&2; find . -name '*.lock'")), "./Cargo.lock");
    }
    w.host("git commit -qam mine --allow-empty");
}

fn the_commits_of_a_second_fork_get_a_branch(w: &mut World) {
    repository(w);
    for fork in ["one", "two"] {
        w.try_run(
            &format!("--fork {fork}"),
            &format!("touch {fork}; git add {fork}; {COMMIT} {fork}"),
        )
        .exits(0);
    }
    w.host("sandkeep apply one");
    w.sandkeep("apply two").says("from the new branch sandkeep/two/main").exits(0);
    let subjects = "git gc -q --prune=now; git fsck >&2; git log --format=%s main; git log --format=%s sandkeep/two/main; ls one two";
    assert_eq!(w.host(subjects).replace('\n', " "), "one first two first one two");
    assert_eq!(w.host("sandkeep undo >&2; git branch"), "* main");
}

/// `users` comes once after the run and once while it lasts. Returns what `look` then prints.
fn undone_beside(w: &World, run: &str, users: &str, look: &str) -> String {
    let [after, during] = [false, true].map(|is_during| {
        w.host("rm -rf .git ./*; git init -q; seq 9 | tee a b; git add .; git commit -qm first; echo mine >> b; git stash push -qm precious");
        let mut live = Some(w.start_run("", run, ""));
        live.take_if(|_| !is_during).map(|run| run.finish().exits(0).code);
        w.host(users);
        live.map(|run| run.finish().exits(0).code);
        assert_eq!(w.json("undo")["kept_repositories"], json!([]), "{users}, during: {is_during}");
        w.host(&format!("git fsck >&2; {look}")).replace('\n', "|")
    });
    assert_eq!(after, during);
    after
}

fn a_reset_a_stash_or_a_gc_of_the_users_does_not_keep_the_runs_commit(w: &mut World) {
    let run = "echo run >> a; git commit -qam run; git gc -q";
    for users in [
        "git reset -q",
        "echo x >> b; git stash -q; git stash pop -q; git checkout -q b",
        "git branch mine HEAD~; git gc -q",
    ] {
        assert_eq!(undone_beside(w, run, users, "git log --format=%s; git status -s"), "first");
    }
}

fn the_index_goes_back_path_by_path(w: &mut World) {
    let (stage, look) =
        ("echo run | tee new >> a; git add a new", "git log --format=%s; git status -s");
    for run in [
        stage,
        &format!("{stage}; git commit -qm run"),
        "git rm -q a; git update-index --index-version 4",
    ] {
        let users = "echo mine | tee later >> b; git add b; git add -N later";
        assert_eq!(undone_beside(w, run, users, look), "first|M  b| A later");
    }
    w.run("echo run >> a; git commit -qm run a");
    w.host("sed -i 1d a; git add a");
    w.sandkeep("undo").says(".git/index").exits(0);
    assert_eq!(w.host("git log --format=%s"), "run\nfirst");
}

fn stashes_come_back_beside_the_users_later_ones(w: &mut World) {
    for run in ["git stash clear", "git stash pop -q", "echo run >> b; git stash push -qm run"] {
        let look = "git stash list --format=%s; git log -1 --format=%s stash; git status -s";
        let listed = undone_beside(w, run, "echo x >> a; git stash push -qm later a", look);
        assert_eq!(listed, "On main: later|On main: precious|On main: later");
    }
}

fn a_config_is_merged_by_key_and_keeps_its_comments(w: &mut World) {
    let users = "echo '# why' >> .git/config; git config user.name mine";
    let config = undone_beside(w, "git config pull.rebase true", users, "tail -4 .git/config");
    assert_eq!(config, "\tlogallrefupdates = true|# why|[user]|\tname = mine");
    w.try_run("", "git config alias.run log").says("set aside");
    let accept =
        "git config alias.mine log; sandkeep accept .git/config >&2; git config --get-regexp alias";
    assert_eq!(w.host(accept), "alias.mine log\nalias.run log");
}

fn a_forks_commits_take_no_branch_of_the_users(w: &mut World) {
    repository(w);
    w.try_run("--fork try", &format!("{COMMIT} fork")).exits(0);
    w.host(&format!("{COMMIT} mine; git branch sandkeep"));
    w.sandkeep("apply try").says("new branch sandkeep-try-main-2").exits(0);
    w.host(&format!("git branch -f sandkeep-try-main-2; sandkeep -n try run -- {COMMIT} again; sandkeep apply try"));
    let branches = w.host("git branch --format='%(subject)'");
    assert_eq!(branches, "mine\nmine\nmine\nagain");
}

fn the_stash_keeps_its_order_and_its_newest_entry_when_the_user_drops_one(w: &mut World) {
    let stash = |name: &str| format!("echo {name} > a; git stash push -qm {name}");
    w.host(&format!("git init -q; touch a; git add a; {COMMIT} first; (export GIT_COMMITTER_DATE=2099-01-01T00:00:00; {}); {}", stash("old"), stash("mine")));
    let run = w.start_run("", &format!("{}; {}", stash("run1"), stash("run2")), "");
    w.host("git stash drop -q");
    run.finish().exits(0);
    let popped = w.host("sandkeep undo >&2; git stash pop -q; cat a; git stash list --format=%s");
    assert_eq!(popped, "mine\nOn main: old");
}
