//! Random edits, by runs and by the user. A checkpoint must miss none, whatever the watcher saw.

use fastrand::Rng;
use sandkeep_tests::{World, cases};

cases![every_checkpoint_of_random_edits_restores_and_every_run_undoes];

/// Few names, so that edits meet: most of the hard cases are one name in two roles.
fn edits(random: &mut Rng) -> String {
    let path = |random: &mut Rng| {
        let names = (0..random.usize(1..=3)).map(|_| ["a", "b", "c"][random.usize(..3)]);
        names.collect::<Vec<_>>().join("/")
    };
    let mut script = "exec 2>/dev/null; set +e\n".to_owned();
    for _ in 0..random.usize(1..12) {
        let (one, other, number) = (path(random), path(random), random.u32(100..1000));
        script += &match random.u8(..14) {
            0..3 => format!("mkdir -p {one}"),
            3..6 => format!("test -p {one} || echo {number} > {one}"),
            6 => format!("rm -rf {one}"),
            7 | 8 => format!("mv -fT {one} {other}"),
            9 => format!("mv {one} swap && {{ mv {other} {one}; mv -T swap {other}; }}"),
            10 => format!("test -f {one} && ln -fT {one} {other}"),
            11 => format!("ln -sT {one} {other}"),
            12 => format!("chmod {} {one}", [700, 750, 755, 1777][random.usize(..4)]),
            _ => format!("mkfifo {one}"),
        };
        script.push('\n');
    }
    script + "true"
}

fn every_checkpoint_of_random_edits_restores_and_every_run_undoes(w: &mut World) {
    // Set it to look further than the suite has time for.
    let seed = std::env::var("SANDKEEP_TEST_SEED").map_or(w.setup as u64, |n| n.parse().unwrap());
    let (mut random, mut states) = (Rng::with_seed(seed), Vec::new());
    for _ in 0..30 {
        w.host(&edits(&mut random));
        let before = w.tree(".");
        let report = w.try_run("--json", &edits(&mut random)).exits(0).json();
        let after = w.tree(".");
        if before != after {
            w.host("sandkeep undo");
            w.assert_tree(".", &before);
            w.host("sandkeep redo");
            w.assert_tree(".", &after);
        }
        states.extend([(report["from"].clone(), before), (report["version"].clone(), after)]);
    }
    random.shuffle(&mut states);
    for (version, tree) in states {
        w.host(&format!("sandkeep snapshot restore v{version}"));
        w.assert_tree(".", &tree);
    }
}
