use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use sandkeep_policy::{Layer, LayerName, PathPattern, Url};
use sandkeep_policy_formats::{
    DeniedRequest, ProjectGrants, allow, builtin, builtins_allowing, check_hosted, difference,
    load, mcp_server, run_grants, secret, suggest,
};

use crate::{check, endpoints, policy, preset};

fn allowing(to: &str) -> Layer {
    allow(&to.parse().unwrap()).unwrap()
}

/// `METHOD URL`, or `- URL` for a connection.
fn denied(action: &str) -> DeniedRequest {
    let (method, url) = action.split_once(' ').unwrap();
    let Url { host, port, path, .. } = url.parse().unwrap();
    DeniedRequest {
        address: None,
        host,
        port: Some(port),
        request: (method != "-").then(|| (method.parse().unwrap(), path)),
    }
}

#[test]
fn allow_gives_one_layer_for_each_destination_however_it_is_spelt() {
    assert_eq!(allowing("A.com."), allowing("a.com:443"));
    assert_eq!(allowing("a.com").name.as_str(), "allow-a.com-443");
    assert_ne!(allowing("*.a.com").name, allowing("x.a.com").name);
    let layers = ["a.com", "*.b.com:80", "[2001:db8::1]:22", "localhost:5432"].map(allowing);
    check(
        &policy(&layers),
        &["PUT a.com", "GET http://x.b.com", "GET [2001:db8::1]:22", "GET 127.0.0.1:5432"],
        &["GET http://a.com", "GET localhost:22"],
    );
    assert!(allow(&"*".parse().unwrap()).is_err());
}

#[test]
fn a_secret_opens_its_endpoint_but_never_widens_a_presets_rules() {
    let credential = "TOKEN@api.github.com".parse().unwrap();
    let alone = policy(&[secret(&credential, &policy(&[])).unwrap()]);
    check(&alone, &["POST api.github.com"], &["env TOKEN"]);
    let github = builtin("github").unwrap();
    let bound = secret(&credential, &policy(std::slice::from_ref(&github))).unwrap();
    let both = policy(&[github, bound]);
    check(&both, &["GET api.github.com"], &["POST api.github.com"]);
    assert_eq!(both.credentials(), [credential]);
}

#[test]
fn a_path_from_the_command_line_is_taken_literally() {
    let path = |text: &str| PathPattern::literal(text.as_ref()).unwrap();
    let layer = run_grants(&[path("/a/[x]*\"#")], &[path("/b")], &["A*"]).unwrap();
    check(
        &policy(&[layer]),
        &["read /a/[x]*\"#", "write /b/c", "env A*"],
        &["read /a/x", "env AB"],
    );
}

#[test]
fn a_suggestion_allows_what_was_denied_and_little_else() {
    let many: Vec<_> = (0..50).map(|number| format!("GET c.com/files/{number}")).collect();
    let mut asked =
        vec!["POST a.com/x*y", "POST a.com/@s%2Fp%2A", "GET a.com/%FF%0A", "BREW a.com/"];
    asked.extend(many.iter().map(String::as_str));
    let mut denials: Vec<_> = asked.iter().copied().chain(["- b.com:22"]).map(denied).collect();
    denials.extend(["- b.com", "- d.com"].map(|x| DeniedRequest { port: None, ..denied(x) }));
    let name = LayerName::derive("suggested");
    let policy = policy(&[load("s.yaml", suggest(&name, &denials).as_bytes()).unwrap().layer]);
    check(&policy, &asked, &["POST a.com/xay", "PUT a.com/x*y", "GET c.com/other", "GET b.com"]);
    check(&policy, &["GET b.com:22", "GET d.com"], &[]);
    assert!(load("s.yaml", suggest(&name, &[]).as_bytes()).is_ok());
}

#[test]
fn a_denial_knows_which_built_in_presets_would_allow_it() {
    let names = |action| -> Vec<String> {
        builtins_allowing(&denied(action)).iter().map(ToString::to_string).collect()
    };
    assert_eq!(names("- github.com"), ["github", "github-write", "maven"]);
    assert_eq!(names("POST api.github.com/gists"), ["github-write"]);
    assert!(names("PUT registry.npmjs.org/x").is_empty());
}

#[test]
fn a_difference_names_layers_and_rules_and_whether_a_live_run_takes_it() {
    let at = |host| endpoints("two", &format!("{{host: {host}, port: 443}}"));
    let before = [preset("one", ""), at("a.com"), allowing("x.com")];
    assert!(difference(&before, &before).is_empty());
    let changed = difference(&before, &[at("b.com"), preset("one", ""), allowing("y.com")]);
    assert_eq!(changed.added[0].name.as_str(), "allow-y.com-443");
    assert_eq!(changed.removed[0].name.as_str(), "allow-x.com-443");
    assert_eq!(changed.changed[0].lost[0].to_string(), "allow network: a.com:443");
    assert!(changed.is_live());
    assert!(!difference(&[], &[preset("files", "filesystem: {deny_read: [x]}")]).is_live());
}

#[test]
fn an_mcp_server_may_read_its_directory_but_not_the_variables_kept_there() {
    let layer = mcp_server("tool", &[], &[], &["/home/me/tool".into()]).unwrap();
    check(&policy(&[]), &[], &["read /home/me/tool/main.js"]);
    check(
        &policy(&[layer]),
        &["read /home/me/tool/main.js"],
        &["read /home/me/tool/.env.local", "write /home/me/tool/main.js"],
    );
    let error = mcp_server("tool", &[], &[], &[OsStr::from_bytes(b"/caf\xe9").into()]).unwrap_err();
    assert!(error.message.contains("not UTF-8"), "{error}");
}

#[test]
fn a_gateways_user_cannot_replace_the_base_layer() {
    check_hosted(&[allowing("a.com")]).unwrap();
    let error =
        check_hosted(&[Layer { name: LayerName::base(), ..allowing("a.com") }]).unwrap_err();
    assert_eq!(error.message, "the base layer cannot be replaced");
}

#[test]
fn an_ipv6_host_is_quoted_in_a_projects_file() {
    let ssh = ["[2001:db8::1]:22", "a.com"].map(|to| to.parse().unwrap()).into();
    let grants = ProjectGrants { presets: Vec::new(), ssh, sign: false };
    let text = grants.added_to(None).unwrap();
    assert!(text.ends_with("ssh: [\"[2001:db8::1]:22\", a.com]\n"), "{text}");
}

#[test]
fn a_summary_says_what_becomes_of_any_other_call() {
    for action in ["ask", "deny"] {
        let rules =
            policy(&[preset("careful", &format!("tools: {{default: {action}}}"))]).summary().rules;
        let line = format!("{action} tools: any other call");
        assert!(rules.iter().any(|rule| rule.to_string() == line), "{rules:?}");
    }
}
