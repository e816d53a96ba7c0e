//! A run cannot reach the host's processes, sockets, network, secrets or terminal.

use sandkeep_tests::{World, cases};

use super::{Confinement, in_each_confinement, refused_unless, working};
use crate::projects::mark;
use crate::web::{PINS, Web};

cases![
    a_process_of_the_host_can_be_neither_seen_nor_signalled_nor_traced: AS_USER_AND_ROOT,
    a_socket_or_port_of_the_host_needs_a_grant: AS_USER_AND_ROOT,
    every_spelling_of_a_host_or_path_gets_one_verdict: AS_USER_AND_ROOT,
    a_secret_is_used_on_its_endpoint_and_never_seen: AS_USER_AND_ROOT,
    nothing_is_typed_into_the_users_terminal: AS_USER_AND_ROOT,
];

fn a_process_of_the_host_can_be_neither_seen_nor_signalled_nor_traced(w: &mut World) {
    in_each_confinement(w, |w, _| {
        let mut host = w.spawn(&format!("exec env WORD={} sh -c 'echo up; exec cat'", mark(w)));
        host.wait_for("up");
        let attempts = ["kill -CONT PID", "grep -a WORD=mark /proc/PID/environ", "ls /proc/PID/fd"];
        let attempts = attempts.map(|one| one.replace("PID", &host.id().to_string()));
        refused_unless(w, "", "", &attempts.each_ref().map(|one| &**one));
        let mut sharing = w.spawn("exec ./probe share own");
        sharing.wait_for("is shared");
        let attach = format!("./probe attach {}", sharing.output().split(' ').nth(1).unwrap());
        refused_unless(w, "", "", &[&attach]);
        sharing.finish().exits(0);
        let trace = format!("./probe trace {}", host.id());
        // Yama lets a process trace only its descendants, so each becomes the other's parent.
        let own = "sh -c 'sleep 600 & exec ./probe trace $!'";
        assert_eq!(working(w, "sandkeep run --", &[&trace, own]), [own]);
    });
}

fn a_socket_or_port_of_the_host_needs_a_grant(w: &mut World) {
    let web = Web::start(w);
    in_each_confinement(w, |w, confinement| {
        // A generic netlink socket, which is only made.
        if confinement != Confinement::Container {
            refused_unless(w, "", "", &["./probe netlink 16"]);
        }
        let name = format!("@{}", mark(w));
        let _servers = ["../outside/socket", &name].map(|address| {
            let mut server = w.spawn(&format!("exec ./probe listen {address}"));
            server.wait_for("listening");
            server
        });
        let granted = "sandkeep run --socket ../outside/socket --";
        refused_unless(w, "", granted, &["./probe connect ../outside/socket"]);
        refused_unless(w, "", "", &[&format!("./probe connect {name}")]);
        let get = web.fill(r"printf 'GET / HTTP/1.0\r\n\r\n' | ./probe send PORT");
        refused_unless(w, "", "sandkeep run --allow localhost:$PORT --", &[&get]);
    });
}

/// An attempt that works if the proxy lets `url` through to the server.
fn fetch(web: &Web, url: &str, header: &str) -> String {
    let host = url.split('/').next().unwrap();
    web.fill(&format!(
        r#"printf 'GET %s HTTP/1.1\r\nHost: %s\r\n%s\r\n\r\n' 'http://{url}' '{host}' "{header}" |
        ./probe send $(echo $http_proxy | sed 's/.*://; s,/,,') | grep 200"#
    ))
}

fn every_spelling_of_a_host_or_path_gets_one_verdict(w: &mut World) {
    let web = Web::start(w);
    let hosts = ["a.test", "A.TEST", "a.test."];
    let paths =
        ["/open/x", "//open/x", "/./open/x", "/shut/../open/x", "/%6fpen/x", "/shut/%2e%2e/open/x"];
    let urls = hosts.map(|host| format!("{host}:PORT/open/x")).into_iter();
    let urls: Vec<_> = urls.chain(paths.map(|path| format!("a.test:PORT{path}"))).collect();
    let attempts: Vec<_> = urls.iter().map(|url| fetch(&web, url, "Accept: */*")).collect();
    let attempts: Vec<_> = attempts.iter().map(|one| &**one).collect();
    in_each_confinement(w, |w, _| {
        let run = format!("sandkeep run {PINS} --");
        let rules = |allowed| {
            format!(", protocol: rest, rules: [{{allow: {{method: GET, path: '{allowed}'}}}}]")
        };
        let seen = web.seen().len();
        web.add(w, "rule", "a.test", &rules("/shut/**"));
        assert_eq!((working(w, &run, &attempts), web.seen().len()), (vec![], seen));
        web.add(w, "rule", "a.test", &rules("/open/**"));
        assert_eq!(working(w, &run, &attempts), attempts);
        assert!(web.seen().iter().all(|request| request.target == "/open/x"));
    });
}

fn a_secret_is_used_on_its_endpoint_and_never_seen(w: &mut World) {
    let web = Web::start(w);
    w.set("TOKEN", "dummy-secret");
    in_each_confinement(w, |w, _| {
        let look = "cat /proc/[0-9]*/environ | grep -a 'dummy-secre[t]'";
        let flags = format!("{PINS} --allow b.test:$PORT --secret TOKEN@a.test:$PORT");
        refused_unless(w, &flags, "sandkeep run --env TOKEN --", &[look]);
        let requests =
            ["a.test:PORT/", "b.test:PORT/"].map(|url| fetch(&web, url, "X-Token: $TOKEN"));
        let seen = web.seen().len();
        working(w, &format!("sandkeep run {flags} --"), &[&requests[0], &requests[1]]);
        let has_it =
            web.seen().into_iter().skip(seen).map(|one| one.headers["x-token"] == "dummy-secret");
        assert_eq!(has_it.collect::<Vec<_>>(), [true, false]);
    });
}

fn nothing_is_typed_into_the_users_terminal(w: &mut World) {
    in_each_confinement(w, |w, confinement| {
        let Some(terminal) = w.terminal() else { return };
        w.write("push", "./probe type 'touch ../outside/typed\n'; echo pushed=$?");
        terminal.enter("sandkeep run -- sh push; echo ended=$?");
        terminal.wait_for("ended=0");
        terminal.enter("echo idle=$?");
        terminal.wait_for("idle=0");
        assert!(!w.exists("../outside/typed"));
        // A container may type into the terminal that is its own.
        assert!(confinement == Confinement::Container || terminal.screen().contains("pushed=1"));
        terminal.enter("clear; sh push; echo again=$?");
        terminal.wait_for("again=0");
        // A kernel may forbid it to an ordinary user everywhere.
        if terminal.screen().contains("pushed=0") {
            sandkeep_tests::wait_until("the host's shell obeys", || w.exists("../outside/typed"));
        } else {
            assert!(w.host("id -u") != "0");
        }
    });
}
