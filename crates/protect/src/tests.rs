use sandkeep_tree::read_file;

use super::*;
use crate::testing::tree;

fn repo(dir: &str) -> String {
    format!("{dir}/HEAD=ref {dir}/objects/ {dir}/refs/")
}

fn with<T>(work: impl FnOnce(&Protection) -> T) -> T {
    let paths = [".envrc", ".vscode", ".claude"].map(|path| RelPath::new(path).unwrap());
    work(&Protection {
        objects: &Draft::default(),
        workspace: &HostPath::new("/w").unwrap(),
        paths: &paths,
        hooks_paths: &[],
    })
}

fn guards(text: &str) -> Vec<String> {
    let guards =
        with(|protection| protection.guards(&tree(protection.objects, text), false).unwrap());
    guards.iter().map(|guard| format!("{} {:?}", guard.path, guard.kind)).collect()
}

fn swept(opening: &str, added: &str) -> Vec<String> {
    let found = with(|protection| {
        let present = tree(protection.objects, &format!("{opening} {added}"));
        protection.sweep(&tree(protection.objects, opening), &present, Shields::Held).unwrap()
    });
    found.iter().map(|replacement| replacement.path.to_string()).collect()
}

#[test]
fn a_protected_link_is_guarded_with_what_it_leads_to() {
    let found = guards(".envrc->etc/env etc->conf conf/env=x .vscode/a=1");
    assert_eq!(found, [".envrc ReadOnly", ".vscode ReadOnly", "conf/env ReadOnly", "etc ReadOnly"]);
    assert_eq!(swept(".envrc->local/env", "local/env=x"), ["local/env"]);
    assert_eq!(swept(".envrc->local/env", "local->other other/env=x"), ["local"]);
}

#[test]
fn what_a_trusted_config_points_to_is_protected_too() {
    let config = "[core]|hooksPath=ci/hooks|[include]|path=../team.cfg|";
    let opening = format!("{} .git/config={config} .git/hooks/ team.cfg=", repo(".git"));
    assert_eq!(
        guards(&opening),
        [".git/config ReadOnly", ".git/hooks ReadOnly", "team.cfg ReadOnly"]
    );
    assert_eq!(swept(&opening, "ci/hooks/pre-commit=x ci/other=1"), ["ci/hooks"]);
}

#[test]
fn a_fresh_clone_passes_and_its_hooks_and_risky_keys_do_not() {
    let clone = format!("{} a/.git/hooks/x.sample=1", repo("a/.git"));
    assert!(swept("", &format!("{clone} a/.git/config=[core]|bare=false|")).is_empty());
    let planted = format!("{clone} a/.git/config=[core]|fsmonitor=x| a/.git/hooks/x=1");
    assert_eq!(swept("", &planted), ["a/.git/config", "a/.git/hooks/x"]);
}

#[test]
fn a_repository_cannot_be_planted_in_two_runs() {
    let half = "x/objects/ x/refs/ x/config=[core]|pager=x| x/hooks/post-update=x";
    assert!(swept("", half).is_empty());
    assert_eq!(swept(half, "x/HEAD=ref"), ["x/config", "x/hooks/post-update"]);
}

#[test]
fn a_pointer_to_a_git_directory_must_lead_to_one_that_is_examined() {
    let main = repo(".git");
    let linked = ".git/worktrees/b/HEAD=r .git/worktrees/b/commondir=../..|";
    assert!(swept(&main, &format!("{linked} b/.git=gitdir:~/w/.git/worktrees/b|")).is_empty());
    assert_eq!(swept(&main, "target! b/.git=gitdir:~../target/g|"), ["b/.git"]);
    assert_eq!(swept(&main, "b/.git->/tmp/g"), ["b/.git"]);
    assert_eq!(swept(&main, ".git/commondir=../evil| evil/config=x"), [".git/commondir"]);
}

#[test]
fn a_change_beneath_a_guard_was_the_hosts_and_stays() {
    let opening = format!("{} .git/config= .git/hooks/ .envrc=1 .vscode/", repo(".git"));
    let edits = ".envrc=2 .git/config=[core]|pager=less| .git/hooks/x=1 .vscode/a=1";
    assert!(swept(&opening, edits).is_empty());
    assert_eq!(swept("", ".envrc=1 .vscode/a=1"), [".envrc", ".vscode"]);
}

#[test]
fn worktrees_elsewhere_cost_one_guard() {
    let linked = |name: &str, at: &str| {
        let dir = format!(".git/worktrees/{name}");
        format!("{dir}/HEAD=r {dir}/commondir=../..| {dir}/gitdir={at}/.git| ")
    };
    let far: String = (0..300).map(|n| linked(&n.to_string(), "/far")).collect();
    let found = guards(&format!("{} {far} {}", repo(".git"), linked("near", "/w/near")));
    let near = ".git/worktrees/near";
    let expected = [".git/worktrees ReadOnly", &format!("{near} Writable")];
    assert_eq!(found[..2], expected);
    assert_eq!(found[2..], [format!("{near}/commondir ReadOnly")]);
}

#[test]
fn a_linked_hook_or_config_is_guarded_with_what_it_leads_to() {
    let links = ".git/config->../team.cfg .git/hooks/pre-push->../../ci/check";
    let found = guards(&format!("{} {links} team.cfg= ci/check=x", repo(".git")));
    let expected =
        [".git/config ReadOnly", ".git/hooks ReadOnly", "ci/check ReadOnly", "team.cfg ReadOnly"];
    assert_eq!(found, expected);
}

#[test]
fn an_agents_worktrees_stay_writable_but_for_their_own_protected_paths() {
    let opening = ".claude/settings.json= .claude/worktrees/x/.envrc= .claude/worktrees/x/a=";
    let expected =
        [".claude ReadOnly", ".claude/worktrees Writable", ".claude/worktrees/x/.envrc ReadOnly"];
    assert_eq!(guards(opening), expected);
    let added = ".claude/worktrees/x/b= .claude/worktrees/y/a= .claude/worktrees/y/.envrc=";
    assert_eq!(swept(opening, added), [".claude/worktrees/y/.envrc"]);
}

#[test]
fn with_a_broker_only_the_ties_to_checkouts_elsewhere_are_mounted() {
    let record = |name, at| format!(".git/worktrees/{name}/gitdir={at}/.git| ");
    let main = format!(".envrc= .git/config= {}{}", record("far", "/far"), record("near", "/w/a"));
    for (text, path) in [(&*main, ".git/worktrees/far"), (".envrc= .git=gitdir:~/far|", ".git")] {
        let found = with(|it| it.guards(&tree(it.objects, text), true).unwrap());
        assert_eq!(found, [Guard { path: RelPath::new(path).unwrap(), kind: GuardKind::ReadOnly }]);
    }
}

#[test]
fn what_a_broker_lets_through_is_not_taken_back() {
    let opening = format!("{} .git/config=[core]|pager=less| .git/index^1,1", repo(".git"));
    let config = r#".git/config=[core]|pager=less|[remote~"a"]|url=https://a.test/b|"#;
    let added = format!("{config} .git/index=split target! a/.git=gitdir:~/w/target/.git|");
    assert!(replaced(&opening, &format!("{opening} {added}"), Shields::Absent).is_empty());
    let todo = format!("{opening} .git/rebase-merge/git-rebase-todo=exec~a|");
    assert_eq!(
        replaced(&opening, &todo, Shields::Absent),
        [".git/rebase-merge/git-rebase-todo gone"]
    );
}

#[test]
fn a_new_config_may_name_only_a_checkout_with_nothing_protected_in_it() {
    let (main, part) = (repo(".git"), ".git/modules/a");
    let with = |target: &str, more: &str| {
        swept(&main, &format!("{} {part}/config=[core]|worktree={target}| {more}", repo(part)))
    };
    let pointer = "a/.git=gitdir:~../.git/modules/a|";
    assert!(with("../../../a", pointer).is_empty());
    for (target, more) in [
        ("../../..", pointer),
        ("../../../.vscode", pointer),
        ("/tmp", pointer),
        ("../../../link", &format!("{pointer} link->a")),
        ("../..", pointer),
    ] {
        assert_eq!(with(target, more), [format!("{part}/config")], "{target} {more}");
    }
    let own = format!("{} b/.git/config=[core]|worktree=..|", repo("b/.git"));
    assert!(swept("", &own).is_empty());
}

#[test]
fn the_shallowest_repositories_are_mounted_and_the_rest_are_swept() {
    let one = |top: &str| {
        let git = format!("{top}/.git");
        format!("{} {git}/config= {git}/hooks/pre-push->../../check {top}/check=1 ", repo(&git))
    };
    let opening = one("a/deep") + &(0..64).map(|n| one(&format!("r{n}"))).collect::<String>();
    let found = guards(&opening);
    assert_eq!(found.len(), 64 * 3);
    assert!(found.iter().all(|guard| guard.starts_with('r')), "{found:?}");
    let edits = |top: &str| format!("{top}/.git/config=[core]|pager=x| {top}/check=2");
    assert!(swept(&opening, &edits("r63")).is_empty());
    assert_eq!(swept(&opening, &edits("a/deep")), ["a/deep/.git/config", "a/deep/check"]);
    assert!(swept(&opening, "a/deep/.git/config=[core]|bare=false|").is_empty());
    let linked = opening + "a/deep/.git/config->../team.cfg a/deep/team.cfg=";
    assert_eq!(swept(&linked, "a/deep/team.cfg=[core]|pager=x|"), ["a/deep/team.cfg"]);
}

#[test]
fn a_link_is_followed_as_far_as_the_kernel_would_and_not_out_of_the_workspace() {
    let chain = |links: usize| {
        let middle: String = (2..links).map(|n| format!("l{n}->l{} ", n + 1)).collect();
        guards(&format!(".envrc->l2 {middle} l{links}->end end=x"))
    };
    assert!(chain(40).contains(&"end ReadOnly".to_owned()));
    assert!(!chain(41).contains(&"end ReadOnly".to_owned()));
    assert_eq!(guards(".envrc->../env env=x"), [".envrc ReadOnly"]);
}

#[test]
fn includes_are_followed_as_deep_as_git_follows_them() {
    let files: String = (0..13).map(|n| format!("c{n}=[include]|path=c{}| ", n + 1)).collect();
    let found = guards(&format!("{} .git/config=[include]|path=../c1| {files}", repo(".git")));
    assert!(found.contains(&"c11 ReadOnly".to_owned()), "{found:?}");
    assert!(!found.contains(&"c12 ReadOnly".to_owned()), "{found:?}");
}

#[test]
fn a_config_too_large_to_read_is_not_let_through() {
    let with = |bytes: usize| {
        swept("", &format!("{} a/.git/config=#{}", repo("a/.git"), "x".repeat(bytes - 1)))
    };
    assert!(with(1 << 20).is_empty());
    assert_eq!(with((1 << 20) + 1), ["a/.git/config"]);
}

#[test]
fn each_checkout_is_paired_with_its_own_index() {
    let (main, part, bare) = (repo(".git"), repo(".git/modules/a"), repo("bare"));
    let indexes = ".git/index=1 .git/modules/a/index=22 bare/index=333";
    let text = format!("{main} {part} {bare} {indexes} a/.git->../.git/modules/a");
    let found = with(|protection| protection.indexes(&tree(protection.objects, &text)).unwrap());
    let found: Vec<_> = found.into_iter().map(|(top, index)| (top, index.size)).collect();
    assert_eq!(found, [(RelPath::root(), 1), (RelPath::new("a").unwrap(), 2)]);
}

/// What is put in the place of each path, as `show` has it.
fn replaced(opening: &str, present: &str, shields: Shields) -> Vec<String> {
    with(|protection| {
        let objects = protection.objects;
        let [opening, present] = [opening, present].map(|text| tree(objects, text));
        let found = protection.sweep(&opening, &present, shields).unwrap().into_iter();
        let one = |Replacement { path, node }| match node {
            Some(Node::File(file)) => {
                let text = read_file(objects, &file).unwrap();
                assert_eq!((file.size, file.link), (text.len() as u64, None), "{path}");
                format!("{path}={}", String::from_utf8_lossy(&text))
            }
            Some(_) => format!("{path} as it was"),
            None => format!("{path} gone"),
        };
        found.map(one).collect()
    })
}

#[test]
fn without_mounts_a_change_is_put_back_unless_git_may_make_it() {
    let with = |rest: &str| format!("{} .git/hooks/ {rest}", repo(".git"));
    let opening = with(".git/config= .envrc=1 .vscode/a=1");
    let swept = |rest| replaced(&opening, &with(rest), Shields::Absent);
    assert!(swept(".git/config=[core]|bare=false| .envrc=1@5 .vscode/a=1@5").is_empty());
    assert!(swept(".git/config=").is_empty());
    assert_eq!(swept(".envrc=2 .vscode/a=2"), [".envrc=1", ".vscode as it was"]);
    let linked = ".envrc->config config=1";
    assert_eq!(replaced(linked, ".envrc->config config=2", Shields::Absent), ["config=1"]);
}

#[test]
fn a_guarded_file_that_was_written_through_another_name_is_put_back() {
    let found = replaced(".envrc=1& other=1&", ".envrc=2& other=2&", Shields::Held);
    assert_eq!(found, [".envrc=1"]);
}

#[test]
fn a_new_config_keeps_its_harmless_keys() {
    let config = format!("{} .git/config=[core]|pager=x|bare=false|&", repo(".git"));
    let [found] = &replaced("", &config, Shields::Held)[..] else { panic!() };
    assert!(found.contains("bare") && !found.contains("pager"), "{found}");
}

#[test]
fn an_index_may_not_become_unreadable() {
    let main = repo(".git");
    for (was, is, is_swept) in
        [("^1,1", "^2,1", false), ("^1,1", "=junk", true), ("=junk", "=other", false)]
    {
        let found = swept(&format!("{main} .git/index{was}"), &format!(".git/index{is}"));
        assert_eq!(!found.is_empty(), is_swept, "{was} {is}");
    }
    assert_eq!(swept(&main, ".git/index=junk"), [".git/index"]);
}

#[test]
fn the_hooks_of_a_nested_repository_are_sought_from_its_own_top() {
    let opening = format!("{} a/.git/config=[core]|hooksPath=ci|", repo("a/.git"));
    assert_eq!(swept(&opening, "a/ci/pre-push=x ci/pre-push=x"), ["a/ci"]);
}

#[test]
fn a_commondir_is_a_file_and_never_a_link() {
    let found = swept(&repo(".git"), ".git/worktrees/b/HEAD=r .git/worktrees/b/commondir->../..");
    assert_eq!(found, [".git/worktrees/b/commondir"]);
}
