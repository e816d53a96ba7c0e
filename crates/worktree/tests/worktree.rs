#![allow(clippy::unwrap_used)]

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sandkeep_store::Store;
use sandkeep_tree::{Dir, Node, PathSet, Reach, Skip, changes, chunks, lookup, reach, read_file};
use sandkeep_types::{ErrorKind, HostPath, RelPath, RestoreId};
use sandkeep_worktree::{
    Captured, Depth, How, ScanRules, Times, Totals, Tracker, WriteFailure, write_back,
};

const TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

struct Fixture {
    temp: tempfile::TempDir,
    workspace: HostPath,
    store: Store,
    tracker: Tracker,
}

impl Fixture {
    fn new() -> Self {
        let temp = tempfile::tempdir().unwrap();
        let workspace = HostPath::new(temp.path().join("w")).unwrap();
        fs::create_dir(&workspace).unwrap();
        let store = Store::open(&temp.path().join("store")).unwrap();
        let tracker = Tracker::open(workspace.clone(), temp.path().join("c"), &store, &|_| true);
        Self { temp, workspace, store, tracker }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.workspace.join(name)
    }

    fn write(&self, name: &str, content: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn restart(&mut self) {
        let cache = self.temp.path().join("c");
        self.tracker = Tracker::open(self.workspace.clone(), cache, &self.store, &|_| true);
    }

    fn capture(&mut self) -> Captured {
        self.tracker.capture(&self.store, rules(), Depth::Watched, &|_| ()).unwrap()
    }

    /// Captures until no file is within a clock tick of its last change.
    fn settle(&mut self) -> Dir {
        loop {
            let captured =
                self.tracker.capture(&self.store, rules(), Depth::Full, &|_| ()).unwrap();
            if captured.files_read == 0 {
                return captured.root;
            }
        }
    }

    fn capture_from_nothing(&self) -> Dir {
        let none = self.temp.path().join("none");
        let mut fresh = Tracker::open(self.workspace.clone(), none, &self.store, &|_| false);
        fresh.capture(&self.store, rules(), Depth::Full, &|_| ()).unwrap().root
    }

    fn node(&mut self, name: &str) -> Option<Node> {
        let root = self.capture().root;
        lookup(&self.store, &root, &RelPath::new(name).unwrap()).unwrap()
    }

    fn content(&mut self, name: &str) -> String {
        let node = self.node(name).unwrap();
        String::from_utf8(read_file(&self.store, node.as_file().unwrap()).unwrap()).unwrap()
    }

    fn write_back(&self, from: &Dir, to: &Dir) -> Result<(), WriteFailure> {
        let id = RestoreId::random().unwrap();
        write_back(
            &self.store,
            &self.workspace,
            [from, to],
            How { times: Times::Now, like: None },
            id,
            &|_| (),
        )
        .map(drop)
    }

    /// One random change. Many fail, as they would for a user, and that is fine.
    fn scramble(&self, rng: &mut fastrand::Rng) {
        let mut pick = || {
            let names: Vec<_> =
                (0..rng.usize(1..4)).map(|_| rng.char('a'..='c').to_string()).collect();
            self.path(&names.join("/"))
        };
        let (path, other) = (pick(), pick());
        let _ = match rng.u8(..9) {
            0 | 1 => fs::write(&path, [rng.u8(..)]),
            2 | 3 => fs::create_dir_all(&path),
            4 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
            5 => fs::rename(&path, &other),
            6 => symlink("missing/target", &path),
            7 => fs::hard_link(&path, &other),
            _ => fs::set_permissions(&path, Permissions::from_mode(0o700 | rng.u32(..0o100))),
        };
    }
}

fn rules() -> ScanRules<'static> {
    ScanRules { max_entries: 100_000, ..ScanRules::NONE }
}

#[test]
fn the_watched_tree_equals_a_full_scan_and_any_tree_can_be_written_back() {
    for seed in 0..6 {
        let (mut f, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let mut trees = vec![f.capture().root];
        for round in 0..40 {
            (0..rng.usize(1..6)).for_each(|_| f.scramble(&mut rng));
            let present = f.capture().root;
            assert_eq!(present, f.capture_from_nothing(), "seed {seed}, round {round}");
            trees.push(present);
            if round % 4 == 3 {
                let target = trees[rng.usize(..trees.len())];
                f.write_back(&present, &target).unwrap();
                let after = f.capture().root;
                assert_eq!(changes(&f.store, [&target, &after], &PathSet::ALL).unwrap(), []);
            }
        }
    }
}

#[test]
fn a_hundred_rewrites_of_one_size_are_each_seen_even_across_restarts() {
    let mut f = Fixture::new();
    for n in 100..200 {
        f.write("f", &n.to_string());
        if n % 2 == 0 {
            f.tracker.save();
            f.restart();
        }
        assert_eq!(f.content("f"), n.to_string());
    }
}

#[test]
fn one_edit_reads_one_file_and_a_restart_reads_none() {
    let mut f = Fixture::new();
    (0..300).for_each(|n| f.write(&format!("d{}/f{n}", n % 10), "x"));
    (0..8000).for_each(|n| f.write(&format!("d3/wide/f{n}"), ""));
    f.settle();
    let stored = f.store.size().unwrap();
    f.write("d3/wide/f3", "y");
    let captured = f.capture();
    assert_eq!((captured.files_read, captured.examined), (1, 3));
    assert!(f.store.size().unwrap() - stored < stored / 4, "more than a page was stored");
    assert_eq!(f.capture().examined, 0);
    let root = f.settle();
    f.tracker.save();
    f.restart();
    let captured = f.capture();
    assert_eq!((captured.files_read, captured.root), (0, root));
}

#[test]
fn a_few_changes_in_a_large_directory_give_the_tree_of_a_full_scan() {
    let (mut f, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(3));
    (0..1040).for_each(|n| f.write(&format!("wide/f{n}"), ""));
    f.settle();
    for round in 0..60 {
        for _ in 0..rng.usize(1..4) {
            let [one, other] = [(); 2].map(|()| match rng.u8(..8) {
                0 => f.path("wide/HEAD"),
                _ => f.path(&format!("wide/f{}", rng.usize(..1100))),
            });
            // A name that is absent or taken makes one fail, and then nothing has changed.
            let _ = match rng.u8(..8) {
                0 => fs::hard_link(one, other),
                1 => fs::rename(one, other),
                2..5 => fs::write(one, round.to_string()),
                _ => fs::remove_file(one),
            };
        }
        assert_eq!(f.capture().root, f.capture_from_nothing(), "round {round}");
    }
}

#[test]
fn a_large_directory_whose_pages_are_lost_is_stored_again_at_its_next_change() {
    let mut f = Fixture::new();
    (0..3000).for_each(|n| f.write(&format!("wide/f{n}"), "old"));
    f.settle();
    fs::write(f.temp.path().join("store/00000001.pack"), "").unwrap();
    f.store.drop_cache();
    f.write("wide/f0", "new");
    let root = f.capture().root;
    let mut needed = Reach::default();
    reach(&f.store, &RelPath::root(), &root, &mut needed).unwrap();
    assert_eq!(needed.unreadable, []);
    assert_eq!(f.store.verify(needed.objects, &|_| ()).unwrap(), []);
    assert_eq!([f.content("wide/f0"), f.content("wide/f999")], ["new", "old"]);
}

#[test]
fn a_capture_that_finds_the_store_damaged_stores_everything_again() {
    let mut f = Fixture::new();
    f.write("d/kept", "x");
    f.settle();
    fs::write(f.temp.path().join("store/00000001.pack"), "").unwrap();
    f.store.verify([], &|_| ()).unwrap();
    f.write("d/new", "y");
    assert_eq!([f.content("d/kept"), f.content("d/new")], ["x", "y"]);
}

#[test]
fn the_deepest_tree_resumes_from_its_saved_scan() {
    let mut f = Fixture::new();
    f.write(&format!("{}file", "d/".repeat(sandkeep_tree::MAX_DEPTH)), "x");
    // As much as a service's threads have.
    let resume = std::thread::Builder::new().stack_size(16 << 20).spawn(move || {
        f.settle();
        f.tracker.save();
        f.restart();
        f.capture().files_read
    });
    assert_eq!(resume.unwrap().join().unwrap(), 0);
}

#[test]
fn writes_through_a_mapping_are_seen_while_it_lasts() {
    let mut f = Fixture::new();
    f.write("db", "0");
    f.settle();
    let script = "import mmap, sys\nf = open(sys.argv[1], 'r+b')\nm = mmap.mmap(f.fileno(), 0)\n\
                  f.close()\nprint(flush=True)\n\
                  for line in sys.stdin:\n    m[:1] = line[:1].encode()\n    print(flush=True)";
    let Ok(mut child) = Command::new("python3")
        .args(["-c", script])
        .arg(f.path("db"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
    else {
        return sandkeep_testkit::missing("python3");
    };
    let mut done = BufReader::new(child.stdout.take().unwrap()).lines();
    done.next();
    assert_eq!(f.content("db"), "0");
    for digit in ["1", "2", "3"] {
        writeln!(child.stdin.as_ref().unwrap(), "{digit}").unwrap();
        done.next();
        assert_eq!(f.content("db"), digit);
    }
    drop(child.stdin.take());
    child.wait().unwrap();
}

#[test]
fn a_write_through_a_link_outside_is_seen() {
    let mut f = Fixture::new();
    f.write("d/f", "old");
    let outside = f.temp.path().join("outside");
    fs::hard_link(f.path("d/f"), &outside).unwrap();
    f.settle();
    fs::write(&outside, "new").unwrap();
    assert_eq!(f.content("d/f"), "new");
}

#[test]
fn a_tag_excludes_a_new_directory_but_not_a_covered_one() {
    let mut f = Fixture::new();
    f.write("src/a", "a");
    f.capture();
    f.write("src/CACHEDIR.TAG", TAG);
    f.write("target/CACHEDIR.TAG", TAG);
    assert_eq!(f.node("target"), Some(Node::Skipped(Skip::Cache)));
    assert_eq!(f.content("src/a"), "a");

    let previous = Some(f.capture().root);
    f.restart();
    f.tracker.capture(&f.store, ScanRules { previous, ..rules() }, Depth::Full, &|_| ()).unwrap();
    assert_eq!(f.content("src/a"), "a");

    fs::remove_file(f.path("target/CACHEDIR.TAG")).unwrap();
    assert!(matches!(f.node("target"), Some(Node::Dir(_))));
}

#[test]
fn a_file_that_changed_since_the_capture_stops_the_write_back_and_all_is_put_back() {
    let mut f = Fixture::new();
    f.write("a", "old a");
    let target = f.capture().root;
    f.write("a", "new a");
    f.write("z/deep/f", "captured");
    let present = f.capture().root;
    f.write("z/deep/f", "unsaved!");
    let before = f.capture_from_nothing();

    let failure = f.write_back(&present, &target).unwrap_err();
    assert!(failure.rolled_back && failure.error.kind == ErrorKind::Conflict);
    assert!(failure.error.message.contains("z/deep/f"));
    assert_eq!(f.capture_from_nothing(), before);
}

#[test]
fn a_directory_swapped_for_a_link_does_not_lead_the_write_back_outside() {
    let mut f = Fixture::new();
    f.write("d/f", "old");
    let target = f.capture().root;
    f.write("d/f", "new");
    let present = f.capture().root;
    let outside = f.temp.path().join("outside");
    fs::rename(f.path("d"), &outside).unwrap();
    symlink(&outside, f.path("d")).unwrap();

    assert!(f.write_back(&present, &target).unwrap_err().rolled_back);
    assert_eq!(fs::read_to_string(outside.join("f")).unwrap(), "new");
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
}

#[test]
fn hard_links_are_joined_and_split_as_the_tree_has_them() {
    let mut f = Fixture::new();
    ["a", "c", "d"].into_iter().for_each(|name| f.write(name, "same"));
    fs::hard_link(f.path("a"), f.path("b")).unwrap();
    let target = f.capture().root;
    for name in ["b", "d"] {
        fs::remove_file(f.path(name)).unwrap();
    }
    fs::hard_link(f.path("c"), f.path("d")).unwrap();
    let present = f.capture().root;

    f.write_back(&present, &target).unwrap();
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| fs::metadata(f.path(name)).unwrap().ino());
    assert!(a == b && c != d);
}

#[test]
fn too_many_entries_are_refused() {
    let mut f = Fixture::new();
    (0..5).for_each(|n| f.write(&format!("f{n}"), ""));
    let rules = ScanRules { max_entries: 4, ..rules() };
    let error = f.tracker.capture(&f.store, rules, Depth::Full, &|_| ()).unwrap_err();
    assert!(error.message.contains("limit of 4 entries"));
}

#[test]
fn a_large_file_is_cut_after_any_edit_as_if_it_were_new() {
    let (mut f, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(3));
    let mut bytes = vec![0; 14 << 20];
    rng.fill(&mut bytes[..6 << 20]);
    rng.fill(&mut bytes[9 << 20..]);
    for round in 0..8 {
        fs::write(f.path("large"), &bytes).unwrap();
        assert_eq!(f.capture().root, f.capture_from_nothing(), "round {round}");
        let file = *f.node("large").unwrap().as_file().unwrap();
        let lengths = chunks(&f.store, &file).unwrap();
        let lengths = lengths.in_order().map(|chunk| f.store.size_of(&chunk).unwrap() as usize);
        let cut: usize = lengths.take(rng.usize(14..24)).sum();
        match round % 4 {
            // The byte after a cut is part of the reason for it.
            0 => bytes[cut] ^= 1,
            1 => bytes.insert(rng.usize(..bytes.len()), 1),
            2 => bytes.truncate(bytes.len() - rng.usize(..1 << 20)),
            _ => bytes.extend_from_within(..rng.usize(..1 << 20)),
        }
    }
}

#[test]
fn what_was_written_back_is_not_read_again_unless_it_has_changed() {
    let mut f = Fixture::new();
    (0..300).for_each(|n| f.write(&format!("dir/{n}"), "old"));
    let whole = f.capture().root;
    fs::remove_dir_all(f.path("dir")).unwrap();
    let (empty, id) = (f.capture().root, RestoreId::random().unwrap());
    let how = How { times: Times::Recorded, like: None };
    let written = write_back(&f.store, &f.workspace, [&empty, &whole], how, id, &|_| ()).unwrap();
    let time = f.path("dir/7").metadata().unwrap().modified().unwrap();
    f.write("dir/7", "new");
    fs::File::open(f.path("dir/7")).unwrap().set_modified(time).unwrap();

    f.tracker.expect(written.into());
    let read = AtomicU64::new(0);
    let count = |totals: Totals| _ = read.fetch_max(totals.bytes, Relaxed);
    let root = f.tracker.capture(&f.store, rules(), Depth::Watched, &count).unwrap().root;
    assert_eq!((root, f.content("dir/7")), (f.capture_from_nothing(), "new".into()));
    // There no time tells of a write through a mapping.
    let is_tmpfs = rustix::fs::statfs(f.temp.path()).unwrap().f_type == 0x0102_1994;
    assert_eq!(read.into_inner(), if is_tmpfs { 900 } else { 3 });
}

#[test]
fn what_was_written_back_is_read_again_after_the_store_has_lost_a_chunk() {
    let (mut f, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(0));
    let mut large: String = (0..2 << 20).map(|_| rng.alphanumeric()).collect();
    f.write("dir/large", &large);
    f.capture();
    // A chunk is there, well before the list of chunks that the second capture adds.
    let first = f.temp.path().join("store/00000001.pack");
    let middle = first.metadata().unwrap().len() / 2;
    large.push('x');
    f.write("dir/large", &large);
    (0..300).for_each(|n| f.write(&format!("dir/{n}"), "old"));
    let (file, whole) = (*f.node("dir/large").unwrap().as_file().unwrap(), f.capture().root);
    let parts = chunks(&f.store, &file).unwrap();
    fs::remove_dir_all(f.path("dir")).unwrap();
    let (empty, id) = (f.capture().root, RestoreId::random().unwrap());
    let how = How { times: Times::Recorded, like: None };
    let written = write_back(&f.store, &f.workspace, [&empty, &whole], how, id, &|_| ()).unwrap();

    fs::File::options().write(true).open(first).unwrap().write_all_at(&[0; 64], middle).unwrap();
    assert!(!f.store.verify(parts.in_order(), &|_| ()).unwrap().is_empty());
    f.tracker.expect(written.into());
    assert!(f.content("dir/large") == large);
}
