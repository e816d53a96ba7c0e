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
    let (mut random, rounds, mut undos) = (seeded(w), effort(12, 1000), 0);
    w.host("seq 9 > both; sandkeep run -- true");
    for round in 0..rounds {
        let _context = Context(format!("round {round}"));
        let scripts = [0, 1, 2].map(|writer| {
            let line = format!("{}s/.*/{}{round}/", 1 + 4 * writer, WRITERS[writer]);
            let shared = match random.u8(..3) {
                0 => "true".to_owned(),
                1 => format!("sed -i {line} both"),
                _ => format!("text=$(sed {line} both); echo \"$text\" > both"),
            };
            let [first, last] = [(); 2].map(|()| edits(&mut random, WRITERS[writer]));
            format!("({first}); flock . sh -c {}; ({last})", quote(&shared))
        });
        w.host("rm -rf ../start; cp -a . ../start");
        let mut user = w.spawn(&format!("read -r _; {}", scripts[0]));
        let mut runs = [1, 2].map(|writer| w.start_run("--json", "true", &scripts[writer]));
        runs.iter_mut().chain([&mut user]).for_each(|writer| writer.send("go"));
        user.finish().exits(0);
        let reports = runs.map(|run| run.finish().exits(0).json());

        let mut standing = vec![0, 1, 2];
        let mut order = [1, 2];
        random.shuffle(&mut order);
        // A run that stays gives the next round's something to destroy.
        for writer in order.into_iter().filter(|_| random.u8(..4) > 0) {
            let report = &reports[writer - 1];
            let undone = w.sandkeep(&format!("undo --run {}", text(&report["run"])));
            undone.exits(i32::from(report["files_changed"] == 0));
            standing.retain(|one| *one != writer);
            let others: Vec<_> = standing.iter().map(|one| scripts[*one].as_str()).collect();
            w.host(&format!(
                "rm -rf ../less; cp -a ../start ../less; cd ../less; {}",
                others.join("\n")
            ));
            w.assert_tree(".", &w.tree("../less"));
            undos += 1;
        }
    }
    assert!(undos > 0);
    report(format!("{rounds} rounds; {undos} undos as predicted"));
}
