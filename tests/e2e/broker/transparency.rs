//! File calls give the same results in a run as outside.

use sandkeep_testkit::missing;
use sandkeep_tests::{World, cases, effort, report, seeded};

use super::{TOOLS, install_tools};

cases![
    random_calls_give_the_same_results_and_are_all_undone: EMBEDDED_ONLY,
    so_do_they_as_root_of_a_user_namespace_in_a_chroot: EMBEDDED_ONLY,
    a_descriptor_reaches_a_file_in_a_closed_directory: EMBEDDED_ONLY,
    the_last_of_two_closes_is_the_runs_own: EMBEDDED_ONLY,
    bad_arguments_get_the_kernels_errors: AS_USER_AND_ROOT,
    deep_paths_sockets_and_undumpable_callers_work: AS_USER_AND_ROOT,
    a_fifo_stalls_no_other_call_and_a_signal_ends_the_wait: AS_USER_AND_ROOT,
    a_file_can_be_run_as_soon_as_it_is_closed: EMBEDDED_ONLY,
    under_signals_a_call_is_made_once_or_fails_unmade: EMBEDDED_ONLY,
    a_shell_is_not_interrupted_by_its_jobs_endings: EMBEDDED_ONLY,
    cpythons_tests_of_file_calls_pass_where_they_do_outside: EMBEDDED_ONLY,
    a_go_program_makes_files_from_many_threads: EMBEDDED_ONLY,
    a_full_disk_fails_the_call_and_loses_nothing: EMBEDDED_ONLY,
    older_calls_set_times_and_make_nodes: EMBEDDED_ONLY,
    rare_forms_of_calls_and_paths_work: EMBEDDED_ONLY,
    a_lease_holds_a_writer_up: EMBEDDED_ONLY,
    protected_names_give_the_results_of_ordinary_ones: EMBEDDED_ONLY,
];

/// Runs `script` on the host, and in a run in each of `places`, always in a new directory.
#[track_caller]
fn compare(w: &World, script: &str, places: &[&str]) -> String {
    let outside = w.host(&format!("cd $(mktemp -dp $TOP); {script}"));
    for place in places {
        // A run's /tmp is a tmpfs, which before Linux 6.6 has no user attributes.
        let outside = match place.starts_with("/tmp") {
            true => w.host(&format!(
                "d=$(mktemp -dp /dev/shm); trap 'chmod -R u+rwx $d; rm -r $d' EXIT; cd $d; {script}"
            )),
            false => outside.clone(),
        };
        let inside = w.try_run(TOOLS, &format!("mkdir -p {place}; cd {place}; {script}")).ok();
        let mut pairs = outside.lines().zip(inside.lines()).enumerate();
        let difference = pairs.find(|(_, (outside, inside))| outside != inside);
        let before = outside.lines().take(difference.map_or(0, |(line, _)| line));
        let seed = before.filter(|line| line.starts_with("seed")).last();
        assert_eq!(difference, None, "in {place}, after {seed:?}");
        assert_eq!(inside.len(), outside.len(), "in {place}");
    }
    outside
}

const LIST: &str = "find . -printf '%p %M %l\\n' -type f -exec cksum {} + | sort";

fn compare_random_calls(w: &mut World, how: &str) {
    if !install_tools(w) {
        return;
    }
    // In batches, so that no command comes near the harness's deadline.
    let (mut random, batches, count) = (seeded(w), effort(1, 10), effort(40, 200));
    for _ in 0..batches {
        compare_batch(w, random.u32(..1 << 30), count, how);
        w.host("chmod -R u+rwx .; find . -mindepth 1 -delete");
    }
    report(format_args!("{} random calls", batches * count * 150));
}

fn compare_batch(w: &World, first: u32, count: u32, how: &str) {
    let before = w.tree(".");
    let script = format!("python3 $TOP/tools/random_calls.py {first} {count} {how}");
    let results = compare(w, &script, &["/tmp/calls", "calls"]);
    for result in ["rename None", "link None", "open ELOOP", "rmdir ENOTEMPTY", "open EISDIR"] {
        assert!(results.contains(result), "no call gave {result}");
    }
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
    // Now on files that were there before.
    w.host(&format!("{script} >/dev/null"));
    let before = w.host(LIST);
    w.try_run(TOOLS, &format!("{script} again >/dev/null")).exits(0);
    assert_ne!(w.host(LIST), before);
    assert_eq!(w.host(&format!("sandkeep undo >&2; {LIST}")), before);
}

fn random_calls_give_the_same_results_and_are_all_undone(w: &mut World) {
    compare_random_calls(w, "");
}

fn so_do_they_as_root_of_a_user_namespace_in_a_chroot(w: &mut World) {
    compare_random_calls(w, "namespace");
}

fn a_descriptor_reaches_a_file_in_a_closed_directory(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.host("mkdir -p a/b; touch a/b/file; chmod 644 a/b/file");
    w.run("exec 3< a/b/file; chmod 600 a/b a; python3 -c 'import os; os.fchmod(3, 0o700)'; ! chmod 0 a/b/file 2>/dev/null; chmod 755 a a/b");
    assert_eq!(w.host("stat -c %a a/b/file; sandkeep undo >&2; stat -c %a a/b/file"), "700\n644");
}

/// The second close often falls between the broker's reading of events and its look for a writer.
fn the_last_of_two_closes_is_the_runs_own(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    let script = "import os
for n in range(3000):
    first, second = (os.open(str(n), os.O_WRONLY | os.O_CREAT) for _ in 'ab')
    os.close(first)
    for _ in range(n % 300): os.getppid()
    os.write(second, b'x')
    os.close(second)
    os.chmod(str(n), 0o600)";
    w.run(&format!("python3 -c \"{script}\""));
    assert_eq!(w.host("sandkeep undo >&2; ls"), "");
}

fn probe(w: &World, name: &str) -> Option<String> {
    let script = format!("python3 $TOP/tools/probes.py {name}");
    install_tools(w).then(|| compare(w, &script, &["/tmp/probe", "probe"]))
}

fn bad_arguments_get_the_kernels_errors(w: &mut World) {
    let Some(results) = probe(w, "bad_arguments") else { return };
    for error in ["EFAULT", "ENAMETOOLONG", "EBADF", "EFBIG", "EMFILE False"] {
        assert!(results.contains(error), "{results}");
    }
}

fn deep_paths_sockets_and_undumpable_callers_work(w: &mut World) {
    probe(w, "unusual_callers").inspect(|results| assert!(!results.contains('E'), "{results}"));
}

fn a_fifo_stalls_no_other_call_and_a_signal_ends_the_wait(w: &mut World) {
    probe(w, "fifos").inspect(|results| assert!(results.ends_with("7\nENXIO\ninterrupted")));
}

fn a_file_can_be_run_as_soon_as_it_is_closed(w: &mut World) {
    probe(w, "programs").inspect(|results| assert_eq!(results, "ran"));
}

fn under_signals_a_call_is_made_once_or_fails_unmade(w: &mut World) {
    if !install_tools(w) {
        return;
    }
    let count = effort(2000, 20_000);
    let interrupted = |how: &str| {
        let script =
            format!("mkdir {how}; cd {how}; python3 $TOP/tools/probes.py signals {count} {how}");
        w.try_run(TOOLS, &script).ok()
    };
    assert_eq!(interrupted("restarting"), "0");
    report(format_args!("{} of {count} calls gave EINTR", interrupted("interrupting")));
}

fn a_shell_is_not_interrupted_by_its_jobs_endings(w: &mut World) {
    if !w.has("dash bash busybox") {
        return;
    }
    let script =
        "for i in $(seq 400); do /bin/true & cd .; echo > file; cd .; echo > file; done; wait";
    for shell in ["dash", "bash", "busybox sh"] {
        assert_eq!(w.run(&format!("{shell} -ec '{script}' 2>&1")), "", "{shell}");
    }
}

fn cpythons_tests_of_file_calls_pass_where_they_do_outside(w: &mut World) {
    if w.try_host("python3 -c 'import test.test_os'").code != 0 {
        return missing("CPython's own tests");
    }

    let script = "mkdir work; cd work; TMPDIR=$PWD python3 -m unittest -v test.test_os \
        test.test_shutil test.test_posix test.test_tempfile 2>&1 </dev/null | cat";
    let passed = |output: String| -> Vec<_> {
        output.lines().filter(|line| line.ends_with("... ok")).map(str::to_owned).collect()
    };
    let (outside, inside) = (passed(w.host(&format!("cd $TOP; {script}"))), passed(w.run(script)));
    assert!(outside.len() > 500, "{}", outside.len());
    let failed: Vec<_> = outside.iter().filter(|test| !inside.contains(test)).collect();
    assert!(failed.is_empty(), "{failed:#?}");
    report(format_args!("{} of CPython's tests pass", outside.len()));
}

fn a_go_program_makes_files_from_many_threads(w: &mut World) {
    if !install_tools(w) || !w.has("go") {
        return;
    }
    w.host("cd $TOP/tools; GOTOOLCHAIN=local GOPROXY=off go build threads.go");
    let before = w.tree(".");
    let listed = compare(w, "$TOP/tools/threads; grep -r . . | sort", &["made"]);
    assert_eq!(listed.lines().count(), 1600);
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}

fn a_full_disk_fails_the_call_and_loses_nothing(w: &mut World) {
    w.small_disk("$TOP/state", "16m");
    let mut run = w.start_run("", "true", "rm saved || echo refused; read -r _; rm saved");
    w.host("head -c 2000000 /dev/urandom > saved; cp saved ..; cat /dev/zero > $TOP/state/fill || true");
    run.send("");
    run.wait_for("refused");
    assert!(run.output().contains("No space left") && w.exists("saved"));
    w.host("rm $TOP/state/fill");
    run.send("");
    run.finish().exits(0);
    w.host("test ! -e saved; sandkeep undo; cmp saved ../saved");
}

fn older_calls_set_times_and_make_nodes(w: &mut World) {
    if cfg!(target_arch = "x86_64")
        && let Some(results) = probe(w, "older_calls")
    {
        let times =
            "ok 2000000000\nok 5000006000\nEINVAL 5000006000\nok 11000012000\nok 15000016000";
        assert_eq!(results, format!("{times}\nEINVAL\nok\nprw-------"));
    }
}

fn rare_forms_of_calls_and_paths_work(w: &mut World) {
    let Some(results) = probe(w, "rare_forms") else { return };
    assert!(results.ends_with("ok\nEINVAL\nEFAULT\nENXIO\nok\n['made'] ok\nTrue"), "{results}");
}

fn a_lease_holds_a_writer_up(w: &mut World) {
    probe(w, "leases").inspect(|results| assert_eq!(*results, "EAGAIN\nb'' None\n0 b'written\\n'"));
}

fn protected_names_give_the_results_of_ordinary_ones(w: &mut World) {
    if !install_tools(w) {
        return;
    }
    let results = compare(w, "python3 $TOP/tools/probes.py protected_names", &["."]);
    assert!(!w.exists(".envrc"));
    assert_eq!(results, "ENOENT\nok 4\nEEXIST\nEISDIR ENOTDIR\nok ['file']\nok ['file']");
}
