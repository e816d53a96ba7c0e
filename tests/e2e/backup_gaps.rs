//! Backups that cannot be whole, or cannot be used, and say so.

use sandkeep_tests::{Signal, World, cases, column, json};

use crate::mishaps::{NEST, can_fail};
use crate::projects::noise;

cases![
    a_backup_that_is_absent_or_in_use_is_named: EMBEDDED_ONLY,
    a_private_home_that_cannot_be_stored_does_not_hold_back_the_workspace: EMBEDDED_ONLY,
    a_workspace_that_cannot_be_captured_is_as_in_its_last_snapshot: EMBEDDED_ONLY,
    what_the_store_has_lost_is_counted: EMBEDDED_ONLY,
    a_purged_sandbox_does_not_come_back: EMBEDDED_ONLY,
    a_clusters_backup_is_not_restored_without_nats: NATS_ONLY,
    no_space_is_freed_while_a_backup_is_being_made: EMBEDDED_ONLY,
];

const BACKUP: &str = "backup $TOP/backup";

/// Restores the backup on a blank machine.
fn start_over(w: &mut World) {
    w.halt_services(Signal::TERM);
    w.host("find . -mindepth 1 -delete");
    w.set("SANDKEEP_HOME", "$TOP/blank");
    w.sandkeep("backup --restore $TOP/backup").says("Restored");
}

fn a_backup_that_is_absent_or_in_use_is_named(w: &mut World) {
    w.run("touch file");
    w.sandkeep("backup --verify $TOP/backup").refuses(1, "is its disk mounted?");
    w.json(BACKUP);
    let mut other = w.spawn("exec flock $TOP/backup/objects sh -c 'echo locked; cat'");
    other.wait_for("locked");
    w.sandkeep("backup --verify $TOP/backup").refuses(1, "another command is using the backup");
    other.finish().exits(0);
    w.sandkeep("backup --verify $TOP/backup").exits(0).says("is whole");
}

fn a_private_home_that_cannot_be_stored_does_not_hold_back_the_workspace(w: &mut World) {
    w.run(&format!("echo text > file; cd; {NEST}"));
    w.sandkeep(BACKUP).exits(1).says("its private home is left out: cannot store d/d/");
    start_over(w);
    assert_eq!(w.run("cat file; test ! -e ~/d"), "text");
}

fn a_workspace_that_cannot_be_captured_is_as_in_its_last_snapshot(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    w.run("echo saved > file");
    w.host("echo unsaved > file; echo 'publish snapshot.created io' > $TOP/faults");
    w.sandkeep(BACKUP).exits(1).says("its workspace is as in its last snapshot");
    w.host("rm $TOP/faults");
    start_over(w);
    assert_eq!(w.read("file"), "saved");
}

fn what_the_store_has_lost_is_counted(w: &mut World) {
    w.run(&noise("large", 500));
    w.run("rm large; echo text > file");
    w.halt_services(Signal::TERM);
    w.host("printf damage | dd of=$(ls -S $(find $SANDKEEP_HOME/store -name '*.pack') | head -1) bs=1 seek=200000 conv=notrunc");
    w.sandkeep(BACKUP).exits(1).says("the backup lacks 1 object that its store had lost");
    start_over(w);
    assert_eq!(w.read("file"), "text");
}

fn a_purged_sandbox_does_not_come_back(w: &mut World) {
    w.host("sandkeep run -- touch file; sandkeep create job --from .");
    w.json(BACKUP);
    w.host("sandkeep destroy --purge --force job");
    assert_eq!(w.json(BACKUP)["sandboxes"], 1);
    start_over(w);
    assert_eq!(column(&w.json("list --all"), "name"), json!(["project"]));
    w.host("sandkeep create job --from .");
}

fn a_clusters_backup_is_not_restored_without_nats(w: &mut World) {
    w.run("touch file");
    w.json(BACKUP);
    let alone = "env -u SANDKEEP_NATS_URL SANDKEEP_HOME=$TOP/blank sandkeep backup";
    w.try_host(&format!("{alone} --restore $TOP/backup")).refuses(1, "is a backup of a cluster");
    w.host(&format!("test ! -e $TOP/blank; {alone} --verify $TOP/backup"));
}

fn no_space_is_freed_while_a_backup_is_being_made(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    w.run("echo text > file");
    w.host("sandkeep snapshot prune; echo 'begin a pack kill' > $TOP/own-faults");
    w.try_host(&format!("SANDKEEP_FAULTS=$TOP/own-faults exec sandkeep {BACKUP}")).exits(137);
    w.sandkeep("snapshot prune").refuses(1, "a backup is being made or restored");
}
