//! The workspace, the root filesystem and the volumes go back together.

use sandkeep_testkit::Image::Busybox;
use sandkeep_tests::{Signal, World, cases, json, wait_until};

use super::{
    create, create_with_a_volume, last_step, only_container, read_all, snapshot, write_all,
};

cases![
    undo_redo_and_restore_carry_the_root_filesystem_and_the_volumes: AS_ROOT_TOO,
    the_log_says_what_of_the_container_each_step_changed: EMBEDDED_ONLY,
    an_image_is_made_only_for_a_change_even_a_second_one_of_the_same_file: EMBEDDED_ONLY,
    a_restore_brings_back_owners_modes_links_and_deleted_files: EMBEDDED_ONLY,
    the_root_filesystem_is_undone_newest_step_first: EMBEDDED_ONLY,
    a_fork_and_a_copy_have_all_three_and_share_none,
    the_next_run_works_after_the_container_or_the_services_were_killed: EMBEDDED_ONLY,
    rebuild_resets_only_the_root_filesystem: EMBEDDED_ONLY,
    more_cycles_than_an_image_may_have_layers: EMBEDDED_ONLY,
];

fn undo_redo_and_restore_carry_the_root_filesystem_and_the_volumes(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    snapshot(w, "first");
    w.run(&format!("{}; touch /etc/added /data/added", write_all("new")));
    w.host("sandkeep undo --dry-run");
    assert_eq!(w.read("file"), "new");
    w.host("sandkeep undo --force");
    assert_eq!(read_all(w, ""), "old old old");
    w.host("sandkeep redo");
    assert_eq!(read_all(w, ""), "new new new");
    snapshot(w, "second");

    w.host("sandkeep snapshot restore first");
    assert_eq!(read_all(w, ""), "old old old");
    w.run("test ! -e /etc/added; test ! -e /data/added");
    w.host("sandkeep snapshot restore second; sandkeep snapshot verify");
    assert_eq!(read_all(w, ""), "new new new");
    assert_eq!(w.containers().len(), 1);
}

fn the_log_says_what_of_the_container_each_step_changed(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    for (script, files, container) in [
        ("echo 1 > file", json!(["file"]), json!([])),
        ("echo 2 > /etc/file", json!([]), json!(["/"])),
        ("echo 3 > /data/file", json!([]), json!(["/data"])),
        (&write_all("4"), json!(["file"]), json!(["/", "/data"])),
        ("cat file /etc/file /data/file", json!([]), json!([])),
    ] {
        w.run(script);
        let step = last_step(w);
        assert_eq!((&step["files"], &step["container"]), (&files, &container), "{script}");
    }
}

fn an_image_is_made_only_for_a_change_even_a_second_one_of_the_same_file(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    // The same size and modification time, so that only the content differs.
    let edit = |word| w.run(&format!("echo {word} > /etc/file; touch -t 202001010000 /etc/file"));
    edit("one");
    let first = snapshot(w, "first");
    w.run("cat /etc/file > file");
    assert_eq!(snapshot(w, "same"), first);
    edit("two");
    assert_ne!(snapshot(w, "second"), first);
    w.host("sandkeep snapshot restore first");
    assert_eq!(w.run("cat /etc/file"), "one");
    assert_eq!(snapshot(w, "again"), first);
}

fn a_restore_brings_back_owners_modes_links_and_deleted_files(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    w.run(
        "for at in /var/db /data/db; do
            mkdir -p $at/empty; cd $at; echo rows > table; ln table twin; ln -s nowhere link
            chmod 700 .; chmod 640 table; chown -R dev:dev .
        done",
    );
    let list = "find /var/db /data /bin/vi | sort | xargs stat -c '%n %A %u:%g %h'
        cat /var/db/twin /data/db/twin";
    let before = w.run(list);
    assert!(before.contains("/data/db/table -rw-r----- 1000:1000 2"), "{before}");
    snapshot(w, "kept");
    w.run("rm -r /var/db /data/db /bin/vi; echo other > /data/db; chmod 700 /data");
    w.host("sandkeep snapshot restore kept");
    assert_eq!(w.run(list), before);
}

fn the_root_filesystem_is_undone_newest_step_first(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    let undo_of = |script| {
        w.run(script);
        format!("undo v{}", last_step(w)["version"])
    };
    let older = undo_of("touch older /etc/older");
    let harmless = undo_of("touch harmless");
    let newer = undo_of("touch newer /etc/newer");
    let present = || w.run("ls; ls /etc | grep -x -e older -e newer || true").replace('\n', " ");
    w.sandkeep(&older).refuses(1, "root filesystem");
    assert_eq!(present(), "harmless newer older newer older");
    w.sandkeep(&format!("{harmless} --force")).exits(0);
    assert_eq!(present(), "newer older newer older");
    w.sandkeep(&format!("{newer} --force")).exits(0);
    assert_eq!(present(), "older older");
    w.sandkeep(&format!("{older} --force")).exits(0);
    assert_eq!(present(), "");
}

fn a_fork_and_a_copy_have_all_three_and_share_none(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    snapshot(w, "first");
    w.run(&write_all("new"));
    let in_fork = format!("cat file /etc/file /data/file | xargs; {}", write_all("fork"));
    assert_eq!(w.try_run("--fork try", &in_fork).ok(), "new new new");
    w.host("sandkeep snapshot restore first --to copy --workspace ../copy");
    assert_eq!(read_all(w, "-n copy"), "old old old");
    w.try_run("-n copy", &write_all("copy")).exits(0);
    assert_eq!((w.read("../copy/file"), read_all(w, "")), ("copy".into(), "new new new".into()));

    // Its images are the fork's too.
    w.host("sandkeep destroy box --purge; sandkeep -n try undo --force");
    assert_eq!(read_all(w, "-n try"), "new new new");
    assert_eq!(read_all(w, "-n copy"), "copy copy copy");
}

fn the_next_run_works_after_the_container_or_the_services_were_killed(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    for (word, harm) in [("killed", "kill"), ("removed", "rm -f")] {
        w.run(&write_all(word));
        w.host(&format!("docker {harm} {}", only_container(w)));
        assert_eq!(read_all(w, ""), [word; 3].join(" "));
    }
    let mut run = w.start_run("", "true", "true");
    w.host(&format!("docker kill {}", only_container(w)));
    wait_until("the run has ended with its container", || run.has_ended());
    assert_ne!(run.finish().code, 0);

    w.run(&write_all("last"));
    w.restart_services(Signal::KILL);
    assert_eq!(read_all(w, ""), "last last last");
    w.host("sandkeep undo --force");
    assert_eq!(read_all(w, ""), "removed removed removed");
}

fn rebuild_resets_only_the_root_filesystem(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    w.host("sandkeep policy allow a.test");
    let layers = w.json("policy list");
    snapshot(w, "before");
    w.sandkeep("rebuild").exits(0);
    assert_eq!(w.run("test ! -e /etc/file; cat file /data/file | xargs"), "old old");
    assert_eq!((w.json("policy list"), w.containers().len()), (layers, 1));
    w.host("sandkeep snapshot restore before");
    assert_eq!(read_all(w, ""), "old old old");
}

/// Each restore followed by a commit adds a layer, and the engine allows 125.
fn more_cycles_than_an_image_may_have_layers(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    w.run("rm /bin/vi; echo 0 > /etc/cycles");
    snapshot(w, "early");
    for cycle in 1..=130 {
        w.run(&format!("echo {cycle} >> /etc/cycles"));
        // An image is flattened at a hundred layers.
        if cycle % 25 == 0 || (95..103).contains(&cycle) {
            w.run("echo junk >> /etc/cycles");
            w.host("sandkeep undo --force");
        }
    }
    assert_eq!(w.run("cat /etc/cycles"), w.host("seq 0 130"));
    let kept = "test ! -e /bin/vi; echo $FROM_IMAGE $(stat -c %U /home/dev) $(stat -c %a /root)";
    assert_eq!(w.run(kept), "yes dev 700");
    w.host("sandkeep snapshot restore early");
    assert_eq!((w.run("cat /etc/cycles"), w.containers().len()), ("0".into(), 1));
}
