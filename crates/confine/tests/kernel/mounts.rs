//! The less usual mounts and streams of a plan.

use std::fs::File;

use sandkeep_confine::{Fallback, MountAccess, MountKind};
use sandkeep_types::{HostPath, RelPath};

use crate::world::World;

crate::tests![
    an_overlay_that_the_kernel_refuses_falls_back_and_says_so,
    a_device_opens_only_where_it_is_mounted_as_one,
    a_mask_closes_a_file_and_skips_what_is_absent,
    a_target_behind_a_link_of_the_hosts_is_refused,
    a_run_that_closes_its_private_directory_does_not_lock_the_next_out,
    with_an_old_landlock_a_writable_stdin_arrives_through_a_pipe,
];

fn an_overlay_that_the_kernel_refuses_falls_back_and_says_so(world: &mut World) {
    // The kernel wants its own directory apart from the upper one.
    world.host("mkdir -p cache upper/kernels; echo host > cache/file");
    let overlay = |world: &World, fallback| {
        let [lower, upper, work] = ["cache", "upper", "upper/kernels"].map(|name| world.path(name));
        MountKind::Overlay { lower, upper, work, part: RelPath::root(), fallback }
    };
    world.mount("cache", overlay(world, Fallback::Empty));
    assert_eq!(world.allows("ls -A ../cache; echo ours > ../cache/file"), "");
    assert_eq!(world.allows("cat ../cache/file"), "ours\n");
    assert!(world.notes().concat().contains("cache starts empty"), "{:?}", world.notes());

    world.plan.mounts.pop();
    world.mount("cache", overlay(world, Fallback::ReadOnly));
    assert_eq!(world.allows("cat ../cache/file"), "host\n");
    assert!(world.notes().concat().contains("cache is read-only"), "{:?}", world.notes());
    world.denies("touch ../cache/file");
}

fn a_device_opens_only_where_it_is_mounted_as_one(world: &mut World) {
    for (name, access) in [("file", MountAccess::Read), ("device", MountAccess::Device)] {
        world.mount(name, MountKind::Bind { source: HostPath::new("/dev/zero").unwrap(), access });
    }
    world.denies("head -c 3 ../file");
    assert_eq!(world.allows("echo lost > ../device; head -c 3 ../device"), "\0\0\0");
}

fn a_mask_closes_a_file_and_skips_what_is_absent(world: &mut World) {
    world.host("echo secret > work/key");
    assert_eq!(world.allows("cat key"), "secret\n");
    world.mount("work/key", MountKind::Mask);
    world.mount("work/absent", MountKind::Mask);
    world.denies("grep secret key");
    assert_eq!(world.allows("ls"), "key\n");
}

fn a_target_behind_a_link_of_the_hosts_is_refused(world: &mut World) {
    world.host("cd work; mkdir real; touch real/file; ln -s real link");
    world.mount("work/real/file", MountKind::File { content: b"ours".into() });
    assert_eq!(world.allows("cat link/file"), "ours");
    world.mount("work/link/file", MountKind::File { content: b"ours".into() });
    assert!(world.exec(&["true"]).unwrap_err().hint.unwrap().contains("symlink"));
}

fn a_run_that_closes_its_private_directory_does_not_lock_the_next_out(world: &mut World) {
    world.host("mkdir private");
    world.mount("home", MountKind::Private { source: world.path("private") });
    world.allows("echo kept > ../home/file; chmod 0 ../home");
    assert_eq!(world.allows("cat ../home/file"), "kept\n");
}

fn with_an_old_landlock_a_writable_stdin_arrives_through_a_pipe(world: &mut World) {
    world.host("echo text > input");
    world.env.push(("SANDKEEP_LANDLOCK_ABI", "1".into()));
    let input = File::options().read(true).write(true).open(&*world.path("input")).unwrap();
    let mut run = world.supervisor(&["sh", "-c", "test -p /dev/stdin && cat"]);
    assert_eq!(run.stdin(input).output().unwrap().stdout, b"text\n");
}
