//! The files of `deploy/`, each through its own tool, and NATS in Docker.

use std::fs;

use sandkeep_testkit::{Docker, Image, NatsServer};
use sandkeep_tests::{World, cases, column, json, quote, repository, wait_until};
use testcontainers::core::{Mount, WaitFor};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use super::{Finally, Up};
use crate::projects::mark;

cases![
    the_units_are_valid: EMBEDDED_ONLY,
    a_node_runs_containers_beside_the_shipped_nats_in_docker: ROOT_ONLY,
    the_compose_file_brings_up_a_cluster_with_a_gateway: ROOT_ONLY,
    the_cluster_can_have_its_nats_in_docker: ROOT_ONLY,
    the_cluster_has_a_gateway_that_keeps_its_address: EMBEDDED_ONLY,
];

fn copy(w: &World, names: &[&str]) {
    w.host("mkdir -p ../deploy/systemd");
    for name in names {
        w.write(
            &format!("../deploy/{name}"),
            fs::read(repository().join("deploy").join(name)).unwrap(),
        );
    }
}

fn passwords() -> [(String, &'static str); 6] {
    NatsServer::USERS
        .map(|user| (format!("SANDKEEP_{}_PASSWORD", user.to_uppercase()), "only-for-tests"))
}

/// The start of a command that is to have the network of `container`.
fn beside(w: &World, container: &str) -> String {
    // The engine counts pids in a namespace of its own.
    let found = w.host(&format!("grep -ls {container} /proc/[0-9]*/cgroup | head -n 1"));
    format!("nsenter --net={}", found.replace("cgroup", "ns/net"))
}

/// Starts `services` beside a server on the usual port, and uses them.
fn assert_a_node_works(w: &World, enter: &str, services: &[&str]) {
    let of = |user: &str| format!("SANDKEEP_NATS_URL=nats://{user}:only-for-tests@127.0.0.1:4222");
    let start = |name: &&str| {
        let mut service = w.spawn(&format!("{} exec {enter} sandkeep-{name}", of(name)));
        service.wait_for("is ready");
        service
    };
    let _node: Vec<_> = services.iter().map(start).collect();
    let sandkeep = format!("{} {enter} sandkeep", of("client"));
    let script = format!(
        "{sandkeep} create box --image {} >/dev/null; {sandkeep} run -- touch /etc/new
        {sandkeep} run -- ls /etc/new; {sandkeep} undo >/dev/null; {sandkeep} run -- test ! -e /etc/new
        echo '{{\"tool_name\": \"unknown\"}}' | {sandkeep} guard hook --agent claude",
        Image::Busybox.name()
    );
    assert_eq!(w.host(&script), "/etc/new");
}

fn has_images() -> bool {
    [Image::Busybox, Image::Nats].into_iter().all(|image| Docker::with(image).is_some())
}

fn the_units_are_valid(w: &mut World) {
    if w.has("systemd-analyze") {
        copy(w, &["systemd/sandkeep@.service", "systemd/sandkeep-gateway.service"]);
        let said = w.try_host(
            "cd ../deploy/systemd
            systemd-analyze verify --man=no ./sandkeep@runtime.service ./sandkeep-gateway.service",
        );
        assert!(!said.exits(0).stderr.contains("sandkeep"), "{said}");
    }
}

fn a_node_runs_containers_beside_the_shipped_nats_in_docker(w: &mut World) {
    if !has_images() {
        return;
    }
    copy(w, &["nats-server.conf", "nats-accounts.conf"]);
    let image = GenericImage::new(Image::Nats.name(), "latest")
        .with_wait_for(WaitFor::message_on_stderr("Server is ready"));
    let files = Mount::bind_mount(w.top().join("home/deploy").to_string_lossy(), "/deploy");
    let request = image.with_network("none").with_mount(files);
    let request = passwords()
        .into_iter()
        .fold(request, |request, (name, value)| request.with_env_var(name, value));
    let nats: Container<_> = request
        .with_cmd(["nats-server", "-c", "/deploy/nats-server.conf", "-sd", "/tmp"])
        .start()
        .unwrap();
    assert_a_node_works(w, &beside(w, nats.id()), &["policy", "guard", "snapshot", "runtime"]);
}

fn the_compose_file_brings_up_a_cluster_with_a_gateway(w: &mut World) {
    if !has_images() || Docker::with(Image::Glibc).is_none() || !w.has("docker-compose") {
        return;
    }
    copy(w, &["nats-server.conf", "nats-accounts.conf", "compose.yaml", "Dockerfile"]);
    let name = mark(w).to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let (image, nats) = (format!("fixture.test/{name}"), Image::Nats.name());
    let settings = passwords().map(|(name, value)| format!("{name}={value}\n")).concat();
    w.write("../deploy/.env", format!("{settings}SANDKEEP_IMAGE={image}\nNATS_IMAGE={nats}\n"));
    w.host(&format!(
        "mkdir ../context; cd $(dirname $(command -v sandkeep))
        for name in sandkeep sandkeep-policy sandkeep-guard sandkeep-snapshot sandkeep-runtime; do
            strip -o ~/context/$name $name
        done
        docker build -q -f ~/deploy/Dockerfile --build-arg BASE={} -t {image} ~/context",
        Image::Glibc.name()
    ));
    let compose = format!("cd ~/deploy; docker-compose -f compose.yaml -p {name}");
    let _down = Finally(w, format!("{compose} down --volumes --timeout 5; docker rmi {image}"));
    w.host(&format!("{compose} up -d"));
    let container = |service: &str| format!("$(docker ps -aqf name={name}.{service})");
    let has_said = |service: &str, text: &str, times: usize| {
        wait_until(&format!("{service} says `{text}`"), || {
            w.host(&format!("docker logs {} 2>&1", container(service))).matches(text).count()
                >= times
        });
    };
    for service in ["policy", "guard", "snapshot", "runtime"] {
        has_said(service, "service is ready", 1);
    }
    has_said("gateway", "Serving at", 1);
    w.host(&format!("! docker logs {} 2>&1 | grep WARN", container("policy")));

    let token = w.host(&format!("docker exec {} sandkeep token create me", container("gateway")));
    let enter =
        beside(w, &w.host(&format!("docker inspect -f '{{{{.Id}}}}' {}", container("nats"))));
    let user = |script: &str| {
        w.host(&format!(
            "export SANDKEEP_URL=http://127.0.0.1:7700 SANDKEEP_TOKEN={token}; {enter} sh -ec {}",
            quote(script)
        ))
    };
    w.write("file", "first\n");
    user("sandkeep create job --from . && sandkeep -n job run -- sh -c 'echo second > file'");
    let look = "cat file; test ! -e /var/lib/sandkeep/store; ! env | grep only-for-tests";
    let look = format!("sandkeep -n job run -- sh -ec '{look}'");
    assert_eq!(user(&look), "second");
    let status = w.host(&format!("docker exec {} cat /proc/self/status", container("runtime")));
    assert!(status.contains("CapEff:\t0000000000000000") && status.contains("NoNewPrivs:\t1"));

    // A run ends with its container. What it wrote stays, and can be undone.
    let run =
        user("sandkeep -n job run --detach -- sh -c 'echo third > file; echo written; sleep 600'");
    wait_until("it has written", || user(&format!("sandkeep output {run}")).contains("written"));
    w.host(&format!("docker restart {}", container("runtime")));
    has_said("runtime", "service is ready", 2);
    wait_until("the run is closed", || !user("sandkeep -n job ps").contains(&run));
    assert_eq!(user(&look), "third");
    user("sandkeep -n job undo --force");
    assert_eq!(user(&look), "second");
    user("for port in 7701 7702 7703 7704; do curl -fsS 127.0.0.1:$port/healthz; done");
}

fn the_cluster_can_have_its_nats_in_docker(w: &mut World) {
    if !has_images() || !w.has("xtask") {
        return;
    }
    let holder = GenericImage::new(Image::Busybox.name(), "latest")
        .with_network("host")
        .with_cmd(["sleep", "600"]);
    let holder = holder.start().unwrap();
    let (enter, image) = (beside(w, holder.id()), Image::Nats.name());
    let up = format!(
        "{enter} xtask cluster up --docker={image} --binaries $(dirname $(command -v sandkeep))"
    );
    let ran = w.try_host(&format!(
        "trap 'xtask cluster down' EXIT; exports=$({up}); eval \"$exports\"
        {enter} sandkeep run -- echo ran; docker ps -q --filter volume=$HOME/.local/share/sandkeep-cluster"
    ));
    let container = ran.says("ran\n").ok().lines().last().unwrap().to_owned();
    assert_eq!(w.host(&format!("docker ps -aq --filter id={container}")), "");
}

fn the_cluster_has_a_gateway_that_keeps_its_address(w: &mut World) {
    let Some(up) = Up::new(w, "--nodes 1") else { return };
    let create = "curl -fsS -H \"X-API-KEY: $(sandkeep token create me)\" --json '{\"templateID\": \"base\"}' $E2B_API_URL/sandboxes";
    up.0.host(create);
    up.0.host("xtask cluster kill gateway; xtask cluster start gateway");
    up.0.host(create);
    assert_eq!(column(&up.0.json("list"), "owner"), json!(["me", "me"]));
}
