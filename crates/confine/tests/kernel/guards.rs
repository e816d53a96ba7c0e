//! Rules for paths inside a writable directory.

use sandkeep_confine::MountGuardKind;

use crate::world::World;

crate::tests![
    a_read_only_file_cannot_be_changed_moved_or_linked,
    the_parents_of_a_guard_stay_put_but_files_move_in_and_out,
    a_writable_guard_opens_a_path_beneath_a_read_only_one,
    a_hidden_file_cannot_be_read_nor_a_hidden_directory_listed,
    a_guard_comes_back_when_the_host_replaces_the_file,
    a_guarded_link_is_kept_and_not_followed,
    a_lock_file_that_was_given_up_names_the_file_it_was_for,
    of_two_guards_on_one_path_the_stricter_holds,
    a_whole_mount_can_be_made_read_only_but_not_hidden,
    a_link_on_the_way_to_a_guard_is_kept_and_a_file_there_is_left_free,
];

fn a_read_only_file_cannot_be_changed_moved_or_linked(world: &mut World) {
    world.host("cd work; touch guarded free");
    world.guard("work/guarded", MountGuardKind::ReadOnly);
    for change in ["echo x > @", "chmod +x @", "ln @ second", "touch new; mv new @", "rm -f @"] {
        world.denies(&change.replace('@', "guarded"));
        world.allows(&change.replace('@', "free"));
    }
}

fn the_parents_of_a_guard_stay_put_but_files_move_in_and_out(world: &mut World) {
    world.host("cd work; mkdir -p a/b free; touch a/b/guarded file");
    world.guard("work/a/b/guarded", MountGuardKind::ReadOnly);
    // `mv` would hide an EXDEV by copying.
    let rename = |from, to| format!("perl -e 'rename q({from}), q({to}) or exit 1'");
    world.denies(&rename("a", "z"));
    world.denies(&rename("a/b", "a/z"));
    world.allows(&rename("free", "a/b/free"));
    world.allows(&rename("file", "a/b/file"));
}

fn a_writable_guard_opens_a_path_beneath_a_read_only_one(world: &mut World) {
    world.host("mkdir -p work/closed/open");
    world.guard("work/closed/open", MountGuardKind::Writable);
    world.guard("work/closed", MountGuardKind::ReadOnly);
    world.denies("touch closed/file");
    world.allows("touch closed/open/file");
}

fn a_hidden_file_cannot_be_read_nor_a_hidden_directory_listed(world: &mut World) {
    world.host("cd work; mkdir keys; echo secret | tee keys/one file");
    assert_eq!(world.allows("ls keys; cat file"), "one\nsecret\n");
    world.guard("work/keys", MountGuardKind::Hidden);
    world.guard("work/file", MountGuardKind::Hidden);
    world.denies("cat file");
    world.denies("ls -A keys");
}

fn a_guard_comes_back_when_the_host_replaces_the_file(world: &mut World) {
    world.host("touch work/config");
    world.guard("work/config", MountGuardKind::ReadOnly);
    let run = world.start(
        "echo ready; read go
        timeout 20 sh -c 'while test -w config; do :; done'; echo ours >> config; cat config",
    );
    world.host("echo new > next");
    world.host("mv next work/config");
    run.send_line();
    assert_eq!(run.finish(), "new\n");
}

fn a_guarded_link_is_kept_and_not_followed(world: &mut World) {
    world.host("echo secret > outside; ln -s ../outside work/link");
    world.guard("work/link", MountGuardKind::ReadOnly);
    world.allows("test -L link");
    world.denies("cat link");
    world.denies("rm -f link");
}

fn a_lock_file_that_was_given_up_names_the_file_it_was_for(world: &mut World) {
    world.host("touch work/config");
    world.guard("work/config", MountGuardKind::ReadOnly);
    assert_eq!(world.run("cat config").refused_rewrites, []);
    let outcome = world.run("touch config.lock; mv config.lock config || rm config.lock");
    assert_eq!(outcome.refused_rewrites, [world.path("work/config")]);
}

fn of_two_guards_on_one_path_the_stricter_holds(world: &mut World) {
    use MountGuardKind::{ReadOnly, Writable};

    world.host("touch work/file");
    world.guard("work/file", Writable);
    world.allows("echo x > file");
    for kinds in [[Writable, ReadOnly], [ReadOnly, Writable]] {
        world.plan.guards.clear();
        kinds.into_iter().for_each(|kind| world.guard("work/file", kind));
        world.denies("echo x > file");
    }
}

fn a_whole_mount_can_be_made_read_only_but_not_hidden(world: &mut World) {
    world.guard("work", MountGuardKind::Writable);
    world.allows("echo text > file");
    world.guard("work", MountGuardKind::ReadOnly);
    world.denies("touch file");
    assert_eq!(world.allows("cat file"), "text\n");
    world.guard("work", MountGuardKind::Hidden);
    let error = world.exec(&["cat", "file"]).unwrap_err();
    assert!(error.message.contains("it is the top of a mount"), "{error}");
}

fn a_link_on_the_way_to_a_guard_is_kept_and_a_file_there_is_left_free(world: &mut World) {
    world.host("cd work; mkdir real; touch file; ln -s real kept; ln -s real free");
    world.guard("work/kept/config", MountGuardKind::ReadOnly);
    world.guard("work/free/config", MountGuardKind::Writable);
    world.guard("work/file/config", MountGuardKind::ReadOnly);
    world.denies("rm kept");
    world.allows("rm free file");
}
