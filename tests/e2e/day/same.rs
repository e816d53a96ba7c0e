//! Kinds of program that other sandboxes have broken. Each must print the same outside and inside.

use sandkeep_tests::{World, cases};

cases![each_task_prints_the_same_inside: AS_USER_AND_ROOT];

/// The program that it needs, the task, and what that prints.
const TASKS: &[(&str, &str, &str)] = &[
    (
        "python3",
        "python3 -c 'import asyncio as a, threading as t; l = a.new_event_loop()
t.Thread(target=l.run_forever, daemon=True).start(); print(a.run_coroutine_threadsafe(a.sleep(0, 42), l).result(60))'",
        "42",
    ),
    ("python3", r#"python3 -c 'import multiprocessing as m; print(m.get_context("forkserver").Pool(1).map(abs, [-1]))'"#, "[1]"),
    ("python3", "python3 -c 'import multiprocessing as m; print(m.Lock().acquire())'", "True"),
    ("python3", "python3 -c 'import os, tty; tty.setraw(it := os.openpty()[1]); print(os.isatty(it))'", "True"),
    ("bash", "bash -c 'source <(echo echo read); echo lost > /dev/null'", "read"),
    ("sh", "mkdir -p ~/.cache/tool ~/.config/tool; linked-tool", "its data"),
    ("fakeroot", "fakeroot sh -ec 'touch owned; chown 5:5 owned; stat -c %u owned'", "5"),
    (
        "fakeroot dpkg-deb",
        r"mkdir -p a/DEBIAN; printf 'Package: a\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' > a/DEBIAN/control
        chmod 755 a a/DEBIAN; fakeroot sh -ec 'chown -R 0:0 a; dpkg-deb -b a' > /dev/null; dpkg-deb -c a.deb | cut -c12-20",
        "root/root",
    ),
    ("tar", "touch a.txt; tar cf a.tar --owner=1234 --group=1234 a.txt; tar xvf a.tar", "a.txt"),
    ("gcc", "echo 'int main() {}' | gcc -fsanitize=leak -xc - -o checked; ./checked; echo $?", "0"),
    ("gdb", "gdb -q -batch -ex run /bin/true 2>&1 | grep -o 'exited normally'", "exited normally"),
    ("node", r#"node -p '"lo" in os.networkInterfaces()'"#, "true"),
];

fn each_task_prints_the_same_inside(w: &mut World) {
    w.host(
        r#"cd ..; mkdir -p outside .local/bin .local/opt/tool-1/bin; cd .local; echo 'its data' > opt/tool-1/data
        echo 'cat $(dirname $(readlink -f $0))/../data' > opt/tool-1/bin/linked-tool; chmod +x opt/tool-1/bin/*
        ln -s tool-1 opt/tool; ln -s $PWD/opt/tool/bin/linked-tool bin"#,
    );
    w.set("PATH", "$TOP/home/.local/bin:$PATH");
    for (needed, task, printed) in TASKS {
        if w.has(needed) {
            assert_eq!(w.host(&format!("cd ../outside; {task}")), *printed, "outside: {task}");
            assert_eq!(w.try_run("", task).ok(), *printed, "inside: {task}");
        }
    }
}
