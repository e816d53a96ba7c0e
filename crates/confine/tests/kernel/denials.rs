//! What a command can reach.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use sandkeep_confine::{Fallback, MountAccess, MountKind, probe};
use sandkeep_types::{HostPath, RelPath};

use crate::world::World;

crate::tests![
    a_host_file_is_out_of_reach_until_it_is_mounted_whatever_the_landlock_abi,
    the_hosts_loopback_is_out_of_reach,
    a_host_socket_takes_a_mount_of_its_own,
    a_link_planted_in_a_private_directory_is_not_followed,
    a_source_that_became_a_link_is_refused,
    an_overlay_keeps_its_changes_and_leaves_the_host_alone,
    parts_of_one_overlay_show_nothing_else_of_it,
    pid_1_shows_nothing_of_the_supervisor,
];

fn a_host_file_is_out_of_reach_until_it_is_mounted_whatever_the_landlock_abi(world: &mut World) {
    world.host("mkdir sibling; echo secret > sibling/file");
    let [read, list, write] = ["cat ../sibling/file", "ls ../sibling", "echo x >> ../sibling/file"];
    for abi in [1, 3, 6, 99] {
        let mounts = world.plan.mounts.clone();
        world.env = vec![("SANDKEEP_LANDLOCK_ABI", abi.to_string())];
        [read, list, write].into_iter().for_each(|script| world.denies(script));
        world.bind("sibling", MountAccess::Read);
        world.allows(&format!("{read}; {list}"));
        world.denies(write);
        world.denies("chmod 600 ../sibling/file");
        world.bind("sibling", MountAccess::Write);
        world.allows(write);
        world.plan.mounts = mounts;
    }
}

fn the_hosts_loopback_is_out_of_reach(world: &mut World) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        format!("bash -c ': < /dev/tcp/127.0.0.1/{}'", server.local_addr().unwrap().port());
    world.host(&connect);
    world.denies(&connect);
}

fn a_host_socket_takes_a_mount_of_its_own(world: &mut World) {
    let _server = UnixListener::bind(world.path("work/socket")).unwrap();
    let connect = r#"perl -MSocket -e 'socket S, AF_UNIX, SOCK_STREAM, 0;
        connect S, pack_sockaddr_un "socket" or exit 1'"#;
    world.host(&format!("cd work; {connect}"));
    if probe().landlock_abi >= 9 {
        world.denies(connect);
    }
    world.bind("work/socket", MountAccess::Socket);
    world.allows(connect);
}

fn a_link_planted_in_a_private_directory_is_not_followed(world: &mut World) {
    world.host(r#"mkdir private victim; ln -s "$PWD/victim" private/.config"#);
    world.mount("home", MountKind::Private { source: world.path("private") });
    world.mount("home/.config/file", MountKind::File { content: b"ours".into() });
    assert_eq!(world.allows("cat ../home/.config/file"), "ours");
    assert_eq!(world.host("ls -A victim"), "");
}

fn a_source_that_became_a_link_is_refused(world: &mut World) {
    world.host("mkdir victim; ln -s victim granted");
    world.bind("granted", MountAccess::Read);
    assert!(world.exec(&["true"]).unwrap_err().hint.unwrap().contains("symlink"));
}

fn an_overlay_keeps_its_changes_and_leaves_the_host_alone(world: &mut World) {
    world.host("mkdir -p cache/sub upper kernels; echo host > cache/sub/file");
    let [lower, upper, work] = ["cache", "upper", "kernels"].map(|name| world.path(name));
    let part = RelPath::root();
    world
        .mount("cache", MountKind::Overlay { lower, upper, work, part, fallback: Fallback::Empty });
    world.allows("echo ours >> ../cache/sub/file");
    assert_eq!(world.allows("cat ../cache/sub/file"), "host\nours\n");
    assert_eq!(world.host("cat cache/sub/file"), "host\n");
}

fn parts_of_one_overlay_show_nothing_else_of_it(world: &mut World) {
    // The kernel takes no overlay on `/`, which has mounts beneath it, so each part gets its own.
    for lower in [world.path(""), HostPath::new("/").unwrap()] {
        world.host(
            "rm -rf upper; mkdir -p a b kernels; echo 1 > a/file; echo 2 > b/file; touch secret",
        );
        let mounts = world.plan.mounts.len();
        for name in ["a", "b"] {
            let part = RelPath::within(&world.path(name), &lower).unwrap();
            let (lower, upper, work) = (lower.clone(), world.path("upper"), world.path("kernels"));
            world.host(&format!("mkdir -p upper/{part}"));
            let fallback = Fallback::Empty;
            world.mount(name, MountKind::Overlay { lower, upper, work, part, fallback });
        }
        world.allows("echo 3 >> ../a/file");
        assert_eq!(world.allows("cat ../a/file ../b/file; ls ../a/.."), "1\n3\n2\na\nb\nwork\n");
        assert_eq!(world.host("cat a/file"), "1\n");
        world.plan.mounts.truncate(mounts);
    }
}

fn pid_1_shows_nothing_of_the_supervisor(world: &mut World) {
    world.allows("cat /proc/self/environ /proc/self/cmdline; ls /proc/self/root/");
    world.denies("cat /proc/1/environ");
    world.denies("ls /proc/1/root/");
}
