//! Layers: changing them, trusting a project's, and getting them back from a snapshot.

use sandkeep_tests::{Signal, World, cases, column, json, text};

use crate::web::{PINS, Web};

cases![
    a_restore_brings_back_the_snapshots_layers_with_no_file_at_hand,
    a_snapshot_with_no_custom_preset_takes_a_later_one_away,
    a_user_wide_layer_that_was_removed_stays_off_after_a_rebuild,
    changes_at_once_all_apply_and_their_order_does_not_matter,
    a_directory_of_presets_applies_whole_or_not_at_all,
    a_change_holds_for_a_live_run_when_the_command_returns,
    a_projects_file_narrows_at_once_and_widens_only_while_trusted,
    nothing_lifts_the_ceiling: EMBEDDED_ONLY,
    denies_in_the_workspace_hold_together: AS_ROOT_TOO,
    a_denied_tracked_file_is_neither_blanked_nor_deleted_by_a_commit,
    thousands_of_denied_files_cost_one_mount: EMBEDDED_ONLY,
    srt_settings_keep_their_meaning: EMBEDDED_ONLY,
    check_names_the_rule_that_decides: EMBEDDED_ONLY,
    a_change_that_a_suspended_run_cannot_confirm_holds_once_it_goes_on: EMBEDDED_ONLY,
];

fn names(w: &World, flags: &str) -> serde_json::Value {
    column(&w.json(&format!("{flags} policy list")), "name")
}

fn a_restore_brings_back_the_snapshots_layers_with_no_file_at_hand(w: &mut World) {
    let web = Web::start(w);
    web.add(w, "one", "a.test", "");
    let two = web.preset("two", "b.test", "").replace('\n', " # kept\r\n");
    w.host("mkdir ../presets");
    w.write("../presets/two.YML", &two);
    w.host("sandkeep policy add --from-dir ../presets; rm -r ../presets");
    let snapshot = w.json("snapshot create");

    w.host("sandkeep policy remove one two");
    web.add(w, "three", "c.test", "");
    web.add(w, "two", "c.test", ", access: full");
    assert_eq!(web.reachable(w, ""), "c");
    let planned = w.sandkeep("snapshot restore --dry-run");
    planned.says("one: added").says("two: replaced").says("three: removed");
    assert_eq!(names(w, ""), json!(["base", "three", "two"]));

    w.restart_services(Signal::TERM);
    w.host("sandkeep snapshot restore --to copy; sandkeep snapshot restore");
    for sandbox in ["-n copy", ""] {
        assert_eq!(web.reachable(w, sandbox), "a b");
        assert_eq!(w.json(&format!("{sandbox} policy show"))["digest"], snapshot["policy_digest"]);
        assert_eq!(w.json(&format!("{sandbox} policy show two"))["content"], two);
    }
    w.sandkeep("snapshot restore --to copy").refuses(1, "already");
    let manifest = w.events("").into_iter().find(|event| event["data"]["id"] == snapshot["id"]);
    assert_eq!(manifest.unwrap()["data"]["policy"]["layers"][2]["content"], two);
}

fn a_snapshot_with_no_custom_preset_takes_a_later_one_away(w: &mut World) {
    let web = Web::start(w);
    w.host("sandkeep snapshot create; sandkeep policy allow --user a.test:$PORT");
    assert_eq!(web.reachable(w, ""), "a");
    w.host("sandkeep snapshot restore --to copy; sandkeep snapshot restore");
    assert_eq!([web.reachable(w, ""), web.reachable(w, "-n copy")], ["", ""]);
}

fn a_user_wide_layer_that_was_removed_stays_off_after_a_rebuild(w: &mut World) {
    w.host("cd ..; sandkeep policy add --user npm cargo");
    assert_eq!(names(w, ""), json!(["base", "cargo", "npm"]));
    w.host("sandkeep policy remove npm; sandkeep rebuild; mkdir ../new");
    assert_eq!(names(w, ""), json!(["base", "cargo"]));
    w.host("sandkeep create new --workspace ../new; sandkeep policy remove --user npm");
    assert_eq!(names(w, "-n new"), json!(["base", "cargo", "npm"]));
    assert_eq!(column(&w.json("policy list --user"), "name"), json!(["base", "cargo"]));
}

fn changes_at_once_all_apply_and_their_order_does_not_matter(w: &mut World) {
    let presets = ["cargo", "debian", "github", "go", "npm", "pypi"];
    let adding = presets.map(|name| w.spawn(&format!("sandkeep policy add {name}")));
    adding.into_iter().for_each(|one| drop(one.finish().ok()));
    w.host("mkdir ../other; cd ../other; sandkeep policy add pypi npm go github debian cargo");
    assert_eq!(names(w, "").as_array().unwrap().len(), 7);
    assert_eq!(w.json("policy show")["digest"], w.json("-n other policy show")["digest"]);
}

fn a_directory_of_presets_applies_whole_or_not_at_all(w: &mut World) {
    w.write("a.yaml", "preset: {name: good}\n");
    w.write("b.yaml", "preset: {name: bad}\nfilesystem:\n  deny_raed: [a]\n");
    w.sandkeep("policy add --from-dir .").says("b.yaml").says("3").says("deny_read").exits(1);
    w.sandkeep("policy add npm nmp").refuses(1, "did you mean `npm`");
    w.host("head -c 300000 /dev/zero | tr '\\0' '#' > b.yaml");
    w.sandkeep("policy add --from-dir .").refuses(1, "256 KiB");
    assert_eq!(names(w, ""), json!(["base"]));
    w.host("rm b.yaml; sandkeep policy add --from-dir .");
    assert_eq!(names(w, ""), json!(["base", "good"]));
    w.sandkeep("policy remove good nothing").refuses(1, "nothing");
    assert_eq!(names(w, ""), json!(["base", "good"]));
}

fn a_change_holds_for_a_live_run_when_the_command_returns(w: &mut World) {
    let web = Web::start(w);
    w.host("sandkeep snapshot create");
    let run = w.start_run(PINS, &web.probe(), &web.probe());
    w.restart_services(Signal::TERM);
    w.host("sandkeep policy allow a.test:$PORT");
    w.write("../files.yaml", "preset: {name: files}\nfilesystem: {deny_write: [x]}");
    w.sandkeep("policy add --from-file ../files.yaml").says("from the next run").exits(0);
    assert_eq!(run.finish().ok(), "\nis-waiting\na ");

    let run = w.start_run(PINS, &web.probe(), &web.probe());
    w.host("sandkeep snapshot restore");
    assert_eq!(run.finish().ok(), "a \nis-waiting");
}

fn a_projects_file_narrows_at_once_and_widens_only_while_trusted(w: &mut World) {
    let web = Web::start(w);
    w.host("echo secret | tee private ../outside");
    w.set("TOKEN", "secret");
    let rest = "filesystem: {read: [~/outside], deny_read: [private]}\nenv: {allow: [TOKEN]}\n";
    let file = web.preset("project", "a.test", "") + rest;
    w.write("sandkeep.yaml", &file);
    let seen = |w: &World| {
        let read = w.run("cat private ../outside 2>/dev/null || true; printf %s ${TOKEN:-}");
        (web.reachable(w, ""), read)
    };
    let nothing = (String::new(), String::new());
    assert_eq!(seen(w), nothing);
    w.sandkeep(&format!("trust --digest {}", "0".repeat(64))).refuses(1, "another digest");
    w.host("sandkeep snapshot create");
    let digest = w.json("policy show")["project"]["digest"].clone();
    w.sandkeep(&format!("trust --digest {}", text(&digest))).says("a.test").exits(0);
    assert_eq!(seen(w), ("a".into(), "secret\nsecret".into()));
    w.try_run("", "echo >> sandkeep.yaml").says("set aside sandkeep.yaml").exits(0);
    assert_eq!(seen(w), ("a".into(), "secret\nsecret".into()));

    w.write("sandkeep.yaml", file + "# changed\n");
    assert_eq!(seen(w), nothing);
    w.host("sandkeep trust; sandkeep snapshot restore");
    assert_eq!(seen(w), nothing);
}

fn nothing_lifts_the_ceiling(w: &mut World) {
    let web = Web::start(w);
    w.host("mkdir -p ../etc/sandkeep/policy.d; echo text > ../outside");
    w.host("sandkeep policy allow a.test:$PORT b.test:$PORT; sandkeep snapshot create");
    let ceiling =
        web.preset("top", "a.test", "") + "filesystem: {read: []}\nenv: {deny: [TOKEN]}\n";
    w.write("../etc/sandkeep/policy.d/top.yaml", ceiling);
    w.write("sandkeep.yaml", web.preset("project", "c.test", ""));
    w.host("sandkeep trust");
    assert_eq!(web.reachable(w, ""), "a b c");

    w.overlay("/etc", "../etc");
    assert_eq!(web.reachable(w, "--allow c.test:$PORT"), "a");
    w.sandkeep("log --denied").says("ceiling");
    w.sandkeep("run --read ../outside -- true").refuses(125, "ceiling");
    w.sandkeep("run --env TOKEN=1 -- true").refuses(125, "TOKEN");
    w.host("sandkeep snapshot restore");
    assert_eq!(web.reachable(w, ""), "a");
}

fn denies_in_the_workspace_hold_together(w: &mut World) {
    w.host("mkdir -p secrets deep/er real; echo key | tee secrets/f secrets/open deep/er/k.pem; ln -s real linked");
    let attempts = [
        "cat secrets/f",
        "cat deep/er/k.pem",
        "ln secrets/f copy",
        "echo >> secrets/open",
        "touch secrets/new",
        "touch real/new",
        "rm linked",
        "mv deep other",
    ];
    w.run(&attempts.join("\n"));
    w.host("sandkeep undo");
    let rules =
        "filesystem: {deny_read: [secrets/f, '**/*.pem'], deny_write: [secrets, linked, later]}";
    w.write("sandkeep.yaml", rules);
    let before = w.tree(".");
    attempts.iter().for_each(|attempt| assert_ne!(w.try_run("", attempt).code, 0, "{attempt}"));
    assert_eq!(w.run("cat secrets/open"), "key");
    w.try_run("", "mkdir later; touch later/a new.pem").says("set aside later, new.pem");
    w.assert_tree(".", &before);

    let run = w.start_run("", "true", "until ! cat secrets/f >/dev/null 2>&1; do sleep 0.01; done");
    w.host("echo new > secrets/g; mv secrets/g secrets/f");
    run.finish().exits(0);
    w.sandkeep("status").says("under a deny");
}

fn a_denied_tracked_file_is_neither_blanked_nor_deleted_by_a_commit(w: &mut World) {
    w.host(
        "git init -q; mkdir keys; echo key | tee .env keys/a open; touch -d yesterday .env; git add .; git commit -qm one",
    );
    let kept = |w: &World| w.host("git show HEAD:.env HEAD:keys/a HEAD:open");
    w.write("sandkeep.yaml", "filesystem: {deny_read: [keys]}");
    w.run("echo two > open; git commit -qam two");
    assert_eq!(kept(w), "key\nkey\ntwo");

    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    w.run("echo three > open; git commit -qam three");
    assert_eq!(kept(w), "key\nkey\nthree");
}

fn thousands_of_denied_files_cost_one_mount(w: &mut World) {
    w.host("mkdir secrets; cd secrets; seq 3000 | xargs touch");
    let mounts = |w: &World| w.run("wc -l < /proc/self/mountinfo").parse::<u32>().unwrap();
    w.write("sandkeep.yaml", "");
    let before = mounts(w);
    w.write("sandkeep.yaml", "filesystem: {deny_read: ['secrets/**']}");
    assert_eq!(mounts(w), before + 1);
}

fn srt_settings_keep_their_meaning(w: &mut World) {
    let web = Web::start(w);
    w.host("mkdir -p src docs data/public; echo text | tee docs/a data/private data/public/a");
    let settings = json!({
        "network": { "allowedDomains": ["a.test", "b.test"], "deniedDomains": ["b.test"] },
        "filesystem": { "allowWrite": ["src"], "denyRead": ["data"], "allowRead": ["data/public"] },
    });
    w.write("../srt.json", settings.to_string());
    w.host("sandkeep policy add --from-file ../srt.json");
    assert_eq!(web.reachable(w, ""), "a");
    assert_eq!(w.run("touch src/new; cat data/public/a docs/a"), "text\ntext");
    for attempt in ["cat data/private", "echo >> docs/a"] {
        assert_ne!(w.try_run("", attempt).code, 0, "{attempt}");
    }
    w.try_run("", "touch top || true").exits(0);
    assert!(w.exists("src/new") && !w.exists("top"));
}

fn check_names_the_rule_that_decides(w: &mut World) {
    w.host("sandkeep policy add npm; ln -s ~/.ssh link; git init -q");
    w.sandkeep("policy check https://registry.npmjs.org/a").says("npm").exits(0);
    w.sandkeep("policy check https://registry.npmjs.org/a --method PUT").says("npm").exits(1);
    w.sandkeep("policy check https://other.test").says("policy allow other.test").exits(1);
    w.sandkeep("policy check --write new/file").exits(0);
    w.sandkeep("policy check --read link/key").says(".ssh/key").exits(1);
    w.sandkeep("policy check --write .git/hooks/x").says("protected").exits(1);
}

fn a_change_that_a_suspended_run_cannot_confirm_holds_once_it_goes_on(w: &mut World) {
    let web = Web::start(w);
    let mut run = w.start_run(crate::web::PINS, "true", &web.probe());
    run.signal(sandkeep_tests::Signal::STOP);
    w.sandkeep("policy allow a.test:$PORT").says("has not confirmed it").exits(1);
    run.signal(sandkeep_tests::Signal::CONT);
    w.host("sandkeep policy allow b.test:$PORT");
    let ran = run.finish();
    assert_eq!(ran.stdout.split_whitespace().collect::<String>(), "is-waitingab", "{ran}");
}
