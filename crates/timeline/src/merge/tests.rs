use sandkeep_tree::{File, write_file};
use sandkeep_types::MAX_TEXT;

use super::*;
use crate::testing::{show, tree};

static ALL: PathSet = PathSet::ALL;
const REPO: &str = ".git/HEAD=main .git/objects/1=one";

fn check_with(rules: MergeRules, sides: [&str; 3], expected: &str) -> MergeNotes {
    let (objects, mut notes) = (Draft::default(), MergeNotes::default());
    let trees = sides.map(|text| tree(&objects, text));
    let merged = merge(&objects, trees.each_ref(), rules, &mut notes).unwrap();
    assert_eq!(show(&objects, &merged), show(&objects, &tree(&objects, expected)));
    notes
}

fn revert(paths: &PathSet) -> MergeRules<'_> {
    MergeRules { style: Style::Revert, paths, except: None, force: false, rescue: None }
}

/// The sides are: after the run, now, before the run.
fn check(sides: [&str; 3], expected: &str) -> MergeNotes {
    check_with(revert(&ALL), sides, expected)
}

fn names(paths: &[RelPath]) -> Vec<String> {
    paths.iter().map(ToString::to_string).collect()
}

#[test]
fn later_edits_to_other_files_and_other_lines_stay() {
    let notes = check(
        ["f=X|b|c|d| new/a=1", "f=X|b|c|Y| new/a=1 new/mine=2", "f=a|b|c|d| gone=3"],
        "f=a|b|c|Y| new/mine=2 gone=3",
    );
    assert_eq!(notes, MergeNotes { deletes_a_directory: true, ..MergeNotes::default() });
}

#[test]
fn a_later_edit_to_the_same_line_is_a_conflict_that_force_settles() {
    let sides = ["f=run| d/x=1", "f=mine| d/x=1 d/y=2", "f=old| d=file"];
    assert_eq!(names(&check(sides, sides[1]).conflicts), ["d", "f"]);
    check_with(MergeRules { force: true, ..revert(&ALL) }, sides, sides[2]);
}

#[test]
fn a_changed_type_is_changed_back() {
    let (after, before) = ("a/x=1 b->/etc c/", "a=1 b/y=2 c=3");
    check([after, after, before], before);
    check([before, before, after], after);
}

#[test]
fn a_file_in_a_directorys_place_conflicts_only_with_what_would_come_back_there() {
    assert_eq!(check(["d/x=1 d/y=1", "d=mine", "d/y=1"], "d=mine").conflicts, []);
    for before in ["d/x=old", "d/x=1 d/y=1"] {
        assert_eq!(names(&check(["d/x=1", "d=mine", before], "d=mine").conflicts), ["d"]);
    }
}

#[test]
fn what_was_not_captured_stays_with_the_directories_around_it() {
    let after = "new/target! new/f=1";
    let notes = check([after, after, "old!"], "new/target!");
    assert_eq!(names(&notes.not_covered), ["old"]);
}

#[test]
fn only_the_named_paths_change() {
    let paths = PathSet(vec![RelPath::new("d/a").unwrap()]);
    let sides = ["e=2", "e=2", "d/a=1 d/b=1 e=1"];
    check_with(revert(&paths), sides, "d/a=1 e=2");
}

#[test]
fn refs_move_back_and_objects_stay() {
    let before = format!("{REPO} .git/refs/heads/main=1");
    let after = format!("{REPO} .git/refs/heads/main=2 .git/objects/2=two");
    let now = format!("{after} .git/refs/remotes/origin/main=9 .git/FETCH_HEAD=9");
    check([&after, &now, &before], &now.replace("heads/main=2", "heads/main=1"));
}

#[test]
fn refs_that_the_user_moved_stay_together_and_lost_objects_come_back() {
    let before = format!("{REPO} .git/objects/0=zero .git/refs/heads/main=1 .git/index=a");
    let after = format!("{REPO} .git/refs/heads/main=1 .git/index=b");
    let now = format!("{REPO} .git/refs/heads/main=3 .git/index=b");
    let notes = check([&after, &now, &before], &format!("{now} .git/objects/0=zero"));
    assert_eq!(names(&notes.kept_repositories), [".git"]);
}

#[test]
fn a_repository_that_the_run_made_goes_unless_the_user_committed_in_it() {
    let after = format!("{REPO} .git/refs/heads/main=1 .git/config=c");
    check([&after, &after, ""], "");
    let now = after.replace("main=1", "main=2");
    check([&after, &now, ""], &now);
}

fn only(path: &str) -> PathSet {
    PathSet(vec![RelPath::new(path).unwrap()])
}

/// Each row: after the run, now, before the run; the result; the conflicts.
fn table(rules: MergeRules, rows: &[([&str; 3], &str, &str)]) {
    for (sides, expected, conflicts) in rows {
        let notes = check_with(rules, *sides, expected);
        assert_eq!(names(&notes.conflicts).join(" "), *conflicts, "{sides:?}");
    }
}

#[test]
fn a_change_of_type_goes_back_unless_the_user_has_built_on_it() {
    table(
        revert(&ALL),
        &[
            // Only the time differs, so nobody has changed these.
            (["d=1", "d=1@5", "d/x=1"], "d/x=1", ""),
            (["d/x=1", "d/x=1@5", "d=1"], "d=1", ""),
            (["d=1@5", "d=mine", "d=1"], "d=mine", ""),
            (["d=1", "d=2@5", "d=2"], "d=2", ""),
            (["d/x=1 d/y=1", "d/x=1", "d=1"], "d=1", ""),
            (["d=1", "d=mine", "d/"], "d=mine", "d"),
            (["d/", "d=mine", ""], "d=mine", "d"),
            (["", "d=mine", "d/"], "d=mine", "d"),
            (["d=1", "d/", "d=2"], "d/", "d"),
            (["d/", "", "d=2"], "", "d"),
            (["d=1", "", "d=2"], "", "d"),
            (["d=1", "d/x=1", ""], "d/x=1", ""),
            (["d/x=1", "d/x=1 d/c!", "d=1"], "d/x=1 d/c!", "d"),
            (["d/x=1 d/c!", "d/x=1 d/y=1 d/c!", "d=1"], "d/x=1 d/y=1 d/c!", "d"),
            // Write-back then refuses it, if the cache is still there.
            (["d/x=1 d/c!", "d/x=1 d/c!", "d=1"], "d=1", ""),
        ],
    );
}

#[test]
fn a_mode_and_lines_merge_apart_and_a_large_file_or_a_plain_merge_has_no_lines() {
    let (objects, mut notes) = (Draft::default(), MergeNotes::default());
    let trees = ["f=a|b|c|%755", "f=a|b|c|d|%755", "f=long|b|c|"].map(|text| tree(&objects, text));
    let merged = merge(&objects, trees.each_ref(), revert(&ALL), &mut notes).unwrap();
    assert_eq!(merged, tree(&objects, "f=long|b|c|d|"));
    table(
        revert(&ALL),
        &[
            (["f=1%700", "f=1%750", "f=1"], "f=1%750", "f"),
            (["f=1", "f=2%700", "f=2"], "f=2%700", ""),
            (["f=1%700", "f=2%700", "f=1"], "f=2", ""),
        ],
    );
    let sides = ["f=X|b|c|d|", "f=X|b|c|Y|", "f=a|b|c|d|"];
    table(MergeRules { style: Style::Plain, ..revert(&ALL) }, &[(sides, sides[1], "f")]);
    for (size, conflicts) in [(MAX_TEXT, 0), (MAX_TEXT + 1, 1)] {
        let trees = sides.map(|text| tree(&objects, text));
        let text = format!("X\nb\nc\n{}", "Y".repeat(size as usize - 6));
        let (content, size) = write_file(&objects, text.as_bytes(), size).unwrap();
        let file = File {
            mode: 0o644,
            size,
            mtime: Default::default(),
            content,
            link: None,
            attributes: None,
        };
        let entry = Entry { name: b"f"[..].into(), node: Node::File(file) };
        let (ours, mut notes) = (write_dir(&objects, 0o755, &[entry]).unwrap(), Default::default());
        merge(&objects, [&trees[0], &ours, &trees[2]], revert(&ALL), &mut notes).unwrap();
        assert_eq!(notes.conflicts.len(), conflicts);
    }
}

#[test]
fn a_path_that_is_excepted_or_not_named_stays_and_raises_nothing() {
    let is_kept = |path: &RelPath| path.name() == b"kept";
    let rules = MergeRules { except: Some(&is_kept), ..revert(&ALL) };
    check_with(rules, ["d/kept=1 d/x=1", "d/kept=1 d/x=1", "d/kept=0"], "d/kept=1");
    let paths = only("d/x");
    let notes = check_with(revert(&paths), ["d/x=1 e/", "d/x=1 e/", "c!"], "e/");
    assert_eq!(notes.not_covered, []);
    table(
        revert(&paths),
        &[
            (["d=1", "d=1", "d/x=1 d/y=1"], "d/x=1", ""),
            (["d=1", "d=1", "d=2"], "d=1", ""),
            (["d/x=1", "d/x=1", "d=2"], "d/x=1", ""),
            (["d/x=1%700", "d/x=1%700 d/y=1", "d/x=1"], "d/x=1 d/y=1", ""),
        ],
    );
    // Nothing of the run's is left here.
    assert_eq!(check(["c!", "c!", "c! a=1"], "c! a=1"), MergeNotes::default());
    assert_eq!(check(["c!", "", "c!"], ""), MergeNotes::default());
    assert!(!check(["f=1", "f=1", ""], "").deletes_a_directory);
    assert!(!check(["d/a=1", "d/a=1", "d/"], "d/").deletes_a_directory);
}

#[test]
fn what_cannot_come_back_is_named_and_what_the_user_excluded_is_named_twice() {
    for (sides, not_covered, displaced) in [
        (["", "", "x!"], 1, 0),
        (["", "", "x?"], 1, 1),
        (["x!", "x!", "x=1"], 1, 0),
        (["x=1", "x=1", "x?"], 0, 0),
        (["x!", "x!", ""], 0, 0),
    ] {
        let notes = check(sides, sides[1]);
        let found = (notes.not_covered.len(), notes.displaced.len());
        assert_eq!(found, (not_covered, displaced), "{sides:?}");
    }
    assert_eq!(names(&check(["", "", "d/x! d/y=1"], "d/y=1").not_covered), ["d/x"]);
}

#[test]
fn no_object_goes_from_a_repository_at_any_depth_and_lost_ones_come_back_with_its_refs() {
    for top in ["a/.git", ".git/modules/a", "bare"] {
        let repo = format!("{REPO} .git/refs/ bare/.git/ {top}/HEAD=main {top}/refs/");
        let before = format!("{repo} {top}/refs/heads/main=1 {top}/objects/aa/1=1");
        let after =
            format!("{repo} {top}/refs/heads/main=2 {top}/objects/aa/1=1 {top}/objects/aa/2=2");
        let wanted = after.replace("main=2", "main=1");
        check([&after, &after, &before], &wanted);
        // The user's `git gc` has dropped what the old refs need.
        check([&after, &after.replace(&format!("{top}/objects/aa/1=1"), ""), &before], &wanted);
    }
    let sides = [2, 2, 1]
        .map(|n| format!("{REPO} .git/refs/ .git/objects/info/packs={n} .git/objects/{n}0={n}"));
    check(sides.each_ref().map(|it| &**it), &format!("{} .git/objects/20=2", sides[2]));
    let plain = MergeRules { style: Style::Plain, ..revert(&ALL) };
    check_with(plain, sides.each_ref().map(|it| &**it), &sides[2]);
}

#[test]
fn in_a_repository_only_the_config_merges_by_line_and_what_else_the_user_changed_stays() {
    let with =
        |name: &str, texts: [&str; 3]| texts.map(|text| format!("{REPO} .git/{name}={text}"));
    let lines = ["X|b|c|d|", "X|b|c|Y|", "a|b|c|d|"];
    for (name, expected) in [("config", "a|b|c|Y|"), ("COMMIT_EDITMSG", lines[1])] {
        let sides = with(name, lines);
        let notes = check(sides.each_ref().map(|it| &**it), &with(name, [expected; 3])[0]);
        assert_eq!((notes.conflicts, notes.kept_repositories), (vec![], vec![]), "{name}");
    }
    let [after, now, before] = with("refs/heads/main", ["2", "1", "1"]);
    assert_eq!(
        check([&after, &format!("{now} .git/x=1"), &before], &format!("{now} .git/x=1"))
            .kept_repositories,
        []
    );
    check_with(revert(&only(".git/refs")), [&after, &after, &before], &after);
}

#[test]
fn a_directory_goes_with_the_named_paths_only_if_it_was_made_for_them() {
    table(
        revert(&only("d/e/x")),
        &[
            (["d/e/x=1", "d/e/x=1", ""], "", ""),
            (["d/e/x=1", "d/e/x=1", "d/e/"], "d/e/", ""),
            (["d/e/", "d/e/", ""], "d/e/", ""),
            (["", "", "d/e/y=1"], "", ""),
        ],
    );
}

#[test]
fn a_directorys_mode_that_the_user_changed_stays_unless_it_is_forced_and_named() {
    let (objects, inner) = (Draft::default(), only("x"));
    let mode_after = |modes: [u16; 3], paths, force| {
        let trees = modes.map(|mode| write_dir(&objects, mode, &[]).unwrap());
        let rules = MergeRules { force, ..revert(paths) };
        merge(&objects, trees.each_ref(), rules, &mut Default::default()).unwrap().mode
    };
    assert_eq!(mode_after([0o700, 0o700, 0o755], &ALL, false), 0o755);
    assert_eq!(mode_after([0o700, 0o750, 0o755], &ALL, false), 0o750);
    assert_eq!(mode_after([0o700, 0o750, 0o755], &ALL, true), 0o755);
    assert_eq!(mode_after([0o700, 0o750, 0o755], &inner, true), 0o750);
}

#[test]
fn a_repository_that_is_planted_at_the_top_does_not_hold_the_project_back() {
    let after = "HEAD=main objects/a=1 refs/ f=run";
    check([after, &after.replace("main", "moved"), "f=old"], "HEAD=moved f=old");
}

#[test]
fn a_repository_is_named_as_kept_only_if_the_run_moved_it_too() {
    let at = |n: u8| format!("{REPO} .git/refs/heads/main={n} .git/logs/HEAD=");
    let before = at(1) + "old";
    assert_eq!(check([&at(1), &at(2), &before], &(at(2) + "old")).kept_repositories, []);
    assert_eq!(check([&at(2), &at(1), &before], &before).kept_repositories, []);
}

#[test]
fn an_index_that_git_only_refreshed_moves_back_and_other_state_stays() {
    let repo = |rest: &str| format!("{REPO} {rest}");
    let before = repo(".git/index^1,1 .git/FETCH_HEAD=a .git/copy^1,1");
    let after = repo(".git/index^2,1 .git/FETCH_HEAD=b .git/copy^2,1");
    let now = repo(".git/index^2,2 .git/FETCH_HEAD=c .git/copy^2,2");
    let expected = repo(".git/index^1,1 .git/FETCH_HEAD=c .git/copy^2,2");
    assert_eq!(check([&after, &now, &before], &expected).conflicts, []);
}

#[test]
fn what_describes_the_objects_goes_back_though_they_stay() {
    let before = format!("{REPO} .git/refs/");
    let kept = format!("{before} .git/objects/2=two");
    let after = format!("{kept} .git/objects/info/alternates=/elsewhere");
    check([&after, &after, &before], &kept);
}

#[test]
fn a_file_that_was_only_touched_takes_no_part_in_a_conflict() {
    let rows = [(["f=a", "f=mine", "f=a@5"], "f=mine", ""), (["f=a", "f=b@5", "f=b"], "f=b", "")];
    table(revert(&ALL), &rows);
    table(revert(&ALL), &[(["f=a", "f->mine", "f=a@5"], "f->mine", "")]);
}
