//! Whole jobs of real tools, inside a run and outside.

use std::fs;
use std::path::Path;

use sandkeep_testkit::WebServer;
use serde_json::json;

use super::lab::{Lab, check, text};
use super::sample::{Pair, Side, turns};
use crate::Result;

const PACKAGES: usize = 300;
const FILES_PER_PACKAGE: usize = 100;
const UNPACKED_FILES: usize = 27_000;

/// Each side has a tree of its own, so that the watcher hears nothing of the peer's build.
pub fn kernel(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (tree, copies) = (lab.large_tree()?, [lab.directory()?, lab.directory()?]);
    let jobs = format!("-j{}", std::thread::available_parallelism()?);
    let mut workdirs = Vec::new();
    for copy in &copies {
        let workdir = lab.workdir(copy.path())?;
        workdir.run(&["cp", "-aT", text(&tree)?, "."])?;
        // objtool would need a library, and has no part in what is measured.
        workdir.run(&["make", "ARCH=i386", "tinyconfig"])?;
        workdir.run(&["make", "ARCH=i386", &jobs, "prepare"])?;
        workdirs.push(workdir);
    }
    workdirs[0].run(&["sandkeep", "snapshot", "create"])?;
    let mut pair = Pair::default();
    for (round, side) in turns(rounds).enumerate() {
        let (workdir, prefix) = match side {
            Side::Ours => (&workdirs[0], &["sandkeep", "run", "--"][..]),
            Side::Theirs => (&workdirs[1], &[][..]),
        };
        // A new flag rebuilds every object, and leaves none that is stored already.
        let flag = format!("KCFLAGS=-Wa,--defsym,round={round}");
        lab.settle()?;
        let ran = workdir.run(&[prefix, &["make", "ARCH=i386", &jobs, &flag, "mm/"]].concat())?;
        check(ran.stdout.matches(" CC ").count() > 20, "the objects were compiled")?;
        pair.push(side, ran.seconds);
    }
    check(workdirs[0].last_changes()? > 20, "the objects are in the checkpoint")?;
    Ok(vec![pair])
}

/// Returns the `package.json` of a project that needs them all.
fn publish(lab: &Lab, server: &WebServer, registry: &str) -> Result<String> {
    let (staging, mut needed) = (lab.directory()?, serde_json::Map::new());
    let workdir = lab.workdir(staging.path())?;
    fs::create_dir_all(staging.path().join("package/lib"))?;
    let write = |path: &str, content: String| fs::write(staging.path().join(path), content);
    for name in (0..PACKAGES).map(|number| format!("package-{number}")) {
        let mut manifest = json!({ "name": name, "version": "1.0.0" });
        write("package/package.json", manifest.to_string())?;
        for file in 1..FILES_PER_PACKAGE {
            let line = |line| format!("exports.f{line} = () => '{name} {file} {}';\n", line * file);
            write(&format!("package/lib/{file}.js"), (0..100).map(line).collect())?;
        }
        let archive = server.files().join(format!("{name}.tgz"));
        workdir.run(&["tar", "-czf", text(&archive)?, "package"])?;
        manifest["dist"] = json!({ "tarball": format!("{registry}{name}.tgz") });
        let versions = json!({
            "name": name, "dist-tags": { "latest": "1.0.0" }, "versions": { "1.0.0": manifest },
        });
        fs::write(server.files().join(&name), versions.to_string())?;
        needed.insert(name, "1.0.0".into());
    }
    Ok(json!({ "name": "bench", "dependencies": needed }).to_string())
}

/// Each sample has a new project, cache and store.
pub fn npm_install(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    lab.raise_loopback()?;
    let server = WebServer::start(&["localhost"]);
    let at = format!("localhost:{}", server.port());
    let registry = format!("http://{at}/files/");
    let manifest = publish(lab, &server, &registry)?;
    let quiet = ["--no-audit", "--no-fund", "--no-update-notifier"];
    let install = [&["npm", "install", "--registry", &registry][..], &quiet].concat();
    // ext4 passes over inodes that were freed lately, so no project goes before the end.
    let (mut pair, mut projects) = (Pair::default(), Vec::new());
    for side in turns(rounds) {
        let project = lab.directory()?;
        let workdir = lab.workdir(project.path())?;
        fs::write(project.path().join("package.json"), &manifest)?;
        let prefix = match side {
            Side::Ours => {
                workdir.run(&["sandkeep", "snapshot", "create"])?;
                vec!["sandkeep", "run", "--allow", &at, "--"]
            }
            Side::Theirs => Vec::new(),
        };
        lab.settle()?;
        pair.push(side, workdir.run(&[prefix, install.clone()].concat())?.seconds);
        let files = match side {
            Side::Ours => workdir.last_changes()?,
            Side::Theirs => count_files(project.path())?,
        };
        check(files >= PACKAGES * FILES_PER_PACKAGE, "every file was installed")?;
        projects.push(project);
    }
    Ok(vec![pair])
}

/// Next to nothing but calls that the write broker makes. Each sample has a new project and store.
pub fn unpack(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (tree, staging) = (lab.large_tree()?, lab.directory()?);
    let archive = staging.path().join("files.tar");
    let pack =
        format!("find . -type f | LC_ALL=C sort | head -{UNPACKED_FILES} | tar -cf \"$0\" -T -");
    lab.workdir(&tree)?.run(&["sh", "-c", &pack, text(&archive)?])?;
    // As for any user but root.
    let unpack = ["tar", "--no-same-owner", "--no-same-permissions", "-xf", text(&archive)?];
    let (mut pair, mut projects) = (Pair::default(), Vec::new());
    for side in turns(rounds) {
        let project = lab.directory()?;
        let workdir = lab.workdir(project.path())?;
        let prefix = match side {
            Side::Ours => {
                workdir.run(&["sandkeep", "snapshot", "create"])?;
                vec!["sandkeep", "run", "--read", text(&archive)?, "--"]
            }
            Side::Theirs => Vec::new(),
        };
        lab.settle()?;
        pair.push(side, workdir.run(&[&prefix, &unpack[..]].concat())?.seconds);
        let files = match side {
            Side::Ours => workdir.last_changes()?,
            Side::Theirs => count_files(project.path())?,
        };
        check(files == UNPACKED_FILES, "every file was unpacked")?;
        projects.push(project);
    }
    Ok(vec![pair])
}

fn count_files(directory: &Path) -> Result<usize> {
    let count = |entry: std::io::Result<fs::DirEntry>| match entry?.path() {
        path if path.is_dir() => count_files(&path),
        _ => Ok(1),
    };
    fs::read_dir(directory)?.map(count).sum()
}
