//! SSH and signing, with a real server on loopback and keys that stay outside.

use sandkeep_tests::{Process, Value, World, cases, column, json, missing};

use super::with_tools;
use crate::web::{PINS, Web};

cases![
    a_new_user_clones_signs_and_pushes_all_inside: AS_ROOT_TOO,
    the_agent_serves_only_logins_to_the_granted_host: EMBEDDED_ONLY,
    each_kind_of_host_key_is_checked: EMBEDDED_ONLY,
    git_signs_with_gpg_and_nothing_else_does: EMBEDDED_ONLY,
    a_push_over_https_has_the_users_login_as_a_placeholder,
    no_program_that_a_run_wrote_is_started_outside: EMBEDDED_ONLY,
];

const NSS_WRAPPER: &str = "/usr/lib/x86_64-linux-gnu/libnss_wrapper.so";

/// The user has a name, a key in `~/.ssh/key` and no agent.
pub fn user(w: &mut World) -> Option<()> {
    with_tools(w).filter(|()| w.has("ssh ssh-agent"))?;
    if !std::path::Path::new(NSS_WRAPPER).exists() {
        missing("libnss-wrapper");
        return None;
    }
    let name = if w.host("id -u") == "0" { "root" } else { "tester" };
    w.host(&format!(r#"printf '{name}:x:%s:%s::%s:/bin/sh\nsshd:x:9:9::/:/bin/false\n' $(id -u) $(id -g) $HOME > $TOP/passwd; echo "{name}:x:$(id -g):" > $TOP/group"#));
    for (variable, value) in [
        ("LD_PRELOAD", NSS_WRAPPER),
        ("NSS_WRAPPER_PASSWD", "$TOP/passwd"),
        ("NSS_WRAPPER_GROUP", "$TOP/group"),
        ("USER", name),
    ] {
        w.set(variable, value);
    }
    w.host("mkdir -m 700 ../.ssh; ssh-keygen -qt ed25519 -N '' -f ../.ssh/key");
    Some(())
}

/// A server that the user's config calls `alias`, and whose key they know. Returns its port too.
pub fn server(w: &World, alias: &str, key_type: &str, options: &str) -> (Process, u16) {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    w.host(&format!(
        r#"test -e $TOP/{alias} || ssh-keygen -qt {key_type} -N '' -f $TOP/{alias}
        echo "[localhost]:{port} $(cat $TOP/{alias}.pub)" >> ../.ssh/known_hosts
        printf 'Host {alias}\n  HostName localhost\n  Port {port}\n  IdentityFile ~/.ssh/key\n  BatchMode yes\n' >> ../.ssh/config"#
    ));
    // As root, it wants a directory in /run, so it gets a /run of its own.
    let start = format!(
        "exec $TOOLS/sshd/usr/sbin/sshd -De -f /dev/null -h $TOP/{alias} -p {port} -o ListenAddress=127.0.0.1 -o PidFile=none \
         -o StrictModes=no -o AuthorizedKeysFile=$HOME/.ssh/key.pub {options}"
    );
    let mut server = w.spawn(&format!("if [ $(id -u) = 0 ]; then exec unshare -m sh -ec 'mount -t tmpfs run /run; mkdir /run/sshd; {start}'; fi; {start}"));
    server.wait_for("Server listening");
    (server, port)
}

fn uses(w: &World) -> Value {
    Value::from_iter(w.events("--type key.used").into_iter().map(|event| event["data"].clone()))
}

fn a_new_user_clones_signs_and_pushes_all_inside(w: &mut World) {
    let Some(()) = user(w) else { return };
    let (_server, port) = server(w, "forge", "ed25519", "");
    w.host(
        r#"git init -q --bare $TOP/origin.git; git clone -q $TOP/origin.git ../first 2>&1; cd ../first
        echo '{"scripts": {"test": "echo passed"}}' > package.json; git add .; git commit -qm First; git push -q
        echo "tester@home.test $(cat ~/.ssh/key.pub)" > ~/.ssh/signers
        for setting in gpg.format=ssh commit.gpgsign=true user.signingkey=~/.ssh/key gpg.ssh.allowedSignersFile=~/.ssh/signers; do
            git config --global ${setting%=*} ${setting#*=}
        done"#,
    );
    let clone = format!("git clone -q forge:{}/origin.git .", w.top().display());
    w.try_run("", &clone).exits(128).says("--ssh forge");
    assert!(!w.try_run("--ssh forge", &clone).exits(0).stderr.contains("unsigned"));
    w.write(
        ".npmrc",
        "@team:registry=https://npm.team.test/\nregistry=https://registry.npmjs.org/",
    );
    let proposed = w.sandkeep("init");
    proposed.exits(0).says("init --ssh").says("init --sign").says("policy allow npm.team.test");
    assert!(!proposed.stderr.contains("npmjs"), "{proposed}");
    w.sandkeep("init --yes --ssh --sign").exits(0).says("Added npm, SSH to forge, signing");
    assert!(w.read("sandkeep.yaml").ends_with("presets: [npm]\nssh: [forge]\nsign: true"));

    let day = "npm install --offline --no-audit; npm test; git add .; git commit -qm Second; git tag -sm One v1
        git verify-commit HEAD; git push -q --tags origin main; ! grep -rs 'PRIVATE KEY' ~/.ssh /.sandkeep";
    let ran = w.try_run("", day);
    assert!(
        !ran.exits(0).says("passed").stderr.contains("set aside")
            && !ran.stderr.contains("unsigned"),
        "{ran}"
    );
    w.host("cd $TOP/origin.git; git verify-commit main; git verify-tag v1");
    let host = format!("localhost:{port}");
    assert_eq!(column(&uses(w), "target"), json!([host, "commit", "tag", host]));

    w.host("sandkeep trust --revoke");
    w.try_run("", "git commit -q --allow-empty -m Third")
        .exits(0)
        .says("are unsigned; `--sign`")
        .says("`sandkeep trust`");
}

fn the_agent_serves_only_logins_to_the_granted_host(w: &mut World) {
    let Some(()) = user(w) else { return };
    let [(_first, _), (_second, other)] =
        ["forge", "other"].map(|alias| server(w, alias, "ed25519", ""));
    let mut agent = w.spawn("exec ssh-agent -D -a $TOP/agent");
    agent.wait_for("Agent pid");
    w.set("SSH_AUTH_SOCK", "$TOP/agent");
    w.host("ssh-add ../.ssh/key; rm ../.ssh/key; cp ../.ssh/key.pub .");
    let try_with =
        |script: &str| w.try_run(&format!("--ssh forge --allow localhost:{other}"), script);
    try_with("ssh forge echo in").exits(0).says("in\n");
    let elsewhere =
        format!("ssh -o StrictHostKeyChecking=no -o BatchMode=yes -p {other} localhost true");
    try_with(&elsewhere).exits(255).says("that host was not granted");
    w.try_run("--ssh other", &elsewhere).exits(0);
    // The user knows that server only as `localhost`.
    let by_address = format!("ssh -o BatchMode=yes -p {other} 127.0.0.1 true");
    for flags in ["--ssh other".to_owned(), format!("--ssh 127.0.0.1:{other}")] {
        w.try_run(&flags, &by_address).exits(0);
    }
    w.try_run("--ask", "ssh other true").exits(255).says("--ssh other");
    try_with("ssh-keygen -Y sign -n git -f key.pub < key.pub").exits(255).says("only to log in");
    try_with("ssh-add -D").exits(1).says("cannot change your SSH agent");
    assert_eq!(w.host("ssh-add -l | wc -l"), "1");
    let refused =
        Vec::from_iter(uses(w).as_array().unwrap().iter().map(|it| it["refusal"].is_string()));
    assert_eq!(refused[..7], [false, true, false, false, false, true, true]);

    w.sandkeep("run --ssh localhost:1 -- true").refuses(125, "known_hosts has no key");
    w.sandkeep("run --ssh '*.a.test' -- true").refuses(125, "no wildcard");
}

fn each_kind_of_host_key_is_checked(w: &mut World) {
    let Some(()) = user(w) else { return };
    for (alias, kind) in [("rsa", "rsa"), ("p256", "ecdsa"), ("p384", "ecdsa -b 384")] {
        let _server = server(w, alias, kind, "");
        w.try_run(&format!("--ssh {alias}"), &format!("ssh {alias} true")).exits(0);
    }
    w.host("cd $TOP; for key in authority certified; do ssh-keygen -qt ed25519 -N '' -f $key; done; ssh-keygen -qs authority -I a -hn localhost certified.pub");
    let _server = server(w, "certified", "ed25519", "-o HostCertificate=$TOP/certified-cert.pub");
    w.host(r#"echo "@cert-authority * $(cat $TOP/authority.pub)" > ../.ssh/known_hosts; ssh-keygen -qH 2>&1"#);
    w.try_run("--ssh certified", "ssh certified true").exits(0);
}

fn git_signs_with_gpg_and_nothing_else_does(w: &mut World) {
    if !w.has("gpg gpg-agent") {
        return;
    }
    w.host("mkdir -m 700 ../.gnupg");
    let _agent = w.spawn("exec gpg-agent --daemon cat");
    w.host("gpg --batch --passphrase '' --quick-generate-key 'Tester <tester@home.test>' ed25519; git init -q; git config commit.gpgsign true");
    w.try_run("--sign", "git commit -q --allow-empty -m Signed; git verify-commit HEAD").exits(0);
    w.host("git verify-commit HEAD");
    w.try_run("--sign", "echo 'I owe you' | $(git config gpg.openpgp.program) -bsau me")
        .exits(1)
        .says("only git's commits and tags");
    assert_eq!(w.try_run("--sign", "gpg --list-secret-keys").ok(), "");
    w.try_run("", "git commit -q --allow-empty -m Unsigned").exits(0).says("`--sign`");
    assert_eq!(column(&uses(w), "target"), json!(["commit", null]));
    w.host("gpgconf --kill gpg-agent");
}

fn a_push_over_https_has_the_users_login_as_a_placeholder(w: &mut World) {
    let web = Web::start(w);
    w.host("git config --global credential.helper store");
    w.write("../.git-credentials", web.fill("https://me:hush-token@a.test:PORT\n"));
    w.write(
        "../forge.yaml",
        web.preset("forge", "a.test", "") + &web.fill("git_credentials: ['a.test:PORT']"),
    );
    let script = web.fill(
        r#"answer=$(printf 'url=https://a.test:PORT/\n' | git credential fill); echo "$answer"; env; cat ~/.git*
        curl -sf -u "me:${answer##*password=}" https://a.test:PORT/echo"#,
    );
    let seen = w.try_run(&format!("{PINS} --preset ../forge.yaml"), &script).ok();
    assert!(
        seen.contains("username=me\npassword=sandkeep-") && !seen.contains("hush-token"),
        "{seen}"
    );
    assert_eq!(
        web.seen()[0].headers["authorization"],
        format!("Basic {}", w.host("printf me:hush-token | base64"))
    );
}

fn no_program_that_a_run_wrote_is_started_outside(w: &mut World) {
    w.set("PATH", "$TOP/home/project/bin:$PATH");
    w.run(r#"git init -q; mkdir bin; for name in git ssh gpg gh; do printf '#!/bin/sh\ntouch %s\n' "$PWD/ran" > bin/$name; done; chmod +x bin/*"#);
    w.write(
        "../keys.yaml",
        "{preset: {name: mine}, ssh: ['localhost:1'], sign: true, git_credentials: [a.test]}",
    );
    w.sandkeep("run --preset ../keys.yaml -- true").exits(0).says("no SSH to localhost:1");
    w.sandkeep("init").exits(0);
    w.host(
        "mkdir ../other; cd ../other; sandkeep run --preset ../keys.yaml -- true; sandkeep init",
    );
    assert!(!w.exists("ran"));
    w.host("git; test -e ran");
}
