//! Real toolchains and demanding programs, offline.

use std::path::PathBuf;
use std::process::Command;

use crate::world::World;

crate::tests![
    cargo_builds_through_rustup_from_the_warm_cache,
    npm_installs_from_the_warm_cache,
    pip_installs_with_an_interpreter_in_the_home,
    python_runs_processes_and_event_loops,
    gdb_stops_at_a_breakpoint,
    headless_chromium_renders_a_page,
];

/// What a program on the test's own `PATH` prints, which is a path.
fn ask(program: &str, arguments: &[&str]) -> Option<PathBuf> {
    let output = Command::new(program).args(arguments).output().ok();
    let Some(output) = output.filter(|output| output.status.success()) else {
        sandkeep_testkit::missing(
            arguments.last().filter(|_| program == "which").unwrap_or(&program),
        );
        return None;
    };
    std::fs::canonicalize(String::from_utf8(output.stdout).unwrap().trim()).ok()
}

/// The test's user may be unable to reach the original.
fn copy(world: &World, from: &std::path::Path, to: &str) {
    world.host(&format!("mkdir -p $(dirname {to})"));
    let copy =
        |flags| Command::new("cp").arg(flags).arg(from).arg(world.path(to)).output().unwrap();
    assert!(copy("-alT").status.success() || copy("-aT").status.success());
}

fn cargo_builds_through_rustup_from_the_warm_cache(world: &mut World) {
    let (Some(sysroot), Some(rustup), true) =
        (ask("rustc", &["--print", "sysroot"]), ask("which", &["rustup"]), world.has("git"))
    else {
        return;
    };
    for part in ["bin", "lib"] {
        copy(world, &sysroot.join(part), &format!("home/.rustup/toolchains/test/{part}"));
    }
    copy(world, &rustup, "home/.cargo/bin/rustup");
    world.set("PATH", "$TOP/home/.cargo/bin:/usr/bin:/bin");
    world.host(
        r#"cd home; for name in cargo rustc; do ln -s rustup .cargo/bin/$name; done
        put .rustup/settings.toml 'version = "12"\ndefault_toolchain = "test"'
        put .cargo/credentials.toml '[registry]\ntoken = "dummy"'
        cargo new -q --lib part; cd part; git add .
        git -c user.name=a -c user.email=a@a.test commit -qm a
        cd ../project; cargo init -q --vcs none; echo "part.git = 'file://$HOME/part'" >> Cargo.toml
        put src/main.rs 'fn main() { print!("{}", part::add(1, 2)) }'; cargo fetch -q"#,
    );
    let before = world.fingerprint("home/.cargo home/.rustup");
    assert_eq!(world.allows("cargo run -q --offline"), "3");
    world.denies("cat ~/.cargo/credentials.toml");
    assert_eq!(world.fingerprint("home/.cargo home/.rustup"), before);
}

fn npm_installs_from_the_warm_cache(world: &mut World) {
    let (Some(node), Some(npm)) = (ask("which", &["node"]), ask("which", &["npm"])) else { return };
    let prefix = "home/.nvm/versions/node/v0";
    copy(world, &node, &format!("{prefix}/bin/node"));
    copy(world, npm.ancestors().nth(2).unwrap(), &format!("{prefix}/lib/node_modules/npm"));
    world.set("PATH", &format!("$TOP/{prefix}/bin:/usr/bin:/bin"));
    // Only the cache has the package once its tarball is gone.
    world.host(&format!(
        r#"ln -s ../lib/node_modules/npm/bin/npm-cli.js {prefix}/bin/npm; cd home
        put .npmrc 'offline=true\naudit=false\nupdate-notifier=false'
        put package/package.json '{{"name": "part", "version": "1.0.0"}}'
        put package/index.js 'module.exports = 3'; tar czf part.tgz package
        cd project; put package.json '{{}}'; npm install ../part.tgz; rm -r node_modules ../part.tgz"#
    ));
    let before = world.fingerprint("home/.npm home/.nvm");
    assert_eq!(world.allows("npm install >&2; node -p 'require(\"part\")'"), "3\n");
    assert_eq!(world.fingerprint("home/.npm home/.nvm"), before);
}

fn pip_installs_with_an_interpreter_in_the_home(world: &mut World) {
    if !world.has("python3") {
        return;
    }
    if !Command::new("/usr/bin/python3")
        .args(["-c", "import ensurepip"])
        .status()
        .unwrap()
        .success()
    {
        return sandkeep_testkit::missing("python3-venv");
    }
    world.set("PATH", "$TOP/home/envs/tools/bin:/usr/bin:/bin");
    world.host(
        r#"cd home; python3 -m venv envs/tools; mkdir -p .cache/pip/wheels; info=part-1.dist-info
        put .config/pip/pip.conf "[global]\nno-index = true\nfind-links = $HOME/.cache/pip/wheels"
        put part.py 'value = 3'; put $info/METADATA 'Metadata-Version: 2.1\nName: part\nVersion: 1'
        put $info/WHEEL 'Wheel-Version: 1.0\nRoot-Is-Purelib: true'; touch $info/RECORD
        python3 -m zipfile -c .cache/pip/wheels/part-1-py3-none-any.whl part.py $info"#,
    );
    let before = world.fingerprint("home/.cache home/envs");
    let install =
        "pip install -q --target site part; cd site; python -c 'import part; print(part.value)'";
    assert_eq!(world.allows(install), "3\n");
    assert_eq!(world.fingerprint("home/.cache home/envs"), before);
}

fn python_runs_processes_and_event_loops(world: &mut World) {
    let script = "
import asyncio, multiprocessing as mp
from multiprocessing.shared_memory import SharedMemory
async def echo():
    server = await asyncio.start_server(lambda _, out: out.write(b'tcp'), 'localhost', 8000)
    reader, _writer = await asyncio.open_connection('localhost', 8000)
    await (await asyncio.create_subprocess_exec('true')).wait()
    return await reader.readexactly(3)
if __name__ == '__main__':
    SharedMemory(create=True, size=1).unlink()
    with mp.get_context('forkserver').Pool(2) as pool, mp.Manager() as manager:
        print(manager.list(pool.map(abs, [-1, -2])), asyncio.run(echo()))
";
    if world.has("python3") {
        std::fs::write(world.path("home/project/main.py"), script).unwrap();
        assert_eq!(world.allows("python3 main.py"), "[1, 2] b'tcp'\n");
    }
}

fn gdb_stops_at_a_breakpoint(world: &mut World) {
    if world.has("gdb") && world.has("cc") {
        let output = world.allows(
            "echo 'int n = 42; int main() { return 0; }' > a.c; cc -g a.c
            gdb -batch -ex 'break main' -ex run -ex 'print n' ./a.out",
        );
        assert!(output.contains("Breakpoint 1, main") && output.contains("= 42"), "{output}");
    }
}

fn headless_chromium_renders_a_page(world: &mut World) {
    if world.has("chromium") {
        let as_root = if world.user == crate::world::User::Root { "--no-sandbox" } else { "" };
        let output = world.allows(&format!(
            "echo '<script>document.write(6 * 7)</script>' > a.html
            chromium --headless --disable-gpu --no-first-run --disable-background-networking \
            {as_root} --dump-dom a.html"
        ));
        assert!(output.contains("42"), "{output}");
    }
}
