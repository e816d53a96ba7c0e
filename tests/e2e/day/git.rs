//! The user's own git, and a team's policy.

use sandkeep_tests::{World, cases, quote};

use crate::web::{PINS, Web};

cases![
    the_users_config_works_without_its_credentials: AS_USER_AND_ROOT,
    commit_all_passes_over_a_denied_file: AS_USER_AND_ROOT,
    commit_all_passes_over_a_denied_file_that_the_user_has_changed: EMBEDDED_ONLY,
    a_change_in_the_second_of_the_index_still_shows_after_a_run_with_a_denied_file: EMBEDDED_ONLY,
    an_unusual_index_does_not_stop_a_run_with_a_denied_file: EMBEDDED_ONLY,
    commit_all_works_at_once_in_a_clone_whose_policy_denies_a_file: EMBEDDED_ONLY,
    ssh_starts_with_an_included_file_of_roots: EMBEDDED_ONLY,
    a_clone_asks_once_for_trust_and_a_worktree_shares_it,
    revoking_trust_reaches_a_worktrees_live_run: EMBEDDED_ONLY,
    init_writes_through_no_link: EMBEDDED_ONLY,
    undo_does_not_delete_a_worktree_that_is_in_use: EMBEDDED_ONLY,
    ssh_settings_among_the_dotfiles_are_held: EMBEDDED_ONLY,
];

fn the_users_config_works_without_its_credentials(w: &mut World) {
    w.host(r#"git init -q; mkdir ../hooks; printf '#!/bin/sh\necho hooked\n' > ../hooks/pre-commit; chmod +x ../hooks/*; echo Usual > ../message"#);
    w.write("../.gitconfig", w.read("../.gitconfig") + "
[alias]\nst = status -s\nci = !git commit -q --allow-empty\nup = !curl -H 'Authorization: hush'
[core]\nhooksPath = ~/hooks\n[commit]\ntemplate = ~/message\n[github]\ntoken = hush
[url \"https://me:hush@a.test/\"]\ninsteadOf = a:\n[remote \"origin\"]\npushurl = https://me:hush@a.test/b\n[url \"git@hush.test:\"]\npushInsteadOf = https://a.test/
[http]\nextraHeader = Key: hush\n[credential]\nhelper = !echo hush\n");
    let ran = w.try_run("", "touch new; git st; GIT_EDITOR='sed -i 1s/$/ly/' git ci; git log --format=%s; git config -l");
    assert!(
        !ran.exits(0).says("?? new").says("hooked").says("Usually").stdout.contains("hush"),
        "{ran}"
    );
}

fn commit_all_passes_over_a_denied_file(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env, deploy]}");
    w.host("git init -q; echo sentinel | tee .env deploy > app; chmod +x deploy;  git add .; git commit -qm First");
    w.run("echo new > app; git commit -qam Second; ! cat .env && ! cat deploy");
    assert_eq!(w.host("git show --format= --name-only; git status -s"), "app");
}

fn commit_all_passes_over_a_denied_file_that_the_user_has_changed(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env, lib/.env, untracked]}");
    w.host("git init -q; git init -q lib; echo example | tee .env lib/.env lib/a > app; touch -d yesterday .env lib/.env
        git -C lib add .; git -C lib commit -qm First; echo 'lib\nuntracked' > .gitignore; git add .; git commit -qm First
        echo a longer sentinel | tee .env lib/.env > untracked");
    let sizes = w.run("echo new | tee app > lib/a; git commit -qam Second; git -C lib commit -qam Second; stat -c %s .env untracked");
    assert_eq!(sizes, "8\n0");
    assert_eq!(w.host("git show --format= --name-only; git status -s"), "app\n M .env");
    assert_eq!(w.host("cd lib; git show --format= --name-only; git status -s"), "a\n M .env");
}

fn a_change_in_the_second_of_the_index_still_shows_after_a_run_with_a_denied_file(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    w.host("git init -q; git config core.trustCtime false; echo one | tee .env > app; touch -d @1700000000 .env app
        git add .; git commit -qm First; echo two > app; touch -d @1700000000 app .git/index");
    w.run("true");
    assert_eq!(w.host("git diff --name-only"), "app");
}

fn an_unusual_index_does_not_stop_a_run_with_a_denied_file(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    w.host("git init -q; echo one | tee .env > app; touch -d yesterday .env; git add .; git commit -qm First; cp .git/index ../index");
    // The nanoseconds of the first entry's time, and no checksum.
    w.host(r"printf '\177\377\377\377' | dd of=.git/index bs=1 seek=24 conv=notrunc; truncate -s -20 .git/index; truncate -s +20 .git/index");
    w.run("! cat .env");
    w.host("cp ../index .git/index; git update-index --split-index");
    w.run("echo two > app; git commit -qam Second");
}

fn commit_all_works_at_once_in_a_clone_whose_policy_denies_a_file(w: &mut World) {
    w.host("mkdir ../origin");
    w.write("../origin/sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    w.host("cd ../origin; git init -q; echo one | tee .env > app; git add .; git commit -qm First");
    w.try_run("--read ../origin", "git clone -q ../origin .").exits(0);
    w.host("sandkeep accept sandkeep.yaml");
    w.run("echo two > app; git commit -qam Second; ! cat .env");
}

fn ssh_starts_with_an_included_file_of_roots(w: &mut World) {
    if !w.has("ssh") || !rustix::process::geteuid().is_root() {
        return;
    }
    w.set("USER", "tester");
    // The test's own process writes these, so they are root's.
    let directory = w.top().join("ssh");
    std::fs::create_dir_all(directory.join("ssh_config.d")).unwrap();
    for (name, line) in [
        ("ssh_config", "Include /etc/ssh/ssh_config.d/*.conf"),
        ("ssh_config.d/a.conf", "Include nested"),
        ("nested", "Port 2200"),
    ] {
        std::fs::write(directory.join(name), line).unwrap();
    }
    w.mount("--bind $TOP/ssh /etc/ssh");
    w.try_run("", "ssh -G a.test").exits(0).says("port 2200");
}

fn a_clone_asks_once_for_trust_and_a_worktree_shares_it(w: &mut World) {
    w.host("git init -q; touch Cargo.toml; sandkeep init --yes; git add .; git commit -qm First; git worktree add -q ../fix; git clone -q . ../clone");
    let allows = |directory: &str| {
        w.try_host(&format!("cd ../{directory}; sandkeep policy check https://index.crates.io/a"))
            .code
            == 0
    };
    assert_eq!(["project", "fix", "clone"].map(allows), [true, true, false]);
    w.host("cd ../fix; sandkeep run --fork try -- true; sandkeep -n try policy check https://index.crates.io/a");
    let on_a_terminal = |answer: &str| {
        w.host(&format!(
            "cd ../clone; echo {answer} | script -qec {} /dev/null",
            quote("sandkeep run -- true")
        ))
    };
    assert!(
        on_a_terminal("n").contains("index.crates.io")
            && !on_a_terminal("y").contains("trust it?")
            && !allows("clone")
    );
    w.host("echo '# Changed' | tee -a ../fix/sandkeep.yaml >> ../clone/sandkeep.yaml");
    assert!(on_a_terminal("y").contains("trust it?") && allows("clone") && !allows("fix"));
}

fn revoking_trust_reaches_a_worktrees_live_run(w: &mut World) {
    let web = Web::start(w);
    w.write("sandkeep.yaml", web.preset("team", "a.test", ""));
    w.host(
        "git init -q; git add .; git commit -qm First; git worktree add -q ../fix; sandkeep trust",
    );
    let script = web.fill("get() { curl -so /dev/null -w '%{http_code}\\n' http://a.test:PORT/; }; get; until test -e go; do sleep 0.02; done; get");
    let mut run =
        w.spawn(&format!("cd ../fix; exec sandkeep run {PINS} -- sh -c {}", quote(&script)));
    run.wait_for("200");
    w.host("sandkeep trust --revoke; touch ../fix/go");
    run.wait_for("403");
}

fn init_writes_through_no_link(w: &mut World) {
    w.host("touch Cargo.toml; ln -s ../profile sandkeep.yaml; ! sandkeep init --yes; test ! -e ../profile");
    w.host("rm sandkeep.yaml; sandkeep init --yes; test -s sandkeep.yaml");
}

fn ssh_settings_among_the_dotfiles_are_held(w: &mut World) {
    w.host("mkdir ../.ssh; echo 'Include ~/project/hosts' > ssh; touch hosts notes; ln -s ../project/ssh ../.ssh/config");
    w.run("echo 'Match exec x' | tee -a ssh hosts notes");
    assert_eq!(w.host("grep -l Match *"), "notes");
}

fn undo_does_not_delete_a_worktree_that_is_in_use(w: &mut World) {
    w.host("git init -q; touch old; git add .; git commit -qm First; mkdir ../fix");
    w.try_run("--write ../fix", "git worktree add -q ../fix").exits(0);
    w.host("sandkeep undo; test ! -e ../fix/old; sandkeep redo");
    w.host("cd ../fix; touch new; git add .; git commit -qm Second");
    assert!(w.sandkeep("undo").says("worktrees/fix").code != 0);
    assert_eq!(w.host("cd ../fix; git status -s; ls"), "new\nold");
}
