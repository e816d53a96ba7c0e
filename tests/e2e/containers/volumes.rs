//! Volumes on their way into and out of an engine that hands out no owners.

use sandkeep_tests::{Signal, World, cases};

use super::{create_with_a_volume, has_engine};

cases![
    a_volume_is_packed_with_its_links_and_modes_and_always_alike: EMBEDDED_ONLY,
    a_volume_comes_back_whole_by_the_way_that_podman_needs: EMBEDDED_ONLY,
];

/// Runs the command that packs a volume, in a root directory that is the project.
const PACK: &str = r#"
    for at in usr lib lib64 dev; do
        if [ -d /$at ]; then mkdir -p $at; mount --rbind /$at $at; fi
    done
    mkdir -p program; mount --bind "$(dirname "$(command -v sandkeep)")" program
    exec unshare --root . /program/sandkeep pack-volume "$0"
"#;

fn a_volume_is_packed_with_its_links_and_modes_and_always_alike(w: &mut World) {
    if !w.has("python3 tar") {
        return;
    }
    let pack = |to: &str| {
        let script = sandkeep_tests::quote(PACK);
        w.try_host(&format!("unshare --map-root-user --mount sh -ec {script} /{to}"))
    };
    pack("none.tar").exits(1).says("cannot copy the volume");
    w.host(
        "mkdir -p sandkeep-volume/dir; cd sandkeep-volume; echo text > dir/file; chmod 640 dir/file
        ln dir/file hard; ln -s /nowhere link; mkfifo pipe",
    );
    w.host(r#"python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("sandkeep-volume/socket")'"#);
    for to in ["first.tar", "second.tar"] {
        pack(to).exits(0);
    }
    let names = w.host("cmp first.tar second.tar; tar tf first.tar | cut -d/ -f2- -s | xargs");
    assert_eq!(names, "dir dir/file hard link pipe");
    w.host("mkdir out; tar xpf first.tar -C out; cd out/*; test hard -ef dir/file; test -p pipe");
    assert_eq!(w.host("cd out/*; cat hard; stat -c %a hard; readlink link"), "text\n640\n/nowhere");
}

/// Passes each connection on to the suite's engine, and changes only the name that this gives itself.
const RENAMER: &str = r#"
import os, socket, sys, threading
def copy(source, target):
    try:
        while data := source.recv(1 << 16):
            target.sendall(data.replace(b'"Name":"Engine"', b'"Name":"Podman"'))
        target.shutdown(socket.SHUT_WR)
    except OSError:
        pass
server = socket.socket(socket.AF_UNIX)
server.bind(sys.argv[1])
server.listen()
print("listening", flush=True)
while True:
    client, engine = server.accept()[0], socket.socket(socket.AF_UNIX)
    engine.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
    for ends in (client, engine), (engine, client):
        threading.Thread(target=copy, args=ends).start()
"#;

fn a_volume_comes_back_whole_by_the_way_that_podman_needs(w: &mut World) {
    if !has_engine() || !w.has("python3") {
        return;
    }
    w.write("../renamer.py", RENAMER);
    let mut renamer = w.spawn("exec python3 ../renamer.py $TOP/engine");
    renamer.wait_for("listening");
    w.set("DOCKER_HOST", "unix://$TOP/engine");
    w.restart_services(Signal::TERM);
    w.try_host("docker version").says("Podman");
    assert!(create_with_a_volume(w));

    let long = "n".repeat(150);
    w.run(&format!(
        "cd /data; mkdir dir; echo text > dir/{long}; ln dir/{long} hard; ln -s /nowhere link
        chown 12:34 dir hard file; chmod 4750 file"
    ));
    let look = "cd /data; find * | sort | xargs stat -c '%N %a %u:%g %h %Y'; cat hard";
    let before = w.run(look);
    w.host("sandkeep snapshot create --label whole");
    w.run("rm -r /data/*; touch /data/later");
    w.host("sandkeep snapshot restore whole");
    assert_eq!(w.run(look), before);
    w.host("sandkeep destroy --purge box");
}
