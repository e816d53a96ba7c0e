//! `network_policies`, which presets and OpenShell's policies share.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandkeep_policy::{
    Anchor, Destination, Endpoint, HostPattern, HttpRules, Method, PathPattern, Ports, Protocol,
    RequestRule, RuleEnforcement, Traffic, WordPattern, parse_port,
};
use sandkeep_types::printable;

use crate::node::{Fault, Fields, Node, Parsed, Value, Warnings};
use crate::preset;

/// Every endpoint and verdict of a rule carries its key.
const MAX_KEY: usize = 256;
const KEYS: &[&str] = &[
    "host",
    "port",
    "ports",
    "protocol",
    "access",
    "rules",
    "deny_rules",
    "path",
    "enforcement",
    "tls",
    "allowed_ips",
    "allow_encoded_slash",
    "request_body_credential_rewrite",
    "websocket_credential_rewrite",
    "allow_uninspected_credentials",
    "credential_binding",
    "credential_signing",
    "signing_service",
    "signing_region",
];
/// OpenShell's secret injection. These only grant.
const INJECTION: [&str; 5] = [
    "request_body_credential_rewrite",
    "websocket_credential_rewrite",
    "allow_uninspected_credentials",
    "credential_binding",
    "credential_signing",
];
const UNINSPECTED: [&str; 4] = ["graphql", "mcp", "json-rpc", "sql"];
const PROTOCOLS: &[(&str, Option<Protocol>)] =
    &[("tcp", None), ("rest", Some(Protocol::Rest)), ("websocket", Some(Protocol::Websocket))];
const ENFORCEMENTS: &[(&str, RuleEnforcement)] =
    &[("enforce", RuleEnforcement::Enforce), ("audit", RuleEnforcement::Audit)];
/// Whether each means a raw tunnel.
const TLS: &[(&str, bool)] = &[("skip", true), ("terminate", false), ("passthrough", false)];
/// The methods of each level; `None` for all. A rule for GET also matches HEAD.
const ACCESS: &[(&str, Option<&[&str]>)] = &[
    ("read-only", Some(&["GET", "OPTIONS"])),
    ("read-write", Some(&["GET", "OPTIONS", "POST", "PUT", "PATCH", "WEBSOCKET_TEXT"])),
    ("full", None),
];
/// A list, so that a misspelt method in a deny is an error and not a rule that never matches.
pub(crate) const METHODS: &[&str] = &[
    "*",
    "GET",
    "HEAD",
    "OPTIONS",
    "POST",
    "PUT",
    "PATCH",
    "DELETE",
    "WEBSOCKET_TEXT",
    "TRACE",
    "CONNECT",
    "QUERY",
    "PURGE",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "SEARCH",
];

pub(crate) fn policies(node: &Node, warnings: &mut Warnings) -> Parsed<Vec<Endpoint>> {
    let mut endpoints = Vec::new();
    for (key, policy) in node.entries()? {
        if key.text()?.len() > MAX_KEY {
            let reason = format!("a rule's key is past the limit of {MAX_KEY} bytes");
            return Err(Fault::refused(key.line, reason));
        }
        let rule: Arc<str> = printable(key.text()?).into();
        let fields = policy.fields(&["name", "endpoints", "binaries"])?;
        fields.get("name").map(Node::text).transpose()?;
        let binaries = fields.optional_list("binaries", binary)?.map(Arc::<[_]>::from);
        if binaries.as_deref().is_some_and(<[_]>::is_empty) {
            let cure = "leave the key out to allow any";
            warnings
                .add(key, format!("`binaries` of `{rule}` is empty and allows no program; {cure}"));
        }
        for node in fields.require("endpoints")?.items()? {
            endpoints.push(endpoint(node, Arc::clone(&rule), binaries.clone(), warnings)?);
        }
    }
    Ok(endpoints)
}

/// `HOST[:PORT]` in a grant.
pub(crate) fn named(node: &Node) -> Parsed<Destination> {
    let to: Destination = node.parse()?;
    if to.host == HostPattern::ANY { Err(every_host(node)) } else { Ok(to) }
}

fn every_host(node: &Node) -> Fault {
    node.fault("a grant cannot have `*` alone as its host")
        .hint("name the hosts, or give an endpoint `allowed_ips` and no `host`")
}

fn binary(node: &Node) -> Parsed<PathPattern> {
    let node = match node.value {
        Value::Text(_) => node,
        // `harness` is left over in old files, and has no effect in OpenShell either.
        _ => node.fields(&["path", "harness"])?.require("path")?,
    };
    let text = node.text()?;
    let pattern = if text.starts_with("**") {
        node.locate(PathPattern::parse(&format!("/{text}")))?
    } else {
        preset::path(node)?
    };
    if pattern.anchor() != Anchor::Root {
        return Err(node
            .fault(format!("the program {text:?} is not given by its whole path"))
            .hint("start with `/`, as in `/usr/bin/curl` or `/**/curl`"));
    }
    Ok(pattern)
}

fn endpoint(
    node: &Node,
    rule: Arc<str>,
    binaries: Option<Arc<[PathPattern]>>,
    warnings: &mut Warnings,
) -> Parsed<Endpoint> {
    // This goes first, since such an endpoint has keys of its own that would be called misspelt.
    if let Some(protocol) = node.find("protocol")
        && let Some(name) = UNINSPECTED.iter().find(|x| protocol.is(x))
    {
        let reason = format!("`protocol: {name}` restricts traffic that Sandkeep does not inspect");
        return Err(Fault::refused(protocol.line, reason)
            .hint("use `rest` with rules for methods and paths, or `tcp` to allow all of it"));
    }
    let fields = node.fields(KEYS)?;
    let mut allowed_ips = fields.optional_list("allowed_ips", Node::parse)?;
    let host = match fields.get("host").filter(|host| !host.is("")) {
        Some(host) => match host.parse()? {
            any if any == HostPattern::ANY => return Err(every_host(host)),
            named => named,
        },
        None if allowed_ips.is_some() => HostPattern::ANY,
        None => return Err(node.fault("an endpoint needs `host` or `allowed_ips`")),
    };
    if let Some(list) = fields.get("allowed_ips") {
        if host.is_openshell_host() {
            // The ranges there stand for a container's gateway. Ours is loopback.
            allowed_ips = None;
        } else if list.items()?.is_empty() {
            warnings.add(list, "`allowed_ips` is empty and allows no address; leave the key out");
        }
    }
    let mut ports: BTreeSet<u16> = fields.list("ports", port)?.into_iter().collect();
    ports.extend(fields.get("port").map(port).transpose()?);
    if ports.is_empty() {
        return Err(node.fault("an endpoint needs `port` or `ports`").hint("HTTPS is `port: 443`"));
    }
    for key in INJECTION {
        if let Some(value) = fields.get(key).filter(|value| !value.is("false")) {
            let cure = "bind a secret under `credentials` or with `--secret`";
            warnings.add(value, format!("`{key}` is skipped; {cure}"));
        }
    }
    let traffic = traffic(fields)?;
    Ok(Endpoint { rule, host, ports: Ports::Only(ports), binaries, allowed_ips, traffic })
}

fn port(node: &Node) -> Parsed<u16> {
    node.locate(parse_port(node.text()?))
}

fn traffic(fields: Fields<'_>) -> Parsed<Traffic> {
    let protocol = fields.choice("protocol", PROTOCOLS)?;
    let access = fields.choice("access", ACCESS)?;
    let enforcement =
        fields.choice("enforcement", ENFORCEMENTS)?.unwrap_or(RuleEnforcement::Enforce);
    let is_raw = fields.choice("tls", TLS)?.unwrap_or(false);
    let allow_encoded_slash = fields.flag("allow_encoded_slash")?.unwrap_or(false);
    let restriction = ["rules", "deny_rules", "path", "access"]
        .into_iter()
        .filter(|key| *key != "access" || access != Some(None))
        .find_map(|key| Some((key, fields.key(key)?)));
    let uninspected = if is_raw { "tls: skip" } else { "protocol: tcp" };
    match restriction {
        Some((key, node)) if is_raw || protocol == Some(None) => {
            let reason = format!("`{key}` cannot be enforced with `{uninspected}`");
            return Err(Fault::refused(node.line, reason).hint("take out one of the two"));
        }
        None if is_raw => return Ok(Traffic::Raw),
        None if protocol.flatten().is_none() => return Ok(Traffic::Any),
        _ => {}
    }
    let allow = match (access, fields.key("rules")) {
        (Some(_), Some(rules)) => {
            return Err(rules
                .fault("an endpoint has `access` or `rules`, and not both")
                .hint("to take something out of an `access` level, use `deny_rules`"));
        }
        (None, Some(_)) => {
            fields.list("rules", |rule| matcher(rule.fields(&["allow"])?.require("allow")?))?
        }
        (Some(None), None) => vec![RequestRule::default()],
        (Some(Some(methods)), None) => methods
            .iter()
            .map(|name| {
                let method = fields.node.locate(name.parse())?;
                Ok(RequestRule { method: Some(method), ..RequestRule::default() })
            })
            .collect::<Parsed<_>>()?,
        (None, None) => {
            return Err(fields
                .node
                .fault("an inspected endpoint needs `access` or `rules`")
                .hint("`access` is read-only, read-write or full"));
        }
    };
    Ok(Traffic::Http(HttpRules {
        protocol: protocol.flatten().unwrap_or(Protocol::Rest),
        path: fields.get("path").filter(|path| !path.is("")).map(Node::parse).transpose()?,
        allow,
        deny: fields.list("deny_rules", matcher)?,
        enforcement,
        allow_encoded_slash,
    }))
}

fn matcher(node: &Node) -> Parsed<RequestRule> {
    if let Some(operation) = node.find("operation_type") {
        let reason = "`operation_type` restricts GraphQL, which Sandkeep does not inspect";
        return Err(Fault::refused(operation.line, reason).hint("use rules for methods and paths"));
    }
    let fields = node.fields(&["method", "path", "query"])?;
    if node.entries()?.is_empty() {
        return Err(node.fault("the rule is empty").hint("write `{method: GET, path: \"/**\"}`"));
    }
    let parameters = fields.get("query").map_or(Ok(&[][..]), Node::entries)?;
    Ok(RequestRule {
        method: fields.get("method").map(method).transpose()?.flatten(),
        path: fields.get("path").map(Node::parse).transpose()?,
        query: parameters.iter().map(parameter).collect::<Parsed<_>>()?,
    })
}

fn method(node: &Node) -> Parsed<Option<Method>> {
    match node.text()? {
        "*" => Ok(None),
        _ if METHODS.iter().any(|name| node.is(name)) => node.parse().map(Some),
        text => Err(node.unknown("method", text, METHODS)),
    }
}

fn parameter((name, values): &(Node, Node)) -> Parsed<(String, Vec<WordPattern>)> {
    let patterns = match values.value {
        Value::Map(_) => values.fields(&["any"])?.list("any", Node::parse)?,
        _ => vec![values.parse()?],
    };
    if patterns.is_empty() {
        return Err(values.fault("`any` is empty, so the rule would never match"));
    }
    Ok((name.text()?.to_owned(), patterns))
}
