//! Our own format, which is NemoClaw's with more sections.

use sandkeep_policy::{
    Credential, Destination, EnvRules, Filesystem, KeyRules, LayerName, PathPattern, Rules,
    ToolAction, ToolRule, ToolRules, WordPattern,
};
use sandkeep_types::{RelPath, printable};

use crate::endpoint;
use crate::node::{Node, Parsed, Value, Warnings};

pub(crate) const KEYS: &[&str] = &[
    "preset",
    "network_policies",
    "network",
    "filesystem",
    "env",
    "tools",
    "credentials",
    "presets",
    "ssh",
    "sign",
    "git_credentials",
    "$schema",
];
const HEADER: &[&str] = &["name", "description"];
const ACTIONS: &[(&str, ToolAction)] =
    &[("allow", ToolAction::Allow), ("ask", ToolAction::Ask), ("deny", ToolAction::Deny)];

/// Where the preset gives its name.
pub(crate) fn name(root: &Node) -> Parsed<&Node> {
    let header = root.find("preset").ok_or_else(|| {
        root.fault("the key `preset` is missing").hint(
            "start a preset with `preset: {name: NAME}`, or an OpenShell policy with `version: 1`",
        )
    })?;
    header.fields(HEADER)?.require("name")
}

pub(crate) fn read(root: &Node, warnings: &mut Warnings) -> Parsed<Rules> {
    let top = root.fields(KEYS)?;
    let mut rules = Rules::default();
    if let Some(header) = top.section("preset", HEADER)? {
        header.require("name")?.parse::<LayerName>()?;
        if let Some(node) = header.get("description").filter(|node| !node.is_null()) {
            rules.description = one_line(node.text()?);
        }
    }
    if let Some(node) = top.get("network_policies") {
        rules.network.endpoints = endpoint::policies(node, warnings)?;
        rules.stated.network = true;
    }
    if let Some(network) = top.section("network", &["deny"])? {
        rules.network.deny = network.list("deny", Node::parse)?;
    }
    let keys = &["read", "write", "deny_read", "deny_write", "protect"];
    if let Some(files) = top.section("filesystem", keys)? {
        rules.filesystem = Filesystem {
            read: files.list("read", path)?,
            write: files.list("write", path)?,
            deny_read: files.list("deny_read", path)?,
            deny_write: files.list("deny_write", path)?,
            protect: files.list("protect", protected)?,
        };
        rules.stated.read = files.get("read").is_some();
        rules.stated.write = files.get("write").is_some();
    }
    if let Some(env) = top.section("env", &["allow", "deny"])? {
        rules.env =
            EnvRules { allow: env.list("allow", variable)?, deny: env.list("deny", variable)? };
        rules.stated.env = env.get("allow").is_some();
    }
    if let Some(tools) = top.section("tools", &["default", "allow", "ask", "deny"])? {
        rules.tools = ToolRules {
            default: tools.choice("default", ACTIONS)?.unwrap_or_default(),
            allow: tools.list("allow", tool_rule)?,
            ask: tools.list("ask", tool_rule)?,
            deny: tools.list("deny", tool_rule)?,
        };
    }
    if let Some(node) = top.get("credentials") {
        rules.credentials = node.entries()?.iter().map(credential).collect::<Parsed<_>>()?;
        rules.stated.credentials = true;
    }
    rules.presets = top.list("presets", built_in)?;
    let sign = top.flag("sign")?;
    rules.keys = KeyRules {
        ssh: top.list("ssh", one_host)?,
        sign: sign == Some(true),
        git_credentials: top
            .list("git_credentials", |node| one_host(node).map(Destination::or_https))?,
    };
    rules.credentials.extend(rules.keys.git_credentials.iter().filter_map(Credential::for_git));
    rules.stated.git_credentials = top.get("git_credentials").is_some();
    (rules.stated.ssh, rules.stated.sign) = (top.get("ssh").is_some(), sign.is_some());
    Ok(rules)
}

fn built_in(node: &Node) -> Parsed<LayerName> {
    let name = node.locate(crate::builtin(node.text()?))?.name;
    (name != LayerName::base())
        .then_some(name)
        .ok_or_else(|| node.fault("every sandbox has the base").hint("leave it out"))
}

fn one_host(node: &Node) -> Parsed<Destination> {
    let to: Destination = node.parse()?;
    match to.host.exact() {
        Some(_) => Ok(to),
        None => Err(node
            .fault("a key or a login is granted for one host, with no wildcard")
            .hint("list each host")),
    }
}

fn one_line(text: &str) -> String {
    printable(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

pub(crate) fn path(node: &Node) -> Parsed<PathPattern> {
    let text = node.text()?;
    // Pasted text has these, and a deny with one would quietly match nothing.
    let is_stray = |c| matches!(c, '\u{a0}' | '\u{200b}' | '‘' | '’' | '“' | '”');
    if text.starts_with(is_stray) || text.ends_with(is_stray) {
        return Err(node
            .fault(format!("the path {text:?} starts or ends with a curly quote or a hidden space"))
            .hint("retype it, or write `?` for that character if the name has it"));
    }
    node.locate(PathPattern::parse(text))
}

fn protected(node: &Node) -> Parsed<RelPath> {
    let pattern = path(node)?;
    let is_inside = pattern.anchor() == sandkeep_policy::Anchor::Workspace;
    let name = pattern.prefix().as_os_str();
    if !is_inside || !pattern.is_literal() || name.is_empty() {
        return Err(node
            .fault(format!("`protect` takes plain paths within the workspace, unlike {pattern}"))
            .hint("put it under `deny_write`"));
    }
    node.locate(RelPath::new(name.as_encoded_bytes()))
}

fn variable(node: &Node) -> Parsed<WordPattern> {
    let text = node.text()?;
    if text.is_empty() || text.contains(['=', '$', ' ']) {
        return Err(node
            .fault("expected the name of a variable, or a pattern such as `LC_*`")
            .hint("a preset holds no value; set one with `--env NAME=VALUE`"));
    }
    node.parse()
}

fn credential((name, to): &(Node, Node)) -> Parsed<Credential> {
    let variable = name.parse()?;
    // What stands here by mistake is likely the secret itself, so no message repeats it.
    let Value::List(items) = &to.value else {
        return Err(to
            .fault(format!("expected the list of hosts that {variable} may be sent to"))
            .hint("write `NAME: [api.example.com]`; the value is taken from your environment"));
    };
    let endpoints = items.iter().map(|item| endpoint::named(item).map(Destination::or_https));
    Ok(Credential { variable, endpoints: endpoints.collect::<Parsed<_>>()? })
}

fn tool_rule(node: &Node) -> Parsed<ToolRule> {
    let example = "write `{command: git push}` or `{tool: WebFetch}`";
    if let Value::Text(text) = &node.value {
        return Err(node.fault(format!("{text:?} could be a tool or a command")).hint(example));
    }
    let fields = node.fields(&["tool", "command", "reason"])?;
    let tool = fields.get("tool").map(|x| x.locate(x.text()?.to_lowercase().parse()));
    let command = match fields.get("command") {
        Some(Node { value: Value::List(words), .. }) => words.iter().map(Node::parse).collect(),
        Some(line) if line.text()?.contains(['|', ';', '&', '<', '>', '"', '\'']) => Err(line
            .fault("a rule matches the words of one command, with no quotes, pipes or redirections")
            .hint("give a word that has such a character in a list, as in [git, commit, \"a b\"]")),
        Some(line) => line.text()?.split_whitespace().map(|x| line.locate(x.parse())).collect(),
        None => Ok(Vec::new()),
    }?;
    if command.is_empty() && (tool.is_none() || fields.get("command").is_some()) {
        return Err(node.fault("the rule names no tool or command").hint(example));
    }
    let reason = fields.get("reason").map(Node::text).transpose()?.map(one_line);
    Ok(ToolRule { tool: tool.transpose()?, command, reason })
}
