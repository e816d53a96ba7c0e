//! Real toolchains and demanding programs, offline.

use std::path::{Path, PathBuf};
use std::process::Command;

use sandkeep_tests::{World, cases, json, missing};

cases![
    a_rust_project_builds_tests_and_commits,
    an_npm_project_installs_tests_and_commits,
    pip_installs_with_an_interpreter_in_the_home,
    python_runs_processes_event_loops_and_sockets,
    a_write_through_a_shared_mapping_is_undone,
    gdb_stops_at_a_breakpoint,
    headless_chromium_renders_a_page,
];

/// The path that a script prints in the suite's own environment, where the toolchains are.
fn locate(script: &str) -> Option<PathBuf> {
    let output = Command::new("sh").args(["-c", script]).output().unwrap();
    let path = Path::new(String::from_utf8(output.stdout).unwrap().trim()).canonicalize();
    path.inspect_err(|_| missing(script)).ok()
}

/// The world's user may be unable to reach the original.
fn install(w: &World, from: &Path, to: &str) {
    w.host(&format!("mkdir -p $(dirname {to})"));
    let copy = |flags| Command::new("cp").arg(flags).arg(from).arg(w.path(to)).output().unwrap();
    assert!(copy("-alT").status.success() || copy("-aT").status.success());
}

/// Into the world's home, as rustup would. `None` if there is none to copy.
pub fn install_rust(w: &mut World) -> Option<()> {
    let (sysroot, rustup) = (locate("rustc --print sysroot")?, locate("command -v rustup")?);
    for part in ["bin", "lib"] {
        install(w, &sysroot.join(part), &format!("../.rustup/toolchains/test/{part}"));
    }
    install(w, &rustup, "../.cargo/bin/rustup");
    w.write("../.rustup/settings.toml", "version = '12'\ndefault_toolchain = 'test'\n");
    w.set("PATH", "$TOP/home/.cargo/bin:$PATH");
    w.host("for name in cargo rustc rustdoc; do ln -s rustup ~/.cargo/bin/$name; done");
    Some(())
}

fn a_rust_project_builds_tests_and_commits(w: &mut World) {
    let Some(()) = install_rust(w) else { return };
    w.host(
        r#"cargo new -q --lib ../part; git -C ../part add .; git -C ../part commit -qm part
        cargo init -q; echo "part.git = 'file://$HOME/part'" >> Cargo.toml; cargo fetch -q
        git add .; git commit -qm first"#,
    );
    let cache = w.tree("../.cargo");
    let work = r#"echo 'fn main() { println!("{}", part::add(1, 2)) } #[test] fn t() {}' > src/main.rs
        cargo run -q --offline; cargo test -q --offline | grep -o '1 passed'; git commit -qam second"#;
    assert_eq!(w.run(work), "3\n1 passed");
    w.assert_tree("../.cargo", &cache);
    assert!(!w.json("log")[0]["files"].to_string().contains("target/"));
    w.host("sandkeep undo");
    assert_eq!(w.run("cargo run -q --offline; git log --format=%s"), "Hello, world!\nfirst");
}

fn an_npm_project_installs_tests_and_commits(w: &mut World) {
    let Some(node) = locate("command -v node") else { return };
    let Some(npm) = locate("command -v npm") else { return };
    let prefix = ".nvm/versions/node/v0";
    install(w, &node, &format!("../{prefix}/bin/node"));
    install(w, npm.ancestors().nth(2).unwrap(), &format!("../{prefix}/lib/node_modules/npm"));
    w.set("PATH", &format!("$TOP/home/{prefix}/bin:$PATH"));
    w.host(&format!(
        "ln -s ../lib/node_modules/npm/bin/npm-cli.js ~/{prefix}/bin/npm; mkdir ~/package"
    ));
    w.write("../.npmrc", "offline=true\naudit=false\nupdate-notifier=false\n");
    w.write(
        "../package/package.json",
        json!({"name": "part", "version": "1.0.0", "bin": "cli.js"}).to_string(),
    );
    w.write("../package/cli.js", "#!/usr/bin/env node\nconsole.log('tested')\n");
    w.write("package.json", json!({"scripts": {"test": "part"}}).to_string());
    // Only the cache has the package once its tarball is gone.
    w.host("tar -C ~ -czf ~/part.tgz package; npm install ../part.tgz; rm ~/part.tgz");
    w.host("git init -q; echo node_modules > .gitignore");
    let (before, cache) = (w.tree("node_modules"), w.tree("../.npm"));
    let work = "rm -r node_modules; npm install >&2; npm test -s; git add .; git commit -qm first";
    assert_eq!(w.run(work), "tested");
    w.assert_tree("../.npm", &cache);
    w.run("rm -r node_modules");
    w.host("sandkeep undo");
    w.assert_tree("node_modules", &before);
}

fn pip_installs_with_an_interpreter_in_the_home(w: &mut World) {
    if w.try_host("python3 -m venv ~/tools").code != 0 {
        return missing("python3-venv");
    }
    w.set("PATH", "$TOP/home/tools/bin:$PATH");
    w.host(
        r#"cd; info=part-1.dist-info; mkdir -p .cache/pip/wheels .config/pip $info
        printf "[global]\nno-index = true\nfind-links = $HOME/.cache/pip/wheels" > .config/pip/pip.conf
        printf 'Metadata-Version: 2.1\nName: part\nVersion: 1\n' > $info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > $info/WHEEL; touch $info/RECORD
        echo 'print(3)' > part.py
        python3 -m zipfile -c .cache/pip/wheels/part-1-py3-none-any.whl part.py $info"#,
    );
    let cache = w.tree("../.cache");
    assert_eq!(w.run("pip install -q --target site part; cd site; python -m part"), "3");
    w.assert_tree("../.cache", &cache);
    assert_eq!(w.host("sandkeep undo >&2; ls -A"), "");
}

fn python_runs_processes_event_loops_and_sockets(w: &mut World) {
    let program = "
import asyncio, multiprocessing as mp
from multiprocessing.shared_memory import SharedMemory
async def ask():
    await asyncio.start_unix_server(lambda _, out: out.write(b'unix'), 'socket')
    await asyncio.start_server(lambda _, out: out.write(b'tcp'), 'localhost', 8000)
    pairs = [await asyncio.open_unix_connection('socket'), await asyncio.open_connection('localhost', 8000)]
    return [await reader.read(4) for reader, _ in pairs]
if __name__ == '__main__':
    SharedMemory(create=True, size=1).unlink()
    with mp.Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), asyncio.run(ask()))
";
    if w.has("python3") {
        w.write("main.py", program);
        assert_eq!(w.run("python3 main.py"), "[1, 2] [b'unix', b'tcp']");
    }
}

fn a_write_through_a_shared_mapping_is_undone(w: &mut World) {
    let program = "
import mmap, sys
file = open('database', 'r+b'); mapped = mmap.mmap(file.fileno(), 0); mapped[0:1] = b'1'
print('mapped', flush=True); sys.stdin.read(); mapped[0:1] = b'2'
";
    if w.has("python3") {
        w.write("main.py", program);
        w.write("database", "0");
        let mut writer = w.spawn("exec sandkeep run -- python3 main.py");
        writer.wait_for("mapped\n");
        w.host("sandkeep snapshot create --label mapped");
        writer.finish().exits(0);
        let undos = "sandkeep undo --since mapped >&2; cat database; sandkeep undo >&2";
        assert_eq!(w.host(&format!("cat database; {undos}; cat database")), "210");
    }
}

fn gdb_stops_at_a_breakpoint(w: &mut World) {
    if w.has("gdb cc") {
        w.write("a.c", "int n = 42; int main() { return 0; }");
        let debug = "cc -g a.c; gdb -batch -ex 'break main' -ex run -ex 'print n' ./a.out";
        w.try_run("", debug).exits(0).says("Breakpoint 1, main").says("= 42");
    }
}

fn headless_chromium_renders_a_page(w: &mut World) {
    if w.has("chromium") {
        w.write("a.html", "<script>document.write(6 * 7)</script>");
        let flags = "--headless --disable-gpu --no-first-run --disable-background-networking";
        assert!(w.run(&format!("chromium {flags} --dump-dom a.html")).contains("42"));
    }
}
