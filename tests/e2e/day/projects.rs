//! The projects in `tests/projects`. Each task must print the same outside and inside.

use std::fs;

use sandkeep_tests::{World, cases, quote, repository};

use super::keys::{server, user};
use super::with_tools;

cases![
    python: EMBEDDED_ONLY,
    node: EMBEDDED_ONLY,
    rust: AS_USER_AND_ROOT,
    go: EMBEDDED_ONLY,
    java: EMBEDDED_ONLY,
    c: EMBEDDED_ONLY,
    a_debian_package: EMBEDDED_ONLY,
    git_over_ssh: EMBEDDED_ONLY,
    a_database_on_the_host: EMBEDDED_ONLY,
    real_builds_work_at_landlock_abi_1: EMBEDDED_ONLY,
];

fn call(name: &str, function: &str) -> String {
    let script = fs::read_to_string(repository().join(format!("tests/projects/{name}.sh")));
    format!("sh -ec {}", quote(&format!("{}\n{function}", script.unwrap())))
}

/// The run goes first, so that it finds nothing that the task outside has left in the home.
/// `between` is given the name of each side's directory before that is prepared.
#[track_caller]
fn compare_with(w: &World, name: &str, flags: &str, expected: &str, between: impl Fn(&str)) {
    let (prepare, task) = (call(name, "prepare"), call(name, "task"));
    between("project");
    w.host(&prepare);
    let before = w.tree(".");
    let inside = w.host(&format!("sandkeep run --env TOOLS --read $TOOLS {flags} -- {task}"));
    assert!(inside.contains(expected), "{inside}");
    between("outside");
    w.host(&format!("mkdir ../outside; cd ../outside; {prepare}"));
    assert_eq!(inside, w.host(&format!("cd ../outside; {task}")));
    // Undo leaves git's objects and the build caches alone.
    w.host("sandkeep undo --force");
    let is_kept =
        |line: &String| [".git", "target", ".venv", "_cache"].iter().any(|it| line.contains(it));
    let mut differences = w.tree(".").differences(&before);
    differences.retain(|line| !is_kept(line));
    assert_eq!(differences, [""; 0]);
}

#[track_caller]
fn compare(w: &mut World, name: &str, programs: &str, expected: &str) {
    if with_tools(w).is_some() {
        w.set("PATH", &w.host("echo $HOME/.cargo/bin:$TOOLS/rust/bin:$PATH"));
        if w.has(programs) {
            compare_with(w, name, "", expected, |_| ());
        }
    }
}

fn python(w: &mut World) {
    compare(w, "python", "uv pre-commit", "50 passed\ncompiles...");
}

fn node(w: &mut World) {
    compare(w, "node", "npm chromium", "husky\n.\nsum 42");
}

fn rust(w: &mut World) {
    compare(w, "rust", "cargo gcc", "ok. 1 passed\n42 world");
}

fn go(w: &mut World) {
    compare(w, "go", "go", "example.test/adder/sum\n42");
}

fn java(w: &mut World) {
    compare(w, "java", "mvn javac", "Skipped: 0\n42");
}

fn c(w: &mut World) {
    compare(w, "c", "make gcc", "42\n1\n48");
}

fn a_debian_package(w: &mut World) {
    compare(w, "deb", "dh fakeroot", "-rwxr-xr-x root/root ./usr/bin/hello\nlibc6");
}

fn git_over_ssh(w: &mut World) {
    let Some(()) = user(w) else { return };
    let _server = server(w, "forge", "ed25519", "");
    w.set("REMOTE", "forge:$TOP/origin.git");
    compare_with(
        w,
        "git",
        "--ssh forge",
        "Note 3\nHEAD\nrefs/heads/main\nrefs/heads/topic",
        |_| {
            w.host("rm -rf $TOP/origin.git; git init -q --bare $TOP/origin.git");
        },
    );
}

fn a_database_on_the_host(w: &mut World) {
    let Some(()) = user(w) else { return };
    w.set("PATH", &w.host("echo $PATH:$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)"));
    if !w.has("psql initdb") {
        return;
    }
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    w.set("PGPORT", &port.to_string());
    w.host("initdb --no-sync --auth trust $TOP/data");
    let mut server = w.spawn("exec postgres -D $TOP/data -F -h 127.0.0.1 -k ''");
    server.wait_for("ready to accept connections");
    let flag = format!("--allow localhost:{port}");
    w.try_run("--env PGPORT", "psql -h localhost -l").exits(2).says(&format!("localhost:{port}"));
    compare_with(
        w,
        "database",
        &format!("--env PGPORT {flag}"),
        "500500\nDROP TABLE\n1000",
        |_| (),
    );
    server.signal(sandkeep_tests::Signal::INT);
    server.finish().exits(0);
}

fn real_builds_work_at_landlock_abi_1(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    rust(w);
    w.host("rm -rf ../outside; find . -mindepth 1 -delete");
    python(w);
}
