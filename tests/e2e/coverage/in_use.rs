//! Files that a process is writing, and databases.

use sandkeep_tests::{Process, World, cases};

cases![
    a_log_that_a_server_has_open_stops_an_undo_and_a_restore: AS_ROOT_TOO,
    so_does_a_mapping_and_a_service_in_the_sandbox: EMBEDDED_ONLY,
    a_database_that_is_open_stays_and_a_closed_one_goes_back_whole: EMBEDDED_ONLY,
    a_database_of_which_somebody_else_wrote_another_file_is_a_conflict: EMBEDDED_ONLY,
    a_text_file_is_no_database_whatever_lies_beside_it: EMBEDDED_ONLY,
    a_databases_directory_is_in_use_while_its_lock_is: EMBEDDED_ONLY,
];

fn a_log_that_a_server_has_open_stops_an_undo_and_a_restore(w: &mut World) {
    w.host("echo old > dev.log; sandkeep snapshot create");
    let mut server = w.spawn("echo ready; exec cat >> dev.log");
    server.wait_for("ready");
    w.run("echo run >> dev.log; touch other");
    let before = w.tree(".");
    for command in ["undo", "undo --force", "undo --dry-run", "snapshot restore"] {
        w.sandkeep(command).refuses(1, &format!("cat (process {}) has dev.log open", server.id()));
    }
    w.assert_tree(".", &before);
    w.host("sandkeep undo -- other");
    server.finish().exits(0);
    assert_eq!(w.host("sandkeep undo --force >&2; cat *"), "old");
}

fn so_does_a_mapping_and_a_service_in_the_sandbox(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.write("file", "old");
    w.run("printf new > file");
    let map = "import ctypes, os, sys; fd = os.open('file', os.O_RDWR); ctypes.CDLL(None).mmap(0, 3, 3, 1, fd, 0); os.close(fd); print('ready', flush=True); sys.stdin.read()";
    w.write("../map.py", map);
    for start in
        ["python3 ../map.py", "sandkeep run --service --read ../map.py -- python3 ../map.py"]
    {
        let mut server = w.spawn(&format!("exec {start}"));
        server.wait_for("ready");
        w.sandkeep("undo").refuses(1, "python3 (process");
        server.finish().exits(0);
    }
    assert_eq!(w.host("sandkeep undo >&2; cat file"), "old");
}

/// It leaves its last writes in the write-ahead log, as a server that is killed does.
const SQLITE: &str = "import os, sqlite3, sys
base = sqlite3.connect('app.db', isolation_level=None)
base.execute('pragma journal_mode=wal'); base.execute('create table if not exists rows (who)')
for line in sys.stdin:
    if line.strip() == 'checkpoint': base.execute('pragma wal_checkpoint(truncate)')
    else: base.execute('insert into rows values (?)', [line.strip()])
    print('done', line, flush=True)
print(*(who for who, in base.execute('select who from rows')), flush=True)
os._exit(0)";

fn server(w: &World, row: &str) -> Process {
    let mut server = w.spawn("exec python3 rows.py");
    server.send(row);
    server.wait_for(&format!("done {row}"));
    server
}

fn rows(w: &World) -> String {
    w.host("rm -rf ../copy; cp -a . ../copy; cd ../copy; python3 rows.py </dev/null")
}

fn a_database_that_is_open_stays_and_a_closed_one_goes_back_whole(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.write("rows.py", SQLITE);
    let live = server(w, "first");
    w.run("printf 'run\\ncheckpoint\\n' | python3 rows.py");
    w.sandkeep("undo").refuses(1, "python3 (process");
    live.finish().exits(0);
    assert_eq!(rows(w), "first run");
    w.sandkeep("undo").refuses(1, "conflicts in app.db");
    w.host("sandkeep undo --force -- app.db");
    assert_eq!(rows(w), "first");
    w.run("printf 'run\\ncheckpoint\\n' | python3 rows.py");
    w.host("sandkeep undo -- app.db");
    assert_eq!(rows(w), "first");
}

fn a_database_of_which_somebody_else_wrote_another_file_is_a_conflict(w: &mut World) {
    w.host("mkdir pg; printf 'old\\0' | tee app.db app.db-wal pg/PG_VERSION pg/table pg/log");
    let before = w.tree(".");
    let refuses = |name: &str| {
        let written = w.tree(".");
        w.sandkeep("undo").refuses(1, name);
        w.assert_tree(".", &written);
        w.host("sandkeep undo --force");
        w.assert_tree(".", &before);
    };
    for (runs, mine, name) in [("app.db", "app.db-wal", "app.db"), ("pg/table", "pg/log", "in pg")]
    {
        w.run(&format!("echo run > {runs}"));
        w.write(mine, "mine");
        refuses(name);
    }
    let run = w.start_run("", "echo run > app.db", "");
    w.write("app.db-wal", "mine");
    run.finish().exits(0);
    refuses("app.db");
}

fn a_text_file_is_no_database_whatever_lies_beside_it(w: &mut World) {
    w.host("echo old | tee work work-journal");
    let run = w.start_run("", "echo run > work", "");
    w.host("echo during >> work-journal");
    run.finish().exits(0);
    assert_eq!(
        w.host("echo after >> work-journal; sandkeep undo >&2; cat work*"),
        "old\nold\nduring\nafter"
    );
}

fn a_databases_directory_is_in_use_while_its_lock_is(w: &mut World) {
    w.host("mkdir db; touch db/CURRENT db/LOCK");
    w.run("echo run > db/table");
    let mut server = w.spawn("exec 3>> db/LOCK; echo ready; exec cat");
    server.wait_for("ready");
    w.sandkeep("undo").refuses(1, "db/LOCK");
    server.finish().exits(0);
    w.host("sandkeep undo; test ! -e db/table");
}
