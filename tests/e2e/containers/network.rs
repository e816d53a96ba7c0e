//! A container's one way out is its run's proxy.

use sandkeep_testkit::Image::{Busybox, Glibc};
use sandkeep_tests::{World, cases, column, json};

use super::{create, last_step, only_container, snapshot};
use crate::web::{PINS, Web};

cases![
    an_allowed_server_is_reached_and_no_other_and_presets_come_back_on_restore: AS_ROOT_TOO,
    a_change_of_policy_holds_for_a_live_run: EMBEDDED_ONLY,
    runs_that_share_a_container_each_have_a_proxy_and_names: EMBEDDED_ONLY,
    a_secret_reaches_its_endpoint_and_is_in_no_container_or_image: EMBEDDED_ONLY,
];

const PROBE: &str = "for h in a b c; do if wget -qO /dev/null http://$h.test:$PORT/; then echo $h; fi; done | xargs";

fn flags() -> String {
    format!("{PINS} --env PORT")
}

fn an_allowed_server_is_reached_and_no_other_and_presets_come_back_on_restore(w: &mut World) {
    let web = Web::start(w);
    if !create(w, Busybox) {
        return;
    }
    let reachable = || w.try_run(&flags(), PROBE).ok();
    assert_eq!((reachable(), web.connections()), (String::new(), 0));
    web.add(w, "first", "a.test", "");
    assert_eq!(reachable(), "a");
    assert_eq!(column(&last_step(w)["denied"], "host"), json!(["b.test", "c.test"]));

    let direct = "wget -Y off -qO - http://127.0.0.1:$PORT/";
    w.try_run(&flags(), direct).exits(1).says("refused");
    assert_eq!(web.seen().len(), 1);
    assert_eq!(w.try_run("--env PORT --allow localhost:$PORT", direct).ok(), "ok");

    let layers = w.json("policy list");
    snapshot(w, "kept");
    w.host("sandkeep policy remove first");
    web.add(w, "second", "b.test", "");
    w.run("touch /etc/changed");
    assert_eq!(reachable(), "b");
    w.host("sandkeep snapshot restore kept");
    assert_eq!((reachable(), w.json("policy list")), ("a".into(), layers));
}

fn a_change_of_policy_holds_for_a_live_run(w: &mut World) {
    let web = Web::start(w);
    if !create(w, Busybox) {
        return;
    }
    web.add(w, "first", "a.test", "");
    let run = w.start_run(&flags(), PROBE, PROBE);
    w.host("sandkeep policy remove first; sandkeep policy allow b.test:$PORT");
    assert_eq!(run.finish().ok(), "a\nis-waiting\nb");
}

fn runs_that_share_a_container_each_have_a_proxy_and_names(w: &mut World) {
    let web = Web::start(w);
    if !create(w, Busybox) {
        return;
    }
    web.add(w, "first", "a.test", "");
    let both = format!("{PROBE}; nslookup -type=a a.test | grep -c 'Address: 127.6'");
    let older = w.start_run(&flags(), "true", &both);
    assert_eq!(w.try_run(&format!("{} --allow b.test:$PORT", flags()), &both).ok(), "a b\n1");
    assert_eq!(older.finish().ok(), "is-waiting\na\n1");
}

/// Through the proxy that the variables name, and trusting only what the run was given.
const SEND_TOKEN: &str = r#"
const [host, port] = [process.argv[2], process.env.PORT], proxy = new URL(process.env.HTTPS_PROXY);
const tunnel = { host: proxy.hostname, port: proxy.port, method: 'CONNECT', path: `${host}:${port}` };
require('http').request(tunnel).end().on('connect', (_, socket) => {
    const headers = { authorization: `Bearer ${process.env.TOKEN}` };
    require('https').get({ host, port, socket, headers, agent: false }, answer => answer.resume());
});"#;

fn a_secret_reaches_its_endpoint_and_is_in_no_container_or_image(w: &mut World) {
    const SECRET: &str = "hunter2-real-value";
    let web = Web::start(w);
    w.set("TOKEN", SECRET);
    w.set("PLAIN", "hunter2-for-one-run");
    w.write("send.js", SEND_TOKEN);
    if !create(w, Glibc) {
        return;
    }
    let flags = format!("{} --secret TOKEN@a.test:$PORT --allow b.test:$PORT --env PLAIN", flags());
    let script = "node send.js a.test; node send.js b.test; touch /etc/changed
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null || true";
    let ran = w.try_run(&flags, script);
    assert!(!ran.says("TOKEN=sandkeep-").says("PLAIN=hunter2-for-one-run").ok().contains(SECRET));
    let sent: Vec<_> = web.seen().iter().map(|one| one.headers["authorization"].clone()).collect();
    assert_eq!(sent[0], format!("Bearer {SECRET}"));
    assert!(sent[1].starts_with("Bearer sandkeep-"), "{sent:?}");

    let (container, image) = (only_container(w), snapshot(w, "after"));
    let recorded = w.host(&format!("docker inspect {container} {image}; sandkeep events --all"));
    assert!(recorded.contains("FROM_IMAGE") && !recorded.contains("hunter2"), "{recorded}");
}
