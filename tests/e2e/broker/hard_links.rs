//! A write through a hard link changes only the workspace's ordinary names.

use sandkeep_tests::{World, cases};

cases![
    a_package_stores_copy_stays_as_it_is: AS_ROOT_TOO,
    names_within_the_workspace_stay_one_file: EMBEDDED_ONLY,
    a_descriptor_is_no_way_to_the_stores_copy: EMBEDDED_ONLY,
    a_second_name_is_no_way_to_a_protected_or_denied_file: AS_USER_AND_ROOT,
    a_fifos_mode_goes_back_under_all_its_names: EMBEDDED_ONLY,
    a_file_that_is_parted_from_the_store_keeps_its_attributes_and_holes: EMBEDDED_ONLY,
];

fn a_package_stores_copy_stays_as_it_is(w: &mut World) {
    w.host("echo stored > ../store; chmod 644 ../store; touch -d 2020-01-01 ../store");
    let look = "stat -c '%a %Y' ../store; cat ../store";
    let before = w.host(look);
    for (change, shows) in [
        ("echo more >> file", "test $(wc -l < file) = 2"),
        ("echo new > file", "grep -x new file"),
        ("perl -e 'truncate q(file), 2'", "grep -x st file"),
        ("chmod +x file", "test -x file"),
        ("touch -h file", "test file -nt ../store"),
    ] {
        w.host("ln -f ../store file");
        w.run(change);
        w.host(shows);
        assert_eq!(w.host(look), before, "{change}");
    }
    w.host("ln -f ../store file");
    w.run("echo more >> file");
    w.host("sandkeep undo; cmp file ../store");
}

fn names_within_the_workspace_stay_one_file(w: &mut World) {
    w.host("mkdir d; echo old | tee a ../store; ln a d/b; ln ../store x; ln ../store d/y");
    let script = "echo new | tee a x; mv d e; ln a c; echo newer >> c; cat e/b e/y; stat -c %h a x";
    assert_eq!(w.run(script), "new\nnew\nnewer\nnew\n3\n2");
    w.host("sandkeep undo");
    assert_eq!(w.host("cat a d/b x d/y ../store | uniq; ls"), "old\na\nd\nx");
}

fn a_descriptor_is_no_way_to_the_stores_copy(w: &mut World) {
    w.host("echo stored > ../store; chmod 644 ../store");
    for script in [
        "exec 3< file; echo new > /dev/fd/3; grep new file",
        "exec 3< file; rm file; ! echo new > /dev/fd/3 && ! chmod 600 /dev/fd/3",
        "exec 3< file; echo new > file; ! echo newer > /dev/fd/3",
        "exec 3< file; rm file; ln -L /dev/fd/3 again && echo new > again || true",
    ] {
        w.host("ln -f ../store file");
        w.run(script);
        assert_eq!(w.host("stat -c %a ../store; cat ../store"), "644\nstored", "{script}");
    }
}

fn a_second_name_is_no_way_to_a_protected_or_denied_file(w: &mut World) {
    w.write("sandkeep.yaml", "filesystem: {deny_write: [denied]}");
    w.host("echo mine | tee .envrc denied; ln .envrc first; ln denied second");
    w.run("ln .envrc third; ! ln denied fourth; echo planted | tee first second third");
    assert_eq!(
        w.host("cat .envrc denied first second third"),
        "mine\nmine\nplanted\nplanted\nplanted"
    );
}

fn a_fifos_mode_goes_back_under_all_its_names(w: &mut World) {
    w.host("mkfifo old; ln old ../outside");
    let before = w.tree("..");
    w.run("mkfifo a; ln a b; chmod 700 a; ln old c; chmod 700 c");
    w.host("sandkeep undo");
    w.assert_tree("..", &before);
}

fn a_file_that_is_parted_from_the_store_keeps_its_attributes_and_holes(w: &mut World) {
    if !w.has("python3") {
        return;
    }
    w.host(
        r#"echo start > ../store; truncate -s 64M ../store; ln ../store file
        python3 -c 'import os; os.setxattr("file", "user.origin", b"store")'"#,
    );
    w.run("chmod +x file");
    w.host("cmp file ../store; test -x file; test ! -x ../store; test $(stat -c %b file) -lt 2048");
    let origin = r#"python3 -c 'import os; print(os.getxattr("file", "user.origin").decode())'"#;
    assert_eq!(w.host(origin), "store");
}
