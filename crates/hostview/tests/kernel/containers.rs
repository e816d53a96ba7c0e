//! What a container is given. No engine takes part.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sandkeep_confine::container_init::HOME;
use sandkeep_confine::{Mount, MountAccess, MountKind};
use sandkeep_hostview::{
    AgentFiles, ContainerView, PRIVATE_HOME, Spec, View, build_for_agent, stage,
};
use sandkeep_types::{HostPath, Result};

use crate::world::World;

crate::tests![
    a_device_is_for_native_runs_alone,
    a_granted_directory_can_have_a_file_replaced_but_none_added,
    the_users_instructions_are_mounted_in_the_private_home_and_nowhere_else,
    of_gits_filters_only_that_for_large_files_comes_along,
    staging_makes_scripts_runnable_and_clears_files_that_no_run_wants,
    staging_makes_the_mount_points_in_the_home,
];

fn path(path: impl AsRef<Path>) -> HostPath {
    HostPath::new(path.as_ref()).unwrap()
}

fn in_container(world: &World, mut files: AgentFiles) -> Result<View> {
    let (workspace_at, folder) = (path("/work"), path("/work"));
    let container = Some(ContainerView { workspace_at, folder, env: Vec::new(), slot: 0 });
    world.view(|spec| {
        build_for_agent(&Spec { container, ..spec }, &mut |_| Ok(std::mem::take(&mut files)))
    })
}

fn a_device_is_for_native_runs_alone(world: &mut World) {
    world.wishes.write.push("/dev/zero".into());
    world.describe().unwrap();
    let error = in_container(world, AgentFiles::default()).unwrap_err();
    assert_eq!(error.message, "a run cannot add /dev/zero to a container");
    assert!(error.hint.unwrap().contains("--device"));
}

fn a_granted_directory_can_have_a_file_replaced_but_none_added(world: &mut World) {
    world.host("put tool/old.json host");
    world.wishes.read.push(world.path("tool"));
    let with = |name| {
        let files = vec![(world.path(name), b"{}".to_vec())];
        in_container(world, AgentFiles { files, ..AgentFiles::default() })
    };
    let kind = MountKind::File { content: b"{}".into() };
    let replaced = Mount { target: path(world.path("tool/old.json")), kind };
    assert!(with("tool/old.json").unwrap().plan.mounts.contains(&replaced));
    let error = with("tool/new.json").unwrap_err();
    assert!(error.message.starts_with("a container cannot hide"), "{error}");
}

fn the_users_instructions_are_mounted_in_the_private_home_and_nowhere_else(world: &mut World) {
    world.host("put home/.agent/RULES.md text");
    let (source, target) = (world.path("home/.agent/RULES.md"), Path::new(HOME).join("RULES.md"));
    let shared = vec![(source.clone(), target.clone())];
    let view = in_container(world, AgentFiles { shared, ..AgentFiles::default() }).unwrap();
    let kind = MountKind::Bind { source: path(source), access: MountAccess::Read };
    let places = view.plan.mounts.iter().filter(|mount| mount.kind == kind);
    assert_eq!(Vec::from_iter(places.map(|mount| &mount.target)), [&path(target)]);
}

fn of_gits_filters_only_that_for_large_files_comes_along(world: &mut World) {
    world.host(
        r#"put home/.gitconfig '[filter "lfs"]\nclean = git-lfs clean\nrequired = true
        smudge = own-wrapper\n[filter "other"]\nclean = own-tool'"#,
    );
    let mounts = in_container(world, AgentFiles::default()).unwrap().plan.mounts;
    let config = mounts.iter().find(|mount| mount.target.ends_with("gitconfig")).unwrap();
    let MountKind::File { content } = &config.kind else { panic!("{config}") };
    let text = String::from_utf8_lossy(content);
    assert!(text.contains("git-lfs clean") && text.contains("required"), "{text}");
    assert!(!text.contains("own-"), "{text}");
}

fn staging_makes_scripts_runnable_and_clears_files_that_no_run_wants(world: &mut World) {
    let private = world.path("state/private");
    let staged = |content: &str| {
        let kind = MountKind::File { content: content.into() };
        let mounts = [Mount { target: path("/etc/file"), kind }];
        let last = stage(&private, 0, &mounts).unwrap().mounts.pop().unwrap();
        let MountKind::Bind { source, .. } = last.kind else { panic!("{last}") };
        source
    };
    let [stale, recent] = ["stale", "recent"].map(staged);
    fs::File::open(&*stale).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let script = staged("#!/bin/sh\n");
    assert!(!stale.exists());
    let modes = [recent, script].map(|file| file.metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(modes, [0o644, 0o755]);
}

fn staging_makes_the_mount_points_in_the_home(world: &mut World) {
    world.host("put skills/one text");
    let private = world.path("state/private");
    fs::create_dir_all(private.join(PRIVATE_HOME)).unwrap();
    let mounts =
        [("skills", "a/directory"), ("skills/one", "a/file")].map(|(source, name)| Mount {
            target: path(Path::new(HOME).join(name)),
            kind: MountKind::Bind { source: path(world.path(source)), access: MountAccess::Read },
        });
    assert!(stage(&private, 0, &mounts).unwrap().mounts.ends_with(&mounts));
    let made = private.join(PRIVATE_HOME).join("a");
    assert!(made.join("directory").is_dir() && made.join("file").is_file());
}
