use sandkeep_tree::Draft;
use sandkeep_types::HostPath;

use super::*;
use crate::Protection;
use crate::testing::tree;

const ORIGIN: &str = "[remote \"origin\"]|url=forge.test:me/a|";
const ABSENT: &str = "(absent)";

/// Each case is the old content and the new, with `|` for a line end. The run began with the remote
/// [`ORIGIN`], may reach `*.allowed.test`, and has a symbolic link at `link`.
#[track_caller]
fn check(path: &str, is_harmless: bool, cases: &[(&str, &str)]) {
    let (objects, workspace) = (&Draft::default(), &HostPath::new("/home/w").unwrap());
    let paths = &[RelPath::new(".envrc").unwrap()];
    let opening = tree(objects, &format!(".git/config={}", ORIGIN.replace(' ', "~")));
    let protection = Protection { objects, workspace, paths, hooks_paths: &[] };
    let mut rules = protection.rules(&opening).unwrap();
    rules.allow_hosts(["*.allowed.test".parse().unwrap()]);
    for case in cases {
        let [old, new] = [case.0, case.1]
            .map(|text| (text != ABSENT).then(|| text.replace('|', "\n").into_bytes()));
        let is_link = |path: &RelPath| path.as_bytes() == b"link";
        let path = RelPath::new(path).unwrap();
        let found = rules.is_harmless(&path, old.as_deref(), new.as_deref(), &is_link);
        assert_eq!(found, is_harmless, "{case:?}");
    }
}

#[test]
fn a_config_may_change_only_in_harmless_keys() {
    let harmless = [
        (ABSENT, "[core]|bare=false|"),
        ("[core]|pager=less|", "[core]|pager=less|[pull]|rebase=true|"),
        ("[pull]|rebase=true|", ABSENT),
        ("[broken", "[broken"),
        (
            "",
            "[filter \"lfs\"]|process=git-lfs filter-process|[lfs \"https://a.test\"]|access=basic|",
        ),
    ];
    check(".git/config", true, &harmless);
    let held = [
        ("", "[core]|pager=sh|"),
        ("[core]|hooksPath=ci|", ""),
        ("[core]|hooksPath=ci|", ABSENT),
        ("[core]|pager=sh|pager=less|", "[core]|pager=less|pager=sh|"),
        ("", "[broken"),
        ("", "[filter \"lfs\"]|process=sh|"),
        ("", &format!("#{}", "x".repeat(ProtectionRules::MAX_JUDGED))),
    ];
    check(".git/config", false, &held);
}

#[test]
fn a_new_remote_must_be_the_sandboxs_own_or_on_a_known_host() {
    let own = "https://a.allowed.test/x ssh://git@FORGE.test:22/you/a sub/repo /home/w/a/../b \
        /tmp/x file:///tmp/x .";
    let foreign = "https://other.test/x other.test:x ../beside /home/other ~/x link/x /tmp/a/../../etc \
        file:///srv/x https://other.test#@a.allowed.test/";
    for (urls, is_harmless) in [(own, true), (foreign, false)] {
        for url in urls.split(' ') {
            for start in ["[remote \"new\"]|url", "[submodule \"a\"]|url", "[branch \"a\"]|remote"]
            {
                check(".git/config", is_harmless, &[("", &format!("{start}=\"{url}\"|"))]);
            }
        }
    }
    let (named, defined) = ("[branch \"a\"]|remote=link|", "[remote \"link\"]|url=/tmp/x|");
    let both = format!("{named}{defined}");
    check(".git/config", true, &[("", &both)]);
    check(".git/config", false, &[("", named), (&both, named)]);
    check(".git/config", false, &[("", "[remote \"other.test:x\"]|prune|")]);
    check(".git/config.worktree", false, &[("", "[remote \"origin\"]|pushurl=/tmp/x|")]);
}

#[test]
fn a_remote_may_be_renamed_or_removed_but_not_pointed_elsewhere() {
    let (far, renamed) = ("[remote \"a\"]|url=/srv/a|", "[remote \"b\"]|url=/srv/a|");
    check(".git/config", true, &[(far, renamed), (far, ""), ("", ORIGIN)]);
    let moved = ORIGIN.replace("me/", "you/");
    let held = [
        (ORIGIN, &*moved),
        // Removed first, and then added again.
        ("", &moved),
        (ORIGIN, &format!("{ORIGIN}pushurl=git@forge.test:you/a|")),
        ("[remote \"a\"]|url=/tmp/a|", "[remote \"a\"]|url=/tmp/b|"),
    ];
    check(".git/config", false, &held);
}

#[test]
fn a_checkout_may_be_named_only_where_git_can_write_nothing_protected() {
    let set = |to: &str| format!("[core]|worktree={to}|");
    check(".git/modules/a/config", true, &[("", &set("../../../lib/a")), (&set("/srv"), "")]);
    for to in ["../../..", "../../hooks", "../../../.envrc", "../../../link", "/tmp/a"] {
        check(".git/modules/a/config", false, &[("", &set(to))]);
    }
    check("a/.git/config", true, &[("", &set(".."))]);
    check("a/.git/config", false, &[("", &set("../../b"))]);
}

#[test]
fn a_pointer_must_lead_to_a_git_directory_by_name() {
    let harmless = [
        (ABSENT, "gitdir: /home/w/.git/worktrees/b|"),
        (ABSENT, "gitdir: ../../.git/modules/a/b|"),
        ("gitdir: /srv/x|", ABSENT),
    ];
    check("a/b/.git", true, &harmless);
    let foreign = "/home/w/plain /home/w/.git/refs /home/w/link/.git /home/w/link/../.git /srv/.git \
        ../../../.git ../../c/.git /tmp/../home/w/.git";
    for to in foreign.split(' ') {
        check("a/b/.git", false, &[(ABSENT, &format!("gitdir: {to}|"))]);
    }
    check(".git/worktrees/b/commondir", true, &[(ABSENT, "../..|")]);
    check(".git/worktrees/b/commondir", false, &[(ABSENT, "../../..|"), (ABSENT, "")]);
}

#[test]
fn an_operation_in_progress_may_gain_no_command() {
    let list = ".git/rebase-merge/git-rebase-todo";
    let harmless =
        [(ABSENT, "pick 1 exec|# exec a|"), ("pick 1|exec make|", "exec make|"), ("x a|", ABSENT)];
    check(list, true, &harmless);
    check(list, false, &[(ABSENT, "exec a|"), ("exec make|", "exec make|\t x a"), ("", "exec\ta")]);
    check(".git/rebase-merge/strategy", true, &[(ABSENT, "ort|")]);
    check(".git/rebase-merge/strategy", false, &[(ABSENT, "a/../run|")]);
    check(".git/sequencer/opts", true, &[(ABSENT, "[options]|signoff=true|strategy=ours|")]);
    check(".git/sequencer/opts", false, &[(ABSENT, "[options]|strategy=a/../run|")]);
}
