//! Toolchains on `PATH` and their caches, on made-up installations.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::world::World;

crate::tests![
    a_version_manager_shows_whole_less_its_credentials,
    a_directory_on_path_brings_neither_its_parent_nor_the_home,
    links_in_local_bin_bring_the_installations_they_lead_to,
    what_a_sandbox_could_have_planted_widens_nothing,
    a_cache_is_warm_and_private_and_its_changes_last,
    two_runs_at_once_each_have_a_cache,
    a_tools_home_elsewhere_is_writable_and_keeps_its_token,
    settings_follow_the_host_and_can_be_edited_inside,
    node_modules_and_a_java_home_are_shown_without_what_lies_beside_them,
];

fn a_version_manager_shows_whole_less_its_credentials(world: &mut World) {
    world.host(
        "cd home; node=.nvm/versions/node/v1
        program $node/bin/tool 'cat ~/.nvm/alias/default'; put .nvm/alias/default one
        put $node/etc/npmrc token; put .nvm/.npmrc token
        program $TOP/moved/shims/shim 'cat $PYENV_ROOT/version'; put $TOP/moved/version two
        program conda/bin/snake 'cat ~/conda/lib/a'; put conda/lib/a three; mkdir conda/conda-meta
        put conda/.condarc token",
    );
    world.denies("~/.nvm/versions/node/v1/bin/tool");
    world.set("PYENV_ROOT", "$TOP/moved");
    world.set(
        "PATH",
        "$TOP/home/.nvm/versions/node/v1/bin:$TOP/moved/shims:$TOP/home/conda/bin:/usr/bin:/bin",
    );
    assert_eq!(world.allows("tool; shim; snake"), "one\ntwo\nthree\n");
    for secret in [".nvm/.npmrc", ".nvm/versions/node/v1/etc/npmrc", "conda/.condarc"] {
        world.denies(&format!("cat ~/{secret}"));
    }
    world.denies("touch ~/.nvm/new");
}

fn a_directory_on_path_brings_neither_its_parent_nor_the_home(world: &mut World) {
    world.host("cd home; program sibling/bin/tool true; put sibling/source x; put key x");
    world.host("program home/bin/mine true; put home/pyvenv.cfg x");
    world.set("PYENV_ROOT", "$TOP/home");
    world.set("PATH", "$TOP/home/sibling/bin:$TOP/home/bin:$TOP/home:$TOP:/tmp:/:..:/usr/bin:/bin");
    world.allows("tool; mine");
    world.denies("cat ~/sibling/source");
    world.denies("cat ~/key");
}

fn links_in_local_bin_bring_the_installations_they_lead_to(world: &mut World) {
    world.host(
        "cd home; mkdir -p .local/bin; venv=.local/share/pipx/venvs/black
        program $venv/bin/black \"cat ~/$venv/lib/code\"; put $venv/lib/code one
        program sibling/target/tool 'echo two'; put sibling/target/other x
        put key x; put .local/share/keyrings/login x
        ln -s ~/$venv/bin/black ../../sibling/target/tool ~/key ~/sibling .local/bin",
    );
    world.set("PATH", "$TOP/home/.local/bin:/usr/bin:/bin");
    assert_eq!(world.allows("black; tool"), "one\ntwo\n");
    for secret in ["key", "sibling/target/other", ".local/share/keyrings/login"] {
        world.denies(&format!("cat ~/{secret}"));
    }
}

fn what_a_sandbox_could_have_planted_widens_nothing(world: &mut World) {
    world.host(
        "cd home; program keys/bin/id true; mkdir -p .local/bin .cache project/tools sibling
        ln -s ../keys/bin project/bin; ln -s ~/keys/bin/id project/tools; ln -s ../keys sibling/bin
        ln -s ~/project/tools/id .local/bin; ln -s ~/project/bin .cache/pip",
    );
    let path = "project/bin project/tools sibling/bin .local/bin".split(' ');
    let path: String = path.map(|name| format!("$TOP/home/{name}:")).collect();
    world.set("PATH", &format!("{path}/usr/bin:/bin"));
    world.denies("cat ~/keys/bin/id");
    world.denies("cat ~/.cache/pip/id");
    world.set("PATH", "$TOP/home/keys/bin:/usr/bin:/bin");
    world.allows("cat ~/keys/bin/id");
}

fn a_cache_is_warm_and_private_and_its_changes_last(world: &mut World) {
    world.host("put xdg/pip/old warm; put xdg/pip/gone x; put xdg/browser/cookies x");
    world.set("XDG_CACHE_HOME", "$TOP/xdg");
    let before = world.fingerprint("xdg");
    world.allows("cd ~/.cache/pip; echo more >> old; echo new > new; rm gone");
    assert_eq!(world.allows("cat ~/.cache/pip/*; ls ~/.cache"), "new\nwarm\nmore\npip\n");
    assert_eq!(world.fingerprint("xdg"), before);
}

fn two_runs_at_once_each_have_a_cache(world: &mut World) {
    world.host("put home/.cache/uv/old warm");
    let mut first = world.supervisor("touch ~/.cache/uv/first; echo ready; cat");
    let mut first = first.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(first.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert_eq!(world.allows("touch ~/.cache/uv/second; ls ~/.cache/uv"), "old\nsecond\n");
    assert!(first.wait().unwrap().success());
    assert_eq!(world.allows("ls ~/.cache/uv"), "first\nold\n");
}

fn a_tools_home_elsewhere_is_writable_and_keeps_its_token(world: &mut World) {
    world.host(
        "program shared/cargo/bin/tool true; put shared/cargo/credentials.toml token
        put shared/cargo/registry/index warm; put shared/cargo/config.toml 'net.offline = true'",
    );
    world.set("CARGO_HOME", "$TOP/shared/cargo");
    world.set("PATH", "$TOP/shared/cargo/bin:/usr/bin:/bin");
    let before = world.fingerprint("shared");
    for policy in [String::new(), format!("filesystem: {{read: [{:?}]}}", world.path("shared"))] {
        world.wishes.policy = policy;
        world.allows("tool; cd $CARGO_HOME; touch lock registry/index; grep offline config.toml");
        world.denies("cat $CARGO_HOME/credentials.toml");
    }
    assert_eq!(world.fingerprint("shared"), before);
}

fn settings_follow_the_host_and_can_be_edited_inside(world: &mut World) {
    world.host("put home/.npmrc 'registry=http://a.test\\n//a.test/:_authToken=secret'");
    assert_eq!(
        world.allows("cat ~/.npmrc; echo fund=false > ~/.npmrc"),
        "registry=http://a.test\n"
    );
    assert_eq!(world.allows("cat ~/.npmrc; ln -sf $TOP/victim ~/.npmrc"), "fund=false\n");
    world.host("put victim intact; put home/.npmrc registry=http://b.test");
    assert_eq!(world.allows("cat ~/.npmrc; ln -s $TOP ~/.pip"), "registry=http://b.test\n");
    world.host("put home/.pip/pip.conf '[global]\\nretries = 1'");
    world.wishes.policy = "filesystem: {deny_read: [~/.npmrc]}".into();
    world.denies("cat ~/.npmrc");
    assert_eq!(world.host("cat victim; test ! -e pip.conf"), "intact\n");
}

fn node_modules_and_a_java_home_are_shown_without_what_lies_beside_them(world: &mut World) {
    world.host(
        "cd home; for top in app/lib/node_modules/b/bin own/bin own/lib/node_modules/a jdk/bin; do
            put $top/tool x; put ${top%%/*}/.git/HEAD SECRET
        done; put app/lib/node_modules/a/tool x",
    );
    let path = |name: &str| world.path(name).display().to_string();
    let (bins, java) =
        (["home/app/lib/node_modules/b/bin", "home/own/bin"].map(path), path("home/jdk"));
    world.set("PATH", &format!("{}:/usr/bin:/bin", bins.join(":")));
    world.set("JAVA_HOME", &java);
    world.allows("cd; cat app/lib/node_modules/a/tool own/lib/node_modules/a/tool jdk/bin/tool");
    for top in ["app", "own", "jdk"] {
        world.denies(&format!("cat ~/{top}/.git/HEAD"));
    }
}
