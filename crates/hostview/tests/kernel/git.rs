//! The user's identity, and git directories outside the workspace.

use crate::world::World;

crate::tests![
    a_commit_has_the_users_name_and_ignores_and_no_credentials,
    a_config_in_the_workspace_cannot_name_other_files,
    a_linked_worktree_commits_and_cannot_plant_code,
    a_submodule_commits_and_cannot_plant_code,
    a_pointer_that_is_not_returned_shows_nothing,
    worktrees_within_a_bare_repository_do_not_see_each_other,
    each_kind_of_conditional_include_holds_as_it_does_for_git,
    a_submodules_own_submodule_commits_and_cannot_plant_code,
    the_users_attributes_and_template_come_along_but_not_the_templates_config,
];

/// Makes the repository `home/main` with one commit.
fn repository(world: &World) -> bool {
    let script = "put home/.gitconfig '[user]\\nname = Tester\\nemail = tester@home.test'
        git init -q -b main home/main; cd home/main; put source x; git add .; git commit -qm first";
    world.has("git") && world.host(script).is_empty()
}

fn a_commit_has_the_users_name_and_ignores_and_no_credentials(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        r#"cd home; put ignores '*.swp'; put work.cfg '[user]\nemail = tester@work.test'
        put other.cfg '[user]\nname = Wrong'; put glob.cfg '[user]\nname = Tester Two'
        put .gitconfig '[user]\nname = Tester\n[core]\nexcludesFile = ~/ignores
        [includeIf "gitdir:~/project/"]\npath = work.cfg\n[includeIf "gitdir:~/main/"]\npath = other.cfg
        [includeIf "gitdir/i:PROJ*/"]\npath = glob.cfg\n[commit]\ngpgSign = true
        [http]\nextraHeader = SECRET\n[url "https://SECRET@a.test"]\ninsteadOf = a:'"#,
    );
    let commit = "git init -q; touch a b.swp; git add .; git commit -qm a
        git show --name-only --format='%an %ae'";
    assert_eq!(world.allows(commit), "Tester Two tester@work.test\n\na\n");
    world.denies("git config --list | grep SECRET");
    world.allows("git config --global core.pager cat");
    world.host("! grep pager home/.gitconfig");
}

fn a_config_in_the_workspace_cannot_name_other_files(world: &mut World) {
    let config = r"'[user]\nname = Tester\n[core]\nexcludesFile = ~/key'";
    world.host(&format!("put home/key SECRET; put home/.gitconfig {config}"));
    world.allows("grep SECRET ~/.config/git/ignore");
    world.host("cd home; mv .gitconfig project/config; ln -s project/config .gitconfig");
    assert_eq!(world.allows("grep -rl SECRET ~ || grep -c Tester ~/.gitconfig"), "1\n");
}

fn a_linked_worktree_commits_and_cannot_plant_code(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        "cd home/main; git worktree add -q ../project; git worktree add -q ../other
        git config core.hooksPath ci; mkdir ../project/ci",
    );
    world.allows("touch a; git add a; git commit -qm second; git branch x; git branch -qD x");
    world.allows("git worktree prune || true; git gc -q || true");
    let log = world.host("cd home/other; git fsck 2>&1; git log -1 --format='%an %s' project");
    assert_eq!(log, "Tester second\n");
    world.denies("cat ../main/source");
    let protected = "config hooks/pre-commit HEAD index worktrees/other/HEAD \
                     worktrees/project/commondir worktrees/project/gitdir ../../project/ci/hook";
    for name in protected.split_whitespace() {
        world.denies(&format!("echo >> ../main/.git/{name}"));
    }
    let absent = world.describe().unwrap().keep_absent;
    for name in ["commondir", "config.worktree", "worktrees/project/config.worktree"] {
        let path = world.path("home/main/.git").join(name);
        assert!(absent.iter().any(|kept| **kept == path), "{name}: {absent:?}");
    }
}

fn a_submodule_commits_and_cannot_plant_code(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        "git init -q home/super; cd home/super
        git -c protocol.file.allow=always submodule -q add ../main lib/part",
    );
    world.wishes.workspace = "home/super/lib/part".into();
    world.allows("touch a; git add a; git commit -qm second");
    assert_eq!(
        world.host("git -C home/super/lib/part log -1 --format='%an %s'"),
        "Tester second\n"
    );
    for name in ["modules/lib/part/config", "modules/lib/part/hooks/pre-commit"] {
        world.denies(&format!("echo >> ~/super/.git/{name}"));
    }
    world.denies("cat ~/super/.git/config");
}

fn a_pointer_that_is_not_returned_shows_nothing(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host("git -C home/main worktree add -q ../other");
    world.host("cd home/project; put fake/commondir ~/main/.git; put fake/gitdir $PWD/.git");
    for target in ["../main/.git", "../main/.git/worktrees/other", "fake", ".."] {
        world.host(&format!("put home/project/.git 'gitdir: {target}'"));
        world.denies("cat ../main/.git/HEAD");
    }
    world.wishes.workspace = "home/other".into();
    world.allows("cat ../main/.git/HEAD");
}

fn worktrees_within_a_bare_repository_do_not_see_each_other(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        "git clone -q --bare home/main bare; cd bare; git worktree add -q a; git worktree add -q b",
    );
    world.wishes.workspace = "bare/a".into();
    world.allows("cat source; touch new; git add new; git commit -qm second");
    world.denies("cat ../b/source");
}

fn each_kind_of_conditional_include_holds_as_it_does_for_git(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        "git init -q -b topic/a home/project; put home/in.cfg '[user]\\nname = Included'
        git -C home/project remote add origin https://git.test/team/app",
    );
    for (condition, name) in [
        ("onbranch:topic/", "Included\n"),
        ("onbranch:topic", "Plain\n"),
        ("hasconfig:remote.*.url:https://git.test/**", "Included\n"),
        ("hasconfig:remote.*.url:https://other.test/**", "Plain\n"),
        ("unknown:x", "Plain\n"),
    ] {
        let config = format!("[user]\\nname = Plain\\n[includeIf \"{condition}\"]\\npath = in.cfg");
        world.host(&format!("put home/.gitconfig '{config}'"));
        assert_eq!(world.host("git -C home/project config user.name"), name, "{condition}");
        assert_eq!(world.allows("git config user.name"), name, "{condition}");
    }
    world.host(
        r#"put home/own.cfg '[filter "lfs"]\nclean = git-lfs clean\nsmudge = tool --token=SECRET'"#,
    );
    world.set("GIT_CONFIG_GLOBAL", world.path("home/own.cfg").to_str().unwrap());
    assert_eq!(world.allows("git config --get-regexp filter"), "filter.lfs.clean git-lfs clean\n");
}

fn a_submodules_own_submodule_commits_and_cannot_plant_code(world: &mut World) {
    if !repository(world) {
        return;
    }
    world.host(
        "git init -q home/super; cd home/super
        git -c protocol.file.allow=always submodule -q add ../main part; cd part
        git -c protocol.file.allow=always submodule -q add ~/main deep/inner
        cd ../.git/modules/part; put scripts/check x; mkdir -p hooks
        ln -s ../scripts/check hooks/pre-push",
    );
    world.wishes.workspace = "home/super/part".into();
    world.allows("cd deep/inner; touch a; git add a; git commit -qm second");
    for name in
        ["modules/deep/inner/config", "modules/deep/inner/hooks/pre-commit", "scripts/check"]
    {
        world.denies(&format!("echo >> ~/super/.git/modules/part/{name}"));
    }
}

fn the_users_attributes_and_template_come_along_but_not_the_templates_config(world: &mut World) {
    if !world.has("git") {
        return;
    }
    world.host(
        r"cd home; put .config/git/attributes '*.png binary'; put template/description mine
        put template/config '[http]\nextraHeader = SECRET'
        put .gitconfig '[init]\ntemplateDir = ~/template'",
    );
    assert_eq!(
        world.allows("git init -q; cat .git/description; git check-attr binary a.png"),
        "mine\na.png: binary: set\n"
    );
    world.denies("grep -r SECRET .git ~/template");
}
