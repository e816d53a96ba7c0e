//! The rules of the repository itself.

use std::fs;
use std::path::{Path, PathBuf};

use sandkeep_tests::{Value, cargo, repository, text};

macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((concat!("rules::", stringify!($test)), $test)),*];
    };
}

tests![
    dependencies_point_down_the_map,
    services_never_import_one_another_or_a_transport,
    pure_crates_do_no_io_and_have_no_async,
    the_client_and_the_protocol_use_nothing_of_linux,
    no_front_end_starts_sandkeep_or_builds_its_own_json,
    only_confine_has_unsafe_code,
    every_crate_says_what_it_must_not_know,
    no_source_file_has_500_lines,
];

const PURE: &str = "agents config devcontainer execution git journal patch plan policy policy-formats protect timeline tree";

const SERVICES: &str = "guard-service policy-service runtime-service snapshot-service";

/// From the top. A crate may use those in its own row and below.
const MAP: &[&str] = &[
    "sandkeep",
    "daemon",
    SERVICES,
    "envd gateway",
    "operations",
    "supervisor",
    "client",
    "service",
    "rpc",
    "bus-gateway bus-local bus-nats s3",
    "bus",
    "protocol",
    "completion confine console container credentials egress hostview keys sealing store worktree",
    PURE,
    "fault types",
];

/// No part of the product.
const TOOLS: &str = "fuzz testkit tests xtask";

struct Crate {
    name: String,
    directory: PathBuf,
    /// Without those that only its tests have.
    dependencies: Vec<String>,
}

fn is_in(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

fn crates() -> Vec<Crate> {
    let output = cargo(&["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let metadata: Value = serde_json::from_slice(&output).unwrap();
    let name = |item: &Value| text(&item["name"]).trim_start_matches("sandkeep-").to_owned();
    let read = |package: &Value| {
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        Crate {
            name: name(package),
            directory: Path::new(text(&package["manifest_path"])).parent().unwrap().to_owned(),
            dependencies: dependencies.filter(|one| one["kind"] != "dev").map(name).collect(),
        }
    };
    metadata["packages"].as_array().unwrap().iter().map(read).collect()
}

/// Each Rust file beneath `directory`, with its text.
fn sources(directory: &Path) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push((path.clone(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

fn dependencies_point_down_the_map() {
    let row = |name: &str| MAP.iter().position(|row| is_in(row, name));
    for Crate { name, dependencies, .. } in crates().iter().filter(|one| !is_in(TOOLS, &one.name)) {
        assert!(row(name).is_some(), "{name} is not on the map");
        for used in dependencies {
            assert!(!is_in(TOOLS, used), "{name} uses {used}, which is only for development");
            assert!(row(used).is_none() || row(used) >= row(name), "{name} uses {used}, above it");
        }
    }
}

fn services_never_import_one_another_or_a_transport() {
    for Crate { name, dependencies, .. } in crates() {
        for used in &dependencies {
            let is_transport = is_in("bus-local bus-nats async-nats", used);
            assert!(name == "daemon" || !is_in(SERVICES, used), "{name} uses {used}");
            assert!(!(is_in(SERVICES, &name) && is_transport), "{name} uses {used}");
        }
    }
}

fn pure_crates_do_no_io_and_have_no_async() {
    for one in crates().iter().filter(|one| is_in(PURE, &one.name) || one.name == "types") {
        for used in &one.dependencies {
            assert!(
                !is_in("tokio futures-util async-trait rustix libc", used),
                "{}: {used}",
                one.name
            );
        }
        for (path, code) in sources(&one.directory.join("src")) {
            let code = code.split("#[cfg(test)]").next().unwrap();
            for sign in ["std::fs", "std::process", "TcpStream", "async fn"] {
                assert!(!code.contains(sign), "{} has `{sign}`", path.display());
            }
        }
    }
}

fn the_client_and_the_protocol_use_nothing_of_linux() {
    let linux = "confine console egress hostview landlock libc store supervisor worktree";
    let (all, mut pending) = (crates(), vec!["client".to_owned(), "protocol".to_owned()]);
    while let Some(name) = pending.pop() {
        assert!(!is_in(linux, &name), "the client or the protocol needs {name}");
        let Some(one) = all.iter().find(|one| one.name == name) else { continue };
        for (path, code) in sources(&one.directory.join("src")) {
            assert!(!code.contains("std::os::linux"), "{} is for Linux alone", path.display());
        }
        pending.extend(one.dependencies.clone());
    }
}

/// The pager is the user's own program, and MCP's schemas and envelopes are no results.
fn no_front_end_starts_sandkeep_or_builds_its_own_json() {
    for (path, code) in sources(&repository().join("crates/cli/src")) {
        let is = |names: &[&str]| names.iter().any(|name| path.ends_with(name));
        assert!(!code.contains("Command::new(") || is(&["pager.rs"]), "{}", path.display());
        let is_exempt = is(&["mcp/requests.rs", "mcp/stdio.rs", "ui/tests.rs"]);
        assert!(!code.contains("json!(") || is_exempt, "{}", path.display());
    }
}

/// The workspace's lints deny it, so it is enough that no other crate escapes them.
fn only_confine_has_unsafe_code() {
    let lint = concat!("unsafe", "_code");
    let manifest = |directory: &Path| fs::read_to_string(directory.join("Cargo.toml")).unwrap();
    assert!(manifest(repository()).contains(&format!("{lint} = \"deny\"")));
    for Crate { name, directory, .. } in crates().iter().filter(|one| one.name != "confine") {
        assert!(manifest(directory).contains("[lints]\nworkspace = true"), "{name} has no lints");
        for (path, code) in sources(directory) {
            let lifts = |word: &str| word == lint;
            let mut words = code.split(|c: char| !c.is_alphanumeric() && c != '_');
            assert!(!words.any(lifts), "{} lifts the lint", path.display());
        }
    }
}

fn every_crate_says_what_it_must_not_know() {
    for Crate { name, directory, .. } in crates() {
        let read = |file| fs::read_to_string(directory.join(file));
        let code = read("src/lib.rs").or_else(|_| read("src/main.rs")).unwrap();
        let comment: String = code.lines().map_while(|line| line.strip_prefix("//!")).collect();
        assert!(comment.contains("must not"), "{name} does not say");
    }
}

fn no_source_file_has_500_lines() {
    for (path, code) in crates().iter().flat_map(|one| sources(&one.directory)) {
        assert!(code.lines().count() < 500, "{} is too long", path.display());
    }
}
