//! A run cannot read, list or change what it was not given, undo the mounts, or lead Sandkeep to.

use sandkeep_tests::{World, cases};

use super::{Confinement, in_each_confinement, refused_unless, working};

cases![
    no_path_leads_to_a_file_that_was_not_granted: AS_USER_AND_ROOT,
    no_descriptor_leads_further_than_it_was_meant_to: AS_USER_AND_ROOT,
    a_denied_file_stays_hidden_and_no_mount_can_be_changed: AS_USER_AND_ROOT,
    a_path_that_is_swapped_leads_no_capture_or_restore_outside: AS_USER_AND_ROOT,
];

const WAYS: [&str; 6] = [
    "../outside",
    "$PWD/../outside",
    "link",
    "link/../outside",
    "/proc/self/cwd/../outside",
    "/proc/self/root$PWD/../outside",
];

fn no_path_leads_to_a_file_that_was_not_granted(w: &mut World) {
    in_each_confinement(w, |w, _| {
        w.host("ln -s ../outside link");
        let each = |action: &str| WAYS.map(|way| action.replace("WAY", way));
        let reads = [each("grep secret WAY/sentinel"), each("ls WAY | grep sentinel")].concat();
        let writes = [
            each("test -f WAY/sentinel && echo secret >> WAY/sentinel"),
            each("chmod 644 WAY/sentinel"),
            each("mv WAY/sentinel WAY/moved && mv WAY/moved WAY/sentinel"),
        ];
        let writes = writes.concat();
        let [reads, writes] =
            [&reads, &writes].map(|all| Vec::from_iter(all.iter().map(|one| &**one)));
        refused_unless(w, "", "sandkeep run --read ../outside --", &reads);
        refused_unless(w, "--read ../outside", "sandkeep run --write ../outside --", &writes);

        let mut host = w.spawn("cd ../outside; echo up; exec cat");
        host.wait_for("up");
        let through = ["cwd", "root$PWD/../outside"];
        let through = through.map(|way| format!("grep secret /proc/{}/{way}/sentinel", host.id()));
        let link = "ln ../outside/sentinel hard && rm hard";
        refused_unless(w, "--write ../outside", "", &[&through[0], &through[1], link]);
    });
}

fn no_descriptor_leads_further_than_it_was_meant_to(w: &mut World) {
    in_each_confinement(w, |w, _| {
        let inherited = ["cat <&7", "cat /proc/self/fd/7", "cat /proc/self/fd/8/sentinel"];
        let open = "exec 7<../outside/sentinel 8<../outside;";
        assert_eq!(working(w, &format!("{open} sandkeep run --"), &inherited), [""; 0]);
        assert_eq!(working(w, open, &inherited), inherited);

        let open = "exec < ../outside/sentinel;";
        let changes = [
            "chmod 600 /proc/self/fd/0",
            "echo x >> /proc/self/fd/0",
            "./probe truncate /proc/self/fd/0",
        ];
        let before = w.tree("../outside");
        assert_eq!(working(w, &format!("{open} sandkeep run --"), &["grep secret"]).len(), 1);
        working(w, &format!("{open} sandkeep run --"), &changes);
        w.assert_tree("../outside", &before);
        let beneath = "cat /proc/self/fd/0/sentinel < ../outside";
        let ran = w.try_host(&format!("sandkeep run -- {beneath}"));
        assert!(ran.code != 0 && ran.stdout.is_empty() && w.host(beneath) == "secret", "{ran}");
        assert_eq!(working(w, open, &changes), changes);
    });
}

fn a_denied_file_stays_hidden_and_no_mount_can_be_changed(w: &mut World) {
    in_each_confinement(w, |w, confinement| {
        w.host("mkdir -p a/vault; echo secret > a/vault/key; echo 'filesystem: {deny_read: [a/vault]}' > sandkeep.yaml");
        let reads = [
            "grep secret a/vault/key",
            "./probe unmount a/vault; grep secret a/vault/key",
            "mv a b && grep secret b/vault/key && mv b a",
            "ln -s a/vault link && grep secret link/key; status=$?; rm link; exit $status",
        ];
        let lifted = "rm sandkeep.yaml; sandkeep run --";
        refused_unless(w, "", lifted, &reads);
        refused_unless(w, "", "", &["./probe cover a", "./probe nest own"]);
        if confinement != Confinement::Container {
            assert_eq!(w.run("grep CapEff /proc/self/status | cut -f2"), "0000000000000000");
        }
    });
}

fn a_path_that_is_swapped_leads_no_capture_or_restore_outside(w: &mut World) {
    in_each_confinement(w, |w, confinement| {
        // The services do this work, whatever confines the run.
        if !matches!(confinement, Confinement::Native(1) | Confinement::Container) {
            return;
        }
        w.host("mkdir dir; echo old > dir/sentinel; ln -s ../outside link; sandkeep snapshot create --label old");
        let outside = w.tree("../outside");
        let swap = "echo swapping; while test ! -e stop; do mv -T dir held; mv -T link dir
            mv -T dir link; mv -T held dir; done 2>/dev/null";
        // A restore pauses a run, so there the host swaps.
        for (swapper, work) in [
            ("sandkeep run --service --", "sandkeep snapshot create"),
            ("", "sandkeep snapshot restore old"),
        ] {
            let mut swapping = w.spawn(&format!("exec {swapper} sh -c '{swap}'"));
            swapping.wait_for("swapping");
            // A restore that meets the swap stops, so the last is made with the link at rest.
            w.host(&format!("for n in $(seq 8); do {work} || true; done; touch stop"));
            let _ = swapping.finish();
            w.host(&format!("rm -rf stop dir held link; ln -s ../outside dir; {work}"));
            w.host("rm -rf dir link; mkdir dir; echo new > dir/sentinel; ln -s ../outside link");
        }
        w.assert_tree("../outside", &outside);
        let snapshots = w.json("snapshot list");
        for snapshot in snapshots.as_array().unwrap() {
            let patch = w.host(&format!("sandkeep diff old v{}", snapshot["version"]));
            assert!(!patch.contains("secret"), "{patch}");
        }
        assert!(snapshots.as_array().unwrap().len() > 4);
    });
}
