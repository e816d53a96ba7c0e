//! A fork is at its source's path.

use sandkeep_tests::{World, cases, column, json, text};

use crate::calls::{after, before};

cases![a_virtual_environment_works_in_a_fork_and_after_apply: AS_ROOT_TOO, calls_and_denies_hold_at_the_sources_path: EMBEDDED_ONLY];

fn a_virtual_environment_works_in_a_fork_and_after_apply(w: &mut World) {
    w.host(
        r#"python3 -m venv --without-pip .venv; mkdir src; echo 'print("original")' > src/app.py
        for site in .venv/lib/*/site-packages; do echo $PWD/src > $site/app.pth; done
        printf '#!%s -B\nimport app\n' $PWD/.venv/bin/python > .venv/bin/app; chmod +x .venv/bin/app"#,
    );
    w.set("PATH", "$TOP/home/project/.venv/bin:$PATH");
    let script = r#"echo 'print("changed")' > src/app.py; app; pwd -P > built-at; echo $PWD"#;
    let project = w.host("pwd");
    assert_eq!(w.try_run("--fork try", script).ok(), format!("changed\n{project}"));
    assert_eq!(w.host("app"), "original");

    let real = w.json("-n try status")["workspace"].clone();
    w.host(&format!(
        "sandkeep -n try run --fork deeper -- app; sandkeep -n try run -- touch {}/by-real-path",
        text(&real)
    ));
    assert_eq!(w.host("sandkeep -n deeper run -- pwd"), project);
    w.host("sandkeep apply try; test -e by-real-path");
    assert_eq!((w.read("built-at"), w.host("app")), (project, "changed".into()));
}

fn calls_and_denies_hold_at_the_sources_path(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [secret]}");
    w.write("secret", "sentinel");
    let call =
        |id, tool, name: &str| before(id, tool, "file_path", &format!("{}/{name}", w.host("pwd")));
    let script = [
        call(1, "Write", "new"),
        "touch new .envrc; cat secret || true\n".into(),
        after(1),
        call(2, "Read", "secret"),
    ];
    let ran = w.try_run("--fork try", &script.concat());
    assert!(!ran.says("Sandkeep denied").says("set aside .envrc").stdout.contains("sentinel"));
    assert_eq!(column(&w.json("-n try log"), "files")[0], json!(["new"]));
    assert_eq!(w.host("ls -A"), "sandkeep.yaml\nsecret");
}
