//! Both sides of each boundary, and the questions that a proxy or a supervisor asks beforehand.

use sandkeep_policy::{
    Address, Credential, Host, Policy, Ports, Requester, ToolVerdict, UrlPattern, Verdict,
};

use crate::composition::stack;
use crate::{check, denial, endpoints, judge, policy, preset};

fn host(text: &str) -> Host {
    text.parse().unwrap()
}

fn one(list: &str) -> Policy {
    policy(&[endpoints("one", list)])
}

#[test]
fn each_range_of_addresses_ends_where_its_registry_says() {
    let policy = one("{host: a.com, port: 443}");
    let public = "1.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 192.0.1.0 \
        198.17.255.255 198.20.0.0 223.255.255.255 2000::1 2001:1::1 3fff::1 64:ff9b::cb00:7107 \
        2002:cb00:7107::1";
    for ip in public.split_whitespace() {
        check(&policy, &[&format!("GET a.com {ip}")], &[]);
    }
    for (class, ips) in [
        ("private", "10.0.0.0 100.127.255.255 172.16.0.0 172.31.0.0 192.168.0.1 192.0.0.1"),
        ("private", "198.18.0.0 198.19.0.0 2001::1 4000::1 fec0::1 2002:a00:1::1"),
        ("loopback", "127.9.9.9 ::1 2002:7f00:1::1"),
        ("link-local", "169.254.0.1 100.100.100.200 168.63.129.16 192.0.0.192 febf::1 fd20:ce::1"),
        ("link-local", "64:ff9b::6464:64c8"),
        ("not the address of one machine", "0.1.2.3 224.0.0.1 255.255.255.255 ::2 ff02::1"),
    ] {
        for ip in ips.split_whitespace() {
            let reason = denial(&policy, &format!("GET a.com {ip}")).reason;
            assert!(reason.contains(class), "{reason}");
        }
    }
}

#[test]
fn an_address_in_a_rule_opens_that_address_alone() {
    let policy = one("{host: 10.0.0.1, port: 443}, {host: localhost, port: 443}");
    check(&policy, &["GET 10.0.0.1", "GET localhost 127.0.0.2"], &["GET 10.0.0.1 203.0.113.7"]);
    check(&policy, &[], &["GET localhost 203.0.113.7"]);
    let local = one("{host: a.com, port: 443, allowed_ips: [127.0.0.0/8, 169.254.0.0/15]}");
    check(&local, &["GET a.com 127.0.0.1", "GET a.com =169.254.0.1"], &["GET a.com 169.254.0.1"]);
}

#[test]
fn a_deny_of_one_port_leaves_the_others() {
    let grant = endpoints("grant", "{host: a.com, ports: [22, 443]}, {host: 10.0.0.1, port: 443}");
    let deny = preset("deny", "network: {deny: ['203.0.113.7:22', 10.0.0.0/24]}");
    let policy = policy(&[grant, deny]);
    check(&policy, &["GET a.com", "GET a.com:22 203.0.113.8"], &["GET a.com:22"]);
    assert!(policy.resolve(&host("10.0.0.1")).is_err());
}

#[test]
fn a_policy_says_which_hosts_and_ports_its_grants_name() {
    let policy = one("{host: a.com, port: 443}, {host: '*.b.com', port: 22}, \
        {port: 80, allowed_ips: [10.0.0.0/8]}");
    assert!(policy.has_network());
    assert_eq!(policy.named_hosts().collect::<Vec<_>>(), [&host("a.com")]);
    let grants = |to: &str| policy.grants(&to.parse().unwrap());
    for to in ["a.com", "a.com:443", "x.b.com:22", "*.com:443", "*:22"] {
        assert!(grants(to), "{to}");
    }
    for to in ["a.com:22", "c.com", "c.com:80", "x.b.com:443"] {
        assert!(!grants(to), "{to}");
    }
    let depends = |name, port| {
        policy.connect(&host(name), port, &Requester::Unknown).unwrap().depends_on_address()
    };
    assert_eq!([depends("a.com", 443), depends("a.com", 80)], [false, true]);
}

#[test]
fn a_refused_lookup_blames_the_ceiling_only_where_it_is_the_cause() {
    let ceiling = "network_policies: {c: {endpoints: [{host: a.com, port: 443}, \
        {host: b.com, port: 443}]}}";
    let policy = stack(&[endpoints("one", "{host: b.com, port: 22}")], None, &[ceiling]);
    let grantable = |name| policy.resolve(&host(name)).unwrap_err().grantable;
    assert_eq!(["a.com", "b.com", "c.com"].map(grantable), [true, false, false]);
}

#[test]
fn localhost_is_judged_by_its_own_address_behind_an_upstream_proxy() {
    let local = endpoints("one", "{host: localhost, port: 81}");
    let deny = preset("deny", "network: {deny: [127.0.0.0/8]}");
    let passes = |policy: &Policy| {
        let connection = policy.connect(&host("localhost"), 81, &Requester::Unknown);
        connection.and_then(|connection| connection.dial(Address::Unknown)).is_ok()
    };
    assert!(passes(&policy(std::slice::from_ref(&local))));
    let denied = policy(&[local, deny]);
    assert!(!passes(&denied));
    assert_eq!(denied.local_ports(), Ports::NONE);
}

#[test]
fn a_deny_for_some_programs_holds_for_them_and_for_an_unknown_one() {
    let rule = "{endpoints: [{host: a.com, port: 443, rules: [], deny_rules: [method: PUT]}], \
        binaries: [path: /bin/curl, path: /bin/a]}";
    let deny = preset("deny", &format!("network_policies: {{one: {rule}, two: {rule}}}"));
    let policy = policy(&[endpoints("open", "{host: a.com, port: 443}"), deny]);
    let listed: Vec<_> = policy.binaries().iter().map(|path| path.as_str()).collect();
    assert_eq!(listed, ["/bin/a", "/bin/curl"]);
    let known = |path: &str| Requester::Known(vec![path.into()]);
    let passes = [known("/bin/git"), known("/bin/curl"), Requester::Unknown].map(|client| {
        policy.check_url(&"a.com".parse().unwrap(), "PUT".parse().unwrap(), &client, None).passes()
    });
    assert_eq!(passes, [true, false, false]);
}

#[test]
fn a_secret_is_bound_to_one_host_and_port_under_a_plain_name() {
    let bound: Credential = "A_1@a.com".parse().unwrap();
    let to = [("a.com", 443), ("a.com", 80), ("b.com", 443)];
    assert_eq!(to.map(|(name, port)| bound.is_bound_to(&host(name), port)), [true, false, false]);
    for text in ["1A@a.com", "A-B@a.com", "@a.com", "A"] {
        assert!(text.parse::<Credential>().is_err(), "{text}");
    }
}

#[test]
fn a_denial_says_where_its_rule_can_be_changed() {
    for (layer, hint) in [
        ("inherited", "the sandbox around this one"),
        ("sandkeep.yaml", "trust that again"),
        ("mine", "sandkeep policy remove mine"),
    ] {
        let denial = denial(&policy(&[preset(layer, "env: {deny: [A]}")]), "env A");
        assert!(denial.hint.contains(hint), "{denial:?}");
    }
    assert!(denial(&policy(&[]), "read /srv/a").hint.contains("`--read /srv/a`"));
    assert!(denial(&policy(&[]), "read /srv/it's").hint.contains(r"`--read '/srv/it'\''s'`"));
}

#[test]
fn a_ceiling_leaves_the_workspace_and_what_it_does_not_bound() {
    let wide = [preset("wide", "filesystem: {read: [a, ~/app/b, /srv/*/c], write: [/mnt]}")];
    let withheld = |ceiling: &str| -> Vec<String> {
        stack(&wide, None, &[ceiling]).withheld().iter().map(|one| one.what.clone()).collect()
    };
    assert_eq!(withheld("filesystem: {read: []}"), ["/srv/*/c", "/mnt"]);
    assert_eq!(withheld("filesystem: {write: []}"), ["/mnt"]);
    assert!(withheld("filesystem: {read: [/srv/*/c, /mnt]}").is_empty());
}

#[test]
fn a_tool_rule_needs_all_of_its_words_and_its_tool() {
    let rules = "tools: {default: ask, allow: [{tool: bash, command: make test}], \
        deny: [{tool: bash, command: rm}]}";
    let verdict = |untrusted: bool, tool: &str, words: &[&str]| {
        let policy = match untrusted {
            true => stack(&[], Some(rules), &["tools: {allow: [command: make]}"]),
            false => policy(&[preset("tools", rules)]),
        };
        match policy.check_tool(tool, words) {
            ToolVerdict::Allow(rule) => rule.map_or("allow".to_owned(), |by| by.rule),
            ToolVerdict::Ask { rule, .. } => rule.rule,
            ToolVerdict::Deny(denial) => denial.rule.unwrap().rule,
        }
    };
    assert_eq!(verdict(false, "Bash", &["make", "test"]), "tools.allow: make test by tool bash");
    assert_eq!(verdict(false, "Bash", &["rm"]), "tools.deny: rm by tool bash");
    assert_eq!(verdict(true, "Bash", &["make", "test"]), "allow");
    assert_eq!(verdict(true, "Bash", &["make"]), "tools.default: ask");
    for (tool, words) in [("Bash", &["make"][..]), ("Bash", &[]), ("Other", &["make", "test"])] {
        assert_eq!(verdict(false, tool, words), "tools.default: ask");
    }
}

#[test]
fn a_ceilings_wildcard_holds_only_the_endpoints_that_it_surely_covers() {
    for (bound, to, holds) in [
        ("**.a.com", "*.b.a.com", true),
        ("*.a.com", "*.a.com", true),
        ("*.a.com", "**.a.com", false),
        ("a.com:80", "a.com:443", false),
    ] {
        let [bound, own] = [bound, to].map(|to| format!("credentials: {{T: ['{to}']}}"));
        let policy = stack(&[preset("own", &own)], None, &[&bound]);
        assert_eq!(policy.withheld().is_empty(), holds, "{bound} {to}");
    }
}

#[test]
fn the_mounts_follow_from_every_layers_denies_and_the_trusted_layers_grants() {
    let rules = |name: &str| {
        format!(
            "filesystem: {{write: [/{name}], deny_write: [{name}, both], protect: [{name}.sh]}}"
        )
    };
    let policy = stack(&[preset("a", &rules("a"))], Some(&rules("b")), &[]);
    let all = policy.filesystem();
    let [write, denied] = [&all.write, &all.deny_write]
        .map(|list| list.iter().map(|path| path.as_str()).collect::<Vec<_>>());
    assert_eq!((write, denied), (vec!["/a"], vec!["a", "b", "both"]));
    assert!(all.protect.iter().any(|path| path.name() == b"b.sh"));
}

#[test]
fn an_encoded_slash_stays_within_its_segment() {
    let rules = "allow_encoded_slash: true, rules: [allow: {path: /u/*/k}, allow: {path: /a/b}]";
    let policy = one(&format!("{{host: a.com, port: 443, {rules}}}"));
    check(&policy, &["GET a.com/u/a%2Fb/k"], &["GET a.com/a%2Fb"]);
}

#[test]
fn the_summary_has_a_line_for_each_grant_deny_and_empty_bound() {
    let programs: Vec<_> = (0..3).map(|n| format!("path: /{n}{}", "x".repeat(510))).collect();
    let rules = format!(
        "network_policies:
  a: {{endpoints: [{{host: a.com, port: 443, rules: [allow: {{method: GET}}], enforcement: audit,
    deny_rules: [method: PUT], allow_encoded_slash: true}}]}}
  b: {{endpoints: [{{host: b.com, port: 443, rules: []}}], binaries: [path: /bin/b]}}
  c: {{endpoints: [{{host: c.com, port: 443}}], binaries: [{}]}}
env: {{allow: []}}",
        programs.join(", ")
    );
    let policy = stack(&[preset("own", &rules)], None, &["filesystem: {read: [/a], write: []}"]);
    let rules = policy.summary().rules.into_iter().filter(|line| line.layer.as_str() != "base");
    let lines: Vec<_> = rules.map(|line| line.to_string().replace("xxxxx", "")).collect();
    let expected = [
        "allow network: a.com:443 (GET /**; with %2F; audited, not enforced)",
        "allow network: b.com:443 (no request; from /bin/b)",
        "allow network: c.com:443 (from /0, /1, 1 more)",
        "deny network: a.com:443 (PUT /**; audited, not enforced)",
        "limit read: /a",
        "limit write: nothing",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn of_two_paths_in_a_layer_the_one_with_more_plain_characters_decides() {
    let at = |path: &str, access: &str| {
        format!("{{host: a.com, port: 443, path: '{path}', access: {access}}}")
    };
    let policy = one(&[at("/*/*/**", "full"), at("/a/private", "read-only")].join(", "));
    let wide = one(&[at("/a/**", "full"), at("/a/private", "read-only")].join(", "));
    check(&policy, &["PUT a.com/a/b/c"], &["PUT a.com/a/private"]);
    check(&wide, &["PUT a.com/a/b", "GET a.com/a/private"], &["PUT a.com/a/private"]);
    for path in ["/a//b", "/a/../b"] {
        assert!(path.parse::<UrlPattern>().is_err(), "{path}");
    }
}

#[test]
fn a_breach_of_an_audited_deny_or_ceiling_passes_on_record() {
    let deny = "{host: a.com, port: 443, access: full, enforcement: audit, \
        deny_rules: [{path: /x, query: {a: '1', b: '2'}}]}";
    let Verdict::Audit(breach) = judge(&one(deny), "GET a.com/x?a=1&b=2") else { panic!() };
    let reason = "GET /x on a.com:443 is denied by rule `key: deny * /x?a=1&b=2` of layer one";
    assert_eq!(breach.to_string(), reason);

    let ceiling = "network_policies: {c: {endpoints: [{host: a.com, port: 443, rules: [], \
        enforcement: audit}]}}";
    let policy = stack(&[endpoints("one", "{host: a.com, port: 443}")], None, &[ceiling]);
    let Verdict::Audit(breach) = judge(&policy, "GET a.com") else { panic!() };
    assert!(breach.reason.starts_with("under the system's ceiling"), "{breach}");
}

#[test]
fn one_audited_endpoint_lets_a_request_pass_whichever_comes_first() {
    let with = |name, enforcement| {
        endpoints(
            name,
            &format!("{{host: a.com, port: 443, rules: [], enforcement: {enforcement}}}"),
        )
    };
    for [a, b] in [["audit", "enforce"], ["enforce", "audit"]] {
        let verdict = judge(&policy(&[with("a", a), with("b", b)]), "GET a.com");
        assert!(matches!(verdict, Verdict::Audit(_)), "{verdict:?}");
    }
    let first = denial(&policy(&[with("a", "enforce"), with("b", "enforce")]), "GET a.com");
    assert_eq!(first.rule.unwrap().layer.as_str(), "a");
}
