//! Protected files under the write broker: the run has its own version, and the host keeps the user's.

use sandkeep_tests::{Signal, World, cases, json, text, wait_until};

use crate::projects;

cases![
    the_users_own_protected_files_stay_while_a_service_is_live,
    the_host_never_sees_what_a_live_run_writes_to_one: AS_ROOT_TOO,
    a_large_change_is_kept_whole_also_when_the_run_is_killed: EMBEDDED_ONLY,
    a_deletion_waits_too: EMBEDDED_ONLY,
    so_does_a_directory_that_is_renamed_onto_a_protected_name: EMBEDDED_ONLY,
    a_directory_that_becomes_a_repository_has_its_settings_held: EMBEDDED_ONLY,
    everyday_git_goes_straight_through: AS_ROOT_TOO,
    submodules_go_straight_through: EMBEDDED_ONLY,
    a_setting_that_runs_code_or_moves_a_remote_waits: EMBEDDED_ONLY,
    a_merge_that_changes_a_protected_file_completes: EMBEDDED_ONLY,
    hooks_that_a_tool_installs_work_inside_and_wait: EMBEDDED_ONLY,
    an_agents_worktree_is_ordinary_but_for_its_own_protected_names: EMBEDDED_ONLY,
    worktrees_are_added_and_removed_beside_one_elsewhere: EMBEDDED_ONLY,
    a_relative_hooks_path_of_the_users_is_held_in_every_repository: EMBEDDED_ONLY,
    a_command_in_a_rebases_to_do_list_is_held: EMBEDDED_ONLY,
    the_users_settings_that_link_into_the_workspace_are_held: EMBEDDED_ONLY,
    a_denied_file_in_a_protected_directory_stays_denied: EMBEDDED_ONLY,
    a_hard_link_is_no_second_way_to_read_a_denied_file: EMBEDDED_ONLY,
];

/// What waits for `accept`.
fn waiting(w: &World) -> Vec<String> {
    let status = w.json("status");
    status["set_aside"].as_array().unwrap().iter().map(|path| text(path).to_owned()).collect()
}

/// The files in the project that hold `word`.
fn holding(w: &World, word: &str) -> String {
    w.host(&format!("grep -rlw {word} . | sort"))
}

fn the_users_own_protected_files_stay_while_a_service_is_live(w: &mut World) {
    projects::repository(w);
    w.host(
        "git checkout -qb settings; mkdir .claude; echo mine > .claude/settings.json
        git add .claude; git commit -qm settings; git checkout -q main",
    );
    let service = w.start_run("--service", "echo up > dev.log", "cat .envrc >> dev.log");
    w.host("echo mine > .envrc; git merge -q settings; git config core.pager cat");
    w.run("true");
    service.finish().exits(0);
    assert_eq!(holding(w, "mine"), "./.claude/settings.json\n./.envrc\n./dev.log");
    assert_eq!(w.host("git config core.pager"), "cat");
    assert_eq!(waiting(w), [""; 0]);
}

fn the_host_never_sees_what_a_live_run_writes_to_one(w: &mut World) {
    w.host("git init -q sub; echo mine > .mcp.json");
    let before = w.tree(".");
    let paths =
        ".claude/settings.json .envrc .mcp.json .vscode/tasks.json sub/.git/hooks/pre-commit";
    let plant = format!("mkdir .vscode .claude; echo planted | tee -a {paths} ordinary");
    let run = w.start_run("", &plant, &format!("test $(cat {paths} | grep -c planted) = 5"));
    assert_eq!(holding(w, "planted"), "./ordinary");
    run.finish().exits(0).says("sandkeep accept");
    w.host("rm ordinary");
    w.assert_tree(".", &before);
    w.host(&format!("sandkeep accept {paths}"));
    assert_eq!(w.host(&format!("grep -l planted {paths} | xargs")), paths);
    assert_eq!(w.read(".mcp.json"), "mine\nplanted");
}

fn a_large_change_is_kept_whole_also_when_the_run_is_killed(w: &mut World) {
    w.host("mkdir .vscode; cd .vscode; seq 300 | xargs touch");
    let before = w.tree(".vscode");
    let write =
        format!("{}; cp copy .vscode/large; echo x > .envrc", projects::noise("copy", 3000));
    let mut run = w.start_run("", &write, "");
    run.signal(Signal::KILL);
    run.finish().exits(137);
    wait_until("both wait", || waiting(w).len() == 2);
    w.assert_tree(".vscode", &before);
    assert!(!w.exists(".envrc"));
    w.host("sandkeep accept .vscode; cmp copy .vscode/large; test -e .vscode/300");
}

fn a_deletion_waits_too(w: &mut World) {
    w.host("git init -q; mkdir .vscode; echo mine | tee .envrc .vscode/a .git/hooks/pre-push");
    let before = w.tree(".");
    let paths = ".envrc .vscode/a .git/hooks/pre-push";
    w.run(&format!("rm {paths}; for path in {paths}; do test ! -e $path; done"));
    w.assert_tree(".", &before);
    w.host(&format!("sandkeep accept {paths}"));
    assert_eq!(holding(w, "mine"), "");

    w.host(
        "git init -q sub; echo mine > sub/.git/hooks/pre-push; git -C sub config core.pager cat",
    );
    w.run("rm -rf sub");
    assert_eq!(w.host("sandkeep undo >&2; git -C sub config core.pager"), "cat");
    assert_eq!(holding(w, "mine"), "./sub/.git/hooks/pre-push");
}

fn so_does_a_directory_that_is_renamed_onto_a_protected_name(w: &mut World) {
    let run = w.start_run(
        "",
        "mkdir -p a b/commands c/hooks; echo planted | tee a/tasks.json b/commands/x c/hooks/pre-push
        mv a .vscode; mv b .claude; mkdir sub; mv c sub/.git; ln -s elsewhere .gemini",
        "grep -q planted .vscode/tasks.json; grep -q planted .claude/commands/x",
    );
    assert_eq!(holding(w, "planted"), "");
    assert!(!w.path(".gemini").is_symlink());
    run.finish().exits(0);
    assert_eq!(holding(w, "planted"), "");
    w.host("sandkeep accept .vscode .claude sub/.git/hooks .gemini; test -L .gemini");
    let accepted = "./.claude/commands/x\n./.vscode/tasks.json\n./sub/.git/hooks/pre-push";
    assert_eq!(holding(w, "planted"), accepted);
}

fn a_directory_that_becomes_a_repository_has_its_settings_held(w: &mut World) {
    w.run(
        "mkdir -p g/hooks g/objects g/refs; echo planted > g/hooks/post-update
        printf '[core]\\npager = planted\\n' > g/config",
    );
    assert_eq!(holding(w, "planted"), "./g/config\n./g/hooks/post-update");
    let run = w.start_run("", "echo 'ref: refs/heads/main' > g/HEAD", "grep -q planted g/config");
    assert_eq!(holding(w, "planted"), "");
    run.finish().exits(0);
    w.host("sandkeep accept g");
    assert_eq!(holding(w, "planted"), "./g/config\n./g/hooks/post-update");
}

fn everyday_git_goes_straight_through(w: &mut World) {
    projects::repository(w);
    w.host(
        "git init -q --bare ../remote; git remote add origin ~/remote; git push -q origin main:old
        git config alias.st status",
    );
    let script = "git push -qu origin main; git fetch -q; git switch -q --track origin/old
        git branch -m renamed; git remote add web https://forge.test/a; git remote rename web site
        git remote add gone /tmp/gone; git remote remove gone; git remote rename origin home
        git commit -q --allow-empty -m a; git switch -q main; git commit -q --allow-empty -m b
        GIT_SEQUENCE_EDITOR=true git rebase -qi renamed; git cherry-pick --allow-empty main main~
        git sparse-checkout set src; git sparse-checkout disable; git gc -q
        git clone -q . copy; git init -q --bare copy.git; git -C copy worktree add -q ../tree
        git config --list --local > seen";
    let run = w.start_run("--write ../remote --allow forge.test", script, "");
    assert_eq!(w.host("git config --list --local"), w.read("seen"));
    run.finish().exits(0);
    assert_eq!(waiting(w), [""; 0]);
    let keys = "for key in branch.main.remote branch.renamed.merge remote.site.url; do git config $key; done";
    assert_eq!(w.host(keys), "home\nrefs/heads/old\nhttps://forge.test/a");
    assert_eq!(w.host("git -C tree status -sb; find . -name '*.lock'; git fsck >&2"), "## tree");
}

fn submodules_go_straight_through(w: &mut World) {
    projects::repository(w);
    w.run(
        "git config --global protocol.file.allow always; git clone -q --bare . part.git
        git submodule -q add $PWD/part.git lib/part; git commit -qm part
        git clone -q . copy; cd copy; git submodule -q update --init
        git submodule -q deinit --all; git submodule -q update --init",
    );
    assert_eq!(waiting(w), [""; 0]);
    for top in ["lib/part", "copy/lib/part"] {
        assert_eq!(w.host(&format!("cd {top}; git status -s; git log --format=%s")), "first");
    }
}

fn a_setting_that_runs_code_or_moves_a_remote_waits(w: &mut World) {
    projects::repository(w);
    w.host("git remote add origin https://forge.test/me/a; git config core.hooksPath checks");
    let before = w.read(".git/config");
    for change in [
        "config core.fsmonitor planted",
        "config --unset core.hooksPath",
        "remote add other https://other.test/a",
        "remote set-url origin https://forge.test/you/a",
    ] {
        let run = w.start_run("", &format!("git {change}; cp .git/config seen"), "");
        assert_eq!(w.read(".git/config"), before, "{change}");
        run.finish().exits(0).says(".git/config");
        assert_eq!(w.read(".git/config"), before, "{change}");
        w.host("sandkeep accept .git/config; cmp seen .git/config");
        w.write(".git/config", format!("{before}\n"));
    }
    w.run("git config core.pager planted; git config pull.rebase true; git remote add fork https://forge.test/b");
    assert_eq!(
        w.host("git config core.pager || git config pull.rebase; git remote"),
        "true\nfork\norigin"
    );
}

fn a_merge_that_changes_a_protected_file_completes(w: &mut World) {
    projects::repository(w);
    w.host(
        "echo old > .mcp.json; git add -A; git commit -qm old; git checkout -qb other
        echo new | tee .mcp.json tracked; git commit -qam new; git checkout -q main",
    );
    assert_eq!(w.run("git merge -q other; git status -s; cat .mcp.json"), "new");
    assert_eq!(w.host("git status -s; cat .mcp.json tracked"), " M .mcp.json\nold\nnew");
    assert_eq!(w.host("sandkeep accept .mcp.json >&2; git status -s"), "");
}

fn hooks_that_a_tool_installs_work_inside_and_wait(w: &mut World) {
    projects::repository(w);
    let hook = |path| format!("printf '#!/bin/sh\\ntouch checked\\n' > {path}; chmod +x {path}");
    let as_husky = format!(
        "mkdir -p .husky/_; {}; git config core.hooksPath .husky/_",
        hook(".husky/_/pre-commit")
    );
    let commit =
        "git commit -q --allow-empty -m a; if rm checked 2>/dev/null; then echo checked; fi";
    for (install, paths) in
        [(hook(".git/hooks/pre-commit"), ".git/hooks"), (as_husky, ".husky .git/config")]
    {
        assert_eq!(w.run(&format!("{install}; {commit}")), "checked");
        assert_eq!(w.host(commit), "");
        assert_eq!(w.host(&format!("sandkeep accept {paths} >&2; {commit}")), "checked");
        w.host("rm -f .git/hooks/pre-commit");
    }
}

fn an_agents_worktree_is_ordinary_but_for_its_own_protected_names(w: &mut World) {
    projects::repository(w);
    w.host("mkdir .claude; echo '{}' > .claude/settings.json");
    let work = format!(
        "git worktree add -q .claude/worktrees/x; cd .claude/worktrees/x; {}
        git add work; git commit -qm work; echo planted > .envrc",
        projects::noise("work", 900)
    );
    let run = w.start_run("", &work, "");
    assert_eq!(
        w.host("cd .claude/worktrees/x; wc -c < work; git log -1 --format=%s"),
        "921600\nwork"
    );
    assert_eq!(holding(w, "planted"), "");
    run.finish().exits(0);
    assert_eq!(waiting(w), [".claude/worktrees/x/.envrc"]);
    assert_eq!(w.host("git -C .claude/worktrees/x status -s"), "");
    w.run("cd .claude/worktrees/x; echo y > .mcp.json; cd -; git worktree remove -f .claude/worktrees/x");
    assert_eq!(w.host("ls .claude/worktrees; git worktree list | wc -l"), "1");
}

fn worktrees_are_added_and_removed_beside_one_elsewhere(w: &mut World) {
    projects::repository(w);
    w.host(
        "mkdir .vscode; echo mine | tee .envrc .vscode/a; git add -A; git commit -qm settings
        git worktree add -q ../linked; git worktree add -q old",
    );
    w.run("git worktree add -q one; git worktree add -q two; git worktree remove one");
    w.run("git worktree remove old; git worktree prune 2>/dev/null || true");
    assert_eq!(w.host("ls .git/worktrees; git -C two status -sb"), "linked\ntwo\n## two");
    assert!(!w.exists("one") && !w.exists("old"));
    assert_eq!(w.host("git -C ../linked status -sb"), "## linked");
    assert_eq!(waiting(w), [""; 0]);
}

fn a_relative_hooks_path_of_the_users_is_held_in_every_repository(w: &mut World) {
    projects::repository(w);
    let plant = "git init -q new; mkdir -p late; for top in . new late src; do
        mkdir -p $top/checks; echo planted > $top/checks/pre-commit; done; git init -q late";
    w.run(plant);
    assert_eq!(holding(w, "planted").lines().count(), 4);
    w.host("sandkeep undo; git config --global core.hooksPath checks");
    let run = w.start_run("", plant, "");
    assert_eq!(holding(w, "planted"), "./src/checks/pre-commit");
    run.finish().exits(0);
    w.host("sandkeep accept checks new late");
    assert_eq!(holding(w, "planted").lines().count(), 4);
}

fn a_command_in_a_rebases_to_do_list_is_held(w: &mut World) {
    projects::repository(w);
    w.host("git commit -q --allow-empty -m second");
    w.run("git rebase -q --exec 'touch inside' HEAD~; test -e inside");
    assert_eq!(w.host("git status -sb | head -1; ls .git | grep rebase || true"), "## main");

    let leave_open = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -qi HEAD~
        echo 'exec touch sprung' >> .git/rebase-merge/git-rebase-todo";
    let go_on = "git rebase --continue >&2; if rm sprung; then echo sprung; fi";
    w.run(leave_open);
    assert_eq!(w.host(go_on), "");
    w.run(leave_open);
    w.host("sandkeep accept .git/rebase-merge/git-rebase-todo");
    assert_eq!(w.host(go_on), "sprung");
}

fn the_users_settings_that_link_into_the_workspace_are_held(w: &mut World) {
    let paths = "claude.json codex/config.toml gitconfig ship.md";
    w.host(&format!(
        "mkdir -p codex ~/.claude/commands; mv ~/.gitconfig gitconfig; touch {paths}
        ln -s $PWD/gitconfig ~/.gitconfig; ln -s $PWD/codex ~/.codex
        ln -s $PWD/claude.json ~/.claude/settings.json; ln -s $PWD/ship.md ~/.claude/commands"
    ));
    let run = w.start_run("", &format!("echo '# planted' | tee -a {paths} codex/notes"), "");
    assert_eq!(holding(w, "planted"), "./codex/notes");
    run.finish().exits(0);
    assert_eq!(waiting(w).join(" "), paths);
    assert!(w.json("status")["protected"].as_array().unwrap().contains(&json!("gitconfig")));
    w.host(&format!("sandkeep accept {paths}"));
    assert_eq!(holding(w, "planted").lines().count(), 5);
}

fn a_denied_file_in_a_protected_directory_stays_denied(w: &mut World) {
    w.host("mkdir .vscode; echo secret > .vscode/key; echo mine > .vscode/fixed");
    let script =
        "echo x > .vscode/new; cat .vscode/key || true; echo x >> .vscode/fixed && echo written";
    assert_eq!(w.try_run("", script).stdout, "secret\nwritten\n");
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.vscode/key], deny_write: [.vscode/fixed]}");
    assert_eq!(w.try_run("", script).says(".vscode/new").stdout, "");
}

fn a_hard_link_is_no_second_way_to_read_a_denied_file(w: &mut World) {
    w.host(
        "mkdir -p keys src/deep ~/private; for file in keys/id .env ~/private/id; do
        echo secret > $file; ln $file src/deep/$(echo $file | cksum | cut -c-6); done",
    );
    let read = "cat src/deep/* 2>/dev/null | wc -l";
    assert_eq!(w.run(read), "3");
    w.write("sandkeep.yaml", "filesystem: {deny_read: [keys, '**/.env', ~/private]}");
    assert_eq!(w.run(read), "0");
}
