//! Renames that cross the sandbox's own mounts. Python's `os.rename` does not copy on `EXDEV`, as `mv` does.

use sandkeep_tests::{World, cases};

cases![
    a_tree_moves_from_tmp_to_the_workspace_and_is_undone: AS_USER_AND_ROOT,
    a_file_that_leaves_the_workspace_comes_back_with_undo: EMBEDDED_ONLY,
    a_directory_of_a_package_cache_can_be_renamed: AS_USER_AND_ROOT,
    a_move_that_could_lose_something_changes_nothing: EMBEDDED_ONLY,
    a_move_reaches_no_protected_or_denied_file: EMBEDDED_ONLY,
    a_file_that_is_opened_during_a_move_keeps_what_is_written_to_it: EMBEDDED_ONLY,
    a_move_between_a_forks_two_paths_keeps_the_file: EMBEDDED_ONLY,
];

/// Defines `rename`, which prints `moved` or the name of the error.
const RENAME: &str = r#"rename() { /usr/bin/python3 -c '
import errno, os, sys
try: os.rename(*sys.argv[1:]); print("moved")
except OSError as error: print(errno.errorcode[error.errno])' "$@"; }; "#;

fn run(w: &World, script: &str) -> String {
    w.run(&format!("{RENAME}{script}"))
}

fn a_tree_moves_from_tmp_to_the_workspace_and_is_undone(w: &mut World) {
    w.write("old", "mine");
    let moved = run(w, "mkdir -p /tmp/t/closed; cd /tmp/t; echo a > closed/a; ln -s closed/a link; chmod 400 closed/a
        touch -d @1700000000 closed/a closed; chmod 500 closed; echo new > ~/new; cd - > /dev/null
        rename /tmp/t/ built; rename ~/new old; test ! -e /tmp/t; test ! -e ~/new");
    assert_eq!(moved, "moved\nmoved");
    assert_eq!(
        w.host("ls -A; cat built/link old; stat -c '%a %Y' built/closed built/closed/a"),
        "built\nold\na\nnew\n500 1700000000\n400 1700000000"
    );
    assert_eq!(w.host("sandkeep undo > /dev/null; ls -A; cat old"), "old\nmine");
}

fn a_file_that_leaves_the_workspace_comes_back_with_undo(w: &mut World) {
    w.host("mkdir d; echo mine > d/a");
    assert_eq!(run(w, "rename d /tmp/d; cat /tmp/d/a; ls -A"), "moved\nmine");
    assert_eq!(w.host("sandkeep undo > /dev/null; cat d/a"), "mine");
}

fn a_directory_of_a_package_cache_can_be_renamed(w: &mut World) {
    w.host("mkdir -p ../.npm/_cacache/old; echo cached > ../.npm/_cacache/old/a");
    assert_eq!(
        run(w, "cd ~/.npm/_cacache; rename old new; ls -A; cat new/a"),
        "moved\nnew\ncached"
    );
    assert_eq!(w.host("ls -A ../.npm/_cacache"), "old");
}

fn a_move_that_could_lose_something_changes_nothing(w: &mut World) {
    w.host("mkdir full; touch full/mine");
    let answers = run(
        w,
        "mkdir /tmp/d; exec 3> /tmp/d/open; rename /tmp/d d; echo late >&3; exec 3>&-
        mkfifo /tmp/d/fifo; rename /tmp/d d; rm /tmp/d/fifo
        ln /tmp/d/open /tmp/d/twin; rename /tmp/d d; rm /tmp/d/twin
        
        rename /tmp/d full; rename /tmp/d/open full; ls -A; rename /tmp/d d; cat d/open",
    );
    assert_eq!(answers, "EXDEV\nEXDEV\nEXDEV\nENOTEMPTY\nEISDIR\nfull\nmoved\nlate");
}

fn a_move_reaches_no_protected_or_denied_file(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_read: [d/secret]}");
    w.host("git init -q; mkdir d; echo sentinel > d/secret; echo plain > d/plain");
    let answers = run(w, "rename d/secret /tmp/a; rename d /tmp/a; ls -A /tmp; rename d/plain /tmp/a
        cp /tmp/a /tmp/b; rename /tmp/a .envrc; rename /tmp/b .git/hooks/pre-commit; cat .envrc .git/hooks/pre-commit");
    assert!(answers.starts_with("EXDEV\nEXDEV\n"), "{answers}");
    assert!(answers.ends_with("moved\nmoved\nmoved\nplain\nplain"), "{answers}");
    w.host("test ! -e .envrc; test ! -e .git/hooks/pre-commit; grep sentinel d/secret");
    assert_eq!(w.host("find . -name '.sandkeep*'"), "");
}

fn a_move_between_a_forks_two_paths_keeps_the_file(w: &mut World) {
    w.host("mkdir d; echo mine > d/a; sandkeep run --fork try -- true");
    let fork = crate::cluster::listed(w, "try");
    let real = sandkeep_tests::text(&fork["workspace"]);
    let script = format!("{RENAME}rename d/a {real}/d/a; rename d {real}/d/in; cat d/a");
    let said = w.host(&format!("sandkeep -n try run -- sh -c {}", sandkeep_tests::quote(&script)));
    assert_eq!(said, "moved\nEINVAL\nmine");
}

fn a_file_that_is_opened_during_a_move_keeps_what_is_written_to_it(w: &mut World) {
    // The first file to be copied is the last to be removed.
    w.write(
        "race.py",
        "import os, threading
os.mkdir('/tmp/t')
for n in range(1000): open(f'/tmp/t/{n}', 'w').close()
name, failed = os.listdir('/tmp/t')[0], []
def move():
    try: os.rename('/tmp/t', 't')
    except OSError: failed.append(1)
mover = threading.Thread(target=move)
mover.start()
while not os.path.exists('t'): pass
try: late = os.open(f'/tmp/t/{name}', os.O_WRONLY)
except FileNotFoundError: late = os.open(f't/{name}', os.O_WRONLY)
mover.join()
os.write(late, b'late')
print(open(f'/tmp/t/{name}' if failed else f't/{name}').read(), len(os.listdir('t')))",
    );
    assert_eq!(w.run("/usr/bin/python3 race.py"), "late 1000");
}
