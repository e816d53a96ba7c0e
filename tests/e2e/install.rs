//! What `cargo xtask dist` packs, unpacked and used by an ordinary user.

use std::process::Command;

use sandkeep_testkit::NatsServer;
use sandkeep_tests::{World, cases};

cases![the_tarball_and_the_deb_each_hold_all_that_a_user_needs: EMBEDDED_ONLY];

/// One test, since packing takes long.
fn the_tarball_and_the_deb_each_hold_all_that_a_user_needs(w: &mut World) {
    if !w.has("xtask dpkg-deb man strip") {
        return;
    }
    // As the suite's user, who has cargo.
    let mut dist = Command::new(w.host("command -v xtask"));
    let binary = w.host(
        "mkdir ~/built; cd $(dirname $(command -v sandkeep))
        for name in sandkeep sandkeep-policy sandkeep-guard sandkeep-snapshot sandkeep-runtime; do
            strip -o ~/built/$name $name
        done; echo ~/built/sandkeep",
    );
    dist.args(["dist", "--quick", "--binary", &binary, "--out"]).arg(w.path("../dist"));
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
        has_a_cluster(w, prefix);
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

/// Each unit's own command line starts its program, beside a server with the packaged accounts.
fn has_a_cluster(w: &World, prefix: &str) {
    let read = |path: &str| w.host(&format!("cat {prefix}/{path}"));
    w.host(&format!("cd {prefix}/share/sandkeep/deploy; test -s compose.yaml; test -s Dockerfile"));
    let config =
        ["server", "accounts"].map(|it| read(&format!("share/sandkeep/deploy/nats-{it}.conf")));
    let config = config[0].replace("include nats-accounts.conf", &config[1]);
    let Some(nats) = NatsServer::start_with(&config) else { return };
    let variables = |user: &str| {
        let url = nats.url_for(user);
        format!("export PATH={prefix}/bin:/usr/bin:/bin SANDKEEP_NATS_URL={url}")
    };
    let state = w.host("mktemp -dp $TOP");
    // Its last command, which leaves out the move to a cgroup that only systemd delegates.
    let command = read("lib/systemd/system/sandkeep@.service");
    let command = command.split_once("; exec ").unwrap().1.split_once('\'').unwrap().0;
    let _services = ["policy", "guard", "snapshot", "runtime"].map(|name| {
        let command = command.replace("%i", name);
        let mut service =
            w.spawn(&format!("{} SANDKEEP_HOME={state}; exec {command}", variables(name)));
        service.wait_for("is ready");
        service
    });

    let unit = read("lib/systemd/system/sandkeep-gateway.service");
    let command = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let options = "SANDKEEP_HOME=/nonexistent SANDKEEP_SERVE_OPTIONS='--listen 127.0.0.1:0'";
    let command = format!("{options} exec {}", command.replace("$$", "$"));
    w.try_host(&command).exits(2).says("SANDKEEP_NATS_URL");
    let mut gateway = w.spawn(&format!("{}; {command}", variables("client")));
    gateway.wait_for("\n");
    let url = gateway.output().replace("Serving at ", "");
    let ran = w.try_host(&format!(
        "export SANDKEEP_HOME=$TOP/laptop SANDKEEP_TOKEN=$({}; sandkeep token create me)
        export SANDKEEP_URL={url}sandkeep create job >/dev/null; sandkeep -n job run -- pwd",
        variables("client")
    ));
    assert_eq!(ran.ok(), "/home/user");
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
