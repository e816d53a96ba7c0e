//! The workspace paths that make the host run code.
//!
//! Those that exist when a run starts get a [`Guard`], which the kernel enforces. No mount can cover
//! one that does not exist yet, so when the run ends the tree is swept for them.

mod guards;
mod layout;
mod sweep;

use std::path::Path;

use sandkeep_tree::{Draft, Node};
use sandkeep_types::RelPath;
use serde::{Deserialize, Serialize};

pub struct Protection<'a> {
    pub objects: &'a Draft<'a>,
    /// Only to make sense of absolute paths in links and git's files.
    pub workspace: &'a Path,
    /// What the policy protects. Git's hooks and config are always protected.
    pub paths: &'a [RelPath],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    pub path: RelPath,
    pub kind: GuardKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuardKind {
    /// A directory that the run sees a copy of. So a checkout that changes it can complete, and a
    /// new hook can be offered to the user.
    Copy,
    /// An exception beneath a read-only path.
    Writable,
    #[serde(other)]
    ReadOnly,
}

/// Whether mounts covered the protected paths while a tree was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shields {
    /// So a change beneath one was the host's, unless it came through another name of the file.
    Held,
    Absent,
}

/// What must stand at a path in place of what the run left there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replacement {
    pub path: RelPath,
    pub node: Option<Node>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tree;

    fn repo(dir: &str) -> String {
        format!("{dir}/HEAD=ref {dir}/objects/ {dir}/refs/")
    }

    fn with<T>(work: impl FnOnce(&Protection) -> T) -> T {
        let paths = [".envrc", ".vscode"].map(|path| RelPath::new(path).unwrap());
        work(&Protection { objects: &Draft::default(), workspace: Path::new("/w"), paths: &paths })
    }

    fn guards(text: &str) -> Vec<String> {
        let guards = with(|protection| protection.guards(&tree(protection.objects, text)).unwrap());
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
        assert_eq!(found, [".envrc ReadOnly", ".vscode Copy", "conf/env ReadOnly", "etc ReadOnly"]);
        assert_eq!(swept(".envrc->local/env", "local/env=x"), ["local/env"]);
        assert_eq!(swept(".envrc->local/env", "local->other other/env=x"), ["local"]);
    }

    #[test]
    fn what_a_trusted_config_points_to_is_protected_too() {
        let config = "[core]|hooksPath=ci/hooks|[include]|path=../team.cfg|";
        let opening = format!("{} .git/config={config} .git/hooks/ team.cfg=", repo(".git"));
        assert_eq!(
            guards(&opening),
            [".git/config ReadOnly", ".git/hooks Copy", "team.cfg ReadOnly"]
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
            [".git/config ReadOnly", ".git/hooks Copy", "ci/check ReadOnly", "team.cfg ReadOnly"];
        assert_eq!(found, expected);
    }

    #[test]
    fn a_directory_is_a_copy_only_while_it_is_a_few_plain_files() {
        let files = |count: usize| (0..count).map(|n| format!(".vscode/{n}= ")).collect::<String>();
        let sized = |bytes: usize| format!(".vscode/a={}", "x".repeat(bytes));
        for (text, kind) in [
            (files(256), "Copy"),
            (files(257), "ReadOnly"),
            (sized(1 << 20), "Copy"),
            (sized((1 << 20) + 1), "ReadOnly"),
            (sized(1 << 20) + " .vscode/inner/b=x", "ReadOnly"),
            (".vscode/cache!".to_owned(), "ReadOnly"),
            (repo(".vscode/.git"), "ReadOnly"),
        ] {
            assert_eq!(guards(&text), [format!(".vscode {kind}")], "{text:.40}");
        }
    }

    #[test]
    fn a_new_config_may_name_only_a_checkout_that_points_back() {
        let (main, part) = (repo(".git"), ".git/modules/a");
        let with = |target: &str, more: &str| {
            swept(&main, &format!("{} {part}/config=[core]|worktree={target}| {more}", repo(part)))
        };
        let pointer = "a/.git=gitdir:~../.git/modules/a|";
        assert!(with("../../../a", pointer).is_empty());
        for (target, more) in [
            ("../../../b", pointer),
            ("/tmp", pointer),
            ("../../../link", &format!("{pointer} link->a")),
            ("../../../a", "a/.git=gitdir:~../.git|"),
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
        let found =
            with(|protection| protection.indexes(&tree(protection.objects, &text)).unwrap());
        let found: Vec<_> = found.into_iter().map(|(top, index)| (top, index.size)).collect();
        assert_eq!(found, [(RelPath::root(), 1), (RelPath::new("a").unwrap(), 2)]);
    }
}
