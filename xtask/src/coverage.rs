//! Which lines the tests reach.
//!
//! Each process maps its counters from a file, so one that is killed or forks counts too. A hook or
//! a container's first process makes that file in the private `/dev/shm` of its sandbox, from where
//! it is picked up.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::fs::{XattrFlags, setxattr};

use crate::{Result, built, cargo, output, repository, require, test};

const COUNTERS: &str = "/dev/shm/sandkeep-coverage";
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A default ACL by which every user may write every file, whatever the umask.
const FOR_ALL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\0\0\0\0\x04\0\x07\0\0\0\0\0\x20\0\x07\0\0\0\0\0";

pub fn run() -> Result<ExitCode> {
    for tool in ["llvm-profdata", "llvm-cov"] {
        require(&mut Command::new(tool), &format!("{tool}, of the LLVM that `rustc -vV` names"))?;
    }
    let directory = repository().canonicalize()?.join("target/coverage");
    let wrapper = write_wrapper(&directory)?;
    let counting = |arguments: [&str; 4]| {
        let mut cargo = cargo();
        cargo.args(arguments).env("RUSTC_WORKSPACE_WRAPPER", &wrapper);
        cargo
    };
    let programs = built(&mut counting(["build", "--workspace", "--tests", "--bins"]))?;
    let _ = fs::remove_dir_all(COUNTERS);
    fs::create_dir(COUNTERS)?;
    fs::set_permissions(COUNTERS, PermissionsExt::from_mode(0o777))?;
    setxattr(COUNTERS, "system.posix_acl_default", FOR_ALL, XattrFlags::empty())?;

    let (testing, ended) = mpsc::channel::<()>();
    let picking_up = std::thread::spawn(move || {
        let mut held = HashMap::new();
        while ended.recv_timeout(LOOK_EVERY) == Err(RecvTimeoutError::Timeout) {
            pick_up(&mut held);
        }
        held
    });
    let status = test::run(&mut counting(["test", "--workspace", "--tests", "--no-fail-fast"]))?;
    drop(testing);
    let (ours, held) = (fs::metadata(COUNTERS)?.dev(), picking_up.join());
    for ((device, inode), mut file) in held.map_err(|_| "a thread stopped")? {
        if device != ours {
            std::io::copy(&mut file, &mut File::create(format!("{COUNTERS}/{device}-{inode}"))?)?;
        }
    }
    let profile = directory.join("profile");
    let mut merge = Command::new("llvm-profdata");
    output(merge.args(["merge", "-sparse", "-failure-mode=all", COUNTERS, "-o"]).arg(&profile))?;
    fs::remove_dir_all(COUNTERS)?;
    let mut export = Command::new("llvm-cov");
    export.args(["export", "-format=lcov", "-skip-functions", "-instr-profile"]).arg(&profile);
    export.args(programs.iter().flat_map(|program| [Path::new("-object"), program]));
    fs::write(directory.join("missed.txt"), report(&output(&mut export)?)?)?;
    eprintln!("the lines that were missed are in target/coverage/missed.txt");
    Ok(status)
}

/// Tests clear the environment, so each program names the file itself, before it starts counting.
fn write_wrapper(directory: &Path) -> Result<PathBuf> {
    fs::create_dir_all(directory)?;
    let naming = format!(
        "#include <stdlib.h>\n__attribute__((constructor(101))) static void name(void) {{\n\
         setenv(\"LLVM_PROFILE_FILE\", \"{COUNTERS}/%m%c.profraw\", 1); }}\n"
    );
    fs::write(directory.join("naming.c"), naming)?;
    output(Command::new("cc").args(["-fPIC", "-c", "naming.c"]).current_dir(directory))?;
    let script = "#!/bin/sh\nexec \"$@\" -Cinstrument-coverage -Clink-arg=\"${0%/*}/naming.o\" \
        -Cllvm-args=-runtime-counter-relocation -Cllvm-args=-instrprof-atomic-counter-update-all\n";
    let wrapper = directory.join("rustc");
    fs::write(&wrapper, script)?;
    fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755))?;
    Ok(wrapper)
}

/// An open file outlasts its sandbox.
fn pick_up(held: &mut HashMap<(u64, u64), File>) {
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let mut seen = Vec::new();
    for process in entries("/proc".as_ref()) {
        let counters = process.path().join(format!("root{COUNTERS}"));
        let Some(device) =
            counters.metadata().ok().map(|it| it.dev()).filter(|it| !seen.contains(it))
        else {
            continue;
        };
        seen.push(device);
        for file in entries(&counters).flat_map(|entry| File::open(entry.path())) {
            if let Ok(about) = file.metadata() {
                held.entry((about.dev(), about.ino())).or_insert(file);
            }
        }
    }
}

/// Prints the table, and returns the lines that were missed. Tests are not counted as lines reached.
fn report(lcov: &str) -> Result<String> {
    let (top, mut missed) = (repository().canonicalize()?, String::new());
    let mut crates = BTreeMap::<String, [usize; 2]>::new();
    for record in lcov.split("SF:").skip(1) {
        let path = record.lines().next().unwrap_or_default();
        let Ok(within) = Path::new(path).strip_prefix(&top) else { continue };
        let names: Vec<_> = within.iter().flat_map(|name| name.to_str()).collect();
        let [kind @ ("crates" | "services"), name, "src", ..] = names[..] else { continue };
        if name == "testkit" || ["tests.rs", "testing.rs"].iter().any(|file| within.ends_with(file))
        {
            continue;
        }
        let text = fs::read_to_string(path)?;
        let code: Vec<_> =
            text.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default().lines().collect();
        for (number, count) in
            record.lines().filter_map(|line| line.strip_prefix("DA:")?.split_once(','))
        {
            let Some(line) = code.get(number.parse::<usize>()? - 1) else { continue };
            for name in [format!("{kind}/{name}"), "total".to_owned()] {
                let [reached, all] = crates.entry(name).or_default();
                (*reached, *all) = (*reached + usize::from(count != "0"), *all + 1);
            }
            if count == "0" {
                writeln!(missed, "{}:{number}: {}", within.display(), line.trim())?;
            }
        }
    }
    println!("| Crate | Lines | Reached |\n|---|---|---|");
    for (name, [reached, all]) in crates {
        println!("| {name} | {all} | {:.1}% |", 100.0 * reached as f64 / all as f64);
    }
    Ok(missed)
}
