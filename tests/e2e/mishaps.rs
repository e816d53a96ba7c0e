//! Commands that meet a failing disk, a mistake of the user's, or a place that is in the way.

use sandkeep_tests::{Signal, Value, World, cases, column, json, missing, text};

use crate::calls::{bash, before, prompt};

cases![
    a_copy_that_cannot_be_filled_is_removed: EMBEDDED_ONLY,
    a_create_that_fails_halfway_leaves_its_name_free: EMBEDDED_ONLY,
    a_restore_into_a_new_sandbox_is_previewed_with_what_it_would_replace: EMBEDDED_ONLY,
    a_fork_whose_source_was_purged_cannot_be_applied: EMBEDDED_ONLY,
    a_service_without_a_user_namespace_deletes_a_home_whatever_its_modes: NATS_ONLY,
    a_step_whose_checkpoints_have_expired_is_named: EMBEDDED_ONLY,
    the_start_of_an_id_must_name_one_run: EMBEDDED_ONLY,
    cp_refuses_a_fifo_a_directory_into_itself_and_endless_nesting: EMBEDDED_ONLY,
    a_key_for_the_digest_that_is_none_is_refused: EMBEDDED_ONLY,
    the_hook_of_a_named_sandbox_goes_by_that_policy: EMBEDDED_ONLY,
    a_hook_that_fails_at_a_prompt_says_so_and_blocks_nothing: EMBEDDED_ONLY,
    a_new_submodule_in_an_excluded_directory_is_moved_aside_and_an_old_one_is_not: EMBEDDED_ONLY,
];

/// Has the services obey `$TOP/faults`. If they cannot, the test is skipped and should return.
pub fn can_fail(w: &mut World) -> bool {
    if !cfg!(debug_assertions) || std::env::var_os("SANDKEEP_TEST_BINARIES").is_some() {
        missing("a debug build, which can be made to fail");
        return false;
    }
    w.set("SANDKEEP_FAULTS", "$TOP/faults");
    w.restart_services(Signal::TERM);
    true
}

/// A script that makes directories nested deeper than a snapshot holds.
pub const NEST: &str = "mkdir -p $(printf 'd/%.0s' $(seq 300))";

fn a_copy_that_cannot_be_filled_is_removed(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    w.run("echo text > file");
    w.host("echo 'stage an entry io' > $TOP/faults");
    w.sandkeep("snapshot restore --to copy").exits(1).says("Input/output error");
    assert_eq!(column(&w.json("list --all"), "name"), json!(["project"]));
    assert_eq!(w.host("rm $TOP/faults; ls $SANDKEEP_HOME/forks"), "");
    w.host("sandkeep snapshot restore --to copy");
    assert_eq!(w.try_run("-n copy", "cat file").ok(), "text");
}

fn a_create_that_fails_halfway_leaves_its_name_free(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    w.run("touch file");
    w.host("echo 'publish sandbox.created io' > $TOP/faults");
    w.sandkeep("snapshot restore --to copy").exits(1).says("Input/output error");
    assert_eq!(w.host("rm $TOP/faults; ls $SANDKEEP_HOME/forks"), "");
    w.host("sandkeep snapshot restore --to copy");
    assert_eq!(column(&w.json("list --all"), "name"), json!(["copy", "project"]));
}

fn a_restore_into_a_new_sandbox_is_previewed_with_what_it_would_replace(w: &mut World) {
    w.run("echo new | tee added > shared");
    w.host("mkdir ../used; cd ../used; echo old | tee mine > shared");
    let used = w.tree("../used");
    let preview =
        |flags: &str| w.sandkeep(&format!("snapshot restore --to copy --dry-run {flags}"));
    preview("").exits(0).says("A added").says("A shared");
    preview("--workspace ../used").refuses(1, "is not empty");
    preview("--workspace ../used --force").exits(0).says("A added").says("D mine").says("M shared");
    w.assert_tree("../used", &used);
    assert_eq!(column(&w.json("list --all"), "name"), json!(["project"]));
}

fn a_fork_whose_source_was_purged_cannot_be_applied(w: &mut World) {
    w.host("sandkeep run --fork try -- touch tried; sandkeep apply try --dry-run");
    w.host("sandkeep destroy --purge project");
    w.sandkeep("apply try").refuses(1, "that try was made from has been purged");
    assert!(!w.exists("tried"));
    w.host("sandkeep cp try:tried .");
    assert!(w.exists("tried"));
}

fn a_service_without_a_user_namespace_deletes_a_home_whatever_its_modes(w: &mut World) {
    w.host("mkdir -m 500 ../outside");
    w.run("cd; mkdir -p closed/inner; touch closed/inner/file; ln -s $PWD/outside closed; chmod 0 closed/inner closed");
    w.kill_service("runtime");
    // The limit is that of a namespace which only this service is in.
    let limited =
        "unshare --map-current-user --keep-caps sh -ec 'echo 0 > /proc/sys/user/max_user_namespaces
        exec setpriv --ambient-caps=-all --inh-caps=-all sandkeep-runtime'";
    let url = w.nats.as_ref().unwrap().url_for("runtime");
    let mut runtime = w.spawn(&format!("SANDKEEP_NATS_URL={url} exec {limited}"));
    runtime.wait_for("is ready");
    w.host("sandkeep destroy project");
    assert_eq!(w.host("ls $SANDKEEP_HOME/sandboxes; stat -c %a ../outside"), "500");
}

fn a_step_whose_checkpoints_have_expired_is_named(w: &mut World) {
    w.host("sandkeep run -- touch first; sandkeep run -- touch second; touch mine; sandkeep run -- touch third");
    let first = w.json("log")[0]["run"].clone();
    w.sandkeep(&format!("undo --run {first} --dry-run")).exits(0).says("D first");
    w.configure("retention: {checkpoints: 0s, runs: 1, safety: 0s}");
    w.host("sandkeep snapshot prune");
    for command in [format!("undo --run {first}"), "diff --step v2".into(), "undo v2".into()] {
        w.sandkeep(&command).refuses(1, "has expired");
    }
    assert_eq!(w.host("ls | xargs"), "first mine second third");
}

/// One of two `ids` that start with the same digit.
pub fn shared_start(ids: &Value) -> String {
    let mut ids = Vec::from_iter(ids.as_array().unwrap().iter().map(text));
    ids.sort_unstable();
    ids.windows(2).find(|pair| pair[0][..1] == pair[1][..1]).expect("enough ids")[0].to_owned()
}

fn the_start_of_an_id_must_name_one_run(w: &mut World) {
    w.host("for n in $(seq 17); do sandkeep run -- touch $n; done");
    let run = shared_start(&column(&w.json("log"), "run"));
    w.sandkeep(&format!("wait {run:.1}")).refuses(1, "several runs have ids that start with");
    w.sandkeep(&format!("wait {run}")).exits(0);
}

fn cp_refuses_a_fifo_a_directory_into_itself_and_endless_nesting(w: &mut World) {
    w.host(&format!("mkdir src; sandkeep create box; cd ..; mkfifo pipe; touch file; {NEST}"));
    for (arguments, cause) in [
        ("../pipe box:", "is not a directory or a regular file"),
        ("src box:src", "into itself"),
        ("../d box:", "nested more than 256 directories deep"),
    ] {
        w.sandkeep(&format!("cp {arguments}")).exits(1).says(cause);
    }
    w.host("sandkeep cp ../file box:src; test ! -e pipe");
    assert_eq!(w.host("ls src"), "file");
}

fn a_key_for_the_digest_that_is_none_is_refused(w: &mut World) {
    w.run("true");
    w.host("sandkeep events --digest ../digest");
    w.sandkeep("events --verify ../digest --key abc").exits(2).says("the 64 hex digits");
    w.host("cd $SANDKEEP_HOME; cp audit-key $TOP; truncate -s 5 audit-key");
    w.sandkeep("events --verify ../digest").refuses(1, "audit-key is not a key");
    w.host("cp $TOP/audit-key $SANDKEEP_HOME");
    w.sandkeep("events --verify ../digest").exits(0).says("No tampering");
}

fn the_hook_of_a_named_sandbox_goes_by_that_policy(w: &mut World) {
    w.host("sandkeep create open; sandkeep -n open policy allow a.test; sandkeep create closed --from .");
    let fetch = |name: &str| {
        let call = before(1, "WebFetch", "url", "https://a.test/");
        w.host(&call.replace("sandkeep guard", &format!("sandkeep -n {name} guard")))
    };
    assert_eq!(fetch("open"), "");
    assert!(fetch("closed").contains("Sandkeep denied this call"));
}

fn a_hook_that_fails_at_a_prompt_says_so_and_blocks_nothing(w: &mut World) {
    if !can_fail(w) {
        return;
    }
    w.host("echo 'publish turn.started io' > $TOP/faults");
    let ran = w.try_run("", &(prompt("one") + &bash(1, "touch a")));
    assert_eq!(ran.says("Input/output error").ok(), "");
    assert_eq!(w.json("undo")["files"], json!(["a"]));
}

fn a_new_submodule_in_an_excluded_directory_is_moved_aside_and_an_old_one_is_not(w: &mut World) {
    let submodule = |path: &str| {
        format!(
            "git init -q {path}; git -C {path} commit -qm First --allow-empty; git add {path} 2>/dev/null"
        )
    };
    w.configure("snapshot: {exclude: [third/vendor]}");
    let [old, whole] = ["third/vendor/old", "third/whole"].map(submodule);
    w.host(&format!("git init -q; {old}; {whole}"));
    w.try_run("", &submodule("third/vendor/new")).says("third/vendor/new/.git");
    let has_git = |path| w.exists(&format!("third/{path}/.git"));
    assert_eq!(["vendor/old", "whole", "vendor/new"].map(has_git), [true, true, false]);
}
