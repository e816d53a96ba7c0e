//! Random work by two calls and the user, against a second workspace in which only the user works.

use sandkeep_tree::{File, lookup, set, write_dir, write_file};

use super::tests::Journal;
use super::*;
use crate::testing::{show, tree};

/// The user has `mine*` in each directory, and the first line of `both`. The run has all else.
struct Model<'a> {
    objects: &'a Draft<'a>,
    random: fastrand::Rng,
    journal: Journal,
    real: Dir,
    /// The workspace without the run.
    expected: Dir,
    /// Each of the first directories: where it is, and where it was.
    places: Vec<[RelPath; 2]>,
    clock: i64,
}

impl Model<'_> {
    fn at(&self, tree: &Dir, path: &RelPath) -> Option<Node> {
        lookup(self.objects, tree, path).unwrap()
    }

    fn file(&self, text: &str) -> Option<Node> {
        let (content, size) = write_file(self.objects, text.as_bytes(), 0).unwrap();
        let mtime = Mtime { secs: self.clock, nanos: 0 };
        Some(Node::File(File { mode: 0o644, size, mtime, content, link: None, attributes: None }))
    }

    fn with_new_line(&self, tree: &Dir, path: &RelPath, line: usize) -> Option<Node> {
        let file = *self.at(tree, path)?.as_file()?;
        let text = String::from_utf8(sandkeep_tree::read_file(self.objects, &file).unwrap());
        let mut lines: Vec<_> = text.unwrap().lines().map(|line| format!("{line}\n")).collect();
        lines[line] = format!("{}\n", self.clock);
        self.file(&lines.concat())
    }

    fn run_writes(&mut self, path: RelPath, node: Option<Node>) {
        let old = self.at(&self.real, &path);
        let is_old = old.as_ref().and_then(Node::as_file).is_some_and(|file| file.mtime.secs == 0);
        let before = self.journal.state(old, is_old.then_some(Content::Checkpointed));
        let unkept = (path.name() != b"both").then_some(Content::NotKept);
        let after = self.journal.state(node.clone(), unkept);
        self.real = set(self.objects, &self.real, &path, node).unwrap();
        self.journal.stint(path, before, Some(after));
    }

    fn step(&mut self) {
        self.clock += 1;
        self.journal.call = [None, Some(0), Some(1)][self.random.usize(..3)];
        let which = self.random.usize(..self.places.len());
        let [now, first] = self.places[which].clone();
        let (number, content) = (self.random.u8(..3), self.file(&self.clock.to_string()));
        let content = content.filter(|_| self.random.u8(..3) > 0);
        let (name, both) = (now.join(format!("run{number}")), now.join("both"));
        match (self.random.u8(..8), self.at(&self.real, &name)) {
            (0, _) => {
                let name = format!("mine{number}");
                for (tree, place) in [(&mut self.real, now), (&mut self.expected, first)] {
                    *tree = set(self.objects, tree, &place.join(&name), content.clone()).unwrap();
                }
            }
            (1, _) => {
                let edit = |tree: &Dir, path: RelPath| {
                    set(self.objects, tree, &path, self.with_new_line(tree, &path, 0)).unwrap()
                };
                (self.real, self.expected) =
                    (edit(&self.real, both), edit(&self.expected, first.join("both")));
            }
            (2, _) => self.run_writes(both.clone(), self.with_new_line(&self.real, &both, 2)),
            (3, _) => {
                let to = RelPath::root().join(format!("moved{}", self.clock));
                let emptied = set(self.objects, &self.real, &now, None).unwrap();
                self.real = set(self.objects, &emptied, &to, self.at(&self.real, &now)).unwrap();
                self.places[which][0] = to.clone();
                let call = self.journal.call;
                self.journal.records.push(JournalRecord::Moved {
                    call,
                    from: now,
                    to,
                    exchanged: false,
                });
            }
            (4, Some(Node::Dir(_))) => {
                self.run_writes(name.join("inner"), None);
                self.run_writes(name, None);
            }
            (_, Some(Node::Dir(_))) => self.run_writes(name.join("inner"), content),
            (5, _) => {
                let empty = write_dir(self.objects, 0o700, &[]).unwrap();
                self.run_writes(name, Some(Node::Dir(empty)));
            }
            _ => self.run_writes(name, content),
        }
    }
}

#[test]
fn the_pieces_lead_from_a_workspace_with_only_the_users_work_to_the_real_one() {
    for seed in 0..300 {
        let objects = &Draft::default();
        let directory = |d| format!("{d}/both=1|2|3| {d}/mine0=1 {d}/run0=1 {d}/run1/inner=1");
        let base = tree(objects, &["a", "b"].map(directory).join(" "));
        let mut model = Model {
            objects,
            random: fastrand::Rng::with_seed(seed),
            journal: Journal::default(),
            real: base,
            expected: base,
            places: ["a", "b"].map(|name| [name; 2].map(|it| RelPath::root().join(it))).into(),
            clock: 0,
        };
        (0..60).for_each(|_| model.step());
        let pieces = model.journal.fold(objects, [base, model.real]);
        let mut reached = show(objects, &model.expected);
        for Piece { trees: [without, with], marks, .. } in pieces {
            assert_eq!((show(objects, &without), marks), (reached, None), "seed {seed}");
            reached = show(objects, &with);
        }
        assert_eq!(reached, show(objects, &model.real), "seed {seed}");
    }
}
