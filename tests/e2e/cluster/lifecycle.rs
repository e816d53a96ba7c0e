//! What a purge and a failed create leave, and containers that nobody uses.

use sandkeep_tests::{Signal, World, cases, json, text, wait_until};

use super::placement::at_once;
use super::{directories, start_node};
use crate::containers::create_with_a_volume;

cases![
    seventy_purged_jobs_and_failed_creates_leave_nothing: NATS_ONLY,
    a_purge_spares_the_users_directory_and_a_forks_unapplied_work: EMBEDDED_ONLY,
    a_purge_that_is_killed_is_finished: EMBEDDED_ONLY,
    an_idle_container_stops_and_loses_nothing: EMBEDDED_ONLY,
];

fn seventy_purged_jobs_and_failed_creates_leave_nothing(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.set("SANDKEEP_NODE", "laptop");
    w.write("file", "content");
    at_once(
        w,
        7,
        "for m in 0 1 2 3 4 5 6 7 8 9; do sandkeep create job-$n-$m; done
        sandkeep -n job-$n-0 run -- sh -c 'mkdir -p closed/in ~/closed/in; chmod 0 closed ~/closed'
        sandkeep destroy --purge $(seq -f job-$n-%g 0 9)",
    );
    w.host("sandkeep create taken --from .");
    w.sandkeep("create taken --from .").refuses(1, "already");
    for node in ["test", "other"] {
        w.sandkeep(&format!("create failed --from . --devcontainer --node {node}"))
            .refuses(1, "devcontainer");
        w.sandkeep(&format!("create failed --image nobody-has:1 --node {node}")).exits(1);
    }
    w.host("sandkeep create failed; sandkeep destroy --purge taken failed");
    assert_eq!((w.json("list --all"), directories(w, "state other")), (json!([]), String::new()));
    assert_eq!(w.read("file"), "content");
}

fn a_purge_spares_the_users_directory_and_a_forks_unapplied_work(w: &mut World) {
    w.run("echo old > file");
    for name in ["applied", "unapplied", "later", "undone"] {
        w.try_run(&format!("--fork {name}"), &format!("touch {name}")).ok();
    }
    w.try_run("--fork unchanged", "true").ok();
    w.try_run("--fork held", "echo x > .envrc").ok();
    w.host("sandkeep apply applied; sandkeep apply undone; sandkeep undo; sandkeep destroy later");
    for name in ["unapplied", "later", "undone", "held"] {
        w.sandkeep(&format!("destroy --purge {name}")).refuses(1, "never applied").says("--force");
    }
    assert_eq!(w.host("cd $TOP/state/forks; ls later/later unapplied/unapplied | wc -l"), "2");
    assert_eq!(w.json("destroy --purge applied")["workspace_deleted"], true);
    w.host("sandkeep destroy --purge unchanged; sandkeep destroy --purge --force unapplied later undone held");

    // The last of two sandboxes takes their directory along.
    let shared = w.json("create first --from .")["workspace"].clone();
    w.host(&format!("sandkeep create second --workspace {shared}; sandkeep destroy --purge first"));
    assert!(w.exists(&format!("{}/file", text(&shared))));
    w.host("sandkeep snapshot restore --to mine --workspace ../mine; touch ../mine/new");
    w.host("sandkeep destroy --purge --force second mine");
    assert_eq!(w.json("destroy --purge --force project")["workspace_deleted"], false);
    assert!(w.exists("applied") && w.exists("../mine/new"));
    assert_eq!(directories(w, "state"), "");
}

fn a_purge_that_is_killed_is_finished(w: &mut World) {
    if !cfg!(debug_assertions) || std::env::var_os("SANDKEEP_TEST_BINARIES").is_some() {
        return sandkeep_tests::missing("a debug build, for its fault points");
    }
    w.set("SANDKEEP_FAULTS", "$TOP/faults");
    w.restart_services(Signal::TERM);
    w.write("file", "content");
    w.host("sandkeep create job --from .");
    for (point, is_gone) in
        [("publish sandbox.destroyed", false), ("remove a sandbox's files", true)]
    {
        w.write("../../faults", format!("{point} kill\n"));
        w.sandkeep("destroy --purge job").exits(1);
        w.host("rm $TOP/faults; test -e $TOP/state/forks/job/file");
        assert_eq!(w.json("list") == json!([]), is_gone);
        wait_until("it is decided", || !directories(w, "state").contains("leftovers"));
        assert_eq!(w.exists("../../state/forks/job/file"), !is_gone);
    }
}

fn an_idle_container_stops_and_loses_nothing(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let run = w.start_run("", "true", "echo new | tee file /etc/file /data/file");
    w.host("sandkeep run -- true; sandkeep create quiet --from . --devcontainer");
    assert_eq!(w.containers().len(), 2);
    w.configure("container: {idle: 1ms}");
    wait_until("the one with no run has stopped", || w.containers().len() == 1);
    run.finish().exits(0);
    wait_until("both have stopped", || w.containers().is_empty());
    w.configure("");
    assert_eq!(w.run("cat file /etc/file /data/file | xargs"), "new new new");
    w.host("sandkeep destroy --purge quiet");
}
