//! Backups, put back on machines that have nothing else.

use sandkeep_testkit::Engine;
use sandkeep_tests::{Signal, Value, World, cases, column, json, missing, text};

use crate::cluster::start_node;
use crate::containers::create_with_a_volume;
use crate::projects::noise;

cases![
    a_laptop_comes_back_with_its_history_home_and_forks: EMBEDDED_ONLY,
    a_backup_during_a_run_has_one_moment_of_it: EMBEDDED_ONLY,
    a_partial_or_damaged_backup_is_refused_before_anything_is_written: EMBEDDED_ONLY,
    a_kill_during_a_backup_or_a_restore_loses_nothing: EMBEDDED_ONLY,
    a_cluster_comes_back_on_blank_nodes_and_each_sandbox_can_be_undone: NATS_ONLY,
    a_node_that_is_down_keeps_its_part_of_the_last_backup: NATS_ONLY,
    a_lost_image_is_found_and_does_not_hold_back_the_workspace: EMBEDDED_ONLY,
    no_backup_replaces_the_last_copy: NATS_ONLY,
    a_linked_worktree_comes_back_with_its_repository: EMBEDDED_ONLY,
    a_token_that_was_revoked_after_the_backup_does_not_come_back: EMBEDDED_ONLY,
];

const BACKUP: &str = "backup $TOP/backup";
const RESTORE: &str = "backup --restore $TOP/backup";

/// Loses the state and the project. The new state is at another path.
fn lose_laptop(w: &mut World) {
    w.halt_services(Signal::KILL);
    w.host("chmod -R u+rwx $SANDKEEP_HOME; rm -r $SANDKEEP_HOME; find . -mindepth 1 -delete");
    w.set("SANDKEEP_HOME", "$TOP/blank");
}

fn a_laptop_comes_back_with_its_history_home_and_forks(w: &mut World) {
    w.host(&format!(
        "git init -q; echo one >file; ln -s file link; {}; git add .; git commit -qm First",
        noise("large", 3000)
    ));
    // A listing of more than one message, and a repository that lies outside its workspace.
    w.host(
        "mkdir many; cd many; seq -f %0200g 4000 | xargs touch; cd ..; git worktree add -q ../side",
    );
    w.host("sandkeep policy allow a.test; sandkeep snapshot create --label gone; sandkeep snapshot create --label first");
    w.host("sandkeep snapshot delete gone; cd ../side; sandkeep run -- git commit -q --allow-empty -m Side");
    w.try_run("--fork try", "echo forked >from-fork").exits(0);
    let first = w.json(BACKUP);
    w.run("echo two >file; echo mine >~/note");
    w.host("echo by-hand >unsaved");
    let second = w.json(BACKUP);
    assert!(
        second["added_bytes"].as_u64().unwrap() * 10 < first["added_bytes"].as_u64().unwrap(),
        "{first} {second}"
    );
    assert_eq!(json!([second["sandboxes"], second["problems"]]), json!([3, []]));
    let (tree, events, log) = (w.tree("."), w.events("--all --cursor siem"), w.json("log"));
    w.host("sandkeep events --digest $TOP/digest; cp -r $SANDKEEP_HOME/cursors $SANDKEEP_HOME/audit-key $TOP");
    w.sandkeep(RESTORE).refuses(1, "has been used");

    lose_laptop(w);
    w.host("rm -r ../side");
    assert_eq!(w.json(RESTORE)["kept"], json!([]));
    w.assert_tree(".", &tree);
    assert_eq!(w.events("--all")[..events.len()], events);
    assert_eq!(w.json("log"), log);
    w.host("cp -r $TOP/cursors $TOP/audit-key $SANDKEEP_HOME; sandkeep events --verify $TOP/digest; sandkeep snapshot verify");
    let read = w.sandkeep("events --all --cursor siem");
    assert!(
        !read
            .exits(0)
            .says("put back from a copy")
            .says("log.restored")
            .stdout
            .contains("sandbox.created")
    );
    w.sandkeep(RESTORE).exits(0);
    w.sandkeep(BACKUP).refuses(1, "another event log");

    w.host("sandkeep undo; sandkeep apply try; sandkeep policy show | grep a.test");
    assert_eq!(w.run("cat file unsaved from-fork ~/note | xargs"), "one by-hand forked mine");
    assert_eq!(
        w.host("cd ../side; git log --format=%s | xargs; sandkeep undo >&2; git log --format=%s"),
        "Side First\nFirst"
    );
    // The machine gets another name.
    w.halt_services(Signal::TERM);
    w.set("SANDKEEP_NODE", "renamed");
    w.host("sandkeep snapshot restore first; test ! -e unsaved");
}

fn a_backup_during_a_run_has_one_moment_of_it(w: &mut World) {
    w.host("echo mine >kept");
    let mut run = w.start_run(
        "",
        "echo early >file; (i=0; while :; do i=$((i+1)); echo $i >count; done) &",
        "echo late >file",
    );
    w.json(BACKUP);
    run.send("");
    run.finish().exits(0);
    lose_laptop(w);
    // What is there already is never replaced.
    w.host("echo new >other");
    assert_eq!(w.json(RESTORE)["kept"].as_array().unwrap().len(), 1);
    assert_eq!(w.host("ls"), "other");

    lose_laptop(w);
    w.json(RESTORE);
    assert_eq!(json!([w.read("file"), w.json("ps")]), json!(["early", []]));
    w.host("sandkeep undo --force");
    assert_eq!(w.host("ls"), "kept");
}

fn a_partial_or_damaged_backup_is_refused_before_anything_is_written(w: &mut World) {
    w.run(&noise("large", 500));
    w.host("mkdir ../notes; touch ../notes/mine");
    w.sandkeep("backup ../notes").refuses(1, "is not a backup");
    assert_eq!(w.host("ls ../notes"), "mine");
    w.sandkeep("backup inside").refuses(1, "within the workspace");
    w.sandkeep("backup $TOP/not-mounted/backup").refuses(1, "No such file");
    w.host("test ! -e inside; cd $TOP; sandkeep backup backup");
    lose_laptop(w);
    let pack = "$(ls -S objects/*.pack | head -1)";
    for (damage, cause) in [
        ("rm index".to_owned(), "never finished"),
        ("truncate -s -1 index".to_owned(), "index cannot be read"),
        (format!("rm {pack}"), "cannot be read"),
        (format!("truncate -s 100000 {pack}"), "cannot be read"),
        (format!("printf damage | dd of={pack} bs=1 seek=200000 conv=notrunc"), "cannot be read"),
        ("echo sandkeep backup 9 >format".to_owned(), "a newer Sandkeep"),
    ] {
        w.host(&format!("cd $TOP; rm -rf bad; cp -a backup bad; cd bad; {damage}"));
        w.sandkeep("backup --verify $TOP/bad").refuses(1, cause);
        w.sandkeep("backup --restore $TOP/bad").refuses(1, cause);
        w.host("test ! -e $SANDKEEP_HOME; test ! -e large");
    }
    w.sandkeep("backup --verify $TOP/backup").exits(0).says("is whole");
    w.host(&format!("sandkeep {RESTORE}; test -s large"));
}

fn a_kill_during_a_backup_or_a_restore_loses_nothing(w: &mut World) {
    if !cfg!(debug_assertions) || std::env::var_os("SANDKEEP_TEST_BINARIES").is_some() {
        return missing("a debug build, which can be made to fail");
    }
    w.host("mkdir dir; sandkeep snapshot create --label gone; sandkeep snapshot create; sandkeep snapshot delete gone");
    w.run("echo one >dir/file");
    w.host("sandkeep token create ci");
    w.json(BACKUP);
    w.run("echo two >dir/file");
    let kill_at = |w: &World, number: usize, command: &str| {
        w.host(&format!("echo '{number} kill' >$TOP/faults"));
        let ran = w.try_host(&format!("SANDKEEP_FAULTS=$TOP/faults sandkeep {command}"));
        let points = w.host("cat $TOP/faults; rm $TOP/faults");
        (ran.code, points)
    };
    for number in 2.. {
        let (code, _) = kill_at(w, number, BACKUP);
        w.sandkeep("backup --verify $TOP/backup").exits(0);
        if code == 0 {
            assert!(number > 3);
            break;
        }
    }
    let tree = w.tree(".");
    lose_laptop(w);
    // The daemon that this starts has the same points.
    let (code, points) = kill_at(w, usize::MAX, RESTORE);
    assert_eq!(code, 0);
    let points: Vec<_> = points.lines().collect();
    let nth = |name: &str, n: usize| {
        (1..).zip(&points).filter(|(_, it)| it.contains(name)).nth(n).unwrap().0
    };
    let (finish, mut kills) = (nth("finish a directory", 0), 0);
    for number in [
        nth("restore an event", 3),
        nth("restore an event", 4),
        nth("log.restored", 0),
        finish - 2,
        finish,
        nth("sandbox.moved", 1),
    ] {
        lose_laptop(w);
        kills += u32::from(kill_at(w, number, RESTORE).0 != 0);
        assert_eq!(w.json(RESTORE)["kept"], json!([]));
        w.assert_tree(".", &tree);
        assert_eq!(w.json("token list"), json!([]));
        w.host("sandkeep undo; grep one dir/file; ! sandkeep events --all | grep log.gap");
    }
    assert!(kills >= 4, "{points:?}");
    // What is edited between two attempts stays.
    w.host("echo mine >dir/file; for done in $SANDKEEP_HOME/restored/*; do mv $done ${done%done}begun; done");
    w.sandkeep(RESTORE).exits(1).says("dir/file changed");
    assert_eq!(w.read("dir/file"), "mine");
}

fn a_token_that_was_revoked_after_the_backup_does_not_come_back(w: &mut World) {
    let token = w.host("sandkeep token create ci");
    w.json(BACKUP);
    w.host(&format!("sandkeep token revoke {token}"));
    lose_laptop(w);
    assert_eq!(w.json(RESTORE)["revoked_tokens"], 1);
    assert_eq!(w.json("token list"), json!([]));
    w.host("sandkeep token create later");
    w.json(RESTORE);
    assert_eq!(column(&w.json("token list"), "user"), json!(["later"]));

    lose_laptop(w);
    w.json(&format!("{RESTORE} --keep-tokens"));
    assert_eq!(column(&w.json("token list"), "user"), json!(["ci"]));
}

fn a_linked_worktree_comes_back_with_its_repository(w: &mut World) {
    w.host("git init -q ../main; cd ../main; git commit -qm First --allow-empty; git worktree add -q ../fix");
    w.host("echo mine > ../note; cd ../fix; sandkeep run --write ../note -- git commit -qm Second --allow-empty; git commit -qm Third --allow-empty");
    w.json(BACKUP);
    lose_laptop(w);
    w.host("rm -rf ../main ../fix ../note");
    w.sandkeep(RESTORE).exits(0).says("note is outside");
    assert_eq!(w.host("cd ../fix; git log --format=%s | xargs"), "Third Second First");
    assert_eq!(w.host("sandkeep -n fix snapshot restore >&2; cat ../note"), "mine");
}

/// The steps of docs/backup.md, up to the start of the other nodes.
fn restore_log(w: &mut World) {
    w.halt_services(Signal::KILL);
    w.host(
        "cd $TOP; chmod -R u+rwx state other; rm -r state other; cd -; find . -mindepth 1 -delete",
    );
    w.nats.as_mut().unwrap().wipe();
    w.sandkeep(RESTORE).refuses(1, "as the user `restore`");
    let nats = w.nats.as_mut().unwrap();
    nats.use_accounts(true);
    nats.wipe();
    let url = nats.url_for("restore");
    w.try_host(&format!("SANDKEEP_NATS_URL={url} sandkeep {RESTORE}"))
        .exits(0)
        .says("run this again");
    let nats = w.nats.as_mut().unwrap();
    nats.use_accounts(false);
    nats.restart();
    w.start_services();
}

fn a_cluster_comes_back_on_blank_nodes_and_each_sandbox_can_be_undone(w: &mut World) {
    w.spawn_service("policy", "SANDKEEP_NATS_STREAMS=3").wait_for("is ready");
    if !create_with_a_volume(w) {
        return;
    }
    if let Some(lack) = Engine::lacks().first() {
        return missing(lack);
    }
    let other = start_node(w, "other", "");
    w.run("echo new | tee file /etc/file /data/file");
    w.host("for n in a b c d; do sandkeep create $n --node other; sandkeep -n $n run -- sh -c 'echo one >file'; done");
    w.host("for n in a b c d; do sandkeep -n $n run -- sh -c 'echo two >file'; done; sandkeep -n a snapshot push v2");
    w.host("sandkeep token create ci");
    let made = w.json(BACKUP);
    assert_eq!(json!([made["sandboxes"], made["problems"]]), json!([5, []]));
    let (names, events) = (column(&w.json("list"), "name"), w.events("--all"));
    w.host("sandkeep destroy --purge box");

    drop(other);
    let engine = Engine::start(&std::env::temp_dir()).unwrap();
    w.set("DOCKER_HOST", engine.docker().host());
    restore_log(w);

    w.sandkeep(RESTORE).exits(1).says("other: it is not up");
    let _other = start_node(w, "other", "");
    w.sandkeep("-n a snapshot create").refuses(1, "backup --restore");
    w.try_run("-n a", "true").refuses(125, "backup --restore");
    w.sandkeep(RESTORE).exits(0);
    assert_eq!(column(&w.json("list"), "name"), names);
    assert_eq!(w.json("token list"), json!([]));
    let now = w.events("--all");
    assert_eq!(events.iter().find(|event| !now.contains(event)), None);
    w.host("for n in test other; do sandkeep --node $n snapshot verify; sandkeep --node $n snapshot prune; done");
    let read_all = "cat file /etc/file /data/file | xargs";
    assert_eq!(w.run(read_all), "new new new");
    w.host("sandkeep undo --force");
    assert_eq!(w.run(read_all), "old old old");
    for name in ["a", "b", "c", "d"] {
        assert_eq!(
            w.host(&format!("sandkeep -n {name} undo >&2; sandkeep -n {name} run -- cat file")),
            "one"
        );
    }
    w.host("sandkeep -n a snapshot restore v2; sandkeep -n a snapshot push");
}

fn a_node_that_is_down_keeps_its_part_of_the_last_backup(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("sandkeep create far --node other; sandkeep -n far run -- sh -c 'echo one >file'");
    w.json(BACKUP);
    w.try_run("-n far", "echo two >file").exits(0);
    drop(other);
    w.run("echo near >file");
    w.sandkeep(BACKUP).exits(1).says("other: it is down");
    restore_log(w);
    let _other = start_node(w, "other", "");
    w.sandkeep(RESTORE).exits(1).says("far: the backup has it only as of");
    assert_eq!([w.read("file"), w.try_run("-n far", "cat file").ok()], ["near", "one"]);
    w.host("sandkeep -n far snapshot verify; sandkeep -n far undo; sandkeep -n far run -- test ! -e file");
}

fn a_lost_image_is_found_and_does_not_hold_back_the_workspace(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    w.host("sandkeep snapshot create --label base");
    w.run("echo lost | tee file /etc/file");
    w.host("sandkeep snapshot create --label lost; sandkeep snapshot restore base");
    w.run("true");
    w.sandkeep("snapshot verify").exits(0).says("all are whole");
    let is_it = |event: &Value| event["data"]["label"] == "lost";
    let manifest = w.events("").into_iter().find(is_it).unwrap();
    w.host(&format!("docker rmi -f {}", text(&manifest["data"]["container"]["image"])));

    w.sandkeep("snapshot verify")
        .exits(1)
        .says("image")
        .says(&format!("v{}", manifest["data"]["version"]));
    w.sandkeep("snapshot restore lost").refuses(1, "has been removed").says("--keep-container");
    w.host("sandkeep snapshot restore lost --keep-container");
    assert_eq!(w.run("cat file /etc/file | xargs"), "lost old");
    w.sandkeep(BACKUP).exits(1).says("has been removed");
    w.sandkeep("backup --verify $TOP/backup").exits(1).says("lacks the image");
}

fn no_backup_replaces_the_last_copy(w: &mut World) {
    let other = start_node(w, "other", "");
    w.host("sandkeep create far --node other; sandkeep -n far run -- sh -c 'echo one | tee file ~/note'");
    w.json(BACKUP);
    w.try_run("-n far", "echo two >file").exits(0);
    w.host("sandkeep create unseen --node other");
    drop(other);
    w.sandkeep(BACKUP).exits(1);
    w.sandkeep("backup --verify $TOP/backup")
        .exits(1)
        .says("unseen: the backup has only its events");
    // A blank machine takes the node's name, and is then given up too.
    w.host("rm -r $TOP/other");
    let blank = start_node(w, "other", "");
    w.sandkeep(BACKUP).exits(1).says("far: its node has lost some of its files").says("is gone");
    drop(blank);
    let _ = w.try_host("sandkeep nodes forget other");
    w.sandkeep(BACKUP).refuses(1, "last whole copy of").says("far");
    w.json("backup $TOP/next");

    restore_log(w);
    let _other = start_node(w, "other", "");
    w.sandkeep(RESTORE).exits(1).says("far: the backup has it only as of");
    assert_eq!(w.try_run("-n far", "cat file ~/note | xargs").ok(), "one one");
}
