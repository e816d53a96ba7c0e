//! The files that people write.

use std::path::Path;

use sandkeep_agents::Selector;
use sandkeep_config::{Config, Prompt};
use sandkeep_devcontainer::{Devcontainer, HostFacts, Image};
use sandkeep_plan::{Plan, boundaries};
use sandkeep_policy::{Method, Requester, Roots};
use sandkeep_policy_formats::{
    Stack, base, compile, compile_stack, difference, load, load_unnamed,
};
use sandkeep_types::HostPath;

use crate::{Target, accepted, texts};

pub const POLICIES: Target = Target {
    name: "policies",
    check: policy,
    seeds: || {
        texts(&[
            "preset: {name: a, description: d}
network_policies:
  a:
    binaries: [{path: /usr/bin/*}]
    endpoints:
      - &e {host: '*.a.test', port: 443, protocol: rest, access: read-only}
      - {<<: *e, host: b.test, allowed_ips: [10.0.0.0/8], enforcement: audit}
      - host: a.test
        ports: [80, 443]
        protocol: rest
        rules: [{allow: {method: GET, path: '/x/**', query: {q: 'a*'}}}]
        deny_rules: [{method: '*', path: /x/y}]
",
            "preset: {name: a}
filesystem: {read: [~/data], write: [/srv], deny_read: [.env, 'secrets/**'], deny_write: ['**/[a-c]?']}
env: {allow: ['LC_*'], deny: [TOKEN]}
tools: {ask: [{command: git push}], deny: [{tool: 'Web*', reason: r}]}
",
            "version: 1\nfilesystem_policy: {include_workdir: true, read_only: [/usr], read_write: [/tmp]}\n",
            r#"{"network": {"allowedDomains": ["*.a.test"], "deniedDomains": ["b.a.test"]},
"filesystem": {"denyRead": ["~"], "allowRead": ["."], "allowWrite": ["."], "denyWrite": [".env"]}}"#,
        ])
    },
};

/// A layer that loads compiles, and as an untrusted one allows nothing that the base does not.
fn policy(input: &[u8]) {
    accepted(load("file.json", input));
    let Some(layer) = accepted(load_unnamed("file.yaml", input)).map(|loaded| loaded.layer) else {
        return;
    };
    let verdicts = |stack: Stack| {
        let policy = compile_stack(&stack).unwrap();
        policy.summary();
        let roots = Roots { home: "/home/me".as_ref(), workspace: "/home/me/app".as_ref() };
        let url = "a.test/x/y?q=a".parse().unwrap();
        [
            policy.check_url(&url, Method::get(), &Requester::Any, None).passes(),
            policy.check_read(Path::new("/home/me/data/file"), roots).passes(),
            policy.check_write(Path::new("/srv/file"), roots).passes(),
            policy.check_env("TOKEN".as_ref()).passes(),
        ]
    };
    let with = vec![base(), layer.clone()];
    compile(&with).unwrap();
    difference(&with[..1], &with);
    let bare = Stack { layers: vec![base()], ..Stack::default() };
    let applied = verdicts(Stack { layers: with.clone(), ..Stack::default() });
    let bounded =
        verdicts(Stack { layers: with, ceiling: vec![layer.clone()], ..Stack::default() });
    assert!(bounded.iter().zip(applied).all(|(bounded, applied)| applied || !bounded));
    assert_eq!(verdicts(Stack { untrusted: Some(layer), ..bare }), [false; 4]);
}

pub const SELECTORS: Target = Target {
    name: "selectors",
    check: |input| {
        accepted(Prompt::parse(input));
        accepted(Config::parse(input));
        accepted(String::from_utf8_lossy(input).parse::<Selector>());
    },
    seeds: || {
        texts(&[
            "claude/opus,cli:codex, api:gemini/pro",
            "---\nsandbox: true\nmode: cli\nmodel: [codex, claude/opus]\nfallback: gemini\n---\nHello",
            "agent: {model: claude}\nretention: {runs: 3, safety: 2d}\nsnapshot: {exclude: ['**/x']}\n\
             node: {roots: [/srv], push: runs}\n",
        ])
    },
};

pub const PLANS: Target = Target {
    name: "plans",
    check: plan,
    seeds: || {
        texts(&["name: upgrade
resources:
  repo: {type: git-checkout, path: /app}
  dev: {type: devcontainer-instance, path: /app}
  box: {type: container-instance, image: busybox, path: /box}
  docs: &docs {type: fs-directory, path: /docs}
  page: {type: fs-file, path: /docs/page}
steps: [{name: bump, on: dev, run: make}, {on: docs, agent: write}]
verify:
  - {on: page, run: 'true'}
apply: []
"])
    },
};

fn plan(input: &[u8]) {
    let Some(plan) = accepted(Plan::parse(input)) else { return };
    assert!(plan.steps.iter().all(|step| plan.resources.contains_key(&step.on)));
    if plan.resources.values().all(|resource| resource.path.is_absolute())
        && let Some(placed) = accepted(boundaries(&plan.resources))
    {
        assert!(placed.values().all(|one| placed[&one.boundary].boundary == one.boundary));
    }
}

pub const DEVCONTAINERS: Target = Target {
    name: "devcontainers",
    check: devcontainer,
    seeds: || {
        texts(&[
            r#"// mine
{"image": "a", "workspaceFolder": "/w/${localWorkspaceFolderBasename}", "remoteUser": "dev",
 "workspaceMount": "source=${localWorkspaceFolder},target=/w/app,type=bind",
 "mounts": ["source=data,target=/data,type=volume", {"source": "/x", "target": "/y", "type": "bind"}],
 "containerEnv": {"A": "${localEnv:HOME:/none}"}, "remoteEnv": {"P": "${containerEnv:PATH}:/b"},
 "runArgs": ["--cap-add=SYS_PTRACE", "-e", "B=1", "--privileged", "-v", "a:/b:ro"],
 "forwardPorts": [80, "db:5432"], "postCreateCommand": {"a": ["make"], "b": "true"},}"#,
            r#"{"build": {"dockerfile": "Dockerfile", "context": "..", "args": {"A": "${devcontainerId}"}},
 "features": {"./local": {"version": "1"}}, "capAdd": ["NET_ADMIN"], "initializeCommand": "ls"}"#,
        ])
    },
};

/// The input is the file, and the image's label too.
fn devcontainer(input: &[u8]) {
    let host = HostFacts {
        workspace: &HostPath::new("/src/app").unwrap(),
        file: &HostPath::new("/src/app/.devcontainer/devcontainer.json").unwrap(),
        variable: &|name| (name == "HOME").then(|| "/home/me".to_owned()),
        real_path: &|path| Some(path.to_owned()),
    };
    let Some(file) = accepted(Devcontainer::parse(input, host)) else { return };
    let label = ("devcontainer.metadata".into(), String::from_utf8_lossy(input).into());
    for image in [Image::default(), Image { labels: [label].into(), ..Image::default() }] {
        for ask in accepted(file.merge(&image, host)).iter().flat_map(|merged| merged.asks()) {
            assert!(!ask.to_string().contains(char::is_control), "{ask:?}");
        }
    }
}
