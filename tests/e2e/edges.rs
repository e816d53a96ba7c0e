//! Trees and moments that are hard to capture or to write back.

use sandkeep_tests::{World, cases, json};

use crate::projects::{self, cache};

cases![
    read_only_directories_are_written_through_and_stay_read_only,
    a_path_longer_than_the_kernel_takes_at_once_comes_back,
    more_changes_than_the_watchers_queue_holds_are_all_seen,
    at_the_limit_of_watches_it_says_so_once_and_stays_correct_by_scanning: EMBEDDED_ONLY,
    on_tmpfs_without_watches_a_mapped_write_is_seen: EMBEDDED_ONLY,
    set_id_bits_and_odd_times_come_back,
    a_sparse_file_comes_back_without_filling_its_holes,
    a_running_program_can_be_replaced_by_undo,
    a_socket_in_a_files_place_gives_way,
    a_directory_moved_into_a_cache_comes_back,
    a_run_that_locks_the_workspace_itself_is_undone,
    files_that_the_user_changes_meanwhile_stop_no_checkpoint,
];

fn read_only_directories_are_written_through_and_stay_read_only(w: &mut World) {
    w.host(
        "mkdir -p kept gone/deep; echo old | tee kept/file gone/deep/file; chmod -R a-w kept gone",
    );
    let before = w.tree(".");
    w.run("chmod -R u+w .; rm -r gone; echo new > kept/file; mkdir -p new/deep; chmod -R a-w .");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_path_longer_than_the_kernel_takes_at_once_comes_back(w: &mut World) {
    let descend =
        "name=$(printf %0200d 0); for n in $(seq 30); do mkdir -p $name; cd -P $name; done";
    w.host(&format!("bash -ec '{descend}; echo old > file'"));
    for script in [format!("bash -ec '{descend}; echo new > file'"), "rm -r 0*".to_owned()] {
        w.run(&script);
        w.host("sandkeep undo");
        assert_eq!(w.host("find . -name file -execdir cat {} +"), "old");
    }
}

fn more_changes_than_the_watchers_queue_holds_are_all_seen(w: &mut World) {
    w.host("seq 6000 | xargs touch");
    let changed = w.try_run("--json", "for n in $(seq 6000); do echo x > $n; done").exits(0).json();
    assert_eq!(changed["files_changed"], 6000);
}

fn at_the_limit_of_watches_it_says_so_once_and_stays_correct_by_scanning(w: &mut World) {
    let before = projects::plain(w);
    w.host("mkdir $(seq 199)");
    // The daemon starts under a limit that belongs to the new namespace, and that a run shares.
    w.host(
        "unshare --user --map-current-user --keep-caps sh -ec '
        echo 100 > /proc/sys/user/max_inotify_watches
        sandkeep run -- true 2> ../first; sandkeep run -- true 2> ../second'
        grep -q max_user_watches ../first; test ! -s ../second; rmdir $(seq 199)",
    );
    assert_eq!(w.json("status")["watched"], false);
    w.run("echo new > src/deep/code");
    assert_eq!(w.json("undo")["files"], json!(["src/deep/code"]));
    w.assert_tree(".", &before);
}

/// There a write to a page that was read first moves no time.
fn on_tmpfs_without_watches_a_mapped_write_is_seen(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.small_disk("$PWD", "8M");
    let write = r#"python3 -c "import mmap; m = mmap.mmap(3, 0); m[0]; m[:3] = b'new'" 3<> file"#;
    w.host(
        "mkdir $(seq 199); echo old > file; unshare --user --map-current-user --keep-caps sh -ec '
        echo 100 > /proc/sys/user/max_inotify_watches; sandkeep run -- true'",
    );
    assert_eq!(w.run(&format!("{write}; cat file")), "new");
    assert_eq!(w.host("sandkeep undo >&2; cat file"), "old");
}

fn set_id_bits_and_odd_times_come_back(w: &mut World) {
    w.host("mkdir shared; touch -d 1960-01-01 early; touch -d 2300-01-01 late; echo x > program");
    w.host("chmod 3775 shared; chmod 6755 program; mkdir shared/plain; chmod g-s shared/plain");
    let before = w.tree(".");
    w.run("rm -r ./*");
    w.host("sandkeep undo; sandkeep snapshot restore v1 --to copy --workspace ../copy");
    w.assert_tree(".", &before);
    assert_eq!(w.host("cd ../copy; date -r early +%Y; date -r late +%Y"), "1960\n2300");
}

fn a_sparse_file_comes_back_without_filling_its_holes(w: &mut World) {
    w.host(
        "echo start > image; truncate -s 20M image; echo middle >> image; truncate -s 40M image",
    );
    let before = w.tree(".");
    w.run("rm image");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
    assert!(w.host("du -m image | cut -f1").parse::<u32>().unwrap() < 10);
}

fn a_running_program_can_be_replaced_by_undo(w: &mut World) {
    w.host("cp /bin/true program");
    let before = w.tree(".");
    w.run("cp /bin/sh program");
    let mut running = w.spawn("exec ./program -c 'echo up; read _; exit 0'");
    running.wait_for("up\n");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
    running.finish().exits(0);
}

fn a_socket_in_a_files_place_gives_way(w: &mut World) {
    if w.has("python3") {
        w.host("echo text > file");
        let bind = "import socket, sys; socket.socket(socket.AF_UNIX).bind(sys.argv[1])";
        w.run(&format!(
            "rm file; mkdir made; for f in file made/s; do python3 -c '{bind}' $f; done"
        ));
        w.host("sandkeep undo");
        assert_eq!(w.read("file"), "text");
    }
}

fn a_directory_moved_into_a_cache_comes_back(w: &mut World) {
    projects::plain(w);
    w.host(&cache("out"));
    let before = w.tree("src");
    for script in ["mv src out/src", "mv src out/again; mv out src"] {
        w.run(script);
        w.host("sandkeep undo");
        w.assert_tree("src", &before);
    }
}

fn a_run_that_locks_the_workspace_itself_is_undone(w: &mut World) {
    let before = projects::plain(w);
    w.host("sandkeep run -- sh -c 'rm script; chmod 000 .'; cd /; sandkeep -n project undo");
    w.assert_tree(".", &before);
}

fn files_that_the_user_changes_meanwhile_stop_no_checkpoint(w: &mut World) {
    let mut churn = w.spawn(
        "echo up; while :; do mkdir -p d/e; echo x > d/e/f; mv d g; rm -r g; echo x > d; rm d; done",
    );
    churn.wait_for("up\n");
    for _ in 0..15 {
        w.run("true");
    }
    assert!(!churn.has_ended());
    w.host("sandkeep snapshot verify");
}
