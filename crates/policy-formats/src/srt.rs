//! The settings of srt, Anthropic's sandbox runtime.

use sandkeep_policy::{Anchor, Blocked, Credential, Destination, Endpoint, PathPattern, Rules};

use crate::node::{Fault, Fields, Node, Parsed, Value, Warnings};
use crate::{endpoint, preset};

const KEYS: &[&str] = &[
    "network",
    "filesystem",
    "credentials",
    "enableWeakerNestedSandbox",
    "enableWeakerNetworkIsolation",
    "allowAppleEvents",
    "git",
    // The rest tune srt's own machinery and say nothing about what is allowed.
    "ignoreViolations",
    "ripgrep",
    "mandatoryDenySearchDepth",
    "allowPty",
    "seccomp",
    "bwrapPath",
    "socatPath",
    "javaAgentJarPath",
    "windows",
    "$schema",
];
const NETWORK: &[&str] = &[
    "allowedDomains",
    "deniedDomains",
    "deniedResolvedAddresses",
    "deniedDomainReasons",
    "strictAllowlist",
    "allowUnixSockets",
    "allowAllUnixSockets",
    "allowLocalBinding",
    "allowMachLookup",
    "httpProxyPort",
    "socksProxyPort",
    "parentProxy",
    "tlsTerminate",
    "mitmProxy",
    "filterRequest",
];
const FILESYSTEM: &[&str] =
    &["denyRead", "allowRead", "allowWrite", "denyWrite", "allowGitConfig", "disabled"];
const CREDENTIALS: &[&str] = &["files", "envVars", "allowPlaintextInject", "awsPairs", "sigv4"];
const SOURCE: &[&str] = &[
    "name",
    "path",
    "mode",
    "injectHosts",
    "extract",
    "decode",
    "maskClaims",
    "maskDuplicates",
    "onExtractNoMatch",
];
/// Whether each mode masks.
const MODES: &[(&str, bool)] = &[("deny", false), ("mask", true)];

/// The keys that only grant what Sandkeep does not offer, with what to do instead.
const SKIPPED: &[(&[&str], &str)] = &[
    (&["enableWeakerNestedSandbox", "enableWeakerNetworkIsolation"], "there is no weaker mode"),
    (&["allowAppleEvents", "allowMachLookup"], "it is for macOS"),
    (&["git"], "the workspace's files are your own inside too"),
    (&["allowUnixSockets", "allowAllUnixSockets"], "pass a socket with `--socket PATH`"),
    (&["allowLocalBinding"], "servers can always listen inside; reach one with `--publish PORT`"),
    (&["httpProxyPort", "socksProxyPort", "parentProxy"], "name a proxy in HTTPS_PROXY"),
    (&["tlsTerminate"], "TLS is terminated where a rule or a credential needs it"),
    (&["allowGitConfig", "disabled"], "the rules for files always hold"),
    (&["allowPlaintextInject", "awsPairs", "sigv4"], "only placeholders are swapped"),
    (&["extract", "decode", "maskClaims"], "the whole value is kept out"),
];

pub(crate) fn read(root: &Node, warnings: &mut Warnings) -> Parsed<Rules> {
    let top = root.fields(KEYS)?;
    skip(top, warnings);
    let mut rules = Rules { description: "Settings of srt".to_owned(), ..Rules::default() };
    let mut allowed = Vec::new();
    if let Some(network) = top.section("network", NETWORK)? {
        skip(network, warnings);
        for key in ["mitmProxy", "filterRequest"] {
            if let Some(node) = network.key(key) {
                let reason = format!("`{key}` passes traffic to a filter that Sandkeep cannot run");
                return Err(Fault::refused(node.line, reason)
                    .hint("take it out, and write the filter's rules as a preset"));
            }
        }
        allowed = network.list("allowedDomains", |node| endpoint::named(&any_depth(node)?))?;
        let open = |to: &Destination| Endpoint::open("allowedDomains", to.clone());
        rules.network.endpoints = allowed.iter().map(open).collect();
        rules.network.deny = network.list("deniedDomains", |node| any_depth(node)?.parse())?;
        let ranges = network.list("deniedResolvedAddresses", Node::parse)?;
        rules.network.deny.extend(ranges.into_iter().map(Blocked::Range));
        rules.stated.network = true;
    }
    if let Some(files) = top.section("filesystem", FILESYSTEM)? {
        skip(files, warnings);
        filesystem(files, &mut rules, warnings)?;
    }
    if let Some(sources) = top.section("credentials", CREDENTIALS)? {
        skip(sources, warnings);
        credentials(sources, &allowed, &mut rules, warnings)?;
    }
    Ok(rules)
}

fn skip(fields: Fields<'_>, warnings: &mut Warnings) {
    for (keys, why) in SKIPPED {
        for (key, node) in keys.iter().filter_map(|key| Some((key, fields.get(key)?))) {
            if !node.is("false") && !node.items().is_ok_and(<[_]>::is_empty) {
                warnings.add(node, format!("`{key}` is skipped; {why}"));
            }
        }
    }
}

/// srt's `*.a.com` is any depth below, which is our `**.a.com`.
fn any_depth(node: &Node) -> Parsed<Node> {
    let text = node.text()?;
    let text = if text.starts_with("*.") { format!("*{text}") } else { text.to_owned() };
    Ok(Node { line: node.line, value: Value::Text(text) })
}

fn filesystem(files: Fields<'_>, rules: &mut Rules, warnings: &mut Warnings) -> Parsed<()> {
    let read = grants(files, "allowRead", warnings)?;
    let write = grants(files, "allowWrite", warnings)?;
    let own = &mut rules.filesystem;
    let reopened = |node| Ok(preset::path(node)?.except(read.iter().cloned()));
    own.deny_read = files.list("denyRead", reopened)?;
    own.deny_write = files.list("denyWrite", preset::path)?;
    if let Some(key) = files.key("allowWrite") {
        rules.stated.write = true;
        // Our workspace is writable without a grant, so leaving it out here has to deny.
        if !write.iter().any(|path| path.as_str() == ".") {
            let workspace = key.locate(PathPattern::parse("."))?;
            own.deny_write.push(workspace.except(write.iter().cloned()));
            warnings
                .add(key, "`allowWrite` lacks \".\", so the rest of the workspace is read-only");
        }
        if write.iter().any(|path| path.as_str() == "/tmp") {
            warnings.add(key, "the sandbox gets its own, not the host's: /tmp");
        }
    }
    let is_outside = |x: &PathPattern| x.anchor() != Anchor::Workspace && x.as_str() != "/tmp";
    own.read = read.into_iter().filter(is_outside).collect();
    own.write = write.into_iter().filter(is_outside).collect();
    Ok(())
}

fn grants(files: Fields<'_>, key: &str, warnings: &mut Warnings) -> Parsed<Vec<PathPattern>> {
    let grants = files.list(key, |node| match PathPattern::parse(node.text()?) {
        Ok(path) => {
            if !path.is_literal() {
                warnings.add(node, format!("the glob {path} in `{key}` reopens nothing denied"));
            }
            Ok(Some(path))
        }
        Err(error) => {
            warnings.add(node, format!("an entry of `{key}` is skipped; {error}"));
            Ok(None)
        }
    })?;
    Ok(grants.into_iter().flatten().collect())
}

fn credentials(
    sources: Fields<'_>,
    allowed: &[Destination],
    rules: &mut Rules,
    warnings: &mut Warnings,
) -> Parsed<()> {
    for file in sources.list("files", |node| node.fields(SOURCE))? {
        rules.filesystem.deny_read.push(preset::path(file.require("path")?)?);
        let mode = file.require("mode")?;
        if file.choice("mode", MODES)? == Some(true) {
            warnings.add(mode, "a file cannot be masked, so it is denied");
        }
    }
    for source in sources.list("envVars", |node| node.fields(SOURCE))? {
        skip(source, warnings);
        let name = source.require("name")?;
        let variable = name.parse()?;
        source.require("mode")?;
        if source.choice("mode", MODES)? == Some(true) {
            let host = |node| endpoint::named(&any_depth(node)?);
            let endpoints = source.optional_list("injectHosts", host)?;
            let endpoints = endpoints.unwrap_or_else(|| allowed.to_vec());
            rules.credentials.push(Credential { variable, endpoints });
        } else {
            rules.env.deny.push(name.parse()?);
        }
    }
    Ok(())
}
