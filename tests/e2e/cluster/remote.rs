//! A command for another node works as it does here.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustix::process::Signal;
use sandkeep_tests::{Process, World, cases, column, json, text, wait_until};

use super::{start_node, url};
use crate::projects::noise;
use crate::web::{PINS, Web};

cases![
    variables_presets_and_the_git_identity_are_the_callers: NATS_ONLY,
    a_secret_is_the_callers_and_never_readable_on_the_bus: NATS_ONLY,
    a_run_has_a_real_terminal: NATS_ONLY,
    published_ports_are_on_the_callers_loopback: NATS_ONLY,
    commands_that_read_the_workspace_read_the_nodes: NATS_ONLY,
    a_plans_file_is_the_callers: NATS_ONLY,
    a_run_outlasts_a_suspended_client_and_a_node_that_is_down_is_named: NATS_ONLY,
    a_client_that_is_no_node_can_check_and_prune: NATS_ONLY,
    keys_stay_with_the_caller_and_a_directory_that_the_node_lacks_is_named: NATS_ONLY,
];

/// The sandbox `far`, on a node that has a home of its own and cannot see the caller's directory `$TOP/own`.
/// Returns its workspace too.
fn far(w: &mut World, variables: &str) -> ([Process; 2], String) {
    w.host("mkdir $TOP/own $TOP/node-home; printf '[user]\nname = Node\nemail = node@node.test\n' > $TOP/node-home/.gitconfig");
    let hidden = "unshare --map-current-user --keep-caps --mount sh -ec 'mount -t tmpfs none $TOP/own; exec setpriv --ambient-caps=-all --inh-caps=-all \"$@\"' -";
    let node = ["snapshot", "runtime"].map(|service| {
        let own = format!(
            "SANDKEEP_NATS_URL={} SANDKEEP_NODE=other SANDKEEP_HOME=$TOP/other HOME=$TOP/node-home",
            url(w, service)
        );
        let mut service =
            w.spawn(&format!("cd /; {own} {variables} exec {hidden} sandkeep-{service}"));
        service.wait_for("is ready");
        service
    });
    w.set("SANDKEEP_NODE", "laptop");
    (node, text(&w.json("create far --node other")["workspace"]).to_owned())
}

fn variables_presets_and_the_git_identity_are_the_callers(w: &mut World) {
    let (_node, workspace) = far(w, "WORD=nodes ONLY_THERE=1");
    w.set("WORD", "callers");
    let preset = "preset: {name: words}\nenv: {allow: [WORD]}";
    w.write("../../own/words.yaml", preset);
    w.write(&format!("{workspace}/there.yaml"), preset);
    let word = |flags: &str| w.try_run(&format!("-n far {flags}"), "echo ${WORD-unset}").ok();
    assert_eq!(word(""), "unset");
    assert_eq!(word("--env WORD"), "callers");
    assert_eq!(word("--env node:WORD"), "nodes");
    assert_eq!(word("--preset $TOP/own/words.yaml"), "callers");
    assert_eq!(word(&format!("--preset node:{workspace}/there.yaml")), "nodes");
    w.try_run("-n far --preset node:$TOP/own/words.yaml", "true").exits(125).says("No such file");
    w.try_run("-n far --env ONLY_THERE", "true").refuses(125, "not set").says("`node:`");

    w.try_run("-n far --env SANDKEEP_NATS_URL", "true").refuses(125, "way into the cluster");
    assert_eq!(w.host("LANG=C.UTF-8 sandkeep -n far run -- printenv LANG"), "C.UTF-8");

    let commit = "git init -q; git commit -q --allow-empty -m a; git log -1 --format='%an %ce'";
    assert_eq!(w.try_run("-n far", commit).ok(), "Tester tester@home.test");
    let local = format!("git config user.name Local; {commit}; git config --unset user.name");
    assert_eq!(w.try_run("-n far", &local).ok(), "Local tester@home.test");
    w.host("rm ../.gitconfig");
    assert_eq!(w.try_run("-n far", commit).ok(), "Node node@node.test");
}

/// Puts a relay before NATS for later commands. Returns all that they have sent through it.
fn overhear(w: &mut World) -> Arc<Mutex<Vec<u8>>> {
    let (listener, url) = (TcpListener::bind("127.0.0.1:0").unwrap(), url(w, "client"));
    let (login, server) = url.rsplit_once('@').unwrap();
    w.set("SANDKEEP_NATS_URL", &format!("{login}@{}", listener.local_addr().unwrap()));
    let (heard, server) = (Arc::<Mutex<Vec<u8>>>::default(), server.to_owned());
    let all = Arc::clone(&heard);
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&server).unwrap();
            for (mut from, mut to) in [(&client, &server), (&server, &client)]
                .map(|(a, b)| (a.try_clone().unwrap(), b.try_clone().unwrap()))
            {
                let (heard, mut buffer) = (Arc::clone(&heard), vec![0; 1 << 16]);
                thread::spawn(move || {
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        heard.lock().unwrap().extend(&buffer[..length]);
                        let _ = to.write_all(&buffer[..length]);
                    }
                    to.shutdown(Shutdown::Both)
                });
            }
        }
    });
    all
}

fn a_secret_is_the_callers_and_never_readable_on_the_bus(w: &mut World) {
    let web = Web::start(w);
    let _far = far(w, "TOKEN=the-nodes-token");
    w.set("TOKEN", "the-callers-token");
    let heard = overhear(w);
    let script = web.fill("curl -sfo /dev/null -H \"Authorization: Bearer $TOKEN\" https://a.test:PORT/; echo $TOKEN; echo plain-$((1+1))");
    for (name, sent) in
        [("TOKEN", "Bearer the-callers-token"), ("node:TOKEN", "Bearer the-nodes-token")]
    {
        let printed = w
            .try_run(
                &format!("-n far {PINS} --secret {name}@a.test:$PORT --env GIVEN=the-given-value"),
                &script,
            )
            .ok();
        assert!(!printed.contains("-token"), "{printed}");
        assert_eq!(web.seen().pop().unwrap().headers["authorization"], sent);
    }
    let heard = String::from_utf8_lossy(&heard.lock().unwrap()).into_owned();
    assert!(
        heard.contains("plain-2")
            && !heard.contains("callers-token")
            && !heard.contains("given-value")
    );
    w.try_host("grep -r $TOKEN $TOP/other").exits(1);
    w.try_run("-n far --secret UNSET@a.test", "true").refuses(125, "not set");

    w.write(
        "../stored.yaml",
        "preset: {name: stored}\ncredentials: {TOKEN: [b.test], MINE: [b.test]}",
    );
    w.host("sandkeep -n far policy add --from-file ../stored.yaml");
    w.try_run("-n far --secret TOKEN@a.test", "true")
        .refuses(125, "also send your TOKEN to b.test");
    w.set("MINE", "unsent");
    w.try_run("-n far --secret TOKEN@a.test --secret TOKEN@b.test", "true")
        .exits(0)
        .says("MINE is not set on the node");
}

fn a_run_has_a_real_terminal(w: &mut World) {
    let (_node, workspace) = far(w, "TERM=dumb");
    let Some(terminal) = w.terminal() else { return };
    terminal.enter("stty -g > ../modes; echo was=$TERM=; sandkeep -n far run -- env PS1='far> ' bash --norc; echo ended=$? $(stty -g | cmp - ../modes; echo $?)");
    terminal.wait_for("\nfar>");
    terminal.enter("echo size=$(stty size) $(test $TERM != dumb && echo capable)");
    terminal.wait_for("size=30 100 capable");
    terminal.resize(90, 25);
    wait_until("it has the new size", || {
        terminal.enter("clear; echo size=$(stty size)");
        terminal.screen().contains("size=25 90")
    });
    terminal.enter("sh -c 'echo sleeping-$((1+1)); exec sleep 600'");
    terminal.wait_for("sleeping-2");
    terminal.press("C-c");
    terminal.wait_for("^C");
    terminal.enter("echo status=$?; echo true > .envrc; exit 7");
    terminal.wait_for("status=130");
    terminal.wait_for("Accept it?");
    terminal.enter("y");
    terminal.wait_for("ended=7 0");
    assert_eq!(w.read(&format!("{workspace}/.envrc")), "true");
}

fn published_ports_are_on_the_callers_loopback(w: &mut World) {
    if !w.has("python3 curl") {
        return;
    }
    let (_node, workspace) = far(w, "");
    w.host(&noise(&format!("{workspace}/large"), 3000));
    let fetch = |url: &str| {
        wait_until("it is served", || {
            w.try_host(&format!("curl -sf {url}/large | cmp - {workspace}/large")).code == 0
        })
    };
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, serve) = (taken.local_addr().unwrap().port(), "python3 -m http.server 8000");
    let url = format!("http://127.0.0.1:{port}");
    w.try_run(&format!("-n far --publish {port}:8000"), "touch started").refuses(125, "in use");
    assert_eq!(w.json("-n far log"), json!([]));
    drop(taken);

    let run = w.start_run(&format!("-n far --publish {port}:8000"), &format!("{serve} &"), "true");
    fetch(&url);
    // The node has it on a port of its own choosing, so it is this command that listens.
    assert_ne!(w.json("ps")[0]["ports"][0]["host_port"], port);
    run.finish().exits(0).says(&url);

    let id = w
        .sandkeep(&format!("-n far run --detach --publish {port}:8000 -- {serve}"))
        .says(&url)
        .ok();
    let later = w.host("sandkeep -n far publish 8000");
    for url in [&url, &later] {
        fetch(url);
    }
    w.host(&format!("sandkeep stop {id}"));
    wait_until("both have closed", || {
        [&url, &later].iter().all(|url| TcpStream::connect(&url["http://".len()..]).is_err())
    });
}

fn commands_that_read_the_workspace_read_the_nodes(w: &mut World) {
    let (_node, workspace) = far(w, "WORD=nodes");
    w.host(&format!(
        "cd {workspace}; touch Cargo.lock; echo 'env: {{allow: [WORD]}}' > sandkeep.yaml"
    ));
    let json = |command: &str| {
        w.try_host(&format!(
            "mkdir -p $TOP/own/here; cd $TOP/own/here; sandkeep -n far --json {command}"
        ))
        .json()
    };
    assert_eq!(json("init --yes")["error"]["kind"], "refused");
    assert_eq!(json("policy show")["project"]["trusted"], false);
    assert_eq!(json("trust")["trusted"], true);
    assert_eq!(column(&json("init --yes")["presets"], "name"), json!(["cargo"]));
    assert_eq!(json("policy show")["project"]["trusted"], true);
    assert_eq!(json("policy check --write file")["allowed"], true);
    assert_eq!(json("policy check --write /etc/file")["allowed"], false);
    assert_eq!(json("status")["covered"]["entries"], 2);
    assert_eq!(json("run --fork try -- touch tried")["files_changed"], 1);
    assert!(w.host("sandkeep diff try --stat").contains("tried"));
    assert_eq!(json("run --cwd absent -- true")["error"]["kind"], "usage");
    assert_eq!(json("rebuild")["node"], "other");
    assert_eq!(w.try_run("-n far", "echo $WORD").ok(), "nodes");
    assert_eq!(json("trust --revoke")["trusted"], false);
}

fn a_plans_file_is_the_callers(w: &mut World) {
    let (_node, workspace) = far(w, "");
    let plan = "{name: a, resources: {r: {type: fs-directory, path: .}}, steps: [{on: r, run: 'git config user.name > made'}]}";
    w.host("mkdir $TOP/own/here");
    w.write("../../own/here/plan.yaml", plan);
    w.try_host("cd $TOP/own/here; sandkeep -n far plan run plan.yaml").exits(0).says("is applied");
    assert_eq!(w.read(&format!("{workspace}/made")), "Tester");
    w.host("mkdir $TOP/own/here/ops");
    w.write("../../own/here/ops/plan.yaml", plan.replace("path: .", "path: .."));
    let explain = |line: &str| {
        w.try_host(&format!("cd $TOP/own/here; {line} plan explain --json $PWD/plan.yaml"))
    };
    let explained =
        w.try_host("cd $TOP/own/here; sandkeep -n far plan explain --json ops/plan.yaml");
    assert_eq!(explained.json()["paths"]["r"], workspace);
    assert_eq!(explain("cd ops; sandkeep -n far").json()["error"]["kind"], "refused");
    w.sandkeep("-n far plan explain node:$TOP/own/here/plan.yaml").exits(1).says("No such file");
    w.write(&format!("{workspace}/plan.yaml"), plan);
    assert_eq!(
        w.json(&format!("-n far plan explain node:{workspace}/plan.yaml"))["paths"]["r"],
        workspace
    );
}

fn a_run_outlasts_a_suspended_client_and_a_node_that_is_down_is_named(w: &mut World) {
    let ([_snapshot, mut runtime], _) = far(w, "");
    let mut run = w.spawn("exec sandkeep -n far run -- sh -c 'echo ready; read word; echo $word'");
    run.wait_for("ready");
    run.signal(Signal::TSTP);
    wait_until("it has stopped", || {
        w.host(&format!("cut -d' ' -f3 /proc/{}/stat", run.id())) == "T"
    });

    // A client that is stopped without a word loses its run, so by then a lease has passed.
    let mut silent = w.spawn("exec sandkeep -n far run -- sh -c 'echo ready; sleep 600'");
    silent.wait_for("ready");
    silent.signal(Signal::STOP);
    wait_until("only the first is live", || w.json("ps").as_array().unwrap().len() == 1);
    silent.signal(Signal::KILL);
    run.signal(Signal::CONT);
    run.send("resumed");
    assert_eq!(run.finish().ok(), "ready\nresumed");

    let id = w.sandkeep("-n far run --detach -- true").ok();
    w.host(&format!("sandkeep wait {id}"));
    runtime.signal(Signal::TERM);
    let _ = runtime.finish();
    w.sandkeep("ps").exits(0).says("nodes that are down are not listed: other");
    w.sandkeep(&format!("wait {id}")).refuses(1, "down: other");
}

fn a_client_that_is_no_node_can_check_and_prune(w: &mut World) {
    let _other = start_node(w, "other", "");
    w.host("touch file; sandkeep snapshot create; sandkeep create far --node other; sandkeep -n far snapshot create");
    let stored = |flags: &str, w: &World| {
        w.json(&format!("{flags} snapshot prune"))["stored_bytes"].as_u64().unwrap()
    };
    let both = stored("", w) + stored("--node other", w);
    w.set("SANDKEEP_NODE", "laptop");
    assert_eq!(stored("", w), both);
    assert_eq!(w.json("snapshot verify")["snapshots"], 2);
    w.sandkeep("doctor").exits(0).says("all four answer");
}

fn keys_stay_with_the_caller_and_a_directory_that_the_node_lacks_is_named(w: &mut World) {
    let _node = far(w, "");
    w.try_run("-n far --sign", "touch ran").refuses(125, "do not reach a run on another node");
    w.write("../signing.yaml", "preset: {name: signing}\nsign: true");
    w.host("sandkeep -n far policy add --from-file ../signing.yaml");
    let ran = w.try_run("-n far", "test ! -e ran");
    ran.exits(0).says("do not reach a run on another node; give it a token with `--secret`");

    w.host("mkdir $TOP/own/work");
    w.try_host("cd $TOP/own/work; sandkeep --node other trust").refuses(1, "the node other has no");
}
