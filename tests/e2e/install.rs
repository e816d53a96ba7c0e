//! What `cargo xtask dist` packs, unpacked and used by an ordinary user.

use std::process::Command;

use sandkeep_tests::{World, cases};

cases![the_tarball_and_the_deb_each_hold_all_that_a_user_needs: EMBEDDED_ONLY];

/// One test, since packing takes long.
fn the_tarball_and_the_deb_each_hold_all_that_a_user_needs(w: &mut World) {
    if !w.has("xtask dpkg-deb man strip") {
        return;
    }
    // As the suite's user, who has cargo.
    let mut dist = Command::new(w.host("command -v xtask"));
    let binary = w.host("strip -o ~/sandkeep $(command -v sandkeep); echo ~/sandkeep");
    dist.args(["dist", "--binary", &binary, "--out"]).arg(w.path("../dist"));
    let packed = dist.output().unwrap();
    assert!(packed.status.success(), "{}", String::from_utf8_lossy(&packed.stderr));
    assert_eq!(w.host("cd ~/dist; sha256sum --check SHA256SUMS | grep -c OK"), "2");
    w.host(
        "mkdir ~/tar; tar -xzf ~/dist/*.tar.gz -C ~/tar --strip-components=1
        dpkg-deb --raw-extract ~/dist/*.deb ~/deb",
    );
    for (prefix, zsh) in [("$HOME/tar", "site-functions"), ("$HOME/deb/usr", "vendor-completions")]
    {
        works_from(w, prefix, zsh);
    }
    let listing = w.host("dpkg-deb --contents ~/dist/*.deb; tar -tvzf ~/dist/*.tar.gz");
    for line in listing.lines() {
        let is_roots = line.contains(" root/root ") || line.contains(" 0/0 ");
        assert!(is_roots && ["rwxr-xr-x", "rw-r--r--"].contains(&&line[1..10]), "{line}");
    }
    assert_eq!(w.host("dpkg-deb --field ~/dist/*.deb Version"), env!("CARGO_PKG_VERSION"));
    the_deb_puts_its_profile_only_where_it_belongs(w);
}

fn works_from(w: &World, prefix: &str, zsh: &str) {
    let ran = w.try_host(&format!(
        "PATH={prefix}/bin:/usr/bin:/bin; echo before > file; touch ../sentinel
        sandkeep run -- sh -ec 'test ! -e ../sentinel; echo after > file'; cat file
        sandkeep undo > /dev/null; cat file; sandkeep daemon stop > /dev/null"
    ));
    assert_eq!(ran.ok(), "after\nbefore");
    for (page, example) in [("sandkeep", "sandkeep undo"), ("sandkeep-policy-add", "--from-file")] {
        let ran = w.try_host(&format!("man --warnings -M {prefix}/share/man {page}"));
        assert_eq!(ran.exits(0).says("EXAMPLES").says(example).stderr, "");
    }
    w.host(&format!(
        "cd {prefix}/share; test -s doc/sandkeep/LICENSE; test -s doc/sandkeep/docs/tutorial.md
        sandkeep completions bash | cmp - bash-completion/completions/sandkeep
        sandkeep completions zsh | cmp - zsh/{zsh}/_sandkeep
        sandkeep completions fish | cmp - fish/vendor_completions.d/sandkeep.fish
        grep -q userns, sandkeep/apparmor/sandkeep"
    ));
}

/// The scripts act on a scratch root, as under `dpkg --force-script-chrootless`.
fn the_deb_puts_its_profile_only_where_it_belongs(w: &World) {
    let profile = w.read("../deb/usr/share/sandkeep/apparmor/sandkeep");
    assert!(profile.contains("@{sandkeep} = /usr/") && !profile.contains("HOME"), "{profile}");
    let after = |script: &str| {
        w.host(&format!(
            "export DPKG_ROOT=$HOME/root PATH=$HOME/deb/DEBIAN:$PATH
            mkdir -p ~/root/etc/apparmor.d/abi; cd ~/root/etc/apparmor.d
            {script}; readlink sandkeep || cat sandkeep || echo none"
        ))
    };
    let link = "/usr/share/sandkeep/apparmor/sandkeep";
    assert_eq!(after("touch abi/3.0; postinst configure"), "none");
    assert_eq!(after("touch abi/4.0; postinst configure"), link);
    assert_eq!(after("prerm upgrade; postinst configure"), link);
    assert_eq!(after("prerm remove"), "none");
    assert_eq!(after("echo own > sandkeep; postinst configure; prerm remove"), "own");
}
