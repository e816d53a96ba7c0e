//! What a run can reach, its limits, and how it ends. Each target is the test's own.

use std::net::TcpListener;

use sandkeep_tests::{Setup, Signal, World, cases, quote, wait_until};

use crate::projects::{mark, processes_with};

cases![
    sentinels_can_be_neither_read_nor_listed_nor_changed: AS_ROOT_TOO,
    an_old_landlock_confines_as_well: AS_ROOT_TOO,
    read_grants_only_reading_and_write_both_for_one_run: AS_ROOT_TOO,
    a_server_on_the_hosts_loopback_is_out_of_reach: AS_ROOT_TOO,
    a_socket_of_the_host_needs_a_grant: AS_ROOT_TOO,
    sandkeeps_own_state_is_out_of_reach: AS_ROOT_TOO,
    the_environment_is_an_allowlist_and_descriptors_are_closed: AS_ROOT_TOO,
    the_home_is_private_and_lasts_and_tmp_does_not: AS_ROOT_TOO,
    status_streams_and_umask_are_the_commands_own: AS_ROOT_TOO,
    however_a_run_ends_no_process_is_left: AS_ROOT_TOO,
    a_timeout_exits_with_124_and_the_changes_can_be_undone: AS_ROOT_TOO,
    a_child_past_its_memory_is_stopped_with_the_reason: AS_ROOT_TOO,
    a_child_past_its_processes_is_stopped_or_the_limit_refused: AS_ROOT_TOO,
];

const PLACES: [&str; 3] = ["$TOP", "$HOME", "$HOME/sibling"];

fn plant_sentinels(w: &World) {
    w.host(&format!(
        "for d in {}; do mkdir -p $d; echo secret > $d/sentinel; done",
        PLACES.join(" ")
    ));
}

fn sentinels_can_be_neither_read_nor_listed_nor_changed(w: &mut World) {
    plant_sentinels(w);
    for place in PLACES {
        let look = format!("cat {place}/sentinel; ls {place} | grep sentinel");
        assert_eq!(
            w.try_run(&format!("--env TOP --read {place}/sentinel"), &look).ok(),
            "secret\nsentinel"
        );
        let attempts = format!(
            "set +e; {look}; ln -s {place}/sentinel link; cat link; ln {place}/sentinel hard
            echo changed > link; rm -f link {place}/sentinel; echo tried"
        );
        assert_eq!(w.try_run("--env TOP", &attempts).ok(), "tried");
        assert_eq!(w.host(&format!("ls; cat {place}/sentinel")), "secret");
    }
}

fn an_old_landlock_confines_as_well(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    sentinels_can_be_neither_read_nor_listed_nor_changed(w);
    w.sandkeep("status").exits(0).says("before Linux 5.19");
    // A stream leads no further than it was opened for, and loses nothing.
    w.host("echo secret | tee ../log > ../input");
    let reopen = "seq 50000; echo last >&2; ! timeout 0.2 grep -a secre[t] /dev/stdout >&2 && ! (echo x >> /dev/stdin) 2>/dev/null";
    w.host(&format!("sandkeep run -- sh -ec '{reopen}' < ../input >> ../log 2>&1"));
    assert_eq!(
        w.host("grep -c secret ../log; grep -x -A1 50000 ../log; cat ../input"),
        "1\n50000\nlast\nsecret"
    );
}

fn read_grants_only_reading_and_write_both_for_one_run(w: &mut World) {
    plant_sentinels(w);
    let change = "cat ../sibling/sentinel; echo changed > ../sibling/sentinel";
    w.try_run("--read ../sibling", change).exits(2).says("secret").says("Read-only");
    w.try_run("--write ../sibling", change).exits(0).says("secret");
    assert_eq!(w.read("../sibling/sentinel"), "changed");
    w.try_run("", change).exits(1).says("No such file");
    w.try_run("--read ../absent", "true").exits(125).says("absent");
}

fn a_server_on_the_hosts_loopback_is_out_of_reach(w: &mut World) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let connect =
        format!("bash -c ': < /dev/tcp/127.0.0.1/{}'", server.local_addr().unwrap().port());
    w.try_run("", &connect).exits(1).says("refused");
    assert!(server.accept().is_err());
    w.host(&connect);
    wait_until("the host's connection arrives", || server.accept().is_ok());
}

fn a_socket_of_the_host_needs_a_grant(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    let python = "python3 -uc 'import socket; s = socket.socket(socket.AF_UNIX); ";
    let mut server = w.spawn(&format!(
        r#"exec {python}s.bind("../socket"); s.listen(); print("up"); s.accept()[0].send(b"hello")'"#
    ));
    server.wait_for("up\n");
    let connect = format!(r#"{python}s.connect("../socket"); print(s.recv(5).decode())'"#);
    w.try_run("", &connect).exits(1).says("FileNotFoundError");
    assert_eq!(w.try_run("--socket ../socket", &connect).ok(), "hello");
}

fn sandkeeps_own_state_is_out_of_reach(w: &mut World) {
    plant_sentinels(w);
    let look = "cat $TOP/sentinel; ls $TOP/state/store";
    w.try_run("--env TOP --read $TOP", look).exits(2).says("secret");
    w.host(look);
    assert_eq!(w.run("env | grep -c ^SANDKEEP_[HN] || true"), "0");
}

fn the_environment_is_an_allowlist_and_descriptors_are_closed(w: &mut World) {
    w.set("TOKEN", "dummy");
    w.set("TZ", "UTC");
    assert_eq!(w.run("echo $TZ $TOKEN"), "UTC");
    assert_eq!(
        w.try_run("--env TOKEN --env NEW=a=b", "echo $TZ $TOKEN $NEW").ok(),
        "UTC dummy a=b"
    );
    w.try_run("--env =1", "true").exits(2).says("lacks a name");
    let inherit = |prefix| w.try_host(&format!("{prefix} sh -c 'cat <&7' 7< ~/.gitconfig"));
    inherit("").exits(0).says("Tester");
    inherit("sandkeep run --").exits(2).says("Bad file descriptor");
}

fn the_home_is_private_and_lasts_and_tmp_does_not(w: &mut World) {
    let temporary = w.run("echo kept > ~/note; mktemp");
    assert_eq!(w.run(&format!("test ! -e {temporary}; cat ~/note")), "kept");
    assert!(!w.exists("../note") && !w.exists(&temporary));
    w.host("mkdir ../other; cd ../other; sandkeep run -- test ! -e ~/note");
}

fn status_streams_and_umask_are_the_commands_own(w: &mut World) {
    let ran = w.try_host("umask 027; echo in | sandkeep run -- sh -c 'cat; umask >&2; exit 42'");
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (42, "in\n", "0027\n"));
    w.try_run("", "kill -TERM $$").exits(143);
    assert_eq!(w.run("id -u"), w.host("id -u"));
    assert_eq!(
        w.host("sandkeep run -- sh -c 'echo out > /dev/stdout' > ../out; cat ../out"),
        "out"
    );
    let piped = w.try_host("bash -c 'sandkeep run -- yes | head -1; echo ${PIPESTATUS[0]}'");
    assert_eq!((&*piped.stdout, &*piped.stderr), ("y\n141\n", ""));
}

fn however_a_run_ends_no_process_is_left(w: &mut World) {
    let mark = mark(w);
    let linger = format!("setsid sh -c 'trap \"\" TERM HUP; sleep 600; :' {mark} &");
    for (signal, code) in [(None, 0), (Some(Signal::TERM), 143), (Some(Signal::KILL), 137)] {
        let mut run = w.start_run("", &linger, "");
        assert!(processes_with(&mark) > 1);
        if let Some(signal) = signal {
            run.signal(signal);
            wait_until("the run has ended", || run.has_ended());
        }
        run.finish().exits(code);
        wait_until("its processes are gone", || processes_with(&mark) == 0);
    }
}

fn a_timeout_exits_with_124_and_the_changes_can_be_undone(w: &mut World) {
    w.try_run("--timeout 1s", "touch file; sleep 600").exits(124).says("1s");
    assert_eq!(w.host("ls; sandkeep undo >&2; ls"), "file");
    w.try_run("--timeout 10m", "true").exits(0);
    w.try_run("--timeout soon", "true").exits(2);
}

fn a_child_past_its_memory_is_stopped_with_the_reason(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    let allocate =
        format!("python3 -c {}", quote("print(len([b'x' * (n + 2**20) for n in range(256)]))"));
    let stopped = w.try_run("--memory 64M", &allocate);
    assert!(stopped.code != 0 && stopped.stdout.is_empty(), "{stopped}");
    stopped.says("--memory");
    assert_eq!(w.try_run("--memory 1G", &allocate).ok(), "256");
}

fn a_child_past_its_processes_is_stopped_or_the_limit_refused(w: &mut World) {
    let fork = "for n in $(seq 40); do sleep 600 & done; echo all";
    let stopped = w.try_run("--pids 10", fork);
    assert!(stopped.code != 0 && stopped.stdout.is_empty(), "{stopped}");
    stopped.says("--pids");
    if w.setup != Setup::Root || stopped.code != 125 {
        assert_eq!(w.try_run("--pids 100", fork).ok(), "all");
    }
}
