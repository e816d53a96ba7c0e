//! The programs that run outside the policy, once they are trusted.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use futures_util::future::join_all;
use sandkeep_devcontainer::{Base, Build, Stage};
use sandkeep_types::{Error, IoContext, Result, printable};
use serde_json::Value;
use tokio::process::Command;

use super::Docker;
use super::files::{DOCKERFILE, Files, PROJECT, variable};

const GET_DOCKER: &str = "a build needs the `docker` program on PATH";
const GET_CLI: &str = "features need the reference CLI: `npm install -g @devcontainers/cli`";
/// Without BuildKit the reference CLI makes an image of this name, and leaves it.
const FEATURE_CONTENT: &str = "dev_container_feature_content_temp";

/// `initializeCommand`.
pub async fn on_host(stage: &Stage, workspace: &Path) -> Result<()> {
    let run = async |command: &sandkeep_devcontainer::Command| {
        let mut argv = command.argv.iter().map(|word| word.fill(&variable, &|_| None));
        let mut command = quiet(&argv.next().unwrap_or_default());
        let end = command.args(argv).current_dir(workspace).status().await;
        succeeded(&stage.name, end.cannot(|| format!("start {}", stage.name))?)
    };
    join_all(stage.commands.iter().map(run)).await.into_iter().collect()
}

/// It gets the tag of `files`, and no other tag stays.
pub(super) async fn image(docker: &Docker, files: &Files) -> Result<()> {
    let (file, tag) = (&files.file, files.tag());
    if !file.features.is_empty() {
        // Better now than after a long build.
        let mut version = quiet("devcontainer");
        run(version.arg("--version").stdout(Stdio::null()), "devcontainer", GET_CLI).await?;
    }
    let scratch = tempfile::Builder::new()
        .prefix("sandkeep-build-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir();
    let scratch = scratch.cannot(|| "make a directory for the build")?;
    let top = scratch.path();
    for (path, one) in &files.staged {
        write(&top.join(path), &one.bytes, if one.is_executable { 0o755 } else { 0o644 })?;
    }
    match &file.base {
        Base::Image(name) => add_features(docker, files, top, name).await,
        Base::Build(build) if file.features.is_empty() => {
            dockerfile(docker, build, top, &tag).await
        }
        Base::Build(build) => {
            let base = format!("{tag}-base");
            dockerfile(docker, build, top, &base).await?;
            let added = add_features(docker, files, top, &base).await;
            added.and(docker.engine.untag(&base).await)
        }
    }
}

async fn dockerfile(docker: &Docker, build: &Build, top: &Path, tag: &str) -> Result<()> {
    if !top.join(DOCKERFILE).exists() {
        return Err(Error::not_found(format!("{} is missing", build.dockerfile)));
    }
    let mut command = on_engine("docker", docker);
    command.args(["build", "--force-rm", "--tag", tag, "--file"]).arg(top.join(DOCKERFILE));
    command.args(build.target.iter().map(|target| format!("--target={target}")));
    command.args(build.args.iter().map(|(name, value)| format!("--build-arg={name}={value}")));
    command.args(build.cache_from.iter().map(|image| format!("--cache-from={image}")));
    command.args(&build.options).arg(&*build.context);
    run(&mut command, "docker build", GET_DOCKER).await
}

async fn add_features(docker: &Docker, files: &Files, top: &Path, base: &str) -> Result<()> {
    let (config, tag) = (top.join(&files.features_file), files.tag());
    write(&config, files.file.features.file_for(base).as_bytes(), 0o600)?;
    let mut command = on_engine("devcontainer", docker);
    command.args(["build", "--image-name", &tag, "--config"]).arg(config);
    command.arg("--workspace-folder").arg(top.join(PROJECT)).env("TMPDIR", top);
    // Its stdout is a summary in JSON, and some causes of failure are only there.
    let summary = top.join("summary.json");
    command.stdout(fs::File::create(&summary).cannot(|| "write in the build's directory")?);
    let built = run(&mut command, "devcontainer build", GET_CLI).await.map_err(|error| {
        let summary = fs::read(summary).unwrap_or_default();
        match serde_json::from_slice::<Value>(&summary).unwrap_or_default()["message"].as_str() {
            Some(why) => {
                Error { message: format!("{}: {:.300}", error.message, printable(why)), ..error }
            }
            None => error,
        }
    });

    // It also names the image after the workspace folder, whatever it is told.
    let mut tags = on_engine("docker", docker);
    tags.args(["image", "inspect", "--format", "{{range .RepoTags}}{{println .}}{{end}}", &tag]);
    let tags = tags.output().await.map(|output| output.stdout).unwrap_or_default();
    let (tags, prefix) = (String::from_utf8_lossy(&tags), format!("vsc-{PROJECT}-"));
    for stray in tags.lines().filter(|one| one.starts_with(&prefix)).chain([FEATURE_CONTENT]) {
        // Another build may be using the last.
        let _ = docker.engine.untag(stray).await;
    }
    built
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, bytes)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    write().cannot(|| format!("write {}", printable(path.as_os_str().as_encoded_bytes())))
}

/// Stdout is kept for the caller's own answer.
fn quiet(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(io::stderr()).kill_on_drop(true);
    command
}

fn on_engine(program: &str, docker: &Docker) -> Command {
    let mut command = quiet(program);
    command.env("DOCKER_HOST", &docker.address).env_remove("DOCKER_CONTEXT");
    command
}

async fn run(command: &mut Command, what: &str, if_missing: &str) -> Result<()> {
    let what = format!("`{what}`");
    match command.status().await {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            Err(Error::io(format!("start {what}"), cause).hint(if_missing))
        }
        end => succeeded(&what, end.cannot(|| format!("start {what}"))?),
    }
}

fn succeeded(what: &str, end: ExitStatus) -> Result<()> {
    match end.success() {
        true => Ok(()),
        false => Err(Error::failed(format!("{what} failed ({end})")).hint("its output is above")),
    }
}
