//! A plan as it is shown to the user.
#![cfg(test)]

use sandkeep_execution::{
    ConfinementPlan, Limits, Mount, MountAccess, MountGuard, MountGuardKind, MountKind,
};
use sandkeep_types::HostPath;

#[test]
fn a_plan_names_each_mount_and_guard_and_shows_no_variables_value() {
    let path = |text: &str| HostPath::new(text).unwrap();
    let mounts = [
        ("/run/db", MountKind::Bind { source: path("/var/db"), access: MountAccess::Socket }),
        ("/dev/kvm", MountKind::Bind { source: path("/dev/kvm"), access: MountAccess::Device }),
        ("/etc/hosts", MountKind::Followed { source: path("/etc/hosts") }),
        ("/feed", MountKind::Feed),
        ("/srv", MountKind::Mask),
    ];
    let guards = [
        ("/w/a", MountGuardKind::ReadOnly),
        ("/w/a/b", MountGuardKind::Writable),
        ("/w/c", MountGuardKind::Hidden),
    ];
    let plan = ConfinementPlan {
        mounts: mounts.map(|(target, kind)| Mount { target: path(target), kind }).into(),
        guards: guards.map(|(at, kind)| MountGuard { path: path(at), kind, shown: None }).into(),
        env: vec![("TOKEN".into(), "hush".into())],
        cwd: path("/w"),
        argv: vec!["make".into(), "all".into()],
        limits: Limits::default(),
    };
    let expected = "\
socket   /run/db from /var/db
device   /dev/kvm
read     /etc/hosts
feed     /feed
mask     /srv
guard    /w/a read-only
guard    /w/a/b writable
guard    /w/c hidden
env      TOKEN
cwd      /w
run      make all
";
    assert_eq!(plan.to_string(), expected);
}
