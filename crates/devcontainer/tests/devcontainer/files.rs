use std::path::{Path, PathBuf};

use sandkeep_devcontainer::{
    Base, Command, Devcontainer, HostFacts, Image, MAX_FILE, Merged, MountSource, Text, TextPiece,
};
use sandkeep_types::{HostPath, Result};

fn on_host<T>(work: impl FnOnce(HostFacts) -> T) -> T {
    let variable = |name: &str| match name {
        "HOME" => Some("/home/me".to_owned()),
        "TOKEN" => Some("s3cret".to_owned()),
        _ => None,
    };
    let real_path = |path: &Path| path.ends_with("link").then(|| PathBuf::from("/elsewhere"));
    work(HostFacts {
        workspace: &HostPath::new("/src/app").unwrap(),
        file: &HostPath::new("/src/app/.devcontainer/devcontainer.json").unwrap(),
        variable: &variable,
        real_path: &real_path,
    })
}

fn parse(text: &str) -> Result<Devcontainer> {
    on_host(|host| Devcontainer::parse(text.as_bytes(), host))
}

/// `keys` are on the second line of a file of the image kind.
fn merge_over(image: &Image, keys: &str) -> Result<Merged> {
    let file = parse(&format!("{{\"image\": \"base\",\n{keys}\n}}"))?;
    on_host(|host| file.merge(image, host))
}

fn merge(keys: &str) -> Merged {
    merge_over(&Image::default(), keys).unwrap()
}

fn labelled(label: &str) -> Image {
    Image { labels: [("devcontainer.metadata".into(), label.into())].into(), ..Image::default() }
}

fn asks(merged: &Merged) -> Vec<String> {
    merged.asks().iter().map(ToString::to_string).collect()
}

fn filled(text: &Text) -> String {
    text.fill(&|name| Some(format!("<local {name}>")), &|name| Some(format!("<inside {name}>")))
}

fn line(command: &Command) -> String {
    command.argv.iter().map(filled).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let clean = parse(r#"{"image": "a", "forwardPorts": [80], "containerEnv": {"A": "1"}}"#);
    let saved = "\u{feff}// mine\n{/* x */ \"image\": \"b\", \"image\": \"a\", \"mounts\": null,\n\
                 \"forwardPorts\": [\"80\",], \"containerEnv\": {\"A\": 1,},}\n";
    let [clean, saved] = [clean, parse(&saved.replace('\n', "\r\n"))].map(|file| {
        let file = file.unwrap();
        (on_host(|host| file.merge(&Image::default(), host)).unwrap().definition, file.base)
    });
    assert_eq!(saved, clean);
}

#[test]
fn a_mistake_is_shown_with_its_line() {
    for (keys, cause) in [
        (r#""a": 1 "b": 2"#, "comma"),
        (r#""remoteUser": 5"#, "`remoteUser`: expected a string, found a number"),
        (r#""privileged": "yes""#, "expected true or false"),
        (r#""mounts": "a""#, "expected a list"),
        (r#""mounts": ["type=bind,target=/a"]"#, "`source` is missing"),
        (r#""mounts": ["source=a,target=b"]"#, "not an absolute path"),
        (r#""mounts": ["source=/a,target=/b"]"#, "cannot name a volume"),
        (r#""mounts": ["source=a,target=/b,volume-opt=device=/c"]"#, "`volume-opt`"),
        (r#""forwardPorts": [70000]"#, "not a port"),
        (r#""containerEnv": {"A": "${localEnv}"}"#, "names no variable"),
        (r#""containerEnv": {"A=B": ""}"#, "cannot name a variable"),
        (r#""postCreateCommand": {"a": {}}"#, "expected a command"),
        (r#""runArgs": ["--pid=host"]"#, "`--pid` is not supported"),
        (r#""runArgs": ["--cap-drop", "ALL"]"#, "`--cap-drop` is not supported"),
        (r#""runArgs": ["-itP"]"#, "`-itP` is not supported"),
        (r#""runArgs": ["--device"]"#, "needs a value"),
        (r#""runArgs": ["-m", "lots"]"#, "no size"),
        (r#""runArgs": ["--\u001b[2J"]"#, r"`--\u{1b}[2J`"),
        (r#""workspaceMount": "source=a,target=/w""#, "must be the workspace"),
        (r#""workspaceMount": "type=bind,src=${localWorkspaceFolder}/..,dst=/w""#, "must be the"),
        (r#""mounts": [null, true]"#, "expected a string or an object"),
        (r#""mounts": ["type=tmpfs,src=a,dst=/b"]"#, "a tmpfs has no `source`"),
        (r#""mounts": ["src=a,dst=/"]"#, "nothing can be mounted at /"),
        (r#""mounts": ["src=${containerEnv:A},dst=/b"]"#, "has no value yet"),
        (r#""containerEnv": []"#, "expected an object, found a list"),
        (r#""remoteUser": true"#, "found true or false"),
        (r#""features": {"a": 1}"#, "an object of options"),
        (r#""features": {"/a": {}}"#, "starts with `./`"),
        (r#""runArgs": ["--privileged=maybe"]"#, "is true or false"),
        (r#""securityOpt": ["seccomp=mine.json"]"#, "seccomp profile"),
        (r#""workspaceMount": "type=bind,src=${localWorkspaceFolder},dst=/w,ro""#, "be read-only"),
        (r#""dockerComposeFile": "a.yml""#, "Docker Compose is not supported"),
    ] {
        let message = merge_over(&Image::default(), keys).unwrap_err().message;
        assert!(message.starts_with("line 2: ") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused() {
    let nested = |depth| format!("\"name\": {}{}", "[".repeat(depth), "]".repeat(depth));
    let error = |keys: &str| merge_over(&Image::default(), keys).unwrap_err().message;
    merge(&nested(63));
    assert!(error(&nested(64)).contains("64 levels"));
    assert!(error(&nested(100_000)).contains("nesting"));
    assert!(error(&" ".repeat(MAX_FILE)).contains("256 KiB"));
    let (long, many) = ("a".repeat(100_000), "${containerWorkspaceFolder}".repeat(100));
    let keys = format!(r#""workspaceFolder": "/{long}", "remoteUser": "{many}""#);
    assert!(error(&keys).contains("variables expand"));
}

#[test]
fn no_part_of_a_file_makes_it_panic() {
    let text = r#"{"image": "a", "runArgs": ["-é", "é", "-v", "é:é"], "remoteEnv": {"é": "${é"}}"#;
    for end in 0..text.len() {
        let mut bytes = text.as_bytes().to_vec();
        bytes.remove(end);
        let _ = on_host(|host| Devcontainer::parse(&bytes, host));
        let _ = on_host(|host| Devcontainer::parse(&bytes[..end], host));
    }
}

#[test]
fn a_build_starts_at_the_file_in_either_spelling() {
    let new = parse(r#"{"build": {"dockerfile": "d/Dockerfile", "context": ".."}}"#).unwrap();
    let old = parse(r#"{"dockerFile": "d/Dockerfile", "context": ".."}"#).unwrap();
    assert_eq!(new.base, old.base);
    let Base::Build(build) = new.base else { panic!() };
    assert_eq!(build.dockerfile.to_string(), "/src/app/.devcontainer/d/Dockerfile");
    assert_eq!(build.context.to_string(), "/src/app");
}

#[test]
fn a_definition_names_a_secret_and_does_not_hold_it() {
    let merged = merge(
        r#""containerEnv": {"A": "x${localEnv:TOKEN:none}${unknown}"}, "runArgs": ["-e", "HOME"],
           "postStartCommand": "use ${env:TOKEN}", "initializeCommand": ["a", "${env:TOKEN}"]"#,
    );
    let local = TextPiece::Local("TOKEN".into(), "none".into());
    let pieces = [TextPiece::Plain("x".into()), local, TextPiece::Plain("${unknown}".into())];
    assert_eq!(merged.definition.env[0].1.0, pieces);
    assert!(!format!("{merged:?}").contains("s3cret"));
    let expected = [
        r#"run on this machine, unconfined (initializeCommand): ["a", "${localEnv:TOKEN}"]"#,
        "read your environment variable HOME",
        "read your environment variable TOKEN",
    ];
    assert_eq!(asks(&merged), expected);
}

#[test]
fn the_file_lies_over_the_label_and_that_over_the_image() {
    let image = Image {
        user: Some("image".into()),
        env: vec![("PATH".into(), "/bin".into())],
        command: vec!["serve".into()],
        volumes: vec!["/data".into(), "/cache".into()],
        ..labelled(
            r#"[{"id": "f", "entrypoint": "/init.sh", "postCreateCommand": "first"},
                {"remoteUser": "label", "containerUser": "daemon", "forwardPorts": [1, 2],
                 "remoteEnv": {"GONE": "1"}, "mounts": ["type=bind,src=/a,dst=/cache"]}]"#,
        )
    };
    let keys = r#""overrideCommand": false, "forwardPorts": [2], "appPort": "3:3",
        "remoteEnv": {"GONE": null, "PATH": "${containerEnv:PATH}:/x"}, "containerEnv": {"B": "b"},
        "mounts": [{"type": "tmpfs", "target": "/cache/"}], "updateRemoteUserUID": false,
        "postCreateCommand": {"a": "one", "b": ["two", "2"]}, "onCreateCommand": ["zero"]"#;
    let merged = merge_over(&image, keys).unwrap();
    let made = &merged.definition;
    assert_eq!((made.user.as_deref(), made.adopt_ids), (Some("label"), false));
    assert_eq!(made.ports, [1, 2, 3]);
    let env = made.env.iter().map(|(name, value)| format!("{name}={}", filled(value)));
    assert!(env.eq(["PATH=/bin", "B=b", "PATH=<inside PATH>:/x"]));
    let stages = made.on_create.iter().map(|one| one.commands.iter().map(line).collect::<Vec<_>>());
    assert!(stages.eq([&["zero"][..], &["/bin/sh -c first"], &["/bin/sh -c one", "two 2"]]));
    assert!(made.daemons.iter().map(line).eq(["/bin/sh -c /init.sh", "serve"]));
    assert_eq!(made.daemons[0].user.as_deref(), Some("daemon"));
    let sources: Vec<_> = made.mounts.iter().map(|mount| &mount.source).collect();
    assert!(matches!(sources[..], [MountSource::Tmpfs, MountSource::Volume(_)]), "{sources:?}");
    assert_eq!((asks(&merged), merged.named_volumes()), (vec![], vec![]));
}

#[test]
fn flags_mean_the_same_joined_or_split() {
    let joined = merge(
        r#""runArgs": ["--cap-add=cap_sys_ptrace", "-m1.5g", "--cpus=2", "--name=a", "-u=7", "-it",
                       "-p8080:80", "--env=A=b=c", "--volume=./x:/x:ro", "--net=none"]"#,
    );
    let split = merge(
        r#""runArgs": ["--cap-add", "SYS_PTRACE", "--memory", "1536MB", "--cpus", 2, "--name", "a",
                       "--user", "7", "--init", "--publish", "80", "-e", "A=b=c",
                       "--mount", "type=bind,src=/src/app/x,dst=/x,readonly"]"#,
    );
    assert_eq!(joined.definition, split.definition);
    assert_eq!(split.definition.privileges.memory, Some(3 << 29));
    assert_eq!(joined.warnings, ["line 3: `runArgs`: `8080:80` is published as 127.0.0.1:80"]);
}

#[test]
fn only_a_volume_that_exists_needs_trust() {
    let mut merged = merge(r#""mounts": ["source=cache,target=/c"]"#);
    assert_eq!((asks(&merged), merged.named_volumes()), (vec![], vec!["cache".to_owned()]));
    merged.mark_foreign("cache");
    assert_eq!(asks(&merged), ["read and write the existing volume cache, at /c"]);
}

#[test]
fn what_a_label_or_a_link_brings_in_is_asked_for() {
    let image = labelled(r#"{"privileged": true, "mounts": ["type=bind,src=${env:HOME},dst=/h"]}"#);
    let keys = r#""privileged": false, "runArgs": ["--network=host", "--privileged=false"],
                  "mounts": ["type=bind,src=${localWorkspaceFolder}/link,dst=/l,ro"]"#;
    let expected = [
        "be privileged, which is to be root on this machine",
        "join the network host, past the policy's proxy",
        "read /elsewhere of this machine, at /l",
        "read and write /home/me of this machine, at /h",
        "read your environment variable HOME",
    ];
    assert_eq!(asks(&merge_over(&image, keys).unwrap()), expected);
}

#[test]
fn a_broken_label_is_not_taken_for_none() {
    let message = merge_over(&labelled("[{"), "").unwrap_err().message;
    assert!(message.contains("devcontainer.metadata"), "{message}");
}

#[test]
fn what_needs_trust_is_worded_and_what_only_narrows_needs_none() {
    let harmless = r#""securityOpt": ["no-new-privileges"], "postAttachCommand": "a",
        "containerEnv": {"A": true}, "postStartCommand": {"a": null},
        "runArgs": ["--tmpfs", "/t", "-p", "53:53/udp", "--privileged=0"]"#;
    let merged = merge(harmless);
    assert_eq!(asks(&merged), [""; 0]);
    assert_eq!(merged.definition.mounts[0].source, MountSource::Tmpfs);

    let reaching = r#""securityOpt": ["label=disable"],
        "initializeCommand": "a ${localEnv:A:b} ${containerEnv:C}",
        "mounts": ["type=bind,src=${localWorkspaceFolder}/a,dst=/a,ro"],
        "runArgs": ["--ipc=host", "--device=/dev/kvm", "--group-add=kvm"]"#;
    let asked = asks(&merge(reaching)).join("\n");
    for wording in [
        "set the security option label=disable",
        "(initializeCommand): a ${localEnv:A:b} ${containerEnv:C}",
        "read a of the workspace at /a too",
        "use the IPC namespace host",
        "use the device /dev/kvm",
        "be in the group kvm",
    ] {
        assert!(asked.contains(wording), "{asked}");
    }
    let hiding = merge_over(&Image::default(), r#""mounts": ["src=a,dst=/workspaces/app"]"#);
    assert!(hiding.unwrap_err().message.contains("would hide the workspace"));
}

#[test]
fn the_reference_cli_is_given_the_features_and_the_users_and_no_variable() {
    let text = r#"{"image": "a", "features": {"f": "1", "g": {"on": true}}, "remoteUser": "me",
        "overrideFeatureInstallOrder": ["g"], "containerEnv": {"A": "${localEnv:TOKEN}"}}"#;
    let given: serde_json::Value = parse(text).unwrap().features.file_for("base").parse().unwrap();
    let features = serde_json::json!({ "f": "1", "g": { "on": true } });
    assert_eq!(
        given,
        serde_json::json!({
            "image": "base", "features": features, "remoteUser": "me",
            "overrideFeatureInstallOrder": ["g"],
        })
    );
}

#[test]
fn the_volumes_that_a_plain_image_declares_are_the_sandboxs() {
    let image = Image { volumes: ["/data".to_owned()].into(), ..Image::default() };
    let at = HostPath::new("/w").unwrap();
    let [mount] = &sandkeep_devcontainer::Definition::of_image("a", &image, &at).mounts[..] else {
        panic!("one mount")
    };
    assert!(matches!(mount.source, MountSource::Volume(_)) && mount.target.to_string() == "/data");
}
