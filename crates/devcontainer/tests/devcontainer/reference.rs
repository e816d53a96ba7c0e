//! Real projects' files, against the reference CLI's `read-configuration`. Nothing is created.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandkeep_devcontainer::{
    Base, ContainerMount, Devcontainer, HostFacts, Image, MountSource, Stage, Text,
};
use sandkeep_types::{HostPath, RelPath};
use serde_json::{Value, json};

const REAL_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data/devcontainers");

/// The CLI fills in `${devcontainerId}` only once it has found a container with that label.
const DOCKER_STUB: &str = r#"#!/bin/sh
case $1 in
ps) echo 1 ;;
inspect) echo '[{"Id": "1", "State": {"Status": "running"}, "NetworkSettings": {"Ports": {}},
                 "Config": {"Env": ["INSIDE=in"], "Labels": {"devcontainer.config_file": "a"}}}]' ;;
esac
"#;

/// The variables that no real file uses.
const OUR_FILE: &str = r#"{
    "image": "a:${localEnv:UNSET:1}",
    "workspaceFolder": "/workspaces/${localWorkspaceFolderBasename}/sub",
    "remoteEnv": {
        "A": "${containerWorkspaceFolderBasename} ${containerEnv:INSIDE} ${containerEnv:NO:x}",
        "B": "${env:UNSET:http://a} ${localEnv:TZ:UTC} ${workspaceFolder} $HOME ${ ${env:TZ} ${",
        "C": "${localWorkspaceFolder:x} ${\n${devcontainerId}"
    },
    "postStartCommand": ["echo", "${containerWorkspaceFolder}"]
}"#;

#[test]
fn files_resolve_as_in_the_reference_cli() {
    let agents = std::env::var_os("SANDKEEP_TEST_AGENTS");
    let agents = PathBuf::from(agents.unwrap_or("/opt/sandkeep-test-agents".into()));
    let cli = agents.join("node_modules/.bin/devcontainer");
    if !cli.exists() {
        return eprintln!("skipped: `.ci/install-agents` installs the reference CLI");
    }
    compare(&cli, "ours", OUR_FILE.as_bytes());
    for entry in fs::read_dir(REAL_FILES).into_iter().flatten() {
        let directory = entry.unwrap().path();
        let bytes = fs::read(directory.join("devcontainer.json")).unwrap();
        compare(&cli, directory.file_name().unwrap().to_str().unwrap(), &bytes);
    }
}

fn read_configuration(cli: &Path, scratch: &Path, workspace: &Path, env: &[(&str, &str)]) -> Value {
    let stub = scratch.join("docker");
    fs::write(&stub, DOCKER_STUB).unwrap();
    fs::set_permissions(&stub, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net"]).arg(cli).arg("read-configuration");
    command.arg("--docker-path").arg(stub).arg("--workspace-folder").arg(workspace);
    command.env_clear().envs(env.iter().copied()).env("PATH", std::env::var_os("PATH").unwrap());
    let output = command.env("TMPDIR", scratch).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn compare(cli: &Path, name: &str, bytes: &[u8]) {
    let scratch = tempfile::tempdir().unwrap();
    let scratch = scratch.path().canonicalize().unwrap();
    let workspace = HostPath::new(scratch.join(name)).unwrap();
    let directory = workspace.join(".devcontainer");
    let path = HostPath::new(directory.join("devcontainer.json")).unwrap();
    fs::create_dir_all(&directory).unwrap();
    fs::write(&path, bytes).unwrap();
    let home = scratch.join("home");
    let env = [("HOME", home.to_str().unwrap()), ("TZ", "CET"), ("ANTHROPIC_API_KEY", "dummy")];
    let variable = |name: &str| env.iter().find(|one| one.0 == name).map(|one| one.1.to_owned());
    let host =
        HostFacts { workspace: &workspace, file: &path, variable: &variable, real_path: &|_| None };
    let fill = |text: &Text| text.fill(&variable, &|name| (name == "INSIDE").then(|| "in".into()));

    let file = match Devcontainer::parse(bytes, host) {
        Err(error) if error.message.contains("Docker Compose") => {
            return assert!(String::from_utf8_lossy(bytes).contains("\"dockerComposeFile\""));
        }
        file => file.unwrap(),
    };
    let ours = file.merge(&Image::default(), host).unwrap().definition;
    let read = read_configuration(cli, &scratch, &workspace, &env);
    let (theirs, place) = (&read["configuration"], &read["workspace"]);
    let same =
        |what: &str, ours: Value, theirs: &Value| assert_eq!(&ours, theirs, "{name}: {what}");
    let object = |value: &Value| value.as_object().cloned().unwrap_or_default();

    match &file.base {
        Base::Image(image) => same("image", json!(image), &theirs["image"]),
        Base::Build(build) => {
            let theirs = &theirs["build"];
            let at = |key: &str| {
                let (from, text) = (RelPath::new(".devcontainer").unwrap(), theirs[key].as_str());
                let path = from.resolve(text.unwrap_or(".").as_bytes(), &workspace).unwrap();
                json!(path.under(&workspace))
            };
            same("dockerfile", json!(build.dockerfile), &at("dockerfile"));
            same("context", json!(build.context), &at("context"));
            same("target", json!(build.target), &theirs["target"]);
            same("args", build.args.iter().cloned().collect(), &json!(object(&theirs["args"])));
        }
    }
    same("features", json!(file.features.wanted), &json!(object(&theirs["features"])));
    same("user", json!(ours.user), &theirs["remoteUser"]);
    same("folder", json!(ours.folder), &place["workspaceFolder"]);
    let whole = MountSource::Workspace(RelPath::root());
    let whole =
        ContainerMount { source: whole, target: ours.workspace_at.clone(), read_only: false };
    same("workspace", our_mount(&whole, &workspace), &their_mount(&place["workspaceMount"]));

    let mut their_env = object(&theirs["containerEnv"]);
    their_env.extend(object(&theirs["remoteEnv"]));
    same("env", ours.env.iter().map(|(k, v)| (k, fill(v))).collect(), &json!(their_env));

    let mut mounts: Vec<_> = list(&theirs["mounts"]).iter().map(their_mount).collect();
    mounts.sort_by_key(|mount| PathBuf::from(mount["target"].as_str().unwrap()));
    same("mounts", ours.mounts.iter().map(|m| our_mount(m, &workspace)).collect(), &json!(mounts));

    for key in ["initialize", "onCreate", "updateContent", "postCreate", "postStart"] {
        let key = format!("{key}Command");
        let mut stages = file.initialize.iter().chain(&ours.on_create).chain(&ours.on_start);
        let argv = |stage: &Stage| stage.commands[0].argv.iter().map(fill).collect::<Vec<_>>();
        let expected = match &theirs[&key] {
            Value::String(line) => json!(["/bin/sh", "-c", line]),
            other => other.clone(),
        };
        same(&key, json!(stages.find(|stage| stage.name == key).map(argv)), &expected);
    }

    let wanted = &ours.privileges;
    let mut flags = Vec::from_iter(wanted.privileged.then(|| "--privileged".to_owned()));
    flags.extend(wanted.capabilities.iter().map(|one| format!("--cap-add {one}")));
    flags.extend(wanted.security_options.iter().map(|one| format!("--security-opt {one}")));
    flags.extend(wanted.network.iter().map(|one| format!("--network {one}")));
    let written = list(&theirs["runArgs"]).iter().map(|flag| flag.as_str().unwrap());
    let written = written.collect::<Vec<_>>().join(" ");
    assert_eq!(flags.join(" ").replace('=', " "), written.replace('=', " "), "{name}");
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn our_mount(mount: &ContainerMount, workspace: &Path) -> Value {
    let (kind, source) = match &mount.source {
        MountSource::Host(path) => ("bind", json!(path)),
        MountSource::Workspace(path) => ("bind", json!(path.under(workspace))),
        MountSource::Volume(name) | MountSource::ForeignVolume(name) => ("volume", json!(name)),
        MountSource::Tmpfs => ("tmpfs", Value::Null),
    };
    json!({ "type": kind, "source": source, "target": mount.target, "readonly": mount.read_only })
}

fn their_mount(written: &Value) -> Value {
    let mut mount = json!({ "type": "volume", "readonly": false });
    for (key, value) in written.as_object().into_iter().flatten() {
        mount[key] = value.clone();
    }
    for field in written.as_str().into_iter().flat_map(|text| text.split(',')) {
        match field.split_once('=') {
            Some(("consistency", _)) => {}
            Some((key, value)) => mount[key] = json!(value),
            None => mount[field] = json!(true),
        }
    }
    mount
}
