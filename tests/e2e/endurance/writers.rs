//! The user and two runs at random work at the same time, against copies in which fewer of them work.

use sandkeep_tests::{World, cases, effort, quote, report, seeded, text};

use super::model::edits;
use super::scenarios::Context;

cases![no_write_of_the_users_is_reverted_and_none_of_a_runs_survives_its_undo: EMBEDDED_ONLY];

/// Each has names of its own in the one directory, and one line of the file `both`.
const WRITERS: [&str; 3] = ["user-", "one-", "two-"];

fn no_write_of_the_users_is_reverted_and_none_of_a_runs_survives_its_undo(w: &mut World) {
    if !w.has("flock") {
        return;
    }
    let (mut random, rounds, mut undos, mut refusals) = (seeded(w), effort(12, 1000), 0, 0);
    w.host("seq 9 > both; sandkeep run -- true");
    for round in 0..rounds {
        let _context = Context(format!("round {round}"));
        let parts = [0, 1, 2].map(|writer| {
            let line = format!("{}s/.*/{}{round}/", 1 + 4 * writer, WRITERS[writer]);
            let shared = match random.u8(..3) {
                0 => "true".to_owned(),
                1 => format!("sed -i {line} both"),
                _ => format!("text=$(sed {line} both); echo \"$text\" > both"),
            };
            let [first, last] = [(); 2].map(|()| edits(&mut random, WRITERS[writer]));
            [format!("({first})"), format!("flock . sh -c {}", quote(&shared)), format!("({last})")]
        });
        let scripts = parts.each_ref().map(|parts| parts.join("; "));
        w.host("rm -rf ../start; cp -a . ../start");
        let mut user = w.spawn(&format!("read -r _; {}", scripts[0]));
        let mut runs = [1, 2].map(|writer| w.start_run("--json", "true", &scripts[writer]));
        runs.iter_mut().chain([&mut user]).for_each(|writer| writer.send("go"));
        user.finish().exits(0);
        let reports = runs.map(|run| run.finish().exits(0).json());

        let mut standing = scripts.clone();
        let mut order = [1, 2];
        random.shuffle(&mut order);
        // A run that stays gives the next round's something to destroy.
        for writer in order.into_iter().filter(|_| random.u8(..4) > 0) {
            let report = &reports[writer - 1];
            let (undo, before) = (format!("undo --run {}", text(&report["run"])), w.tree("."));
            let undone = w.sandkeep(&undo);
            standing[writer].clear();
            // Somebody else wrote it in the instant after the run did, so the two cannot be parted.
            if undone.stderr.contains("a later change conflicts in both\n") {
                w.assert_tree(".", &before);
                w.host(&format!("cp both ..; sandkeep {undo} --force; cp ../both ."));
                standing[writer] = parts[writer][1].clone();
                refusals += 1;
            } else {
                undone.exits(i32::from(report["files_changed"] == 0));
            }
            w.host(&format!(
                "rm -rf ../less; cp -a ../start ../less; cd ../less; {}",
                standing.join("\n")
            ));
            w.assert_tree(".", &w.tree("../less"));
            undos += 1;
        }
    }
    assert!(undos > 4 * refusals);
    report(format!(
        "{rounds} rounds; {undos} undos as predicted, of which {refusals} first stopped at the shared file"
    ));
}
