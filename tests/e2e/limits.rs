//! The limits of `docs/limits.md`, each at its figure and past it.

use sandkeep_testkit::{Docker, Image};
use sandkeep_tests::{Ran, World, cases, column, json};

use crate::web::{PINS, Web};

cases![
    a_file_at_its_limit_is_read_and_one_past_it_refused: EMBEDDED_ONLY,
    so_are_names_counts_and_depths: EMBEDDED_ONLY,
    a_tool_call_past_a_limit_is_denied_by_its_name: EMBEDDED_ONLY,
    a_directory_that_is_too_deep_is_left_out_and_named: EMBEDDED_ONLY,
    a_file_too_large_to_merge_conflicts_and_one_too_large_for_a_patch_is_named: EMBEDDED_ONLY,
    without_a_broker_protection_holds_past_what_is_mounted: EMBEDDED_ONLY,
    a_workspace_that_has_lost_its_watches_misses_nothing: EMBEDDED_ONLY,
    what_is_too_long_for_the_record_is_cut_short: EMBEDDED_ONLY,
    an_index_with_too_many_submodules_is_set_aside: EMBEDDED_ONLY,
    past_the_proxys_connections_one_waits_and_past_its_names_the_oldest_goes: EMBEDDED_ONLY,
    a_container_has_limits_on_its_build_and_its_runs: EMBEDDED_ONLY,
];

/// With 600 MB of memory, most of it the threads' stacks, and 20 seconds of the processor.
fn capped(w: &World, script: &str) -> Ran {
    w.try_host(&format!("sandkeep list >/dev/null; ulimit -d 600000; ulimit -t 20\n{script}"))
}

/// `script` works with `$N` at `limit`, and names `cause` with one more.
#[track_caller]
fn check(w: &World, script: &str, limit: u64, cause: &str) {
    capped(w, &format!("N={limit}; {script}")).exits(0);
    let past = capped(w, &format!("N={}; {script}", limit + 1));
    assert!((1..=125).contains(&past.says(cause).code), "{past}");
}

fn a_file_at_its_limit_is_read_and_one_past_it_refused(w: &mut World) {
    let plan = "{name: a, resources: {a: {type: fs-directory, path: .}}}";
    for (file, text, command, limit, cause) in [
        ("a.yaml", "preset: {name: a}", "policy add --from-file a.yaml", 256 << 10, "256 KiB"),
        ("sandkeep.yaml", "env: {}", "policy show", 256 << 10, "256 KiB"),
        ("plan.yaml", plan, "plan explain plan.yaml", 256 << 10, "256 KiB"),
        ("$SANDKEEP_HOME/config.yaml", "node: {}", "snapshot create", 256 << 10, "256 KiB"),
        ("prompt.md", "Hello", "agent --model claude --dry-run --file prompt.md", 8 << 20, "8 MiB"),
    ] {
        let fill = format!("(echo '{text}'; yes '#') | head -c $N > {file}");
        check(w, &format!("{fill}; sandkeep {command}"), limit, cause);
        capped(w, &format!("truncate -s 100G {file}; sandkeep {command}")).says(cause);
        w.host(&format!("rm {file}"));
    }
}

fn so_are_names_counts_and_depths(w: &mut World) {
    let word = "$(yes a | head -$N | tr -d '\n')";
    check(w, &format!("mkdir ../$N; sandkeep create {word} --workspace ../$N"), 63, "63");
    check(w, &format!("SANDKEEP_NODE={word} sandkeep list"), 63, "63");
    check(w, &format!("sandkeep snapshot create --label {word}"), 200, "200");
    let resources = "(echo 'name: a\nresources:'; seq -f '  r%g: {type: fs-directory, path: .}' $N) > plan.yaml";
    check(w, &format!("{resources}; sandkeep plan explain plan.yaml"), 64, "64");
    let layer = "(echo \"preset: {name: p$n}\"; yes '#') | head -c 100K > ../preset.yaml";
    let layers = format!(
        "for n in $(seq $N); do {layer}; sandkeep policy add --from-file ../preset.yaml; done"
    );
    check(w, &layers, 5, "512 KiB");

    let nest = "$(yes [ | head -$N | tr -d '\n')$(yes ] | head -$N | tr -d '\n')";
    let aliases = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1));
    w.write("../aliases", format!("a0: &a0 [text]\n{}", aliases.collect::<String>()));
    for (file, command) in [
        ("a.yaml", "policy add --from-file a.yaml"),
        ("plan.yaml", "plan explain plan.yaml"),
        ("prompt.md", "agent --model claude --dry-run --file prompt.md"),
    ] {
        let write = |text: &str| format!("echo \"---\n{text}\n...\" > {file}; sandkeep {command}");
        for script in
            [format!("N=100000; {}", write(&format!("deep: {nest}"))), write("$(cat ../aliases)")]
        {
            let ran = capped(w, &script);
            assert!((1..=125).contains(&ran.says(file).code), "{ran}");
        }
    }
    let deep = |depth| {
        capped(
            w,
            &format!(
                "N={depth}; echo \"deep: {nest}\" > a.yaml; sandkeep policy add --from-file a.yaml"
            ),
        )
    };
    assert!(!deep(63).stderr.contains("nesting"));
    deep(64).exits(1).says("nesting is past the limit of 64");
}

fn a_tool_call_past_a_limit_is_denied_by_its_name(w: &mut World) {
    w.write("sandkeep.yaml", "tools: {deny: [{command: rm}]}");
    let verdict = |input: String| {
        w.write("../payload", input);
        capped(w, "sandkeep guard hook --agent claude < ../payload").ok()
    };
    let call = |tool, input| json!({ "tool_name": tool, "tool_input": input }).to_string();
    let padded = |size: usize| {
        let call = call("Write", json!({ "file_path": "a" }));
        " ".repeat(size - call.len()) + &call
    };
    let shell = |command: String| call("Bash", json!({ "command": command }));
    let long = |size: usize| shell(format!("echo {}", "a".repeat(size - 5)));
    let deep = |depth| shell(format!("echo {}a{}", "$(echo ".repeat(depth), ")".repeat(depth)));
    let path = |size: usize| call("Write", json!({ "file_path": "a/".repeat(size / 2) }));
    for (within, past, cause) in [
        (padded(32 << 20), padded((32 << 20) + 1), "32 MiB"),
        (long(64 << 10), long((64 << 10) + 1), "64 KiB"),
        (deep(11), deep(13), "12"),
        (path(2000), path(130 << 10), "128 KiB"),
    ] {
        assert_eq!(verdict(within), "");
        let denial = verdict(past);
        assert!(denial.contains("deny") && denial.contains(cause), "{denial:.500}");
    }
    capped(w, "yes | sandkeep guard hook --agent claude").exits(0).says("32 MiB");
}

fn a_directory_that_is_too_deep_is_left_out_and_named(w: &mut World) {
    let deepest = "d/".repeat(256);
    w.host(&format!("mkdir -p {deepest}past; echo mine | tee {deepest}file {deepest}past/file"));
    w.sandkeep("status").exits(0).says("d/past");
    w.try_run("", &format!("echo theirs | tee {deepest}file {deepest}past/file"))
        .says("not permitted");
    w.host("sandkeep undo");
    assert_eq!(w.host(&format!("cat {deepest}file {deepest}past/file")), "mine\nmine");
}

fn a_file_too_large_to_merge_conflicts_and_one_too_large_for_a_patch_is_named(w: &mut World) {
    let fill = "yes $(seq -s. 2000) | head -c $N > file";
    let edit =
        |line, letter| format!("printf {letter} | dd of=file bs=1M seek={line} conv=notrunc");
    let (first, second) = (edit(0, 'a'), edit(4, 'b'));
    let both = format!("{fill}; sandkeep run -- sh -c '{first}'; {second}; sandkeep undo");
    check(w, &both, 8 << 20, "conflicts in file");
    w.host("rm file");
    for (size, is_in) in [(64 << 20, true), ((64 << 20) + 1, false)] {
        w.run(&format!("truncate -s {size} {size}"));
        let ran = capped(w, "sandkeep diff | head -c 300");
        assert_eq!(
            (ran.stdout.contains("binary patch"), ran.stderr.contains("64")),
            (is_in, !is_in),
            "{ran}"
        );
    }
}

fn without_a_broker_protection_holds_past_what_is_mounted(w: &mut World) {
    w.set("SANDKEEP_LANDLOCK_ABI", "1");
    w.host("for n in $(seq 65); do git init -q --template= r$n; done");
    let before = w.tree(".");
    let plant = "for r in r*; do printf '[core]\npager = x\n' >> $r/.git/config || echo refused; done | wc -l";
    assert_eq!(w.try_run("", plant).says("set aside").ok(), "64");
    w.assert_tree(".", &before);
}

fn a_workspace_that_has_lost_its_watches_misses_nothing(w: &mut World) {
    w.write("../instances", "8");
    let limit = "/proc/sys/fs/inotify/max_user_instances";
    w.mount(&format!("--bind $TOP/home/instances {limit}"));
    let others = |range| {
        format!(
            "for n in $(seq {range}); do mkdir ../$n; (cd ../$n; sandkeep snapshot create); done"
        )
    };
    let watchers = || w.host(&format!("ls -l /proc/{}/fd | grep -c inotify", w.daemon().unwrap()));
    w.host(&format!("echo old > file; sandkeep snapshot create; {}", others("3")));
    assert_eq!(watchers(), "4");
    w.host(&format!("{}; echo new > file", others("4 4")));
    sandkeep_tests::wait_until("one is dropped", || watchers() == "4");
    w.host("sandkeep snapshot create; rm file");
    assert_eq!(w.host("sandkeep snapshot restore >&2; cat file"), "new");
}

fn what_is_too_long_for_the_record_is_cut_short(w: &mut World) {
    for (length, is_whole) in [(994, true), (995, false)] {
        w.host(&format!("sandkeep run -- true {}", "a".repeat(length)));
        let started = w.events("--type run.started").pop().unwrap();
        assert_eq!(!started["data"]["command"].to_string().contains('…'), is_whole);
    }

    let _web = Web::start(w);
    w.try_run(PINS, "curl -s 'http://h[1-101].test/'").says("denied");
    let step = w.json("log")[2].clone();
    assert_eq!(column(&step["denied"], "host").as_array().unwrap().len(), 100);
    assert_eq!(w.events("--type egress.denied").len(), 101);

    let each = |word| format!("for n in $(seq -f %0200g 400); do echo {word} > $n; done");
    w.run(&each("theirs"));
    w.host(&each("mine"));
    let before = w.tree(".");
    w.sandkeep("undo").refuses(1, "more");
    w.assert_tree(".", &before);
    w.host("sandkeep undo --force; test -z \"$(ls)\"");
}

fn an_index_with_too_many_submodules_is_set_aside(w: &mut World) {
    w.host("git init -q");
    for (count, stays) in [(4096, true), (4097, false)] {
        let links = format!(
            "seq -f '160000 {}\tm%g' {count} | git update-index --index-info",
            "1".repeat(40)
        );
        assert_eq!(!w.try_run("", &links).exits(0).stderr.contains("set aside"), stays);
        assert_eq!(w.host("git ls-files | wc -l"), "4096");
    }
}

const CROWD: &str = r#"
import os, resource, select, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (2000, 2000))
proxy = ("127.0.0.1", int(os.environ["http_proxy"].rstrip("/").split(":")[-1]))
def ask():
    one = socket.create_connection(proxy)
    one.sendall(b"GET http://denied.test/ HTTP/1.1\r\nHost: denied.test\r\n\r\n")
    return one
held = [socket.create_connection(proxy) for _ in range(1023)]
with ask() as last: print(last.recv(12)[9:].decode())
held.append(socket.create_connection(proxy))
past = ask()
waiting = select.poll(); waiting.register(past, select.POLLIN)
print(len(waiting.poll(200)))
for one in held: one.close()
print(past.recv(12)[9:].decode())

addresses = [socket.gethostbyname(f"h{n}.a.test") for n in range(512)]
print(socket.gethostbyname("h0.a.test") == addresses[0])
socket.gethostbyname("more.a.test")
print(socket.gethostbyname("h1.a.test") == addresses[1])
"#;

fn past_the_proxys_connections_one_waits_and_past_its_names_the_oldest_goes(w: &mut World) {
    if w.has("python3") {
        w.write("crowd.py", CROWD);
        assert_eq!(
            w.try_run("--allow '*.a.test'", "python3 crowd.py | xargs").ok(),
            "403 0 403 True False"
        );
    }
}

fn a_container_has_limits_on_its_build_and_its_runs(w: &mut World) {
    if Docker::with(Image::Busybox).is_none() {
        return;
    }
    let image = Image::Busybox.name();
    w.host("mkdir -p .devcontainer/tool; echo '{\"id\": \"tool\"}' > .devcontainer/tool/devcontainer-feature.json");
    w.write(".devcontainer/tool/install.sh", "");
    let settings = json!({ "image": image, "features": { "./tool": {} } });
    w.write(".devcontainer/devcontainer.json", settings.to_string());
    for (within, past, cause) in [
        ("truncate -s 63M large", "truncate -s 100G large", "64 MiB"),
        ("rm large; seq 9997 | xargs touch", "touch more", "10000 entries"),
    ] {
        for (fill, said) in [(within, "trust"), (past, cause)] {
            capped(
                w,
                &format!("(cd .devcontainer/tool; {fill}); sandkeep create box --devcontainer"),
            )
            .exits(1)
            .says(said);
        }
    }
    w.host(&format!("rm -r .devcontainer; sandkeep create box --image {image}"));
    let live: Vec<_> = (0..64).map(|_| w.start_run("--service", "", "")).collect();
    w.try_run("", "true").exits(125).says("runs");
    live.into_iter().for_each(|run| _ = run.finish().exits(0));
    w.run("true");
}
