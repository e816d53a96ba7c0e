//! Containers and devcontainers as sandboxes, on the engine that `cargo xtask test` starts.

mod agents;
mod bad_input;
mod definitions;
mod devcontainers;
mod network;
mod plans;
mod removal;
mod runs;
mod snapshots;
mod upkeep;
mod volumes;

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Case, Value, World, json, text};

pub fn cases() -> Vec<Case> {
    [
        runs::CASES,
        snapshots::CASES,
        removal::CASES,
        network::CASES,
        agents::CASES,
        devcontainers::CASES,
        definitions::CASES,
        plans::CASES,
        bad_input::CASES,
        volumes::CASES,
        upkeep::CASES,
    ]
    .concat()
}

const BUSYBOX: &str = Image::Busybox.name();

/// Like the others here that return a `bool`: if not, the test is skipped and should return.
fn has_engine() -> bool {
    Docker::with(Image::Busybox).is_some()
}

/// Makes the project's sandbox, `box`.
#[track_caller]
fn create(w: &World, image: Image) -> bool {
    let create = |_| w.sandkeep(&format!("create box --image {}", image.name())).ok();
    Docker::with(image).map(create).is_some()
}

/// Writes the project's `devcontainer.json`. Without a `build` it has the busybox image.
fn describe(w: &World, mut settings: Value) {
    if settings.get("build").is_none() {
        settings["image"] = BUSYBOX.into();
    }
    w.host("mkdir -p .devcontainer");
    w.write(".devcontainer/devcontainer.json", format!("{settings:#}"));
}

fn describe_a_volume(w: &World) {
    describe(w, json!({ "mounts": ["source=data,target=/data,type=volume"] }));
}

/// Makes `box` with a volume at `/data`, and [`write_all`]s `old` there.
#[track_caller]
pub fn create_with_a_volume(w: &World) -> bool {
    if !has_engine() {
        return false;
    }
    describe_a_volume(w);
    w.sandkeep("create box --devcontainer").exits(0);
    w.run(&write_all("old"));
    true
}

/// A script that puts `word` in the workspace, the root filesystem and the volume.
fn write_all(word: &str) -> String {
    format!("echo {word} | tee file /etc/file /data/file >/dev/null")
}

/// Those three words. `flags` go to `run`.
#[track_caller]
fn read_all(w: &World, flags: &str) -> String {
    w.try_run(flags, "cat file /etc/file /data/file | xargs").ok()
}

#[track_caller]
fn only_container(w: &World) -> String {
    let [container] = w.containers().try_into().expect("one container");
    container
}

#[track_caller]
fn sandbox_id(w: &World) -> String {
    let format = r#"'{{index .Config.Labels "sandkeep.sandbox"}}'"#;
    w.host(&format!("docker inspect -f {format} {}", only_container(w)))
}

/// Takes a snapshot, and returns the id of its image.
#[track_caller]
fn snapshot(w: &World, label: &str) -> String {
    w.sandkeep(&format!("snapshot create --label {label}")).exits(0);
    text(&w.json(&format!("snapshot show {label}"))["container"]["image"]).to_owned()
}

#[track_caller]
fn last_step(w: &World) -> Value {
    w.json("log").as_array().unwrap().last().expect("a step").clone()
}

/// `kind` is `container`, `image` or `volume`.
#[track_caller]
fn engine_has(w: &World, kind: &str, name: &str) -> bool {
    let ran = w.try_host(&format!("docker {kind} inspect {name}"));
    assert!(ran.code == 0 || ran.stderr.to_lowercase().contains("no such"), "{ran}");
    ran.code == 0
}

#[track_caller]
fn assert_nothing_is_made(w: &World) {
    assert_eq!((w.json("list"), w.containers()), (json!([]), vec![]));
}

/// Whether a run may have the capability of this number.
#[track_caller]
fn has_capability(w: &World, number: u32) -> bool {
    let mask = w.run("grep CapBnd /proc/self/status | cut -f2");
    u64::from_str_radix(&mask, 16).unwrap() & (1 << number) != 0
}
