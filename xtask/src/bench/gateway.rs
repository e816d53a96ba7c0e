//! E2B's Python SDK at a gateway, beside the Docker engine's own commands.

use sandkeep_testkit::Image;

use super::lab::{Lab, Shell, Workdir, memory_of};
use super::peers::test_programs;
use super::sample::{Pair, Side, turns};
use super::trees::{beside_copy, workspace_of};
use crate::Result;

/// The rows are a sandbox's whole life, a command in a live one, and the gateway's memory.
pub fn sdk(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    lab.raise_loopback()?;
    let (empty, docker) = (lab.directory()?, lab.docker()?);
    let (image, flags) = (docker.import(Image::Busybox)?, ["--pull=never", "--network=none"]);
    let plain =
        docker.ask(&[&["run", "--detach"], &flags[..], &[image, "sleep", "86400"]].concat())?;
    let workdir = lab.workdir(empty.path())?.with("DOCKER_HOST", docker.host());
    let (workdir, _gateway, pid) = serve(workdir)?;
    let python = format!("{}/python/bin/python", test_programs());
    let mut sdk = workdir.converse(&[&python, "-c", include_str!("gateway.py")])?;

    let mut pairs = Vec::new();
    let whole = [&["docker", "run", "--rm"], &flags[..], &[image, "echo", "ran"]].concat();
    for (ours, theirs) in
        [("cycle", whole), ("command", vec!["docker", "exec", &plain, "echo", "ran"])]
    {
        let mut pair = Pair::default();
        sdk.ask(ours)?;
        lab.settle()?;
        for side in turns(rounds) {
            pair.push(
                side,
                match side {
                    Side::Ours => sdk.ask(ours)?.parse()?,
                    Side::Theirs => workdir.run(&theirs)?.seconds,
                },
            );
        }
        pairs.push(pair);
    }
    sdk.ask("fill")?;
    pairs.push(Pair { ours: vec![memory_of(&pid, "VmHWM:")?], theirs: Vec::new() });
    sdk.ask("empty").map(|_| pairs)
}

/// Returns `workdir` with an SDK's variables, the gateway, and its process id.
fn serve(workdir: Workdir) -> Result<(Workdir, Shell, String)> {
    let token = workdir.run(&["sandkeep", "token", "create", "bench"])?.stdout;
    workdir.run(&["sandkeep", "quota", "bench", "--sandboxes", "2000"])?;
    // It ends when its stdin closes, as the lab's other programs do.
    let serve = r#""$0" serve --listen 127.0.0.1:0 & read -r _; echo $!; cat; kill $!"#;
    let mut gateway = workdir.converse(&["sh", "-c", serve, workdir.binary()?])?;
    let (url, pid) = (gateway.answer()?.replace("Serving at ", ""), gateway.ask("")?);
    let workdir = workdir
        .with("E2B_API_KEY", token.trim())
        .with("E2B_API_URL", &url)
        .with("E2B_SANDBOX_URL", &url);
    Ok((workdir, gateway, pid))
}

pub fn template(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    lab.raise_loopback()?;
    let (workdir, _gateway, _) = serve(lab.large_tree().and_then(|tree| lab.workdir(&tree))?)?;
    workdir.run(&["sandkeep", "create", "large", "--label", "template=true"])?;
    workdir.run(&["sandkeep", "snapshot", "create"])?;
    let create = r#"curl -sS --fail-with-body -H "X-API-KEY: $E2B_API_KEY" -d '{"templateID": "large"}' "$E2B_API_URL/sandboxes""#;
    beside_copy(lab, &workdir, rounds, |_| {
        let ran = workdir.run(&["sh", "-c", create])?;
        let made: serde_json::Value = serde_json::from_str(&ran.stdout)?;
        Ok((ran.seconds, workspace_of(&workdir, made["sandboxID"].as_str().unwrap_or_default())?))
    })
}
