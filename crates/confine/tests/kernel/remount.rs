//! Putting a container's guards back. A shell in namespaces of its own stands for the container.

use std::os::unix::process::parent_id;
use std::process::Command;

use sandkeep_confine::remount::{Cover, Remount};

use crate::world::{World, load, save};

crate::tests![
    each_kind_of_cover_is_put_in_place_once,
    a_file_that_was_replaced_is_covered_again,
    a_link_in_a_guards_place_is_refused_and_not_followed,
];

/// Names the file that holds the mounts, and makes this program put them in place for its parent.
const REMOUNT: &str = "SANDKEEP_TEST_REMOUNT";

pub fn remount_if_asked() {
    let Some(file) = std::env::var_os(REMOUNT) else { return };
    let done = Remount { container_init: parent_id(), mounts: load(file.as_ref()) }.carry_out();
    std::process::exit(done.inspect_err(|error| println!("{}", error.message)).map_or(1, |()| 0));
}

/// The output of `script`, which has `remount`, and `try` to say whether a command succeeds.
fn in_container(world: &World, covers: Vec<(&str, Cover)>, script: &str) -> String {
    let mounts = Vec::from_iter(covers.into_iter().map(|(name, cover)| (world.path(name), cover)));
    save(&world.path("control/mounts"), &mounts);
    let functions = r#"remount() { unshare --mount "$0"; }
        try() { if sh -c "$1" 2> /dev/null; then echo "can $1"; else echo "cannot $1"; fi; }"#;
    let output = Command::new("unshare")
        .args(["--map-root-user", "--mount", "sh", "-ec", &format!("{functions}\n{script}")])
        .arg(std::env::current_exe().unwrap())
        .env(REMOUNT, &*world.path("control/mounts"))
        .current_dir(&*world.path("work"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn each_kind_of_cover_is_put_in_place_once(world: &mut World) {
    if world.switches_user() {
        return;
    }
    world.host("touch blank; cd work; mkdir -p closed/open pinned; echo secret > key");
    let covers = vec![
        ("work/closed", Cover::ReadOnly),
        ("work/closed/open", Cover::Writable),
        ("work/pinned", Cover::Writable),
        ("work/key", Cover::Blank(world.path("blank"))),
    ];
    let actions = ["touch closed/a", "touch closed/open/a", "touch pinned/a", "grep -q secret key"];
    let tries = actions.map(|action| format!("try '{action}'\n")).concat();
    let script = format!(
        r#"{tries} remount; {tries} try 'mv pinned moved'
        before=$(cat /proc/self/mountinfo); remount; test "$before" = "$(cat /proc/self/mountinfo)""#
    );
    let output = in_container(world, covers, &script);
    let verdicts = Vec::from_iter(output.lines().filter_map(|line| line.split(' ').next()));
    assert_eq!(verdicts[..4], ["can"; 4], "{output}");
    assert_eq!(verdicts[4..], ["cannot", "can", "can", "cannot", "cannot"], "{output}");
    assert_eq!(world.host("cd work; touch closed/b; cat key"), "secret\n");
}

fn a_file_that_was_replaced_is_covered_again(world: &mut World) {
    if world.switches_user() {
        return;
    }
    world.host("cd work; echo old > config; echo new > next");
    let script = "remount; try 'touch config'
        unshare --mount sh -c 'umount config; mv next config'
        try 'touch config'; remount; try 'touch config'; cat config";
    assert_eq!(
        in_container(world, vec![("work/config", Cover::ReadOnly)], script),
        "cannot touch config\ncan touch config\ncannot touch config\nnew\n"
    );
}

fn a_link_in_a_guards_place_is_refused_and_not_followed(world: &mut World) {
    if world.switches_user() {
        return;
    }
    world.host("cd work; touch other; ln -s other config");
    let covers = vec![("work/config", Cover::ReadOnly)];
    let output = in_container(world, covers, "remount || try 'touch other'");
    let refusal = format!("cannot protect {}", world.path("work/config"));
    assert!(output.starts_with(&refusal) && output.ends_with("can touch other\n"), "{output}");
}
