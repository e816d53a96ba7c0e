use sandkeep_policy::{Layer, Policy, ToolVerdict, digest};
use sandkeep_policy_formats::{Stack, base, compile_stack, load_unnamed};
use sandkeep_types::HostPath;

use crate::{check, denial, endpoints, judge, policy, preset, roots};

const WIDE: &str = "
network_policies: {key: {endpoints: [{host: a.com, port: 443}, {host: b.com, port: 443}]}}
filesystem: {read: [/home/me/data/x, /srv], write: [/mnt/out, ~/data]}
env: {allow: [AWS_*, RUST_LOG]}
credentials: {TOKEN: [a.com, b.com]}
";

fn unnamed(text: &str) -> Layer {
    load_unnamed("sandkeep.yaml", text.as_bytes()).unwrap().layer
}

/// Compiles as a supervisor does, from what crossed the bus.
pub fn stack(layers: &[Layer], untrusted: Option<&str>, ceiling: &[&str]) -> Policy {
    let stack = Stack {
        hosted: None,
        layers: [&[base()], layers].concat(),
        untrusted: untrusted.map(unnamed),
        ceiling: ceiling.iter().copied().map(unnamed).collect(),
        home: HostPath::new(roots().home).ok(),
        workspace: HostPath::new(roots().workspace).ok(),
    };
    let message = rmp_serde::to_vec_named(&stack).unwrap();
    compile_stack(&rmp_serde::from_slice(&message).unwrap()).unwrap()
}

fn tool(policy: &Policy, name: &str, command: &str) -> &'static str {
    match policy.check_tool(name, &command.split_whitespace().collect::<Vec<_>>()) {
        ToolVerdict::Allow(_) => "allow",
        ToolVerdict::Ask { .. } => "ask",
        ToolVerdict::Deny(_) => "deny",
    }
}

#[test]
fn the_base_grants_the_system_and_the_workspace_and_protects_settings() {
    check(
        &policy(&[]),
        &["read /usr/bin/env", "write src/main.rs", "read .envrc", "env LC_ALL"],
        &["read /etc/shadow-", "write /usr/x", "env AWS_SECRET"],
    );
    let protection = |name: &[u8]| policy(&[]).protection("/a".as_ref(), |it| it.name() == name);
    assert!(protection(b".vscode").is_some() && protection(b"src").is_none());
    assert!(!policy(&[]).check_read("/usr/../root".as_ref(), roots()).passes());
}

#[test]
fn two_layers_with_one_rule_key_both_hold() {
    let layers = ["a.com", "b.com"].map(|x| endpoints(x, &format!("{{host: {x}, port: 443}}")));
    check(&policy(&layers), &["GET a.com", "GET b.com"], &["GET c.com"]);
}

#[test]
fn a_read_deny_holds_beneath_a_write_deny() {
    let (read, write) = ("{deny_read: [secrets/f]}", "{deny_write: [secrets]}");
    let layers = [("r", read), ("w", write)].map(|(x, y)| preset(x, &format!("filesystem: {y}")));
    let denied = ["read secrets/f", "write secrets/f", "write secrets/g"];
    check(&policy(&[]), &denied, &[]);
    check(&policy(&layers), &["read secrets/g"], &denied);
}

#[test]
fn the_value_of_a_credential_never_enters() {
    let allow = preset("allow", "env: {allow: [TOKEN]}");
    check(&policy(std::slice::from_ref(&allow)), &["env TOKEN"], &[]);
    check(&policy(&[allow, preset("wide", WIDE)]), &[], &["env TOKEN"]);
    let denied = policy(&[preset("wide", WIDE), preset("deny", "env: {deny: [TOK*]}")]);
    assert!(denied.credentials().is_empty());
}

#[test]
fn an_untrusted_file_narrows_and_lists_what_trust_would_grant() {
    let granted = ["GET a.com", "read /srv/x", "write /mnt/out", "env RUST_LOG"];
    check(&policy(&[unnamed(WIDE)]), &granted, &[]);
    let policy = stack(&[], Some(WIDE), &[]);
    check(&policy, &[], &granted);
    assert!(policy.credentials().is_empty() && policy.filesystem().write.is_empty());
    let waiting: Vec<_> = policy.summary().untrusted.iter().map(ToString::to_string).collect();
    assert_eq!(waiting.len(), 10);
    assert!(waiting.contains(&"allow credentials: TOKEN to b.com:443".to_owned()));

    let narrow = "
network_policies:
  key: {endpoints: [{host: a.com, port: 443, access: full, deny_rules: [method: PUT]}]}
network: {deny: [b.com]}
filesystem: {deny_read: [.env]}
env: {deny: [AWS_*]}";
    let denied = ["PUT a.com", "GET b.com", "read .env", "env AWS_KEY"];
    check(&stack(&[preset("wide", WIDE)], None, &[]), &denied, &[]);
    check(&stack(&[preset("wide", WIDE)], Some(narrow), &[]), &granted, &denied);
}

#[test]
fn a_ceiling_bounds_each_list_that_it_has_and_grants_nothing() {
    let ceiling = [
        "network_policies: {c: {endpoints: [{host: a.com, port: 443, access: read-only}]}}",
        "filesystem: {read: [~/data], write: [/mnt]}\nenv: {allow: [RUST_*]}",
        "credentials: {TOKEN: [a.com]}",
    ];
    let within = ["GET a.com", "read /home/me/data/x", "write /mnt/out", "env RUST_LOG"];
    let past = ["PUT a.com", "GET b.com", "read /srv", "write /home/me/data", "env AWS_KEY"];
    let wide = [preset("wide", WIDE)];
    check(&stack(&wide, None, &["# no rules"]), &[&within[..], &past].concat(), &[]);
    check(&stack(&[], None, &ceiling), &["read /usr", "write x", "env PATH"], &within);
    let policy = stack(&wide, None, &ceiling);
    check(&policy, &within, &[]);
    for action in past {
        let denial = denial(&policy, action);
        assert!(!denial.grantable && denial.hint.contains("administrator"), "{denial:?}");
    }
    assert!(policy.resolve(&"b.com".parse().unwrap()).is_err());
    assert_eq!(policy.credentials()[0].endpoints, ["a.com:443".parse().unwrap()]);
    let withheld: Vec<_> = policy.withheld().iter().map(|x| x.what.as_str()).collect();
    assert_eq!(withheld, ["/srv", "~/data", "TOKEN to b.com:443"]);
    assert!(policy.filesystem().read.iter().all(|path| path.as_str() != "/srv"));
    check(&stack(&wide, None, &["network_policies: {}"]), &["read /srv"], &["GET a.com"]);
}

#[test]
fn a_ceiling_bounds_the_use_of_keys() {
    let wide = [preset("keys", "ssh: [a.com, b.com]\nsign: true\ngit_credentials: [a.com, b.com]")];
    let granted = |ceiling| {
        let policy = stack(&wide, None, &[ceiling]);
        let (keys, bound) =
            (policy.keys(), policy.credentials().iter().flat_map(|it| &it.endpoints));
        (keys.ssh.len(), keys.sign, keys.git_credentials.len(), bound.count())
    };
    assert_eq!(granted("# no rules"), (2, true, 2, 2));
    assert_eq!(granted("ssh: [a.com]\nsign: false\ngit_credentials: [b.com]"), (1, false, 1, 1));
    assert_eq!(granted("ssh: []\ngit_credentials: []"), (0, true, 0, 0));
}

#[test]
fn audit_does_not_lift_the_ceiling() {
    let audit = endpoints("audit", "{host: a.com, port: 443, rules: [], enforcement: audit}");
    let ceiling =
        "network_policies: {c: {endpoints: [{host: a.com, port: 443, access: read-only}]}}";
    let policy = stack(&[audit], None, &[ceiling]);
    assert!(judge(&policy, "GET a.com").passes());
    check(&policy, &[], &["PUT a.com"]);
}

#[test]
fn a_tool_deny_beats_an_ask_which_beats_an_allow() {
    let rules = "
tools:
  allow: [command: git]
  ask: [command: git push]
  deny: [{command: git push --force*, reason: History is shared}, tool: mcp__*]";
    let policy = policy(&[preset("tools", rules)]);
    for (command, verdict) in [
        ("git status", "allow"),
        ("echo git push", "allow"),
        ("git push", "ask"),
        ("/usr/bin/git -C x push origin --force-with-lease", "deny"),
    ] {
        assert_eq!(tool(&policy, "Bash", command), verdict, "{command}");
    }
    assert_eq!((tool(&policy, "MCP__mail", ""), tool(&policy, "Read", "")), ("deny", "allow"));
    let verdict = policy.check_tool("Bash", &["git", "push", "--force"]);
    assert!(matches!(verdict, ToolVerdict::Deny(x) if x.reason.ends_with("History is shared")));
}

#[test]
fn an_allow_excuses_a_call_only_from_a_default_that_is_trusted_no_more() {
    let (strict, allow) = ("tools: {default: deny}", "tools: {allow: [command: make test]}");
    let make = |policy: Policy| tool(&policy, "Bash", "make test -j2");
    assert_eq!(make(stack(&[preset("s", strict), preset("a", allow)], None, &[])), "allow");
    assert_eq!(make(stack(&[preset("s", strict)], Some(allow), &[])), "deny");
    assert_eq!(make(stack(&[preset("a", allow)], None, &[strict])), "deny");
    assert_eq!(make(stack(&[], None, &[strict, allow])), "allow");
    let policy = stack(&[preset("s", strict), preset("a", allow)], None, &[]);
    assert_eq!(tool(&policy, "Bash", "./make test"), "deny");
}

fn random_layer(rng: &mut fastrand::Rng, grants: bool, denies: bool) -> String {
    let mut pick = |from: &[&'static str]| from[rng.usize(..from.len())];
    let mut endpoint = || {
        let host = pick(&["host: a.com", "host: '*.com'", "allowed_ips: [10.0.0.0/8]"]);
        let path = pick(&["", "", ", path: /x/**"]);
        let audit = if grants { pick(&["", ", enforcement: audit"]) } else { "" };
        let allow = pick(&["access: full", "access: read-only", "rules: [allow: {path: /x/1}]"]);
        let allow = if grants { allow } else { "rules: []" };
        let deny = if denies { pick(&["", "method: PUT", "path: /x/*"]) } else { "" };
        format!("{{{host}, port: 443{path}{audit}, {allow}, deny_rules: [{deny}]}}")
    };
    let endpoints = [endpoint(), endpoint()].join(", ");
    let mut list = |wanted: bool, from: &[&'static str]| if wanted { pick(from) } else { "" };
    let paths = ["", "/srv", "/srv/a", "/srv/*/b"];
    format!(
        "network_policies: {{key: {{endpoints: [{endpoints}]}}}}\nnetwork: {{deny: [{}]}}\n\
         filesystem: {{read: [{}], write: [{}], deny_read: [{}], deny_write: [{}]}}\n\
         env: {{allow: [{}], deny: [{}]}}",
        list(denies, &["", "", "b.com", "10.0.0.0/24"]),
        list(grants, &paths),
        list(grants, &paths),
        list(denies, &paths),
        list(denies, &paths),
        list(grants, &["", "A*"]),
        list(denies, &["", "AB"]),
    )
}

#[test]
fn order_never_matters_grants_never_narrow_and_nothing_else_ever_widens() {
    let mut actions = vec!["env AB".to_owned(), "env AC".to_owned()];
    for path in ["/srv", "/srv/a/b", "/srv/c"] {
        actions.extend(["read", "write"].map(|verb| format!("{verb} {path}")));
    }
    for url in ["a.com/", "a.com/x/1", "a.com/x/2 10.0.0.1", "b.com/x/1", "c.org/ 10.1.0.1"] {
        actions.extend(["GET", "PUT"].map(|method| format!("{method} {url}")));
    }
    let passes = |policy: Policy| -> Vec<bool> {
        actions.iter().map(|action| judge(&policy, action).passes()).collect()
    };
    let within = |inner: &[bool], outer: &[bool]| inner.iter().zip(outer).all(|(a, b)| a <= b);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..100 {
        let [a, b, any] = [(); 3].map(|()| random_layer(&mut rng, true, true));
        let (a, b) = (preset("a", &a), preset("b", &b));
        let with = |more: &str| passes(policy(&[a.clone(), b.clone(), preset("more", more)]));
        let (both, swapped) = ([a.clone(), b.clone()], [b.clone(), a.clone()]);
        let before = passes(policy(&both));
        assert_eq!(digest(&both), digest(&swapped));
        assert_eq!(policy(&both).summary(), policy(&swapped).summary());
        assert!(within(&before, &with(&random_layer(&mut rng, true, false))));
        assert!(within(&with(&random_layer(&mut rng, false, true)), &before));
        assert!(within(&passes(stack(&both, Some(&any), &[])), &before));
        assert!(within(&passes(stack(&both, None, &[&any])), &before));
        assert!(within(&passes(stack(&both, None, &[&any])), &passes(policy(&[unnamed(&any)]))));
    }
}

#[test]
fn a_stored_layer_keeps_its_shape_and_its_digest() {
    let stored =
        r#"{"name":"a","origin":"custom","format":"preset","content":"preset: {name: a}\n"}"#;
    let layer: Layer = serde_json::from_str(stored).unwrap();
    assert_eq!(layer, preset("a", ""));
    assert_eq!(format!("{:.16}", digest(&[layer])), "886dc177b557abd8");
}
