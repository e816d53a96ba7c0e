//! Package managers, and files that the user saves meanwhile.

use sandkeep_tests::{World, cases, wait_until};

use super::with_tools;

cases![
    pnpm_adds_to_a_project_that_was_installed_outside: EMBEDDED_ONLY,
    pre_commit_has_its_cache: EMBEDDED_ONLY,
    global_installs_go_to_the_private_home: AS_USER_AND_ROOT,
    a_granted_file_is_seen_anew_when_it_is_saved_by_a_rename: AS_USER_AND_ROOT,
];

/// Packs `NAME.tgz`, whose program of that name prints it.
fn pack(w: &World, name: &str) {
    w.host(&format!(
        r#"mkdir package; echo '{{"name": "{name}", "version": "1.0.0", "bin": "main.js"}}' > package/package.json
        printf '#!/usr/bin/env node\nconsole.log("{name}")\n' > package/main.js; tar czf {name}.tgz package; rm -r package"#
    ));
}

fn pnpm_adds_to_a_project_that_was_installed_outside(w: &mut World) {
    let Some(()) = with_tools(w) else { return };
    ["first", "second"].into_iter().for_each(|name| pack(w, name));
    for version in [10, 12] {
        let pnpm = format!("{}/pnpm-{version}/bin/pnpm", w.host("echo $TOOLS"));
        w.host(&format!("rm -rf node_modules pnpm-lock.yaml; echo {{}} > package.json; {pnpm} add --offline ./first.tgz"));
        w.run(&format!("{pnpm} add --offline ./second.tgz"));
        assert_eq!(
            w.host("node_modules/.bin/first; node_modules/.bin/second; test ! -e .pnpm-store"),
            "first\nsecond"
        );
    }
}

fn pre_commit_has_its_cache(w: &mut World) {
    let Some(()) = with_tools(w) else { return };
    w.host(
        r#"git init -q ../hooks; cd ../hooks; echo '[{id: a, name: checked, entry: echo, language: system}]' > .pre-commit-hooks.yaml
        git add .; git commit -qm First; git tag v1; cd ../project; git init -q
        echo "repos: [{repo: $HOME/hooks, rev: v1, hooks: [{id: a}]}]" > .pre-commit-config.yaml; pre-commit install --install-hooks"#,
    );
    w.try_run("", "git add .; git commit -qm First").exits(0).says("checked...").says("Passed");
}

fn global_installs_go_to_the_private_home(w: &mut World) {
    let Some(()) = with_tools(w).filter(|()| w.has("go")) else { return };
    pack(w, "by-npm");
    w.host("mkdir -p ../go/bin ../.local/bin");
    w.set("PATH", "$TOP/home/go/bin:$TOP/home/.local/bin:$PATH");
    w.host(
        r#"printf 'module by-go\n' > go.mod; echo 'package main; func main() { println("by-go") }' > main.go
        uv init -q --offline --no-workspace --package --python /usr/bin/python3 by-uv"#,
    );
    w.run("npm install -g --offline --no-audit ./by-npm.tgz; go install; uv tool install -q --offline --python /usr/bin/python3 ./by-uv");
    w.try_run("", "by-npm; by-go; by-uv")
        .exits(0)
        .says("by-npm")
        .says("by-go")
        .says("Hello from by-uv");
    w.host("! command -v by-npm && rmdir ../go/bin ../.local/bin");
    w.run("npm config set prefix ~/own; npm install -g --offline --no-audit ./by-npm.tgz; ~/own/bin/by-npm; go install; ~/go/bin/by-go");
}

fn a_granted_file_is_seen_anew_when_it_is_saved_by_a_rename(w: &mut World) {
    w.host("echo 0 | tee ../notes > ../other");
    let watch = r#"for n in 1 2; do until grep -q $n ../notes; do sleep 0.01; done; touch saw-$n; done; ! cat ../other && ! touch ../notes"#;
    let mut run = w.start_run("--read ../notes", "grep 0 ../notes", watch);
    run.send("");
    for number in [1, 2] {
        w.host(&format!("echo {number} > ../new; mv ../new ../notes"));
        wait_until("the run sees the new file", || w.exists(&format!("saw-{number}")));
    }
    run.finish().exits(0);
}
