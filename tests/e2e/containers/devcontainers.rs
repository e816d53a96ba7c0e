//! `create --devcontainer`, and what waits for `trust`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use sandkeep_testkit::EchoServer;
use sandkeep_tests::{Value, World, cases, json, missing};

use super::{
    BUSYBOX, assert_nothing_is_made, describe, engine_has, has_capability, has_engine, sandbox_id,
    snapshot,
};
use crate::agents::installed;
use crate::projects::mark;

cases![
    users_variables_and_mounts_inside_need_no_trust: EMBEDDED_ONLY,
    whatever_reaches_the_host_waits_for_trust_in_that_very_file: EMBEDDED_ONLY,
    a_link_that_a_run_plants_is_never_mounted: EMBEDDED_ONLY,
    a_volume_that_exists_needs_trust_and_is_neither_restored_nor_removed: EMBEDDED_ONLY,
    a_dockerfile_with_a_local_feature_and_lifecycle_commands_is_built_and_used: EMBEDDED_ONLY,
    a_feature_that_adds_a_privilege_needs_trust_again: EMBEDDED_ONLY,
    only_post_start_runs_again_after_a_restore_and_its_server_is_forwarded: EMBEDDED_ONLY,
];

const CREATE: &str = "create box --devcontainer";

#[track_caller]
fn assert_waits_for_trust(w: &World, asked: &[&str]) {
    let ran = w.sandkeep(CREATE);
    ran.refuses(1, "sandkeep trust");
    assert_nothing_is_made(w);
    let trusted = w.sandkeep("trust");
    for request in asked {
        ran.says(request);
        trusted.exits(0).says(request);
    }
}

fn users_variables_and_mounts_inside_need_no_trust(w: &mut World) {
    if !has_engine() {
        return;
    }
    describe(
        w,
        json!({
            "remoteUser": "dev",
            "containerEnv": { "WHERE": "${containerWorkspaceFolder}" },
            "remoteEnv": { "BOTH": "${localWorkspaceFolderBasename}-${containerEnv:FROM_IMAGE}" },
            "mounts": [{ "source": "cache", "target": "/cache", "type": "volume" }],
        }),
    );
    w.host("sed -i '1a // A comment' .devcontainer/devcontainer.json");
    w.sandkeep(CREATE).exits(0);
    assert_eq!(
        w.run("touch file ~/file; echo $(id -un) $PWD $WHERE $BOTH"),
        "dev /workspaces/project /workspaces/project project-yes"
    );
    assert_eq!(w.host("find file -uid $(id -u)"), "file");
    assert_eq!(w.host("mkdir src; cd src; sandkeep run -- pwd"), "/workspaces/project/src");
    assert_eq!(w.run("grep -c ' /cache ' /proc/mounts"), "1");
    assert!(engine_has(w, "volume", &format!("sandkeep-{}-cache", sandbox_id(w))));
    assert!(!engine_has(w, "volume", "cache"));
}

fn whatever_reaches_the_host_waits_for_trust_in_that_very_file(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.set("TOKEN", "sentinel-value");
    w.host("mkdir ../outside; echo sentinel-content > ../outside/file");
    let mut settings = json!({
        "initializeCommand": "touch ../initialized",
        "mounts": ["source=${localEnv:HOME}/outside,target=/outside,type=bind"],
        "remoteEnv": { "GIVEN": "${localEnv:TOKEN}" },
    });
    describe(w, settings.clone());
    assert_waits_for_trust(w, &["touch ../initialized", "/outside", "TOKEN"]);
    settings["runArgs"] = json!(["--cap-add", "SYS_PTRACE"]);
    describe(w, settings);
    assert_waits_for_trust(w, &["SYS_PTRACE"]);
    assert!(!w.exists("../initialized"));

    w.sandkeep(CREATE).exits(0);
    assert!(w.exists("../initialized") && has_capability(w, SYS_PTRACE));
    assert_eq!(w.run("echo $(cat /outside/file) $GIVEN"), "sentinel-content sentinel-value");
    assert!(!w.host("sandkeep events --all").contains("sentinel-value"));
}

fn a_link_that_a_run_plants_is_never_mounted(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.host("mkdir -p ../shared/sub ../outside; touch ../shared/sub/given ../outside/sentinel-name");
    let bind =
        |name: &str, at: &str| format!("source=${{localEnv:HOME}}/{name},target={at},type=bind");
    describe(w, json!({ "mounts": [bind("shared", "/shared"), bind("shared/sub", "/sub")] }));
    w.host(&format!("sandkeep trust; sandkeep {CREATE}"));
    assert_eq!(w.run("ls /sub; mv /shared/sub /shared/old; ln -s ../outside /shared/sub"), "given");
    w.try_run("", "ls /sub").refuses(125, "symlink");
    w.sandkeep("rebuild").refuses(1, "could have made a link");
}

fn a_volume_that_exists_needs_trust_and_is_neither_restored_nor_removed(w: &mut World) {
    if !has_engine() {
        return;
    }
    let volume = w.host(&format!("docker volume create {}", mark(w)));
    describe(w, json!({ "mounts": [format!("source={volume},target=/theirs,type=volume")] }));
    assert_waits_for_trust(w, &[&volume]);
    w.sandkeep(CREATE).exits(0);
    w.sandkeep("status").exits(0).says(&volume);
    snapshot(w, "before");
    w.run("echo written | tee /etc/file /theirs/file");
    w.host("sandkeep snapshot restore before");
    assert_eq!(w.run("test ! -e /etc/file; cat /theirs/file"), "written");
    w.host("sandkeep destroy box --purge");
    assert_eq!(w.host(&format!("docker volume rm {volume}")), volume);
}

const SYS_PTRACE: u32 = 19;

/// What a test holds while it builds with the reference CLI.
pub struct Building {
    /// The CLI gives every build's scratch image the same name.
    _turn: MutexGuard<'static, ()>,
    /// It looks online for a list of banned features, and gets no further than this.
    _proxy: EchoServer,
}

/// Writes the feature `./tool`, which installs a program that prints its option `word`.
pub fn write_feature(w: &mut World, mut feature: Value) -> Option<Building> {
    static TURN: Mutex<()> = Mutex::new(());
    let programs = installed().join("node_modules/.bin");
    if !programs.join("devcontainer").exists() {
        missing("the devcontainer CLI that .ci/install-agents installs");
        return None;
    }
    let proxy = EchoServer::start("127.0.0.1");
    w.set("https_proxy", &format!("http://127.0.0.1:{}", proxy.port()));
    // It asks for the user's name, and the tests' user has none.
    w.host("mkdir ../shims; printf '#!/bin/sh\necho tester\n' > ../shims/id; chmod +x ../shims/id");
    w.set("PATH", &format!("$TOP/home/shims:{}:$PATH", programs.display()));
    (feature["id"], feature["version"]) = ("tool".into(), "1.0.0".into());
    feature["options"] = json!({ "word": { "type": "string", "default": "plain" } });
    w.host("mkdir -p .devcontainer/tool");
    w.write(".devcontainer/tool/devcontainer-feature.json", feature.to_string());
    w.write(
        ".devcontainer/tool/install.sh",
        "#!/bin/sh\nprintf '#!/bin/sh\\necho %s\\n' $WORD > /bin/tool; chmod 755 /bin/tool\n",
    );
    (has_engine() && w.has("node")).then(|| Building {
        _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
        _proxy: proxy,
    })
}

fn a_dockerfile_with_a_local_feature_and_lifecycle_commands_is_built_and_used(w: &mut World) {
    let feature = json!({ "containerEnv": { "FROM_FEATURE": "yes" } });
    let Some(_building) = write_feature(w, feature) else { return };
    let dockerfile = format!("FROM {BUSYBOX}\nARG WORD\nRUN echo $WORD > /etc/built\n");
    w.write(".devcontainer/Dockerfile", dockerfile);
    describe(
        w,
        json!({
            "build": { "dockerfile": "Dockerfile", "args": { "WORD": mark(w) } },
            "features": { "./tool": { "word": "chosen" } },
            "onCreateCommand": "tool >> /etc/ran",
            "updateContentCommand": ["sh", "-c", "echo \"$0\" >> /etc/ran", "$unexpanded"],
            // Each waits for the other, so they must run side by side.
            "postCreateCommand": {
                "a": "touch /etc/a; until [ -e /etc/b ]; do sleep 0.01; done; echo post >> /etc/ran",
                "b": "touch /etc/b; until [ -e /etc/a ]; do sleep 0.01; done; pwd > where",
            },
        }),
    );
    assert_waits_for_trust(w, &["Dockerfile"]);
    w.sandkeep(CREATE).exits(0);
    assert_eq!(w.read("where"), "/workspaces/project");
    let state = "echo $FROM_FEATURE $(cat /etc/built /etc/ran) $(tool)";
    let made = format!("yes {} chosen $unexpanded post chosen", mark(w));
    assert_eq!(w.run(state), made);
    w.run("rm /bin/tool /etc/ran");
    w.host("sandkeep undo");
    assert_eq!(w.run(state), made);
    w.run("rm /bin/tool; echo later >> /etc/ran");
    w.sandkeep("rebuild").exits(0);
    assert_eq!(w.run(state), made);
}

fn a_feature_that_adds_a_privilege_needs_trust_again(w: &mut World) {
    let Some(_building) = write_feature(w, json!({ "capAdd": ["SYS_PTRACE"] })) else { return };
    describe(w, json!({ "features": { "./tool": {} } }));
    assert_waits_for_trust(w, &["./tool"]);
    assert_waits_for_trust(w, &["SYS_PTRACE"]);
    w.sandkeep(CREATE).exits(0);
    assert_eq!((w.run("tool"), has_capability(w, SYS_PTRACE)), ("plain".into(), true));
}

fn only_post_start_runs_again_after_a_restore_and_its_server_is_forwarded(w: &mut World) {
    if !has_engine() {
        return;
    }
    describe(
        w,
        json!({
            "onCreateCommand": "echo on-create >> /etc/ran; mkdir /www; echo page > /www/index.html",
            "postCreateCommand": "echo post-create >> /etc/ran",
            "postStartCommand": "echo post-start >> /etc/ran; httpd -p 127.0.0.1:18347 -h /www",
            "forwardPorts": [18347],
        }),
    );
    w.sandkeep(CREATE).exits(0);
    let state = "echo $(cat /etc/ran) $(wget -Y off -qO - http://127.0.0.1:18347/)";
    for _ in 0..2 {
        assert_eq!(w.run(state), "on-create post-create post-start page");
    }
    snapshot(w, "started");
    w.run("echo changed > /www/index.html");
    w.host("sandkeep snapshot restore started");
    assert_eq!(w.run(state), "on-create post-create post-start post-start page");

    let mut run = w.start_run("--service", "true", "true");
    run.wait_for("port 18347 is at http://");
    let said = run.output();
    let url = said.split_whitespace().find(|word| word.starts_with("http://")).unwrap();
    assert_eq!(w.host(&format!("curl -sf {url}")), "page");
    assert_eq!(run.finish().ok(), "is-waiting");
}
