//! The files of `deploy/`, each through its own tool, and NATS in Docker.

use std::fs;

use sandkeep_testkit::{Docker, Image, NatsServer};
use sandkeep_tests::{World, cases, repository, wait_until};
use testcontainers::core::{Mount, WaitFor};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use super::Finally;
use crate::projects::mark;

cases![
    the_unit_is_valid: EMBEDDED_ONLY,
    a_node_runs_containers_beside_the_shipped_nats_in_docker: ROOT_ONLY,
    the_compose_file_brings_up_nats_and_the_replicas: ROOT_ONLY,
    the_cluster_can_have_its_nats_in_docker: ROOT_ONLY,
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

fn the_unit_is_valid(w: &mut World) {
    if w.has("systemd-analyze") {
        copy(w, &["systemd/sandkeep@.service"]);
        let said = w
            .try_host("systemd-analyze verify --man=no ../deploy/systemd/sandkeep@runtime.service");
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

fn the_compose_file_brings_up_nats_and_the_replicas(w: &mut World) {
    if !has_images() || Docker::with(Image::Glibc).is_none() || !w.has("docker-compose") {
        return;
    }
    copy(w, &["nats-server.conf", "nats-accounts.conf", "compose.yaml", "Dockerfile"]);
    let name = mark(w).to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let (image, nats) = (format!("fixture.test/{name}"), Image::Nats.name());
    let settings = passwords().map(|(name, value)| format!("{name}={value}\n")).concat();
    w.write("../deploy/.env", format!("{settings}SANDKEEP_IMAGE={image}\nNATS_IMAGE={nats}\n"));
    w.host(&format!(
        "mkdir ../context; cp $(command -v sandkeep-policy) $(command -v sandkeep-guard) ../context
        docker build -q -f ../deploy/Dockerfile --build-arg BASE={} -t {image} ../context",
        Image::Glibc.name()
    ));
    let compose = format!("cd ../deploy; docker-compose -f compose.yaml -p {name}");
    let _down = Finally(w, format!("{compose} down --volumes --timeout 5; docker rmi {image}"));
    w.host(&format!("{compose} up -d --scale guard=2"));
    wait_until("the replicas serve", || {
        w.host(&format!("{compose} logs")).matches("service is ready").count() == 3
    });
    assert_a_node_works(
        w,
        &beside(w, &w.host(&format!("{compose} ps -q nats"))),
        &["snapshot", "runtime"],
    );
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
