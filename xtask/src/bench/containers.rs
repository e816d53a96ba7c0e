//! The work in a container, beside the engine's own commands in another of the same image.

use std::collections::BTreeSet;

use sandkeep_testkit::Image;

use super::lab::{Lab, Workdir, check};
use super::sample::{Pair, Side, Summary, turns};
use crate::Result;

/// A sandbox and a plain container, both live. They last until the lab's engine ends.
struct Containers {
    workdir: Workdir,
    plain: String,
}

impl Containers {
    fn start(lab: &mut Lab) -> Result<Self> {
        let (tree, docker) = (lab.small_tree()?, lab.docker()?);
        let image = docker.import(Image::Busybox)?;
        let workdir = lab.workdir(&tree)?.with("DOCKER_HOST", docker.host());
        workdir.run(&["sandkeep", "create", "bench", "--image", image])?;
        let flags = ["--detach", "--pull=never", "--network=none"];
        let plain = docker.ask(&[&["run"], &flags[..], &[image, "sleep", "86400"]].concat())?;
        let both = Self { workdir, plain };
        for side in turns(1) {
            both.run(side, &["sh", "-c", r#"test "$FROM_IMAGE" = yes"#])?;
        }
        lab.settle().map(|()| both)
    }

    fn run(&self, side: Side, command: &[&str]) -> Result<f64> {
        let prefix = match side {
            Side::Ours => ["sandkeep", "run", "--"],
            Side::Theirs => ["docker", "exec", &self.plain],
        };
        Ok(self.workdir.run(&[&prefix, command].concat())?.seconds)
    }

    /// The line differs each time, so that no side has the layer stored already.
    fn edit(&self, side: Side) -> Result<f64> {
        let line = format!("{:?}", std::time::SystemTime::now());
        self.run(side, &["sh", "-c", r#"echo "$0" > /etc/edited"#, &line])
    }

    fn commit(&self) -> Result<f64> {
        Ok(self.workdir.run(&["docker", "commit", &self.plain])?.seconds)
    }

    fn images(&self) -> Result<BTreeSet<String>> {
        let ids = self.workdir.run(&["docker", "images", "--all", "--quiet", "--no-trunc"])?.stdout;
        Ok(ids.lines().map(str::to_owned).collect())
    }
}

pub fn empty_run(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let both = Containers::start(lab)?;
    let mut pair = Pair::default();
    for side in turns(rounds) {
        pair.push(side, both.run(side, &["true"])?);
    }
    let checkpoints = both.workdir.json(&["sandkeep", "snapshot", "list", "--json"])?;
    let is_of_a_run = |one: &&serde_json::Value| one["run"].is_string();
    let checkpoints = checkpoints.as_array().into_iter().flatten().filter(is_of_a_run).count();
    check(checkpoints > 2 * rounds as usize, "each run took two checkpoints of the container")?;
    Ok(vec![pair])
}

/// Of a root filesystem that differs from its image, but not from the last checkpoint.
pub fn unchanged(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let both = Containers::start(lab)?;
    both.edit(Side::Ours)?;
    let (images, mut pair) = (both.images()?, Pair::default());
    for _ in 0..rounds {
        pair.ours.push(both.workdir.run(&["sandkeep", "snapshot", "create"])?.seconds);
    }
    check(both.images()? == images, "a checkpoint of an unchanged container makes no image")?;
    Ok(vec![pair])
}

/// What a write adds to a whole run, beside the commit of the same write.
pub fn changed(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let both = Containers::start(lab)?;
    let (mut pair, mut empty) = (Pair::default(), Vec::new());
    for side in turns(rounds) {
        let images = both.images()?;
        let run = both.edit(side)?;
        match side {
            Side::Ours => pair.ours.push(run),
            Side::Theirs => pair.theirs.push(both.commit()?),
        }
        check(!both.images()?.is_subset(&images), "the change is in a new image")?;
        empty.push(both.run(Side::Ours, &["true"])?);
    }
    let empty = Summary::of(&empty).map_or(0.0, |empty| empty.median);
    pair.ours.iter_mut().for_each(|seconds| *seconds -= empty);
    Ok(vec![pair])
}
