use sandkeep_journal::StintId;
use sandkeep_tree::{Editor, File, lookup, write_file};

use super::*;
use crate::Mark;
use crate::testing::{show, tree};

/// A journal in the making.
#[derive(Default)]
pub struct Journal {
    pub records: Vec<JournalRecord>,
    pub copies: HashMap<Extent, Digest>,
    pub call: Option<CallNumber>,
    pub last_heard: Option<Mtime>,
}

fn path(text: &str) -> RelPath {
    RelPath::new(text).unwrap()
}

impl Journal {
    /// A file is copied unless `content` says otherwise.
    pub fn state(&mut self, node: Option<Node>, content: Option<Content>) -> PathState {
        match node {
            None | Some(Node::Skipped(_)) => PathState::Absent,
            Some(Node::Dir(dir)) => PathState::Directory { mode: dir.mode },
            Some(Node::Symlink(target)) => PathState::Symlink(target.into_vec().into()),
            Some(Node::Fifo { mode, .. }) => PathState::Fifo { mode },
            Some(Node::File(file @ File { mode, size, mtime, .. })) => {
                let content = content.unwrap_or_else(|| {
                    let offset = self.copies.len() as u64;
                    self.copies.insert(Extent { offset, size }, file.content);
                    Content::Copied { offset }
                });
                PathState::File(FileState { mode, size, mtime: (mtime.secs, mtime.nanos), content })
            }
        }
    }

    pub fn stint(&mut self, path: RelPath, before: PathState, after: Option<PathState>) -> StintId {
        let stint = StintId(self.records.len() as u64);
        self.records.push(JournalRecord::Began {
            stint,
            call: self.call,
            path,
            before,
            attributes: Default::default(),
        });
        self.records.extend(after.map(|after| JournalRecord::Ended {
            stint,
            after,
            has_same_attributes: true,
        }));
        stint
    }

    pub fn fold(self, objects: &Draft, trees: [Dir; 2]) -> Vec<Piece> {
        let Self { records, copies, last_heard, .. } = self;
        assert!(extents(&records).iter().all(|extent| copies.contains_key(extent)));
        fold(objects, Interval { trees, records, copies: &copies, last_heard }).unwrap()
    }

    /// Lines of `PATH BEFORE AFTER [shared|followed]`, `mv FROM TO`, `swap A B`, `call N` or
    /// `heard SECONDS`. A state is `-` for absent, `...` for none yet, `open`, or what follows a
    /// path in [`tree`]. Before that, `old` means checkpointed and `lost` not kept.
    fn parse(objects: &Draft, text: &str) -> Self {
        let mut journal = Self::default();
        for line in text.split(';') {
            match *line.split_whitespace().collect::<Vec<_>>() {
                ["call", number] => journal.call = number.parse().ok(),
                ["heard", secs] => {
                    journal.last_heard = Some(Mtime { secs: secs.parse().unwrap(), nanos: 0 });
                }
                [verb @ ("mv" | "swap"), from, to] => {
                    let (call, exchanged) = (journal.call, verb == "swap");
                    let [from, to] = [from, to].map(path);
                    journal.records.push(JournalRecord::Moved { call, from, to, exchanged });
                }
                [name, before, after, ref remarks @ ..] => {
                    let [before, after] =
                        [before, after].map(|word| journal.word(objects, name, word));
                    let stint = journal.stint(path(name), before.unwrap(), after);
                    journal.records.extend(remarks.iter().map(|remark| match *remark {
                        "shared" => JournalRecord::Shared { stint },
                        _ => JournalRecord::Followed { stint },
                    }));
                }
                _ => panic!("cannot read `{line}`"),
            }
        }
        journal
    }

    fn word(&mut self, objects: &Draft, name: &str, word: &str) -> Option<PathState> {
        let (content, rest) = match (word, word.strip_prefix("old"), word.strip_prefix("lost")) {
            ("...", ..) => return None,
            ("-", ..) => return Some(PathState::Absent),
            ("open", ..) => return Some(PathState::Checkpointed),
            (_, Some(rest), _) => (Some(Content::Checkpointed), rest),
            (_, _, Some(rest)) => (Some(Content::NotKept), rest),
            _ => (None, word),
        };
        let node = lookup(objects, &tree(objects, &format!("{name}{rest}")), &path(name)).unwrap();
        Some(self.state(node, content))
    }
}

/// `expected` has the tree without each piece and those after it, and the piece's marks.
#[track_caller]
fn check(base: &str, journal: &str, present: &str, expected: &[(&str, &str)]) -> Vec<Piece> {
    let objects = Draft::default();
    let trees = [base, present].map(|text| tree(&objects, text));
    let pieces = Journal::parse(&objects, journal).fold(&objects, trees);
    let found = pieces.iter().map(|piece| {
        let marks = piece.marks.iter().flat_map(|marks| Mark::read(&objects, marks).unwrap());
        let marks: Vec<_> = marks.map(|(path, mark)| format!("{path}:{mark:?}")).collect();
        (show(&objects, &piece.trees[0]), marks.join(" "))
    });
    let shown =
        |(text, marks): &(&str, &str)| (show(&objects, &tree(&objects, text)), marks.to_string());
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected.iter().map(shown)));
    pieces
}

#[test]
fn only_the_runs_writes_are_taken_back() {
    check(
        "changed=1 gone=1 saved=1 removed=1",
        "changed old=1 lost=2@1; gone old=1 -; d - /; d/new - lost=1@1",
        "changed=2@1 d/new=1@1 saved=2 made=1",
        &[("changed=1 gone=1 saved=2 made=1", "")],
    );
}

#[test]
fn a_file_that_the_user_had_just_saved_comes_back_as_they_saved_it() {
    check("a=1 b=1", "a =mine@1 lost=run@2; b =mine@1 -", "a=run@2", &[("a=mine b=mine", "")]);
}

#[test]
fn the_users_lines_stay_between_and_after_the_runs() {
    check(
        "f=1|2|3|4|5|6|7|",
        "f old=1|2|3|4|5|6|7| =A|2|3|4|5|6|7|@1; f =A|2|me|4|5|6|7|@2 =A|2|me|4|B|6|7|@3",
        "f=A|2|me|4|B|6|me|%755@4",
        &[("f=1|2|me|4|5|6|me|%755", "")],
    );
}

#[test]
fn what_cannot_be_told_apart_is_contested() {
    for (journal, present, without) in [
        ("f old=1| =run|@1", "f=mine|@2", "f=1|"),
        ("f old=1| lost=run|@1", "f=run|more|@2", "f=1|"),
        ("f old=1| lost=run|@1 followed", "f=you|@1", "f=1|"),
        ("f old=1| =run|@1 shared", "f=run|@1", "f=1|"),
        ("f old=1| =run|@1", "", "f=1|"),
        ("f old=1| -", "f=mine|@2", "f=1|"),
        ("f old=1| /", "f/mine=1", "f=1|"),
        ("f - lost=run@1", "f=mine@2", ""),
        ("heard 5; f open ...", "f=2|@6", "f=1|"),
    ] {
        check("f=1|", journal, present, &[(without, "f:Contested")]);
    }
    check("d/f=1", "d/f old=1 =2@1", "d=mine", &[("d/f=1", "d:Contested")]);
}

#[test]
fn nothing_is_contested_where_none_of_the_runs_work_is_left() {
    for (journal, present) in [
        ("f old=1 lost=run@1", "f=1@2"),
        ("f old=1 lost=1", "f=mine@2"),
        ("f old=1 lost=1@1", "f=1@1"),
        ("g - lost=run@1", "f=1"),
        ("g - lost=run@1", "f=1 g->mine"),
        ("g - -", "f=1 g=mine"),
        ("g - /", "f=1 g/mine=1"),
    ] {
        check("f=1", journal, present, &[]);
    }
}

#[test]
fn a_mode_is_merged_apart_from_content_that_was_not_kept() {
    check("f=1", "f old=1 lost=1%755", "f=mine%755@2", &[("f=mine", "")]);
    check("f=1", "f old=1 lost=run@1", "f=run%755@1", &[("f=1%755", "")]);
}

#[test]
fn a_write_that_keeps_size_and_time_is_still_the_runs() {
    check("f=1", "f old=1 lost=2", "f=2", &[("f=1", "")]);
}

#[test]
fn a_file_that_is_still_open_has_the_runs_content() {
    check("log=1", "log open ...; new - ...", "log=12@9 new=1", &[("log=1", "")]);
    check("log=1", "heard 9; log open ...", "log=12@9", &[("log=1", "")]);
}

#[test]
fn a_directory_moves_back_with_the_users_edits_in_it() {
    let journal = "a/f old=1 lost=2@1; mv a b; b/g old=1 -";
    check("a/f=1 a/g=1 a/h=1", journal, "b/f=2@1 b/h=mine", &[("a/f=1 a/g=1 a/h=mine", "")]);
    check("a/f=1", "mv a b", "a/mine=1 b/f=1", &[("a/f=1 a/mine=1", "")]);
    check("a/f=1", "mv a b", "a/f=mine b/f=1", &[("a/f=1", "a/f:Contested")]);
    check("a/f=1 b/", "b / -; mv a b", "b/f=1", &[("a/f=1 b/", "")]);
    check("a/f=1 b=2", "swap a b; a old=2 -", "b/f=1", &[("a/f=1 b=2", "")]);
    check("a/f=1", "mv a b", "c/f=1", &[]);
}

#[test]
fn a_file_is_found_after_the_user_has_renamed_its_directory() {
    let base = "a/x/f=1 a/y/f=2";
    check(base, "b/y/f old=2 -", "b/x/f=1 b/y/", &[("b/x/f=1 b/y/f=2", "")]);
    // Either could be meant.
    check(base, "z/f old=2 lost=3@1", "z/f=3@1", &[("z/f=3", "z/f:NotCovered")]);
}

#[test]
fn what_snapshots_leave_out_is_left_alone() {
    let journal = "target/a lost=1 -; target/b - lost=1; tmp - /; tmp/tag - lost=1; mv tmp cache";
    check("target!", journal, "target! cache!", &[("target! cache!", "target:LeftOut")]);
    let deletion = "target/a lost=1 -; target / -; f old=1 -";
    check("target! f=1", deletion, "", &[("target! f=1", "target:LeftOut")]);
    check("src/f=1 target!", "mv src target/src", "target!", &[("src/f=1 target!", "")]);
    check("target!", "mv target/out out", "out/f=1 target!", &[("target!", "")]);
}

#[test]
fn a_directory_comes_back_although_its_stint_began_before_those_of_its_files() {
    check("d/f=1", "d / =file@1; d/f old=1 -", "d=file@1", &[("d/f=1", "")]);
    check("x/f=1", "d - -; mv x d/x; mv d/x y", "y/f=1", &[("x/f=1", "")]);
}

#[test]
fn a_hard_link_that_comes_back_is_a_link_again() {
    let objects = Draft::default();
    for (journal, present) in [("b old=1 -", "a=1"), ("a old=1 -; b =1 -", "")] {
        let trees = ["a=1& b=1&", present].map(|text| tree(&objects, text));
        let pieces = Journal::parse(&objects, journal).fold(&objects, trees);
        assert_eq!(pieces[0].trees[0], trees[0]);
    }
}

#[test]
fn parallel_calls_get_a_piece_each_unless_they_take_turns_at_a_path() {
    let calls = |pieces: Vec<Piece>| Vec::from_iter(pieces.iter().map(|piece| piece.call));
    let apart = "call 0; a - =1; lock - -; call 1; b - =1; lock - -; call 0; c - =1; lock - -";
    let pieces = check("", apart, "a=1 b=1 c=1", &[("", ""), ("a=1 c=1", "")]);
    assert_eq!(calls(pieces), [Some(0), Some(1)]);
    let in_turn = "call 0; d - /; call none; d/f - lost=1; call 0; d/f =1 lost=2@1";
    let pieces = check("", in_turn, "d/f=2@1", &[("", ""), ("d/", ""), ("d/f=1", "")]);
    assert_eq!(calls(pieces), [Some(0), None, Some(0)]);
}

#[test]
fn endless_stints_at_one_path_make_a_bounded_number_of_pieces() {
    let objects = Draft::default();
    let stints: Vec<_> = (0..500).map(|n| format!("call {}; f ={n} ={}", n % 2, n + 1)).collect();
    let trees = ["f=0", "f=500"].map(|text| tree(&objects, text));
    let pieces = Journal::parse(&objects, &stints.join(";")).fold(&objects, trees);
    assert_eq!((pieces.len(), pieces[0].trees[0], pieces[64].call), (65, trees[0], None));
}

#[test]
fn moves_cannot_make_a_tree_deeper_than_a_scan_would() {
    let objects = Draft::default();
    let journal = vec!["mv a/a b; a / -; mv b a"; 2000].join(";");
    let trees = ["", "a/"].map(|text| tree(&objects, text));
    let pieces = Journal::parse(&objects, &journal).fold(&objects, trees);
    assert!(show(&objects, &pieces[0].trees[0]).len() <= sandkeep_tree::MAX_DEPTH);
}

const REPOSITORY: &str = ".git/HEAD=main .git/objects/1=1 .git/config=a|b|";
const COMMIT: &str =
    ".git/objects/2 - lost=2@1; .git/index old^1,1 ^2,1; .git/refs/heads/main old=1 =2@1";

fn repository(rest: &str) -> String {
    format!("{REPOSITORY} {rest}")
}

#[test]
fn a_commit_goes_back_although_somebody_refreshed_the_index() {
    let base = repository(".git/refs/heads/main=1 .git/index^1,1");
    let present = repository(".git/refs/heads/main=2@1 .git/index^2,2 .git/objects/2=2@1");
    check(&base, COMMIT, &present, &[(&base, "")]);
}

#[test]
fn a_checkout_that_somebody_moved_afterwards_stays_whole() {
    let base = repository(".git/refs/heads/main=1 .git/index^1,1");
    let journal = format!("{COMMIT}; f - =1");
    let committed = repository(".git/refs/heads/main=2@1 .git/index^2,1");
    for moved in [".git/refs/heads/main=3@2", ".git/index^3,2"] {
        let kept = format!("{committed} {moved}");
        let present = format!("{kept} .git/objects/2=2@1 f=1");
        check(&base, &journal, &present, &[(&kept, ".git/HEAD:KeptRepository")]);
    }
    let branch = ".git/refs/heads/other=2@2";
    let present = format!("{committed} {branch} .git/objects/2=2@1 f=1");
    check(&base, &journal, &present, &[(&format!("{base} {branch}"), "")]);
    let init =
        "r - /; r/HEAD - =main; r/config - =1; r/objects - /; r/refs - /; r/refs/heads/main - =1@1";
    let kept = "r/HEAD=main r/config=1 r/objects/ r/refs/heads/main=2@2";
    check("", init, kept, &[(kept, "r/HEAD:KeptRepository")]);
}

#[test]
fn what_the_user_did_to_a_repository_before_or_beside_the_run_stays() {
    let base = repository(".git/refs/heads/main=1 .git/index^1,1");
    let present =
        repository(".git/refs/heads/main=2@1 .git/index^2,1 .git/objects/2=2@1 .git/refs/b=1");
    check(&base, COMMIT, &present, &[(&format!("{base} .git/refs/b=1"), "")]);

    let mine = repository(".git/refs/heads/main=3@2 .git/index^3,2 .git/config=a|b|remote|");
    let status = ".git/index.lock - -; .git/index old^1,1 ^1,2; f - =1";
    check(&base, status, &format!("{mine} f=1"), &[(&mine, "")]);
}

#[test]
fn a_hundred_thousand_paths_are_one_piece() {
    let (objects, mut journal) = (Draft::default(), Journal::default());
    let (content, size) = write_file(&objects, &b"x"[..], 1).unwrap();
    let file = Node::File(File {
        mode: 0o644,
        size,
        mtime: Mtime::default(),
        content,
        link: None,
        attributes: None,
    });
    let [mut base, mut present] = [(); 2].map(|()| Editor::empty(&objects));
    for number in 0..100_000 {
        let path = path(&format!("{number}"));
        let state = journal.state(Some(file.clone()), Some(Content::Checkpointed));
        let (tree, before, after) = match number % 2 {
            0 => (&mut base, state, PathState::Absent),
            _ => (&mut present, PathState::Absent, state),
        };
        tree.set(&path, Some(file.clone())).unwrap();
        journal.stint(path, before, Some(after));
    }
    let trees = [base.tree().unwrap(), present.tree().unwrap()];
    assert_eq!(journal.fold(&objects, trees), [Piece { call: None, trees, marks: None }]);
}
