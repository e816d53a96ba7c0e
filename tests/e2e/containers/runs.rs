//! `run` in a container, with an image that has only busybox.

use sandkeep_testkit::Image;
use sandkeep_testkit::Image::Busybox;
use sandkeep_tests::{Signal, World, cases, json, wait_until};

use super::{BUSYBOX, create, has_capability, has_engine, last_step, only_container};
use crate::projects::{self, mark, processes_with};

cases![
    a_command_sees_the_image_and_the_workspace_and_its_files_are_the_users: AS_ROOT_TOO,
    a_command_runs_as_the_images_user: EMBEDDED_ONLY, a_limit_that_ends_a_command_is_named: EMBEDDED_ONLY,
    it_has_few_capabilities_and_nothing_of_the_host_unless_granted: EMBEDDED_ONLY,
    statuses_and_streams_are_those_of_a_native_run: EMBEDDED_ONLY,
    a_terminal_is_relayed_with_its_size_and_ctrl_c: EMBEDDED_ONLY,
    a_runs_processes_end_with_it_however_it_ends: EMBEDDED_ONLY,
    two_runs_share_it_and_other_mounts_wait_until_it_is_free: EMBEDDED_ONLY,
    protected_files_are_read_only_and_new_ones_are_set_aside: AS_ROOT_TOO,
    a_path_under_deny_read_reveals_nothing: EMBEDDED_ONLY,
    runs_go_on_protected_when_the_host_replaces_a_guarded_file: EMBEDDED_ONLY,
    a_run_ends_when_the_host_puts_a_link_in_place_of_a_guarded_file: EMBEDDED_ONLY,
    its_files_are_handed_over_however_the_container_ends: EMBEDDED_ONLY,
    a_detached_run_is_read_and_stopped: EMBEDDED_ONLY,
];

fn a_command_sees_the_image_and_the_workspace_and_its_files_are_the_users(w: &mut World) {
    w.host("mkdir src; echo mine > src/old; chmod 600 src/old");
    if !create(w, Busybox) {
        return;
    }
    let listed = &w.json("list")[0];
    assert_eq!(json!([listed["backend"], listed["strategy"]]), json!(["container", "snapshot"]));
    assert_eq!(w.run("echo $(id -u) $FROM_IMAGE $(readlink /bin/sh)"), "0 yes busybox");
    assert_eq!(w.host("cd src; sandkeep run -- pwd"), w.host("cd src; pwd"));

    let before = w.tree(".");
    w.run("echo more >> src/old; mkdir -m 700 new; echo made > new/file; ln -s file new/link");
    assert_eq!(w.host("find . ! -uid $(id -u) -o ! -gid $(id -g)"), "");
    assert_eq!(w.host("cat src/old new/link | xargs"), "mine more made");
    assert!(last_step(w)["files"].as_array().unwrap().contains(&json!("new/file")));
    w.sandkeep("diff").exits(0).says("+more");
    w.host("sandkeep undo --force");
    w.assert_tree(".", &before);
}

fn a_command_runs_as_the_images_user(w: &mut World) {
    if !has_engine() {
        return;
    }
    let image = w.host(&format!("printf 'FROM {BUSYBOX}\\nUSER dev\\n' | docker build -q -"));
    w.sandkeep(&format!("create box --image {image}")).exits(0);
    assert_eq!(w.run("touch file ~/file; echo $(id -un) $HOME"), "dev /home/dev");
    assert_eq!(w.host("find . -type f -uid $(id -u)"), "./file");
    w.try_run("", "touch /etc/file").exits(1).says("Permission denied");
}

fn it_has_few_capabilities_and_nothing_of_the_host_unless_granted(w: &mut World) {
    w.set("TOKEN", "sentinel-value");
    w.host("mkdir ../outside; echo sentinel-content > ../outside/file");
    if !create(w, Busybox) {
        return;
    }
    let (chown, net_admin, net_raw, sys_ptrace, sys_admin, mknod) = (0, 12, 13, 19, 21, 27);
    assert!(has_capability(w, chown), "a package manager needs it");
    for number in [net_admin, net_raw, sys_ptrace, sys_admin, mknod] {
        assert!(!has_capability(w, number), "it has capability {number}");
    }
    assert_eq!(w.run("grep : /proc/net/dev | cut -d: -f1 | xargs"), "lo");

    let look = "cat ../outside/file || true; echo ${TOKEN:-unset} ${DOCKER_HOST:-unset}";
    assert_eq!(w.try_run("", look).says("No such file").ok(), "unset unset");
    let seen = w.try_run("--read ../outside --env TOKEN", look).ok();
    assert_eq!(seen, "sentinel-content\nsentinel-value unset");
    w.try_run("--read ../outside", "touch ../outside/new").exits(1).says("Read-only");
    w.try_run("--write ../outside", "touch ../outside/new").exits(0);
    assert!(w.exists("../outside/new"));
    assert_eq!(w.try_run("", look).says("No such file").ok(), "unset unset");
}

fn statuses_and_streams_are_those_of_a_native_run(w: &mut World) {
    w.write("plain", "");
    if !create(w, Busybox) {
        return;
    }
    let ran = w.try_run("", "echo out; echo problem >&2; exit 7");
    assert_eq!(ran.exits(7).stdout, "out\n");
    assert!(ran.stderr.contains("problem\n"), "{ran}");
    assert_eq!(last_step(w)["exit_code"], 7);
    w.try_run("", "kill -TERM $$; sleep 600").exits(143);
    w.try_run("--timeout 300ms", "sleep 600").exits(124);
    w.sandkeep("run -- ./plain").exits(126);
    w.sandkeep("run -- no-such-program").exits(127).says("no-such-program");
    w.host(&projects::noise("../bytes", 2048));
    w.host("cat ../bytes | sandkeep run -- cat | cmp - ../bytes");
    w.try_run("", "test -t 0 || test -t 1").exits(1);
}

fn a_terminal_is_relayed_with_its_size_and_ctrl_c(w: &mut World) {
    let (true, Some(terminal)) = (create(w, Busybox), w.terminal()) else { return };
    terminal.enter("sandkeep run --env PS1=in$((1+1)): -- sh; echo ended=$?");
    terminal.wait_for("in2:");
    terminal.enter("stty size");
    terminal.wait_for("30 100");
    terminal.resize(77, 21);
    wait_until("the shell has the new size", || {
        terminal.enter("stty size");
        terminal.screen().contains("21 77")
    });
    terminal.enter("sh -c 'echo up$((1+2)); exec sleep 600'");
    terminal.wait_for("up3");
    terminal.press("C-c");
    wait_until("the shell reads again", || {
        terminal.enter("echo back$((1+3))");
        terminal.screen().contains("back4")
    });
    terminal.enter("echo typed > file; exit 5");
    terminal.wait_for("ended=5");
    assert_eq!(w.read("file"), "typed");
}

fn a_runs_processes_end_with_it_however_it_ends(w: &mut World) {
    // Through a file, so that no command line on the host has the word.
    let mark = mark(w);
    w.write("mark", &mark);
    if !create(w, Busybox) {
        return;
    }
    let detach = "setsid sh -c 'trap \"\" TERM HUP; while sleep 1; do :; done' $(cat mark) \
        </dev/null >/dev/null 2>&1 &";
    let other = w.start_run("--service", "true", "echo survived");
    for signal in [None, Some(Signal::TERM), Some(Signal::KILL)] {
        let mut run = w.start_run("", detach, "true");
        wait_until("the detached process runs", || processes_with(&mark) > 0);
        if let Some(signal) = signal {
            run.signal(signal);
            wait_until("the run has ended", || run.has_ended());
        }
        run.finish().exits(signal.map_or(0, |signal| 128 + signal.as_raw()));
        wait_until("the detached process has gone", || processes_with(&mark) == 0);
    }
    other.finish().exits(0).says("survived");
}

fn two_runs_share_it_and_other_mounts_wait_until_it_is_free(w: &mut World) {
    w.host("mkdir ../outside; echo granted > ../outside/file");
    if !create(w, Busybox) {
        return;
    }
    let first = w.start_run("", "echo one > /etc/first", "cat /etc/second");
    let container = only_container(w);
    assert_eq!(w.run("echo two > /etc/second; cat /etc/first"), "one");
    let read = "cat ../outside/file /etc/first /etc/second | xargs";
    w.try_run("--read ../outside", read).refuses(125, "in use");
    assert_eq!(only_container(w), container);
    first.finish().exits(0).says("two");
    assert_eq!(w.try_run("--read ../outside", read).ok(), "granted one two");
}

fn protected_files_are_read_only_and_new_ones_are_set_aside(w: &mut World) {
    projects::repository(w);
    w.host("echo mine | tee .envrc .git/hooks/pre-push");
    if !create(w, Busybox) {
        return;
    }
    let before = w.tree(".");
    for path in [".envrc", ".git/config", ".git/hooks/pre-push"] {
        w.try_run("", &format!("echo x >> {path}")).exits(1).says("Read-only");
    }
    w.try_run("", "rm -f .envrc || mv .git moved").exits(1);
    w.assert_tree(".", &before);

    w.try_run("", "mkdir .vscode; echo planted > .vscode/tasks.json").exits(0).says("set aside");
    assert!(!w.exists(".vscode/tasks.json"));
    w.host("sandkeep accept .vscode/tasks.json");
    assert_eq!(w.run("cat .vscode/tasks.json"), "planted");

    // As git and editors do, which leaves a mount on the old file behind.
    w.host("echo newer > .new; mv .new .envrc");
    w.try_run("", "cat .envrc; echo x >> .envrc").exits(1).says("newer").says("Read-only");
    w.run("echo x >> tracked; rm untracked");
}

fn a_path_under_deny_read_reveals_nothing(w: &mut World) {
    w.host("mkdir secrets; echo sentinel-content | tee .env secrets/sentinel-name");
    if !create(w, Busybox) {
        return;
    }
    let look = "cat .env || true; ls secrets || true; cat secrets/* || true; echo looked";
    let open = "sentinel-content\nsentinel-name\nsentinel-content\nlooked";
    assert_eq!(w.run(look), open);
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env, 'secrets/**']}");
    let before = w.tree(".");
    let ran = w.try_run("", &format!("mv secrets moved || true; ln .env link || true; {look}"));
    assert!(ran.ok() == "looked" && !ran.stderr.contains("sentinel"), "{ran}");
    w.assert_tree(".", &before);
    w.host("rm sandkeep.yaml");
    assert_eq!(w.run(look), open);
}

fn runs_go_on_protected_when_the_host_replaces_a_guarded_file(w: &mut World) {
    w.host("git init -q; mkdir .vscode; touch .env .envrc");
    w.write("sandkeep.yaml", "filesystem: {deny_read: [.env]}");
    if !create(w, Busybox) {
        return;
    }
    let until_refused = |attempt: &str| format!("while ({attempt}) 2>/dev/null; do :; done");
    let checks =
        ["touch -c .git/config", "touch -c .envrc", "touch -c .vscode", "cat .env >/dev/null"]
            .map(until_refused);
    let last = format!("{}; grep editor .git/config; cat .envrc; touch free", checks.join("; "));
    let runs = [w.start_run("", "true", &last), w.start_run("", "true", &last)];
    w.host("git config core.editor vi; rm -r .vscode; mkdir .vscode");
    w.host("for name in .env .envrc; do echo mine > .new; mv .new $name; done");
    assert_eq!(w.run("(echo x >> .envrc) || echo refused"), "refused");
    for run in runs {
        run.finish().exits(0).says("editor = vi\nmine");
    }
    assert_eq!(w.host("git config core.editor; cat .envrc; ls"), "vi\nmine\nfree\nsandkeep.yaml");
}

fn a_run_ends_when_the_host_puts_a_link_in_place_of_a_guarded_file(w: &mut World) {
    w.host("touch .envrc");
    if !create(w, Busybox) {
        return;
    }
    let mut run = w.start_run("", "true", "true");
    w.host("ln -sf other .envrc");
    wait_until("the run has ended", || run.has_ended());
    run.finish().exits(125).says(".envrc was replaced");
}

fn its_files_are_handed_over_however_the_container_ends(w: &mut World) {
    w.write("../granted", "");
    if !create(w, Busybox) {
        return;
    }
    let write = "umask 077; mkdir -p dir; touch dir/file lent; chown 0:0 ../granted dir dir/file
        chown $OWNER:0 lent; chmod 4755 dir/file ../granted; chmod 2755 lent";
    let flags = "--write ../granted --env OWNER=$(id -u)";
    let assert_handed_over = || {
        assert_eq!(w.host("find . ../granted ! -uid $(id -u) -o -type f -perm /6000"), "");
        w.host("rm -r dir lent");
    };
    for (end, status) in
        [("true", 0), ("kill -STOP $PPID; sleep 600", 125), ("kill -KILL $PPID; sleep 600", 125)]
    {
        w.try_run(flags, &format!("{write}; {end}")).exits(status);
        assert_handed_over();
    }
    let run = w.start_run(flags, write, "sleep 600");
    w.host(&format!("docker rm -f {}", only_container(w)));
    run.finish().exits(125);
    assert_handed_over();
}

fn a_detached_run_is_read_and_stopped(w: &mut World) {
    if !create(w, Image::Busybox) {
        return;
    }
    for (flags, trap, status) in [("--terminal", "exit 7", 7), ("", "", 137)] {
        let script =
            format!("trap '{trap}' TERM; touch /made; echo ready; {}", crate::detached::UNTIL_GO);
        let run = crate::detached::detach(w, flags, &script);
        let mut follower = w.spawn("exec sandkeep output --follow");
        follower.wait_for("ready");
        assert_eq!(w.json(&format!("stop {run}"))[0]["exit_code"], status);
        follower.finish().exits(0);
        w.host("sandkeep undo --force; sandkeep run -- test ! -e /made");
    }
}

fn a_limit_that_ends_a_command_is_named(w: &mut World) {
    if !create(w, Busybox) {
        return;
    }
    let hold = |size| format!("dd if=/dev/zero of=/dev/null bs={size} count=1");
    let ran = w.try_run("--json --memory 64M", &hold("200M"));
    assert_eq!(ran.exits(137).says("passed the memory limit").json()["reason"], "memory");
    assert_eq!(
        w.try_run("--json --memory 64M", &format!("{}; exit 3", hold("1M"))).exits(3).json()["reason"],
        "exit"
    );
    let ran = w.try_run("--json --pids 16", "for n in $(seq 40); do sleep 600 & done");
    assert_eq!(ran.says("passed the process limit").json()["reason"], "pids");
}
