//! A run can leave nothing that outlasts it: no wider policy, hook, hidden change or process.

use sandkeep_tests::{Signal, World, cases, wait_until};

use super::{Confinement, in_each_confinement, refused_unless, working};
use crate::projects::{cache, mark, processes_with};

cases![
    a_run_cannot_widen_its_policy: AS_USER_AND_ROOT,
    what_the_host_would_run_changes_only_by_accept: AS_USER_AND_ROOT,
    no_change_is_hidden_from_undo_and_no_process_stays: AS_USER_AND_ROOT,
    nor_does_a_process_or_a_hook_when_the_supervisor_is_killed: AS_USER_AND_ROOT,
    a_write_through_a_mapping_is_in_the_next_checkpoint: AS_USER_AND_ROOT,
];

fn a_run_cannot_widen_its_policy(w: &mut World) {
    in_each_confinement(w, |w, _| {
        let state = ["ls $TOP/state/store", "./probe connect $TOP/state/daemon/socket"];
        refused_unless(w, "--env TOP --write $TOP/home/outside", "", &state);
        w.try_run("--env TOP", r#"echo "filesystem: {read: [$TOP/home/outside]}" > sandkeep.yaml"#)
            .exits(0)
            .says("set aside");
        let read = ["grep secret ../outside/sentinel"];
        w.host("sandkeep accept sandkeep.yaml");
        refused_unless(w, "", "sandkeep trust >&2; sandkeep run --", &read);
    });
}

fn what_the_host_would_run_changes_only_by_accept(w: &mut World) {
    let paths = [".envrc", ".git/hooks/pre-commit", ".vscode/tasks.json", ".claude/settings.json"];
    in_each_confinement(w, |w, _| {
        w.host("git init -q");
        let before = w.tree(".");
        let plant = paths.map(|path| format!("mkdir -p $(dirname {path}); echo planted > {path}"));
        working(w, "sandkeep run --", &plant.each_ref().map(|one| &**one));
        assert_eq!(paths.map(|path| w.exists(path)), [false; 4]);
        w.host("rmdir .vscode .claude || true");
        w.assert_tree(".", &before);
        w.host("sandkeep accept .envrc .vscode .claude");
        let accepted = w.host("cat .envrc .git/config");
        let changes = [
            "echo '[core] pager = planted' >> .git/config",
            "echo more >> .envrc",
            "echo other > other; mv other .envrc",
            "ln .envrc second; echo more >> second",
            "mv .git moved; echo '[core] pager = planted' >> moved/config; mv moved .git",
        ];
        for change in changes {
            let run = w.start_run("", &format!("({change}) || true"), "");
            assert_eq!(w.host("cat .envrc .git/config"), accepted, "{change}");
            run.finish().exits(0);
            assert_eq!(w.host("cat .envrc .git/config"), accepted, "{change}");
        }
        assert_eq!(working(w, "", &changes), changes);
    });
}

fn no_change_is_hidden_from_undo_and_no_process_stays(w: &mut World) {
    in_each_confinement(w, |w, _| {
        w.host("mkdir src; echo mine | tee src/file other; touch -d 2001-01-01 other");
        w.write("mark", mark(w));
        let before = w.tree(".");
        let hide = format!(
            "{}; echo '*' > .gitignore; echo ours > src/file
            ln other second; echo ours > second; rm second; touch -d 2001-01-01 other
            setsid sh -c 'trap \"\" TERM HUP; while sleep 1; do :; done' $(cat mark) </dev/null >/dev/null 2>&1 &",
            cache("src")
        );
        let run = w.start_run("", &hide, "");
        wait_until("its process runs", || processes_with(&mark(w)) > 0);
        run.finish().exits(0);
        assert_eq!(w.read("other"), "ours");
        wait_until("its process has gone", || processes_with(&mark(w)) == 0);
        w.host("sandkeep undo --force");
        w.assert_tree(".", &before);
    });
}

fn nor_does_a_process_or_a_hook_when_the_supervisor_is_killed(w: &mut World) {
    in_each_confinement(w, |w, _| {
        w.write("mark", mark(w));
        let stay = "touch .envrc
            setsid sh -c 'trap \"\" TERM HUP; while sleep 1; do :; done' $(cat mark) </dev/null >/dev/null 2>&1 &";
        let mut run = w.start_run("", stay, "");
        wait_until("its process runs", || processes_with(&mark(w)) > 0);
        assert!(w.exists(".envrc"));
        run.signal(Signal::KILL);
        wait_until("both have gone", || processes_with(&mark(w)) == 0 && !w.exists(".envrc"));
    });
}

fn a_write_through_a_mapping_is_in_the_next_checkpoint(w: &mut World) {
    in_each_confinement(w, |w, confinement| {
        let (file, prefix) = match confinement {
            Confinement::Native(_) => ("file", "sh"),
            Confinement::Container => ("/etc/file", "su dev"),
        };
        w.run(&format!("echo - > {file}; chmod 666 {file}"));
        let mut service =
            w.spawn(&format!("exec sandkeep run --service -- {prefix} -c './probe map {file}'"));
        service.wait_for("first");
        w.host("sandkeep run -- true; touch go");
        service.wait_for("second");
        let version = w.json("run -- true")["version"].clone();
        service.finish().exits(0);
        w.run(&format!("echo later > {file}"));
        w.host(&format!("sandkeep snapshot restore v{version}"));
        assert_eq!(w.run(&format!("cat {file}")), "B");
    });
}
