//! Extended attributes, ACLs, owners and holes.

use sandkeep_tests::{Setup, World, cases, json};

cases![
    acls_and_attributes_come_back_whatever_the_run_did: AS_ROOT_TOO,
    a_file_that_comes_back_inherits_no_acl_from_its_directory: EMBEDDED_ONLY,
    the_users_own_change_of_an_acl_stays: EMBEDDED_ONLY,
    a_file_of_holes_costs_nothing_and_stays_one: EMBEDDED_ONLY,
    an_acl_is_not_mistaken_for_one_that_names_another_user: EMBEDDED_ONLY,
];

const LIST: &str = "for f in $(find . | sort); do getfacl -n $f; getfattr -d $f; done";
const TOOLS: &str = "setfacl getfattr";

fn acls_and_attributes_come_back_whatever_the_run_did(w: &mut World) {
    if !w.has(TOOLS) {
        return;
    }
    w.host(
        "mkdir dir; echo old | tee appended replaced changed dir/deleted; chmod 600 appended replaced; mkfifo dir/fifo
        setfacl -m u:4242:rw,g::--- appended replaced dir/deleted dir/fifo; setfacl -m g:4243:rx -m d:u:4242:r dir
        for f in . *; do setfattr -n user.note -v mine $f; done",
    );
    if w.setup == Setup::Root {
        w.host("chown 4242:4243 dir/deleted");
    }
    let before = w.host(&format!("sandkeep snapshot create >&2; {LIST}"));
    let work = "echo run >> appended; cp replaced new; mv new replaced; rm -rf dir
        setfattr -n user.note -v run changed .; setfattr -n user.new -v run changed";
    w.run(work);
    assert_eq!(
        w.json("log")[0]["files"],
        json!(["", "appended", "changed", "dir/deleted", "dir/fifo", "replaced"])
    );
    assert_eq!(w.host(&format!("sandkeep undo >&2; {LIST}")), before);
    // Now the broker sees files that are newer than the checkpoint.
    let run = w.start_run("", "true", work);
    w.host("touch appended replaced dir/deleted");
    run.finish().exits(0);
    assert_eq!(w.host(&format!("sandkeep undo >&2; {LIST}")), before);
    assert_eq!(
        w.host(&format!(
            "rm -r ./*; sandkeep snapshot prune >&2; sandkeep snapshot restore v1 >&2; {LIST}"
        )),
        before
    );
    assert_eq!(
        w.host(&format!(
            "sandkeep snapshot restore v1 --to copy --workspace ../copy >&2; cd ../copy; {LIST}"
        )),
        before
    );
}

fn a_file_that_comes_back_inherits_no_acl_from_its_directory(w: &mut World) {
    if w.has(TOOLS) {
        let before = w.host(&format!("mkdir private; touch private/file secret; chmod 640 secret; setfacl -m d:u:4242:rwx .; {LIST}"));
        w.run("rm -r private secret; touch new");
        assert_eq!(w.host(&format!("sandkeep undo >&2; {LIST}")), before);
    }
}

fn the_users_own_change_of_an_acl_stays(w: &mut World) {
    if w.has(TOOLS) {
        w.host("echo old | tee during after");
        let run = w.start_run("", "echo run | tee during after", "");
        w.host("setfacl -m u:4242:--- during");
        run.finish().exits(0);
        let wanted = w.host(&format!("setfacl -m u:4242:--- after; {LIST}"));
        assert_eq!(
            w.host(&format!("sandkeep undo >&2; cat during after; {LIST}")),
            format!("old\nold\n{wanted}")
        );
    }
}

fn a_file_of_holes_costs_nothing_and_stays_one(w: &mut World) {
    let look = "stat -c %s disk.img; test $(du -k disk.img | cut -f1) -lt 9000; head -c 5 disk.img; tail -c 4 disk.img";
    w.run("printf start > disk.img; truncate -s 1T disk.img; printf stop >> disk.img");
    let run = w.start_run("", "true", "rm disk.img");
    let before = w.host(&format!("touch disk.img; {look}"));
    run.finish().exits(0);
    assert_eq!(w.host(&format!("sandkeep undo >&2; {look}")), before);
    w.host("sandkeep status; sandkeep snapshot verify; sandkeep undo; test ! -e disk.img; sandkeep daemon stop");
    assert!(crate::projects::store_kibibytes(w) < 1000);
}

fn an_acl_is_not_mistaken_for_one_that_names_another_user(w: &mut World) {
    if !w.has(TOOLS) {
        return;
    }
    w.host("echo a > a; echo b > b; mkdir c d; setfacl -m u:4242:rx a c; setfacl -m u:4243:rx b d");
    let before = w.tree(".");
    w.run("mv a b; mv -T c d");
    w.host("sandkeep undo");
    w.assert_tree(".", &before);
}
