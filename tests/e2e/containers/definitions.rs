//! The less usual ways to describe, build and choose a container.

use sandkeep_testkit::Image;
use sandkeep_tests::{World, cases, json};

use super::{BUSYBOX, assert_nothing_is_made, create, describe, has_engine};

cases![
    a_host_command_and_a_plain_dockerfile_work_and_their_failures_make_nothing: EMBEDDED_ONLY,
    status_names_each_privilege_and_mount_until_trust_is_taken_back: EMBEDDED_ONLY,
    a_file_elsewhere_is_named_in_the_command_that_trusts_it: EMBEDDED_ONLY,
    a_sandbox_is_found_by_its_image_and_rebuilt_from_it: EMBEDDED_ONLY,
    a_container_that_cannot_start_says_why: EMBEDDED_ONLY,
    a_grant_is_refused_if_a_container_would_get_more_by_it_than_the_user_has: EMBEDDED_ONLY,
    a_build_that_lacks_its_tool_or_fails_in_a_feature_says_so: EMBEDDED_ONLY,
    a_volume_is_captured_after_its_container_was_removed: EMBEDDED_ONLY,
];

const CREATE: &str = "create box --devcontainer";

fn a_host_command_and_a_plain_dockerfile_work_and_their_failures_make_nothing(w: &mut World) {
    if !has_engine() {
        return;
    }
    let attempt = |command: &str, dockerfile: &str| {
        describe(
            w,
            json!({ "build": { "dockerfile": "Dockerfile" }, "initializeCommand": command }),
        );
        w.write(".devcontainer/Dockerfile", format!("FROM {BUSYBOX}\n{dockerfile}\n"));
        w.host("sandkeep trust");
        w.sandkeep(CREATE)
    };
    attempt("exit 3", "").refuses(1, "initializeCommand failed");
    attempt("true", "NONSENSE").says("`docker build` failed").exits(1);
    assert_nothing_is_made(w);
    attempt("echo host > made", "COPY Dockerfile /built").exits(0);
    assert_eq!(w.run("cat made; head -c 4 /built"), "host\nFROM");
}

fn status_names_each_privilege_and_mount_until_trust_is_taken_back(w: &mut World) {
    if !has_engine() {
        return;
    }
    let mounts = [
        "type=bind,src=${localWorkspaceFolder}/../data,dst=/data",
        "type=bind,src=${localWorkspaceFolder}/src,dst=/src",
        "type=tmpfs,dst=/scratch",
    ];
    describe(w, json!({ "mounts": mounts, "capAdd": ["SYS_PTRACE"] }));
    w.host("mkdir src; touch src/inner; sandkeep trust");
    w.sandkeep(CREATE).refuses(1, "to be mounted at /data");
    w.host(&format!("mkdir ../data; sandkeep {CREATE}"));
    assert_eq!(w.run("touch /data/out /scratch/x; ls /src"), "inner");
    assert!(w.exists("../data/out"));
    let status = w.sandkeep("status");
    status.exits(0).says("trusted with SYS_PTRACE").says("the host's ").says("a tmpfs");
    w.sandkeep("-n box trust --revoke --devcontainer").exits(0).says("is not trusted");
    w.sandkeep("rebuild").refuses(1, "sandkeep trust");
}

fn a_file_elsewhere_is_named_in_the_command_that_trusts_it(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.host("mkdir \"../it's\"");
    w.write("../it's/own.json", json!({ "image": BUSYBOX, "capAdd": ["SYS_PTRACE"] }).to_string());
    let create = r#"create box --workspace "../it's" --devcontainer="../it's/own.json""#;
    let refused = w.sandkeep(create);
    let hint = refused.exits(1).stderr.split('`').find(|it| it.starts_with("sandkeep trust"));
    w.host(hint.unwrap());
    w.sandkeep(create).exits(0);
}

fn a_sandbox_is_found_by_its_image_and_rebuilt_from_it(w: &mut World) {
    if !has_engine() {
        return;
    }
    w.host("mkdir -p ~/.config/git; echo '*.swp' > ~/.config/git/ignore; sandkeep create native");
    w.sandkeep(&format!("create box --image {BUSYBOX}")).exits(0).says("commands there use native");
    w.sandkeep(&format!("create box --image {BUSYBOX}")).refuses(1, "already a sandbox named box");
    w.sandkeep("-n box status").exits(0).says(BUSYBOX);
    assert_eq!(
        w.try_run("-n box", "touch /etc/mark; cat $(find /.sandkeep /run -name gitignore)").stdout,
        "*.swp\n"
    );
    w.sandkeep("-n box rebuild").exits(0);
    w.try_run("-n box", "test -e /etc/mark").exits(1);

    w.host("sandkeep -n native snapshot create");
    w.sandkeep("-n native snapshot restore --to box --force").refuses(1, "another backend");
}

fn a_container_that_cannot_start_says_why(w: &mut World) {
    if !create(w, Image::Busybox) {
        return;
    }
    w.sandkeep("create other --image 'No Image'")
        .says("is no name of an image")
        .says("debian:13")
        .exits(2);
    w.host("sandkeep destroy --purge box");
    describe(w, json!({ "remoteUser": "nobody-at-all" }));
    w.try_host(&format!("sandkeep {CREATE}; sandkeep run -- true")).says("has no `nobody-at-all`");
}

fn a_grant_is_refused_if_a_container_would_get_more_by_it_than_the_user_has(w: &mut World) {
    if !create(w, Image::Busybox) {
        return;
    }
    w.host("mkdir -p ../data/inner; echo text > ../data/inner/file; chmod 555 ../data");
    w.try_run("--write ../data", "true").refuses(125, "you lack that access");
    w.host("chmod 755 ../data; ln -s data ../link");
    w.try_run("--write ../data", "true").exits(0);
    assert_eq!(
        w.try_run(
            "--read ../link",
            &format!(
                "cat {}/home/data/inner/file ~/data/inner/file 2>/dev/null || true",
                w.top().display()
            )
        )
        .ok(),
        "text"
    );
}

fn a_build_that_lacks_its_tool_or_fails_in_a_feature_says_so(w: &mut World) {
    if !has_engine() {
        return;
    }
    describe(w, json!({ "build": { "dockerfile": "Dockerfile" } }));
    w.write(".devcontainer/Dockerfile", format!("FROM {BUSYBOX}\n"));
    w.try_host(&format!("sandkeep trust; own=$(command -v sandkeep); PATH=/none $own {CREATE}"))
        .refuses(1, "cannot start `docker build`");
    let Some(_building) = super::devcontainers::write_feature(w, json!({})) else { return };
    describe(w, json!({ "features": { "./tool": {} } }));
    w.host("echo 'exit 3' > .devcontainer/tool/install.sh; sandkeep trust");
    w.sandkeep(CREATE).says("`devcontainer build` failed").exits(1);
    assert_nothing_is_made(w);
}

fn a_volume_is_captured_after_its_container_was_removed(w: &mut World) {
    if !super::create_with_a_volume(w) {
        return;
    }
    w.host(&format!(
        "docker exec {0} sh -c 'echo late > /data/file'; docker rm -f {0}",
        super::only_container(w)
    ));
    w.host("sandkeep snapshot create --label late");
    w.run("rm /data/file");
    w.host("sandkeep snapshot restore late");
    assert_eq!(w.run("cat /data/file"), "late");
}
