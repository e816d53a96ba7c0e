use sandkeep_tree::{Draft, lookup};

use super::*;
use crate::Protection;
use crate::testing::tree;

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

/// The run starts from the tree `opening`, and has since added `added`. Each case is a path, which
/// ends in `/` for a directory and `@` for a link, and then `ordinary`, `judged` or the held top.
#[track_caller]
fn check(opening: &str, added: &str, prepare: impl Fn(&mut ProtectionRules), cases: &str) {
    let (objects, workspace) = (&Draft::default(), &HostPath::new("/w").unwrap());
    let paths = &[".envrc", ".vscode", ".claude", ".gemini", "ci/deploy.sh"].map(path);
    let protection = Protection { objects, workspace, paths, hooks_paths: &["dev/hooks".into()] };
    let mut rules = protection.rules(&tree(objects, opening)).unwrap();
    prepare(&mut rules);
    let now = tree(objects, &format!("{opening} {added}"));
    let exists = |path: &RelPath| lookup(objects, &now, path).unwrap().is_some();
    for case in cases.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (spelt, expected) = case.split_once(' ').unwrap();
        let shape = match spelt.chars().last() {
            Some('/') => Shape::Directory,
            Some('@') => Shape::Other,
            _ => Shape::File,
        };
        let at = path(spelt.trim_end_matches(['/', '@']));
        let found = match rules.verdict(&at, shape, &exists) {
            PathVerdict::Ordinary => "ordinary".to_owned(),
            PathVerdict::Judged => "judged".to_owned(),
            PathVerdict::Held { top } => top.to_string(),
        };
        assert_eq!(found, expected.trim(), "{spelt}");
    }
}

#[test]
fn the_policys_paths_are_held_at_the_top_of_each_checkout() {
    let cases = "
        .envrc                                    .envrc
        .envrc.sample                             ordinary
        src/.envrc                                ordinary
        .vscode/                                  .vscode
        .vscode/a/tasks.json                      .vscode
        ci/                                       ordinary
        ci@                                       ci
        ci/other.sh                               ordinary
        ci/deploy.sh                              ci/deploy.sh
        .claude/                                  ordinary
        .claude@                                  .claude
        .claude/settings.json                     .claude/settings.json
        .claude/commands/ship.md                  .claude/commands
        .claude/worktrees-old/a                   .claude/worktrees-old
        .claude/worktrees/                        ordinary
        .claude/worktrees@                        .claude/worktrees
        .claude/worktrees/x/                      ordinary
        .claude/worktrees/x@                      .claude/worktrees/x
        .claude/worktrees/x/src/a.rs              ordinary
        .claude/worktrees/x/.git                  judged
        .claude/worktrees/x/.envrc                .claude/worktrees/x/.envrc
        .claude/worktrees/x/ci@                   .claude/worktrees/x/ci
        .gemini/worktrees/x/.claude/a             .gemini/worktrees/x/.claude/a
        .gemini/worktrees/x/.claude/worktrees/y/a ordinary";
    check("", "", |_| {}, cases);
}

#[test]
fn git_directories_are_known_by_name() {
    let cases = "
        a/.git/                                   ordinary
        a/.git                                    judged
        a/.git@                                   a/.git
        .git/HEAD                                 ordinary
        .git/config                               judged
        .git/config@                              .git/config
        .git/config.lock                          ordinary
        .git/refs/heads/config                    ordinary
        .git/refs/heads/hooks/a                   ordinary
        .git/hooks/                               ordinary
        .git/hooks@                               .git/hooks
        .git/hooks/pre-push.sample                ordinary
        .git/hooks/pre-push.sample@               .git/hooks
        .git/hooks/a/b.sample                     .git/hooks
        .git/hooks/pre-push                       .git/hooks
        .git/rebase-merge@                        .git/rebase-merge
        .git/rebase-merge/git-rebase-todo         judged
        .git/rebase-merge/git-rebase-todo.backup  ordinary
        .git/rebase-merge/strategy                judged
        .git/sequencer/opts                       judged
        .git/worktrees@                           .git/worktrees
        .git/worktrees/hooks/HEAD                 ordinary
        .git/worktrees/w@                         .git/worktrees/w
        .git/worktrees/w/commondir                judged
        .git/worktrees/w/config.worktree          judged
        .git/worktrees/w/modules/a/hooks/x        .git/worktrees/w/modules/a/hooks
        .git/modules/a                            .git/modules/a
        .git/modules/config/config                judged
        .git/modules/lib/a@                       .git/modules/lib/a
        .git/modules/lib/a/index                  ordinary
        .git/modules/lib/a/tX4b9Qz@               ordinary
        .git/modules/lib/a/hooks/x                .git/modules/lib/a/hooks
        .git/modules/lib/a/logs/refs/heads/config ordinary";
    check("", "", |_| {}, cases);
}

#[test]
fn other_git_directories_are_known_from_the_start_or_by_their_entries() {
    let cases = "
        srv/old/config     judged
        srv/old/hooks/x    srv/old/hooks
        srv/old/modules/a@ srv/old/modules/a
        srv@               srv
        new/config         judged
        new/hooks/x        new/hooks
        linked/config      judged
        half/config        ordinary
        half/hooks/x       ordinary";
    let added =
        "new/HEAD= new/objects/ new/refs/ linked/HEAD= linked/commondir= half/HEAD= half/refs/";
    check("srv/old/HEAD= srv/old/objects/ srv/old/refs/", added, |_| {}, cases);
}

#[test]
fn what_links_and_configs_lead_to_is_held() {
    let opening = ".envrc->etc/env etc->conf .git/HEAD= .git/hooks/pre-push->../../bin/check \
        .git/config=[core]|hooksPath=.githooks|[include]|path=../team.cfg| w/.git=gitdir:~../r/.git|";
    let cases = "
        etc@                 etc
        conf@                conf
        conf/env             conf/env
        conf/other           ordinary
        bin/check            bin/check
        team.cfg             team.cfg
        .githooks/pre-commit .githooks
        w/.githooks/x        w/.githooks
        src/.githooks/x      ordinary
        r@                   r";
    check(opening, "", |_| {}, cases);
}

#[test]
fn the_users_hooks_path_is_held_in_every_repository() {
    let cases = "
        dev/hooks/x     dev/hooks
        dev@            dev
        dev/other       ordinary
        a/dev/hooks/x   a/dev/hooks
        a/dev@          a/dev
        b/dev/hooks/x   ordinary
        a/mydev/hooks/x ordinary";
    check("", "a/.git/", |_| {}, cases);
}

#[test]
fn a_directory_above_a_mount_is_split() {
    let cases = "
        .vscode/          ordinary
        .vscode@          .vscode
        .vscode/a         .vscode/a
        .vscode/keys/     ordinary
        .vscode/keys/b/c  .vscode/keys/b
        src/a             ordinary";
    check("", "", |rules| rules.split_around([".vscode/keys/id", "src/id"].map(path)), cases);
}

#[test]
fn a_link_may_not_replace_the_way_of_a_pointer_that_went_through() {
    let pointer = |rules: &mut ProtectionRules| {
        rules.let_through(&path("w/.git"), None, Some(b"gitdir: /w/a/b/.git/worktrees/w\n"));
    };
    check("", "", |_| {}, "a@ ordinary");
    check("", "", pointer, "a@ a\na/b@ a/b\na/c@ ordinary\na/ ordinary");
}

#[test]
fn only_a_directory_may_stand_where_a_remote_leads() {
    let opening = r#".git/config=[remote~"a"]|url=/w/srv/a|[branch~"b"]|remote=a|"#;
    check(opening, "", |_| {}, "srv/a/ ordinary\nsrv/a srv/a\nsrv/a.git@ srv/a.git\na ordinary");
}

#[test]
fn a_walk_descends_only_where_a_place_protects() {
    let rules =
        ProtectionRules::new(&HostPath::new("/w").unwrap(), &[".claude", "ci/deploy.sh"].map(path));
    let exists = |at: &RelPath| at.parent() == Some(path("bare"));
    let protects = |text| rules.may_protect_beneath(&path(text), &exists);
    let yes = "ci .claude .claude/worktrees/x a/.git .git/hooks .git/objects .git/modules/a .git/rebase-merge bare";
    assert!(yes.split(' ').all(protects));
    assert!(
        !"src .git/objects/ab .git/modules/a/refs .claude/worktrees/x/src".split(' ').any(protects)
    );
    let completes = |text| rules.may_complete_repository(&path(text));
    assert!(["HEAD", "a/refs"].map(completes) == [true; 2]);
    assert!([".git/HEAD", "a/.git", "a/b"].map(completes) == [false; 3]);
}

#[test]
fn an_ordinary_name_costs_no_look_at_the_workspace() {
    let rules = ProtectionRules::new(&HostPath::new("/w").unwrap(), &[path(".envrc")]);
    for text in ["src/config/a.rs", "node_modules/a/modules/b.js", ".git/objects/ab/cd"] {
        let verdict = rules.verdict(&path(text), Shape::File, &|at| unreachable!("{at}"));
        assert_eq!(verdict, PathVerdict::Ordinary);
    }
}
