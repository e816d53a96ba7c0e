//! A container over time: its layers pile up, its commands fail, and others interfere with it.

use sandkeep_testkit::Image::Busybox;
use sandkeep_tests::{World, cases, json};

use super::{BUSYBOX, create, describe, has_engine, only_container};
use crate::cluster::start_node;
use crate::projects::mark;

cases![
    an_image_with_too_many_layers_is_flattened: EMBEDDED_ONLY,
    the_images_command_starts_with_the_container_and_a_failed_post_start_stops_no_run: EMBEDDED_ONLY,
    a_root_filesystem_that_cannot_start_says_how_to_mend_it: EMBEDDED_ONLY,
    a_container_that_somebody_paused_goes_on_and_other_limits_wait_for_its_runs: EMBEDDED_ONLY,
    a_hook_that_the_user_restores_during_a_run_is_not_set_aside: EMBEDDED_ONLY,
    a_dockerfile_that_its_initialize_command_does_not_write_is_named: EMBEDDED_ONLY,
    a_container_is_not_copied_to_a_node_that_lacks_what_it_mounts: NATS_ONLY,
    a_forwarded_port_that_is_taken_is_published_on_another: EMBEDDED_ONLY,
];

/// Makes the image `argv[2]` of the saved one in the current directory, with the file `/N` in a layer of its own
/// for each N below `argv[1]`.
const PILE: &str = r#"
import hashlib, io, json, sys, tarfile
[manifest] = json.load(open("manifest.json"))
config = json.load(open(manifest["Config"]))
for number in range(int(sys.argv[1])):
    name = f"{number}.tar"
    with tarfile.open(name, "w") as layer:
        layer.addfile(tarfile.TarInfo(str(number)), io.BytesIO())
    manifest["Layers"].append(name)
    config["rootfs"]["diff_ids"].append("sha256:" + hashlib.sha256(open(name, "rb").read()).hexdigest())
config.pop("history", None)
json.dump(config, open("config.json", "w"))
json.dump([{"Config": "config.json", "RepoTags": [sys.argv[2]], "Layers": manifest["Layers"]}], open("manifest.json", "w"))
"#;

fn an_image_with_too_many_layers_is_flattened(w: &mut World) {
    if !has_engine() || !w.has("python3 tar") {
        return;
    }
    let image = format!("fixture.test/piled:{}", mark(w));
    w.write("../pile.py", PILE);
    w.host(&format!(
        "mkdir ../image; cd ../image; docker save {BUSYBOX} | tar x; rm -f index.json oci-layout
        python3 ../pile.py 99 {image}; tar c . | docker load; cd ../project
        sandkeep create box --image {image}"
    ));
    w.run("test -e /0; test -e /98; echo new > /etc/file");
    let layers = "docker image inspect -f '{{len .RootFS.Layers}}'";
    let base = format!("$(docker inspect -f '{{{{.Image}}}}' {})", only_container(w));
    assert_eq!(w.host(&format!("{layers} {image} {base}")), "100\n1");
    w.host("sandkeep undo --force");
    w.run("test -e /98; test ! -e /etc/file");
    w.host(&format!("sandkeep destroy --purge box; docker image rm {image}"));
}

fn the_images_command_starts_with_the_container_and_a_failed_post_start_stops_no_run(
    w: &mut World,
) {
    if !has_engine() {
        return;
    }
    describe(
        w,
        json!({
            "build": { "dockerfile": "Dockerfile" },
            "overrideCommand": false,
            "postStartCommand": "test ! -e /etc/broken",
        }),
    );
    w.write(".devcontainer/Dockerfile", format!("FROM {BUSYBOX}\nCMD echo yes >> /etc/started\n"));
    w.host("sandkeep trust; sandkeep create box --devcontainer");
    w.run("until test -s /etc/started; do sleep 0.02; done; touch /etc/broken");
    w.host(&format!("docker stop -t 0 {}", only_container(w)));
    let ran = w.try_run(
        "",
        "until [ $(wc -l < /etc/started) = 2 ]; do sleep 0.02; done; cat /etc/started",
    );
    assert_eq!(ran.says("postStartCommand failed with status 1").ok(), "yes\nyes");
}

fn a_root_filesystem_that_cannot_start_says_how_to_mend_it(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    w.host("mkdir ../data; sandkeep run -- true");
    let data = w.host("echo $HOME/data");
    w.run(&format!("touch {data}"));
    w.try_run("--read ../data", "true").refuses(125, "if a run broke its root filesystem");
    w.host("sandkeep undo --force");
    w.try_run("--read ../data", &format!("test -d {data}")).exits(0);
}

fn a_container_that_somebody_paused_goes_on_and_other_limits_wait_for_its_runs(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    let run = w.start_run("", "echo text > /etc/file", "cat /etc/file");
    w.try_run("--cpus 1", "true").refuses(125, "this run needs other limits");
    w.host(&format!("docker pause {}; sandkeep snapshot create", only_container(w)));
    assert_eq!(run.finish().ok(), "is-waiting\ntext");
    w.try_run("--cpus 1", "true").exits(0);
}

fn a_hook_that_the_user_restores_during_a_run_is_not_set_aside(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    w.run("echo wanted > .envrc");
    assert!(!w.exists(".envrc"));
    let run = w.start_run("", "echo planted > .mcp.json", "");
    w.host("sandkeep accept .envrc");
    run.finish().exits(0).says(".mcp.json");
    assert_eq!((w.read(".envrc"), w.exists(".mcp.json")), ("wanted".into(), false));
}

fn a_dockerfile_that_its_initialize_command_does_not_write_is_named(w: &mut World) {
    if !has_engine() {
        return;
    }
    describe(
        w,
        json!({ "build": { "dockerfile": "Dockerfile" }, "initializeCommand": "touch ran" }),
    );
    w.host("sandkeep trust");
    w.sandkeep("create box --devcontainer").exits(1).says("Dockerfile is missing");
    assert!(w.exists("ran") && w.json("list") == json!([]));
}

fn a_container_is_not_copied_to_a_node_that_lacks_what_it_mounts(w: &mut World) {
    if !has_engine() {
        return;
    }
    let _other = start_node(w, "other", "");
    let mounts = ["source=${localWorkspaceFolder}/../data,target=/data,type=bind,readonly"];
    describe(w, json!({ "mounts": mounts }));
    w.host("mkdir ../data; sandkeep trust; sandkeep create box --devcontainer; sandkeep snapshot create");
    w.host("mv ../data ../away");
    w.sandkeep("move box --node other").refuses(1, "data, which the container mounts");
    w.host("mv ../away ../data");
    assert_eq!(w.json("move box --node other")["node"], "other");
    w.host("sandkeep destroy --purge --force box");
}

fn a_forwarded_port_that_is_taken_is_published_on_another(w: &mut World) {
    if !has_engine() {
        return;
    }
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    describe(w, json!({ "forwardPorts": [port] }));
    w.host("sandkeep create box --devcontainer; echo page > index.html");
    let mut run = w.start_run("--service", &format!("httpd -p 127.0.0.1:{port}"), "");
    run.wait_for(&format!("port {port} is at http://"));
    let said = run.output();
    let url = said.split_whitespace().find(|word| word.starts_with("http://")).unwrap();
    assert!(!url.contains(&format!(":{port}")), "{said}");
    assert_eq!(w.host(&format!("curl -sf {url}")), "page");
}
