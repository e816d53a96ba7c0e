//! Views that cannot be had, and additions that find no place.

use sandkeep_confine::{MountKind, PlanAdditions};
use sandkeep_hostview::{AgentFiles, Spec, build_for_agent, describe};
use sandkeep_types::HostPath;

use crate::world::World;

crate::tests![
    a_workspace_cannot_hold_the_home,
    a_command_starts_only_in_a_directory_that_it_can_see,
    a_variable_needs_a_name,
    an_agents_new_file_goes_only_where_the_run_cannot_write,
    an_added_file_brings_the_links_to_it_and_makes_nothing_on_the_host,
];

fn a_workspace_cannot_hold_the_home(world: &mut World) {
    world.describe().unwrap();
    world.wishes.workspace = "home".into();
    let error = world.describe().unwrap_err();
    assert!(error.message.ends_with("holds the home directory"), "{error}");
}

fn a_command_starts_only_in_a_directory_that_it_can_see(world: &mut World) {
    world.host("mkdir elsewhere home/project/inner");
    let start = |world: &World, cwd: &str, hosted_at: Option<&str>| {
        let cwd = HostPath::new(world.path(cwd)).unwrap();
        let hosted_at = hosted_at.map(|at| HostPath::new(at).unwrap());
        world.view(|spec| describe(&Spec { cwd, hosted_at, ..spec }))
    };
    let error = start(world, "elsewhere", None).unwrap_err();
    assert!(error.message.contains("cannot see the current directory"), "{error}");
    assert!(error.hint.unwrap().contains("`--read .`"));
    world.wishes.read.push(world.path("elsewhere"));
    assert_eq!(*start(world, "elsewhere", None).unwrap().plan.cwd, world.path("elsewhere"));

    // No grant counts for a gateway's user.
    let error = start(world, "elsewhere", Some("/home/user")).unwrap_err();
    assert!(error.message.contains("must start in a directory of the workspace"), "{error}");
    start(world, "home/project/inner", Some("/home/user")).unwrap();
}

fn a_variable_needs_a_name(world: &mut World) {
    for name in ["", "A=B"] {
        world.wishes.passed = vec![(name.into(), Some("value".into()))];
        let error = world.describe().unwrap_err();
        assert!(error.message.contains("is not the name of a variable"), "{error}");
    }
}

fn an_agents_new_file_goes_only_where_the_run_cannot_write(world: &mut World) {
    world.host("put tool/kept text; mkfifo tool/fifo");
    let with_file = |world: &World| {
        let files = vec![(world.path("tool/new.json"), b"{}".to_vec())];
        let mut choose = |_: &sandkeep_hostview::Seen| {
            Ok(AgentFiles { files: files.clone(), ..AgentFiles::default() })
        };
        world.view(|spec| build_for_agent(&spec, &mut choose))
    };
    world.wishes.read.push(world.path("tool"));
    let mounts = with_file(world).unwrap().plan.mounts;
    let names =
        mounts.iter().filter_map(|it| it.target.strip_prefix(world.path("tool")).ok()?.to_str());
    assert_eq!(Vec::from_iter(names), ["", "kept", "new.json"]);

    world.wishes.write = std::mem::take(&mut world.wishes.read);
    let error = with_file(world).unwrap_err();
    assert!(error.message.contains("in a directory that the run may write"), "{error}");
}

fn an_added_file_brings_the_links_to_it_and_makes_nothing_on_the_host(world: &mut World) {
    world.host("put real/bundle host; ln -s real/bundle link");
    let mut view = world.describe().unwrap();
    let before = view.plan.mounts.len();
    let file = |name| (HostPath::new(world.path(name)).unwrap(), b"ours".to_vec());
    let files = vec![file("link"), file("home/project/absent")];
    view.fit(PlanAdditions { files, ..PlanAdditions::default() }).unwrap();
    let added = view.plan.mounts.drain(before..).map(|it| (it.target.to_path_buf(), it.kind));
    let [(link, MountKind::Symlink { to }), (end, MountKind::File { content })] =
        &Vec::from_iter(added)[..]
    else {
        panic!("a link and a file were to be added");
    };
    assert_eq!([link, end], [&world.path("link"), &world.path("real/bundle")]);
    assert_eq!((world.path("").join(to), &content[..]), (end.clone(), &b"ours"[..]));
}
