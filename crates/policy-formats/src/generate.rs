//! Layers and presets written for the user, from flags and from denials.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};
use std::path::PathBuf;

use sandkeep_policy::{
    Credential, Destination, Host, HostPattern, IpRange, Layer, LayerName, Method, PathPattern,
    Policy, Query, RequestPath, Requester, Url, escape,
};
use sandkeep_types::{Digest, Error, Result};
use serde::{Deserialize, Serialize};

use crate::endpoint::METHODS;
use crate::{builtins, compile, load};

/// Past this many paths for one method and host, a suggestion has their common directory.
const MAX_PATHS: usize = 8;
/// A longer path is cut back to a directory.
const MAX_PATH: usize = 512;

/// Any text as a YAML scalar.
fn scalar(text: impl Display) -> String {
    serde_json::Value::String(text.to_string()).to_string()
}

fn list(items: &[impl Display]) -> String {
    format!("[{}]", items.iter().map(scalar).collect::<Vec<_>>().join(", "))
}

/// Going through the parser means that no layer exists which could not be read back.
fn layer(name: &LayerName, description: &str, body: &str) -> Result<Layer> {
    let text = format!("preset: {{name: {name}, description: {}}}\n{body}", scalar(description));
    Ok(load(name.as_str(), text.as_bytes())?.layer)
}

/// A name that says what the layer is for, and that no other destination gets.
fn name(start: &str, to: &Destination) -> LayerName {
    let whole = format!("{start}-{}-{}", to.host, to.port.unwrap_or_default());
    whole.parse().unwrap_or_else(|_| {
        let digest = Digest::of(whole.as_bytes());
        LayerName::derive(&format!("{:.100}-{digest:.8}", whole.replace('*', "x")))
    })
}

fn one_endpoint(to: &Destination) -> Result<String> {
    if to.host == HostPattern::ANY {
        return Err(Error::usage("`*` alone cannot be allowed as a host").hint(
            "name the hosts, or add a preset whose endpoint has `allowed_ips` and no `host`",
        ));
    }
    let (host, port) = (scalar(&to.host), to.port.unwrap_or_default());
    Ok(format!("network_policies:\n  allow:\n    endpoints: [{{host: {host}, port: {port}}}]\n"))
}

/// The one-rule layer of `policy allow` and `run --allow`, called `allow-HOST-PORT`. The port is
/// 443 unless given.
pub fn allow(to: &Destination) -> Result<Layer> {
    let to = to.clone().or_https();
    layer(&name("allow", &to), &format!("Any traffic to {to}"), &one_endpoint(&to)?)
}

/// The same, for a name that leads to `address`, which need not be public.
pub fn allow_at(to: &Destination, addresses: &[impl Display]) -> Result<Layer> {
    let to = to.clone().or_https();
    let body = one_endpoint(&to)?.replace("}]", &format!(", allowed_ips: {}}}]", list(addresses)));
    layer(&name("allow", &to), &format!("Any traffic to {to}"), &body)
}

/// The layer of an E2B sandbox's network rules, called `network`. What names no port gets HTTP and HTTPS.
pub fn web(hosts: &[Destination], ranges: &[IpRange], denied: &[String]) -> Result<Layer> {
    let named = hosts.iter().map(|to| {
        let ports = to.port.map_or("80, 443".into(), |port| port.to_string());
        format!("{{host: {}, ports: [{ports}]}}", scalar(&to.host))
    });
    let by_address = format!("{{allowed_ips: {}, ports: [80, 443]}}", list(ranges));
    let endpoints = Vec::from_iter(named.chain((!ranges.is_empty()).then_some(by_address)));
    let mut body = format!("network: {{deny: {}}}\n", list(denied));
    if !endpoints.is_empty() {
        let _ =
            writeln!(body, "network_policies: {{web: {{endpoints: [{}]}}}}", endpoints.join(", "));
    }
    layer(&LayerName::derive("network"), "The network rules that an SDK gave", &body)
}

/// The layer of `run --ssh` and `--sign`, called `keys`.
pub fn key_grants(ssh: &[Destination], sign: bool) -> Result<Layer> {
    layer(
        &LayerName::derive("keys"),
        "Uses of your keys",
        &format!("ssh: {}\nsign: {sign}\n", list(ssh)),
    )
}

/// The layer that allows some requests to an agent's provider: each has a method and a pattern of paths.
pub fn allow_requests(to: &Destination, requests: &[(String, String)]) -> Result<Layer> {
    let rule = |(method, path): &(String, String)| {
        format!("{{allow: {{method: {}, path: {}}}}}", scalar(method), scalar(path))
    };
    let (host, port, rules) = (
        scalar(&to.host),
        to.port.unwrap_or(443),
        Vec::from_iter(requests.iter().map(rule)).join(", "),
    );
    let body = format!(
        "network_policies:\n  provider:\n    endpoints: [{{host: {host}, port: {port}, protocol: rest, allow_encoded_slash: true, rules: [{rules}]}}]\n"
    );
    layer(&name("provider", to), &format!("What the agent needs of {to}"), &body)
}

/// The layer of `policy add --mcp`, called `mcp-NAME`.
pub fn mcp_server(
    server: &str,
    hosts: &[Destination],
    credentials: &[Credential],
    paths: &[PathBuf],
) -> Result<Layer> {
    let mut body = String::new();
    let endpoint = |to: &Destination| {
        one_endpoint(to)
            .map(|_| format!("{{host: {}, port: {}}}", scalar(&to.host), to.port.unwrap_or(443)))
    };
    let endpoints = Vec::from_iter(hosts.iter().map(endpoint).collect::<Result<BTreeSet<_>>>()?);
    if !endpoints.is_empty() {
        let _ = writeln!(
            body,
            "network_policies:\n  server:\n    endpoints: [{}]",
            endpoints.join(", ")
        );
    }
    let bound =
        BTreeMap::from_iter(credentials.iter().map(|it| (&it.variable, list(&it.endpoints))));
    for (number, (variable, hosts)) in bound.iter().enumerate() {
        let _ = writeln!(
            body,
            "{}  {}: {hosts}",
            if number == 0 { "credentials:\n" } else { "" },
            scalar(variable)
        );
    }
    if !paths.is_empty() {
        let read =
            paths.iter().map(|path| PathPattern::literal(path)).collect::<Result<Vec<_>>>()?;
        let hidden = Vec::from_iter(read.iter().map(|path| format!("{path}/.env*")));
        let _ =
            writeln!(body, "filesystem:\n  read: {}\n  deny_read: {}", list(&read), list(&hidden));
    }
    layer(&LayerName::derive(&format!("mcp-{server}")), &format!("The MCP server {server}"), &body)
}

/// The layer of `run --secret VAR@HOST[:PORT]`, where `others` is the rest of the run's policy.
///
/// It also allows the endpoint, unless another layer has rules for it. Those then stand: a token
/// must not turn a read-only preset into a full one.
pub fn secret(credential: &Credential, others: &Policy) -> Result<Layer> {
    let variable = &credential.variable;
    let [to] = &credential.endpoints[..] else {
        return Err(Error::usage(format!("the secret {variable} needs exactly one endpoint")));
    };
    let to = to.clone().or_https();
    let mut body = format!("credentials:\n  {}: [{}]\n", scalar(variable), scalar(&to));
    let grant = one_endpoint(&to)?;
    if !others.grants(&to) {
        body.push_str(&grant);
    }
    layer(&name(&format!("secret-{variable}"), &to), &format!("{variable} for {to}"), &body)
}

/// The layer of `run --read`, `--write` and `--env`, called `this-run`. `env` holds plain names.
pub fn run_grants(
    read: &[PathPattern],
    write: &[PathPattern],
    env: &[impl AsRef<str>],
) -> Result<Layer> {
    let env: Vec<_> = env.iter().map(|name| escape(name.as_ref())).collect();
    let (read, write, env) = (list(read), list(write), list(&env));
    let body = format!("filesystem:\n  read: {read}\n  write: {write}\nenv:\n  allow: {env}\n");
    layer(&LayerName::derive("this-run"), "Grants from the command line", &body)
}

/// The layer of denies that a sandbox has from one that holds it, or that it is a copy of.
pub fn inherited(deny_read: &[PathPattern], deny_write: &[PathPattern]) -> Result<Layer> {
    // A layer's text cannot spell a pattern's holes, and without them it would deny too much.
    let [read, write] = [deny_read, deny_write].map(|all| {
        list(&all.iter().filter(|one| one.to_string() == one.as_str()).collect::<Vec<_>>())
    });
    let body = format!("filesystem:\n  deny_read: {read}\n  deny_write: {write}\n");
    layer(
        &LayerName::derive("inherited"),
        "Denies of the sandboxes around or behind this one",
        &body,
    )
}

/// Traffic that was denied. Leave out what no grant can help: see `Denial::grantable`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeniedRequest {
    pub host: Host,
    /// Absent for a lookup, which is taken to be for 443 unless the host was also tried at a port.
    pub port: Option<u16>,
    /// Absent where the connection itself was denied.
    pub request: Option<(Method, RequestPath)>,
    /// The private address at which the name was denied.
    pub address: Option<std::net::IpAddr>,
}

/// The built-in presets that would each allow `denied`, the narrower first.
pub fn builtins_allowing(denied: &DeniedRequest) -> Vec<LayerName> {
    let (host, port) = (&denied.host, denied.port.unwrap_or(443));
    let allows = |policy: Policy| match denied.request.clone() {
        Some((method, path)) => {
            let url = Url { host: host.clone(), port, path, query: Query::default() };
            policy.check_url(&url, method, &Requester::Any, None).passes()
        }
        None => policy.connect(host, port, &Requester::Any).is_ok(),
    };
    let helps = |layer: &Layer| compile(std::slice::from_ref(layer)).is_ok_and(allows);
    builtins()
        .into_iter()
        .filter(|layer| denied.address.is_none() && helps(layer))
        .map(|layer| layer.name)
        .collect()
}

/// The paths of each method, or `None` where a whole connection is wanted.
type Wanted<'a> = Option<BTreeMap<&'a Method, BTreeSet<&'a RequestPath>>>;

/// The text of a preset that allows `denials` and little else.
pub fn suggest(name: &LayerName, denials: &[DeniedRequest]) -> String {
    let tried: BTreeSet<_> = denials.iter().filter(|x| x.port.is_some()).map(|x| &x.host).collect();
    let mut places: BTreeMap<(&Host, u16), Wanted<'_>> = BTreeMap::new();
    for denied in denials.iter().filter(|x| x.port.is_some() || !tried.contains(&x.host)) {
        let place = (&denied.host, denied.port.unwrap_or(443));
        match (places.entry(place).or_insert_with(|| Some(BTreeMap::new())), &denied.request) {
            (Some(methods), Some((method, path))) => {
                methods.entry(method).or_default().insert(path);
            }
            (wanted, _) => *wanted = None,
        }
    }
    let mut text = format!(
        "preset:\n  name: {}\n  description: What a run was denied\nnetwork_policies:\n  \
         suggested:\n    endpoints:{}\n",
        scalar(name),
        if places.is_empty() { " []" } else { "" }
    );
    for ((host, port), wanted) in places {
        let _ = writeln!(text, "      - host: {}\n        port: {port}", scalar(host));
        let addresses = BTreeSet::from_iter(
            denials.iter().filter(|x| x.host == *host).filter_map(|x| x.address),
        );
        if !addresses.is_empty() {
            let _ = writeln!(text, "        allowed_ips: {}", list(&Vec::from_iter(addresses)));
        }
        let Some(methods) = wanted else { continue };
        text.push_str("        protocol: rest\n");
        if methods.values().flatten().any(|path| path.has_encoded_slash()) {
            text.push_str("        allow_encoded_slash: true\n");
        }
        text.push_str("        rules:\n");
        for (method, paths) in methods {
            let method = if METHODS.contains(&method.as_str()) { method.as_str() } else { "\"*\"" };
            for path in patterns(&paths) {
                let path = scalar(path);
                let _ = writeln!(text, "          - allow: {{method: {method}, path: {path}}}");
            }
        }
    }
    text
}

fn patterns(paths: &BTreeSet<&RequestPath>) -> Vec<String> {
    let paths: Vec<&str> = paths.iter().map(|path| path.as_str()).collect();
    match paths[..] {
        [first, ..] if paths.len() > MAX_PATHS || paths.iter().any(|x| x.len() > MAX_PATH) => {
            let directories = first.rmatch_indices('/').map(|(end, _)| &first[..=end]);
            let mut short = directories.filter(|directory| directory.len() <= MAX_PATH);
            let common = short.find(|start| paths.iter().all(|path| path.starts_with(start)));
            vec![format!("{}**", escape(common.unwrap_or("/")))]
        }
        _ => paths.into_iter().map(escape).collect(),
    }
}
