use sandkeep_policy::{Address, Host, Mode, Policy, Ports, Requester, Route, Verdict};

use crate::{check, denial, endpoints, judge, policy, preset};

fn host(text: &str) -> Host {
    text.parse().unwrap()
}

fn only(ports: &[u16]) -> Ports {
    Ports::Only(ports.iter().copied().collect())
}

fn route(policy: &Policy, name: &str) -> Route {
    let connection = policy.connect(&host(name), 443, &Requester::Unknown).unwrap();
    connection.dial(Address::Resolved([203, 0, 113, 7].into())).unwrap()
}

fn one(list: &str) -> Policy {
    policy(&[endpoints("one", list)])
}

fn rest(fields: &str) -> Policy {
    one(&format!("{{host: a.com, port: 443, protocol: rest, {fields}}}"))
}

#[test]
fn only_a_named_host_is_looked_up_and_only_its_ports_are_open() {
    assert!(!policy(&[]).has_network());
    let policy = one("{host: A.com, ports: [80, 443]}");
    assert_eq!(policy.resolve(&host("a.COM.")), Ok(only(&[80, 443])));
    assert!(policy.resolve(&host("data.a.com")).is_err());
    check(&policy, &["PUT a.com", "GET http://a.com"], &["GET a.com:22"]);
    assert!(denial(&policy, "GET b.com:22").hint.contains("sandkeep policy allow b.com:22"));
}

#[test]
fn an_empty_list_allows_nothing() {
    check(&one(""), &[], &["GET a.com"]);
    check(&rest("rules: []"), &[], &["GET a.com"]);
    check(&rest("access: full, allowed_ips: []"), &[], &["GET a.com"]);
    check(&rest("access: full"), &["GET a.com"], &[]);
}

#[test]
fn each_access_level_adds_methods() {
    let [get, head, post, delete] = ["GET a.com", "HEAD a.com", "POST a.com", "DELETE a.com"];
    check(&rest("access: read-only"), &[get, head, "OPTIONS a.com"], &[post, delete]);
    check(&rest("access: read-write"), &[get, post, "PUT a.com", "PATCH a.com"], &[delete]);
    check(&rest("access: full"), &[get, delete], &[]);
    check(&one("{host: a.com, port: 443, access: read-only}"), &[get], &[post]);
}

#[test]
fn a_star_stays_in_its_segment_and_two_cross() {
    check(
        &rest("rules: [allow: {method: get, path: /u/*/k}, allow: {path: /pub/**}]"),
        &["GET a.com/u/1/k", "HEAD a.com//u/1/k", "PUT a.com/pub/a/b"],
        &["GET a.com/u/1/2/k", "POST a.com/u/1/k", "GET a.com/pub/../x", "GET a.com/pub/%2e%2e/x"],
    );
}

#[test]
fn a_deny_holds_for_every_reading_of_a_path() {
    let deny = "deny_rules: [{path: /admin/**}, {path: /@me}]";
    check(
        &rest(&format!("access: full, allow_encoded_slash: true, {deny}")),
        &["GET a.com/administrator", "GET a.com/a%2Fb"],
        &[
            "GET a.com/admin/x",
            "GET a.com/%61dmin/x",
            "GET a.com/x/../admin/x",
            "GET a.com/admin%2fx",
            "GET a.com/admin;v=1/x",
            "GET a.com/admin%2F",
            "GET a.com/%40me",
            "GET a.com/@me/",
        ],
    );
}

#[test]
fn an_encoded_slash_needs_its_flag() {
    assert!(denial(&rest("access: full"), "GET a.com/@s%2fp").hint.contains("allow_encoded_slash"));
    check(&rest("access: full, allow_encoded_slash: true"), &["GET a.com/@s%2fp"], &[]);
}

#[test]
fn every_value_of_a_parameter_must_be_allowed_and_any_may_be_denied() {
    check(
        &rest("rules: [allow: {query: {tag: {any: [v1.*, a b]}}}]"),
        &["GET a.com?tag=v1.2&x=1", "GET a.com?t%61g=a+b"],
        &["GET a.com", "GET a.com?tag=v2", "GET a.com?tag=v1.2&tag=v2", "GET a.com?tag=v1.;tag=v2"],
    );
    let policy = rest("access: full, deny_rules: [{query: {force: 'true'}}]");
    check(&policy, &["GET a.com", "GET a.com?force=no"], &["GET a.com?force=no&force=tru%65"]);
    assert!(!format!("{:?}", denial(&policy, "GET a.com?force=true&key=hush")).contains("hush"));
}

#[test]
fn text_on_a_websocket_is_a_write() {
    let socket = |rules| one(&format!("{{host: a.com, port: 443, protocol: websocket, {rules}}}"));
    let [open, text] = ["GET a.com/ws", "WEBSOCKET_TEXT a.com/ws"];
    check(&socket("rules: [allow: {method: GET}, allow: {method: POST}]"), &[open], &[text]);
    check(&socket("rules: [allow: {method: WEBSOCKET_TEXT, path: /ws}]"), &[text], &[open]);
    check(&socket("access: read-write"), &[open, text], &[]);
    check(&rest("access: read-only"), &[open], &[text]);
    check(&rest("rules: [allow: {method: POST}]"), &[text], &[]);
}

#[test]
fn the_most_specific_endpoint_of_a_layer_decides() {
    let both = "{host: a.com, port: 443}, {host: a.com, port: 443, path: /v/**, access: read-only}";
    check(&one(both), &["POST a.com/x", "GET a.com/v/1"], &["POST a.com/v/1"]);
    assert_eq!(route(&one(both), "a.com").mode(), Mode::Inspect);
    let wider = policy(&[endpoints("one", both), endpoints("two", "{host: a.com, port: 443}")]);
    check(&wider, &["POST a.com/v/1"], &[]);
}

#[test]
fn audit_lets_a_request_pass_unless_another_layer_enforces_a_deny() {
    let audit = endpoints("a", "{host: a.com, port: 443, access: read-only, enforcement: audit}");
    let deny = endpoints("b", "{host: a.com, port: 443, rules: [], deny_rules: [{method: PUT}]}");
    let policy = policy(&[audit, deny]);
    assert!(matches!(judge(&policy, "POST a.com"), Verdict::Audit(_)));
    check(&policy, &["GET a.com"], &["PUT a.com", "GET b.com"]);
}

#[test]
fn an_address_that_is_not_public_needs_a_rule_that_names_it() {
    let (plain, wide) =
        (rest("access: full"), rest("access: full, allowed_ips: [0.0.0.0/0, '::/0']"));
    let special =
        ["127.0.0.1", "::1", "169.254.1.1", "fe80::1", "::ffff:127.0.0.1", "fd00:ec2::254"];
    for ip in ["10.1.2.3", "100.64.0.1", "fc00::1", "64:ff9b::a00:1"].into_iter().chain(special) {
        let get = format!("GET a.com {ip}");
        check(&plain, &[&format!("GET a.com ={ip}")], &[&get]);
        check(&rest(&format!("access: full, allowed_ips: ['{ip}']")), &[&get], &["GET a.com"]);
        assert_eq!(judge(&wide, &get).passes(), !special.contains(&ip), "{ip}");
    }
    check(&wide, &["GET a.com"], &["GET a.com 0.0.0.0", "GET a.com =::", "GET a.com 224.0.0.1"]);
    check(&one("{host: 10.0.0.1, port: 443}"), &["GET 0xa000001"], &["GET 10.0.0.2"]);
}

#[test]
fn a_pin_or_an_upstream_proxy_does_not_get_around_allowed_ips() {
    let policy = rest("access: full, allowed_ips: [10.0.0.0/8]");
    check(&policy, &["GET a.com =10.0.0.1"], &["GET a.com =127.0.0.1"]);
    let unknown = |policy: &Policy| {
        policy.connect(&host("a.com"), 443, &Requester::Unknown).unwrap().dial(Address::Unknown)
    };
    assert!(unknown(&policy).is_err());
    assert!(unknown(&rest("access: full")).is_ok());
}

#[test]
fn the_address_of_one_endpoint_does_not_combine_with_the_methods_of_another() {
    let policy =
        one("{port: 443, allowed_ips: [10.0.0.0/8]}, {host: a.com, port: 443, access: read-only}");
    check(&policy, &["GET a.com", "POST b.com 10.0.0.1"], &["POST a.com", "GET b.com"]);
    assert_eq!(route(&policy, "a.com").mode(), Mode::Inspect);
}

#[test]
fn localhost_and_openshells_name_both_mean_the_host() {
    let policy = one("{host: host.openshell.internal, port: 81, allowed_ips: [10.0.0.0/8]}, \
         {host: localhost, port: 82}, {port: 83, allowed_ips: [0.0.0.0/0]}");
    assert_eq!(policy.local_ports(), only(&[81, 82]));
    check(
        &policy,
        &["GET localhost:81", "GET host.openshell.internal:82", "GET [::1]:82"],
        &["GET localhost:83", "GET localhost:82 10.0.0.1"],
    );
}

#[test]
fn binaries_match_the_program_or_an_ancestor_and_no_unknown_client() {
    let with = |binaries: &str| {
        let rule = format!("{{endpoints: [{{host: a.com, port: 443}}], binaries: {binaries}}}");
        policy(&[preset("one", &format!("network_policies: {{key: {rule}}}"))])
    };
    let connects = |policy: &Policy, client| policy.connect(&host("a.com"), 443, &client).is_ok();
    let known = |paths: &[&str]| Requester::Known(paths.iter().map(Into::into).collect());
    let python = with("[path: /usr/bin/python3*]");
    assert!(python.needs_client(&host("a.com"), 443));
    assert!(connects(&python, known(&["/usr/bin/curl", "/usr/bin/python3.13"])));
    assert!(!connects(&python, known(&["/usr/bin/curl", "/tmp/usr/bin/python3"])));
    assert!(!connects(&python, Requester::Unknown));
    assert!(!connects(&with("[]"), Requester::Any));
    assert!(connects(&with("[path: /**]"), Requester::Unknown));
    assert!(!with("[path: /**]").needs_client(&host("a.com"), 443));
}

#[test]
fn a_connection_is_inspected_only_for_request_rules_or_a_credential() {
    let open = endpoints("open", "{host: a.com, port: 443}, {host: b.com, port: 443}");
    let raw = endpoints("raw", "{host: a.com, port: 443, tls: skip}");
    let read = endpoints("read", "{host: a.com, port: 443, access: read-only}");
    let deny =
        endpoints("deny", "{host: a.com, port: 443, rules: [], deny_rules: [{method: PUT}]}");
    let token = preset("token", "credentials: {TOKEN: [a.com]}");
    for (layers, mode, credentials) in [
        (vec![&open], Mode::Tunnel, 0),
        (vec![&read], Mode::Inspect, 0),
        (vec![&open, &read], Mode::Tunnel, 0),
        (vec![&raw, &deny], Mode::Inspect, 0),
        (vec![&open, &token], Mode::Inspect, 1),
        (vec![&raw, &token], Mode::Tunnel, 0),
    ] {
        let route = route(&policy(&layers.into_iter().cloned().collect::<Vec<_>>()), "a.com");
        assert_eq!((route.mode(), route.credentials().len()), (mode, credentials));
    }
    assert!(route(&policy(&[open, token.clone()]), "b.com").credentials().is_empty());
    check(&policy(&[token]), &[], &["GET a.com"]);
}

#[test]
fn a_denied_host_or_range_beats_every_grant() {
    let grant = endpoints("grant", "{host: '*.a.com', ports: [22, 443]}");
    let deny = preset("deny", "network: {deny: [x.a.com, '*:22', 198.51.100.0/24, 192.0.2.1]}");
    let denied =
        ["GET x.a.com", "GET y.a.com:22", "GET y.a.com =198.51.100.9", "GET y.a.com 192.0.2.1"];
    check(&policy(std::slice::from_ref(&grant)), &denied, &[]);
    let policy = policy(&[grant, deny]);
    check(&policy, &["GET y.a.com"], &denied);
    assert!(policy.resolve(&host("x.a.com")).is_err());
    assert_eq!(policy.resolve(&host("y.a.com")), Ok(only(&[443])));
    let denial = denial(&policy, "GET x.a.com");
    assert_eq!(denial.reason, "x.a.com:443 is denied by rule `deny: x.a.com` of layer deny");
    assert!(!denial.grantable);
}
