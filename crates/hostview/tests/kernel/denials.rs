//! What is out of sight, and what grants and denies do.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use sandkeep_confine::MountGuardKind;
use sandkeep_hostview::Why;

use crate::world::{User, World};

crate::tests![
    nothing_beside_the_workspace_shows_until_it_is_granted,
    the_home_lasts_and_the_temporary_directories_do_not,
    a_linked_home_and_workspace_work_by_both_spellings,
    a_user_without_a_home_gets_one_and_a_name,
    the_environment_is_an_allowlist,
    a_grant_that_cannot_be_had_is_an_error_that_names_it,
    a_socket_is_reached_only_when_granted,
    sandkeeps_own_files_stay_hidden_under_any_grant,
    a_fork_sees_its_workspace_and_no_other_state,
    a_deny_beats_a_grant,
    neither_a_flag_nor_a_variable_lifts_the_ceiling,
    a_write_deny_holds_inside_a_write_grant,
    root_is_shown_only_the_public_part_of_etc,
    describing_creates_nothing,
];

fn nothing_beside_the_workspace_shows_until_it_is_granted(world: &mut World) {
    let sentinels = ["sentinel", "home/sentinel", "home/sibling/sentinel"];
    for name in sentinels {
        world.host(&format!("put {name} secret"));
        world.denies(&format!("cat $TOP/{name}"));
    }
    assert_eq!(world.allows("find $TOP -name sentinel; echo mine > ~/sentinel"), "");
    world.wishes.read = sentinels.map(|name| world.path(name)).into();
    for name in sentinels {
        assert_eq!(world.allows(&format!("cat $TOP/{name}")), "secret\n");
        world.denies(&format!("echo > $TOP/{name}"));
    }
    world.wishes.write = vec!["../sibling".into()];
    world.allows("echo changed > ../sibling/sentinel");
    assert_eq!(world.host("cat home/sibling/sentinel home/sentinel"), "changed\nsecret\n");
    let uncovered = world.describe().unwrap().uncovered;
    assert_eq!(uncovered.iter().map(|x| x.why).collect::<Vec<_>>(), [Why::PrivateHome]);
}

fn the_home_lasts_and_the_temporary_directories_do_not(world: &mut World) {
    let made = world.allows("echo kept > ~/note; mktemp; mktemp -p /var/tmp");
    assert_eq!(world.allows("cat ~/note"), "kept\n");
    for path in made.lines().chain(["$TOP/home/note"]) {
        world.host(&format!("test ! -e {path}"));
    }
    made.lines().for_each(|path| world.denies(&format!("test -e {path}")));
}

fn a_linked_home_and_workspace_work_by_both_spellings(world: &mut World) {
    world.host("mv home real; ln -s real home; mv real/project code; ln -s ../code real/project");
    world.host("put dotfiles/git '[user]\\nname = Linked'; ln -s ../dotfiles/git home/.gitconfig");
    world.allows("touch a ~/project/b $TOP/real/project/c $TOP/code/d; grep Linked ~/.gitconfig");
    assert_eq!(world.host("ls code"), "a\nb\nc\nd\n");
    world.denies("ls $TOP/dotfiles");
}

fn a_user_without_a_home_gets_one_and_a_name(world: &mut World) {
    for home in [None, Some("/".into()), Some("/nonexistent".into())] {
        world.wishes.home = home;
        world.allows("touch ~/file; whoami");
    }
}

fn the_environment_is_an_allowlist(world: &mut World) {
    world.set("API_TOKEN", "secret");
    world.set("LC_ALL", "C");
    assert_eq!(world.allows("echo $API_TOKEN$LC_ALL"), "C\n");
    world.wishes.passed.extend([("API_TOKEN".into(), None), ("LC_ALL".into(), Some("".into()))]);
    assert_eq!(world.allows("echo $API_TOKEN$LC_ALL"), "secret\n");
    world.wishes.passed.push(("UNSET".into(), None));
    assert!(world.describe().unwrap_err().message.contains("--env UNSET"));
}

fn a_grant_that_cannot_be_had_is_an_error_that_names_it(world: &mut World) {
    world.host("put home/keys/id secret; ln -s ../keys home/project/data; ln -s loop home/loop");
    for (path, expected) in [
        ("absent", "does not exist"),
        ("data", "could have made the link"),
        ("../loop", "symbolic links"),
        ("/", "has its own"),
        ("/dev/null", "device"),
        ("../../state", "own files"),
    ] {
        world.wishes.read = vec![path.into()];
        let message = world.describe().unwrap_err().message;
        assert!(message.starts_with(&format!("--read {path}:")), "{message}");
        assert!(message.contains(expected), "{message}");
    }
    world.wishes.read = vec!["../keys".into()];
    world.allows("cat data/id");
}

fn a_socket_is_reached_only_when_granted(world: &mut World) {
    if !world.has("python3") {
        return;
    }
    let _listener = UnixListener::bind(world.path("socket")).unwrap();
    std::fs::set_permissions(world.path("socket"), PermissionsExt::from_mode(0o777)).unwrap();
    let connect =
        r#"python3 -c "import socket; socket.socket(socket.AF_UNIX).connect('$TOP/socket')""#;
    world.denies(connect);
    world.wishes.sockets.push(world.path("socket"));
    world.allows(connect);
}

fn sandkeeps_own_files_stay_hidden_under_any_grant(world: &mut World) {
    world.host("put state/log secret; put other public");
    world.wishes.write = vec![world.path("")];
    assert_eq!(world.allows("cat $TOP/other; ! ls -A $TOP/state 2>/dev/null"), "public\n");
    world.denies("mkdir -p ~/.config/sandkeep; touch ~/.config/sandkeep/config.yaml");
    world.denies("mv ~/.config ~/aside");
    world.denies("mv $TOP/state $TOP/aside");
    world.allows("touch ~/.config/other");
}

fn a_fork_sees_its_workspace_and_no_other_state(world: &mut World) {
    world.host("put state/forks/one/file mine; put state/forks/two/file theirs");
    world.wishes.workspace = "state/forks/one".into();
    for read in [vec![], vec![world.path("")]] {
        world.wishes.read = read;
        assert_eq!(world.allows("cat file; touch new; ls .. "), "mine\none\n");
        assert_eq!(world.allows("ls $TOP/state"), "forks\n");
    }
}

fn a_deny_beats_a_grant(world: &mut World) {
    world.host(
        "cd home; put data/a/key.pem 1; put data/a/open 2; put vault/x 3; put project/.env 4",
    );
    world.host("ln -s vault home/safe");
    world.wishes.read = vec![world.path("home")];
    let reads = ["~/data/a/key.pem", "~/vault/x", ".env"].map(|path| format!("cat {path}"));
    reads.iter().for_each(|read| drop(world.allows(read)));
    world.wishes.policy = "filesystem: {deny_read: ['~/**/*.pem', ~/safe, ~/project/.env]}".into();
    reads.iter().for_each(|read| world.denies(read));
    world.allows("cat ~/data/a/open");
    world.wishes.read = vec!["../vault/x".into()];
    assert!(world.describe().unwrap_err().message.contains("deny_read: ~/safe"));
}

fn neither_a_flag_nor_a_variable_lifts_the_ceiling(world: &mut World) {
    world.host("program tools/tool true; put cache/file x; put data/file x");
    world.set("PATH", "$TOP/tools:/usr/bin:/bin");
    world.set("PIP_CACHE_DIR", "$TOP/cache");
    world.wishes.read = vec![world.path("data")];
    world.allows("tool; cat ~/.cache/pip/file");

    world.wishes.ceiling = format!("filesystem: {{read: [{:?}]}}", world.path("data"));
    world.allows("cat $TOP/data/file");
    world.denies("tool || cat ~/.cache/pip/file");
    world.wishes.read = vec![world.path("cache")];
    assert!(world.describe().unwrap_err().message.contains("ceiling"));

    world.wishes.read.clear();
    world.wishes.ceiling = "env: {deny: [TOP]}".into();
    assert!(world.describe().unwrap_err().message.starts_with("--env TOP"));
}

fn a_write_deny_holds_inside_a_write_grant(world: &mut World) {
    world.host("put home/out/fixed old; put home/cache/file old");
    world.wishes.policy = "filesystem: {write: [~/out, ~/cache, ~/absent, /tmp], \
                           deny_write: [~/out/fixed, ~/out/future, ~/cache]}"
        .into();
    world.allows("touch ~/out/new; cat ~/out/fixed ~/cache/file; test ! -e $TOP/state");
    world.denies("echo > ~/out/fixed");
    world.denies("echo > ~/cache/file");
    let absent = world.describe().unwrap().keep_absent;
    assert_eq!(
        absent.iter().map(|path| &**path).collect::<Vec<_>>(),
        [world.path("home/out/future")]
    );
}

fn root_is_shown_only_the_public_part_of_etc(world: &mut World) {
    if world.user != User::Root {
        return;
    }
    let guards = world.describe().unwrap().plan.guards;
    for secret in world.host("find /etc ! -type l ! -perm -o+r -print -prune").lines() {
        let is_hidden = |guard: &sandkeep_confine::MountGuard| {
            guard.kind == MountGuardKind::Hidden
                && std::path::Path::new(secret).starts_with(&guard.path)
        };
        assert!(guards.iter().any(is_hidden), "{secret}");
    }
    assert_eq!(
        world.allows("cat /etc/passwd > /dev/null; find /etc ! -readable -prune -o -type f ! -perm -o+r -print"),
        ""
    );
}

fn describing_creates_nothing(world: &mut World) {
    world.host("put home/.gitconfig '[user]\\nname = A'; mkdir -p home/.cache/pip");
    let before = world.fingerprint(".");
    assert!(world.describe().unwrap().plan.to_string().contains("overlay"));
    assert_eq!(world.fingerprint("."), before);
}
