//! The user's MCP servers: what each needs beyond a bare sandbox, and its entry without its secrets.

use std::path::{Path, PathBuf};

use sandkeep_policy::{Destination, EnvName};
use sandkeep_types::{Result, printable};
use serde_json::{Value, json};

use crate::provider::{destination, variable_for};
use crate::redact::has_known_token;
use crate::settings::{
    expand, has_token, holds_token, is_secret_header, is_secret_variable, load, variables_in,
    without_tokens,
};
use crate::{Agent, Dialect, Variables};

/// Where the well-known servers that are started as programs send a secret, by the start of its name.
const SERVICES: [(&str, &str); 12] = [
    ("BRAVE_", "api.search.brave.com"),
    ("CONTEXT7_", "context7.com"),
    ("EXA_", "api.exa.ai"),
    ("FIGMA_", "api.figma.com"),
    ("FIRECRAWL_", "api.firecrawl.dev"),
    ("GITHUB_", "api.github.com"),
    ("GITLAB_", "gitlab.com"),
    ("LINEAR_", "api.linear.app"),
    ("NOTION_", "api.notion.com"),
    ("SENTRY_", "sentry.io"),
    ("SLACK_", "slack.com"),
    ("TAVILY_", "api.tavily.com"),
];
/// Programs that fetch the server, each with the preset for that and one of its hosts.
const LAUNCHERS: [(&[&str], &str, &str); 2] = [
    (&["npx", "bunx", "pnpx"], "npm", "registry.npmjs.org:443"),
    (&["uvx", "pipx"], "pypi", "pypi.org:443"),
];
/// Every run can read these.
const SYSTEM: [&str; 8] = ["/usr", "/bin", "/lib", "/etc", "/opt", "/nix", "/dev", "/proc"];
/// Codex starts a server with few variables. These lead to the proxy and its certificate.
const FOR_THE_PROXY: [&str; 9] = [
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "DENO_CERT",
];

/// What servers are read from.
pub struct McpSettings<'a> {
    pub variables: Variables<'a>,
    pub read: &'a dyn Fn(&Path) -> Option<Vec<u8>>,
    pub exists: &'a dyn Fn(&Path) -> bool,
    pub home: &'a Path,
    pub workspace: &'a Path,
}

/// It has no `Debug`, since it holds secrets.
#[derive(Default)]
pub struct McpServer {
    pub name: String,
    /// Which of the agent's `mcp` sources has it.
    pub(crate) source: usize,
    /// The project names it. The agent then reads its entry as it is.
    pub is_projects: bool,
    /// For the sandbox.
    pub(crate) entry: Value,
    pub hosts: Vec<Destination>,
    /// For a server whose entry names no host: that of the well-known service which all its secrets are for.
    pub usual_host: Option<Destination>,
    /// Each is for all of `hosts`.
    pub secrets: Vec<(EnvName, String)>,
    /// The preset that fetches it, and one of that preset's hosts.
    pub registry: Option<(&'static str, &'static str)>,
    /// Paths of the host that it must be granted.
    pub paths: Vec<PathBuf>,
    /// Its own program or script, which comes along.
    pub programs: Vec<PathBuf>,
    /// Why no grant would help.
    pub obstacle: Option<&'static str>,
    /// It has all that it needs.
    pub is_granted: bool,
}

impl Agent {
    pub fn mcp_servers(&self, settings: &McpSettings) -> Result<Vec<McpServer>> {
        let workspace = settings.workspace.to_string_lossy();
        let (mut servers, mut file) = (Vec::new(), ("", Value::Null));
        for (source, place) in self.mcp.iter().enumerate() {
            let is_projects = place.file.starts_with("{workspace}");
            if file.0 != place.file {
                let name = place.file.replace("{workspace}", &workspace);
                // The agent itself reports a broken file, and runs without its servers.
                let path = self.path(&name, settings.variables, settings.home);
                file = (&place.file, load(settings.read, &path).unwrap_or_default());
            }
            let table = place
                .at
                .iter()
                .fold(&file.1, |it, key| &it[key.replace("{workspace}", &workspace)]);
            for (name, entry) in table.as_object().into_iter().flatten() {
                if entry.is_object() && entry["enabled"] != false && entry["disabled"] != true {
                    let server = McpServer {
                        name: name.clone(),
                        source,
                        is_projects,
                        ..McpServer::default()
                    };
                    servers.push(
                        Reader { agent: self, settings, server, secret_names: Vec::new() }
                            .read(entry.clone())?,
                    );
                }
            }
        }
        Ok(servers)
    }
}

impl McpServer {
    /// The user must say where its secrets go.
    pub fn needs_host(&self) -> bool {
        self.hosts.is_empty() && self.usual_host.is_none() && !self.secrets.is_empty()
    }

    /// For the list of what the agent runs without. `None` if it is there.
    pub fn lack(&self) -> Option<String> {
        let name = format!("{:.60}", printable(&self.name));
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        let typed = if is_plain { name.clone() } else { crate::shim::quoted(&name) };
        let host = if self.needs_host() { " --host HOST" } else { "" };
        let cure = format!("`sandkeep policy add --mcp {typed}{host}` grants it");
        (!self.is_granted)
            .then(|| format!("the MCP server {name} ({})", self.obstacle.map_or(cure, Into::into)))
    }
}

struct Reader<'a> {
    agent: &'a Agent,
    settings: &'a McpSettings<'a>,
    server: McpServer,
    /// What its entry calls each of its secrets.
    secret_names: Vec<String>,
}

impl Reader<'_> {
    fn read(mut self, mut entry: Value) -> Result<McpServer> {
        let variables = self.settings.variables;
        if self.agent.dialect == Dialect::Codex {
            inline_codex_variables(&mut entry, variables);
        }
        if self.server.is_projects {
            let text = entry.to_string();
            let named =
                variables_in(&text).filter_map(|name| Some((name.parse().ok()?, variables(name)?)));
            self.server.secrets.extend(
                named.filter(|(name, value): &(EnvName, _)| {
                    is_secret_variable(name.as_str(), value)
                }),
            );
        }
        if entry.get("headersHelper").is_some() {
            self.server.obstacle = Some("its headersHelper would run outside");
        }
        if entry.to_string().contains("{file:") {
            self.server.obstacle = Some("it reads a file; give that value as {env:NAME}");
        }
        let mut copy = without_tokens(entry.clone());
        for (field, value) in entry.as_object().into_iter().flatten() {
            copy[field] = match (&**field, value) {
                ("url" | "httpUrl" | "serverUrl", Value::String(url)) => {
                    self.url(expand(url, variables, false)).into()
                }
                ("env" | "environment", Value::Object(all)) => {
                    self.table(all, is_secret_variable)?
                }
                ("headers" | "http_headers", Value::Object(all)) => {
                    self.table(all, is_secret_header)?
                }
                ("command", Value::String(program)) => {
                    self.words(&[program.as_str().into()], true)?[0].take()
                }
                ("command" | "args", Value::Array(words)) => {
                    self.words(words, field == "command")?
                }
                ("cwd", Value::String(path)) => {
                    self.path(path, false);
                    continue;
                }
                _ => continue,
            };
        }
        if self.agent.dialect == Dialect::Codex && copy.get("command").is_some() {
            copy["env_vars"] = json!(FOR_THE_PROXY);
        }
        let McpServer { hosts, secrets, .. } = &self.server;
        let names = Vec::from_iter(
            ["env", "environment"].iter().filter_map(|it| entry[it].as_object()).flatten(),
        );
        let is_moved = names.iter().any(|(name, _)| name.contains("HOST") || name.contains("URL"));
        let is_for = |start: &str| self.secret_names.iter().all(|it| it.starts_with(start));
        let service = SERVICES
            .iter()
            .find(|(start, _)| is_for(start))
            .filter(|_| hosts.is_empty() && !secrets.is_empty() && !is_moved);
        self.server.usual_host = service.and_then(|(_, host)| format!("{host}:443").parse().ok());
        Ok(McpServer { entry: copy, ..self.server })
    }

    fn url(&mut self, url: String) -> String {
        let after_host = url.splitn(4, '/').nth(3).unwrap_or_default();
        let is_web = ["http", "ws"].iter().any(|it| url.starts_with(it));
        let to = destination(&match url.split_once("://") {
            Some((scheme, rest)) if scheme != "http" && scheme != "ws" => format!("https://{rest}"),
            _ => url.replacen("ws://", "http://", 1),
        });
        match to {
            Ok(to) if !has_token(after_host) || self.server.is_projects => {
                let is_new = !self.server.hosts.contains(&to) && (is_web || to.port != Some(443));
                self.server.hosts.extend(is_new.then_some(to));
            }
            Err(_) if !holds_token(&url) => {}
            _ => self.server.obstacle = Some("the sandbox would see the secret in its URL"),
        }
        url
    }

    /// Returns `value` with a placeholder for the secret in it.
    fn secret(&mut self, name: &str, value: &str) -> Result<String> {
        self.secret_names.push(name.into());
        if self.server.is_projects {
            return Ok(value.into());
        }
        let start = value.find("Bearer ").map_or(0, |at| at + "Bearer ".len());
        // The value may be JSON with a header in it.
        let end = value[start..]
            .find(['"', '\'', ' '])
            .filter(|_| start > 0)
            .map_or(value.len(), |at| start + at);
        let number = self.server.secrets.len().to_string();
        let variable =
            variable_for(&["mcp", self.agent.name.as_str(), &self.server.name, name, &number])?;
        if value.contains(['\n', '\r']) || value.starts_with('!') || holds_token(&value[end..]) {
            self.server.obstacle = Some("one of its secrets is no token that the proxy could send");
        }
        let replaced = format!("{}{}{}", &value[..start], variable.placeholder(), &value[end..]);
        self.server.secrets.push((variable, value[start..end].into()));
        Ok(replaced)
    }

    fn table(
        &mut self,
        all: &serde_json::Map<String, Value>,
        is_secret: fn(&str, &str) -> bool,
    ) -> Result<Value> {
        let mut copy = json!({});
        for (name, value) in all {
            copy[name] =
                match value.as_str().map(|text| expand(text, self.settings.variables, true)) {
                    None => value.clone(),
                    Some(text) if text.contains("://") => self.url(text).into(),
                    Some(text) if self.path(&text, false) => text.into(),
                    Some(text) if is_secret(name, &text) || self.names_secret(value) => {
                        self.secret(name, &text)?.into()
                    }
                    Some(text) => text.into(),
                };
        }
        Ok(copy)
    }

    /// Whether `value` refers to a variable of the user's that has a secret.
    fn names_secret(&self, value: &Value) -> bool {
        let text = value.to_string().replace("{env:", "${");
        let bare = text
            .split('$')
            .skip(1)
            .filter_map(|rest| rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next());
        let is_secret = |name: &str| {
            (self.settings.variables)(name)
                .is_some_and(|it| !it.starts_with('/') && is_secret_variable(name, &it))
        };
        variables_in(&text).chain(bare).any(is_secret)
    }

    fn words(&mut self, words: &[Value], has_program: bool) -> Result<Value> {
        let (mut copy, mut previous) = (Vec::new(), String::new());
        for (at, word) in words.iter().enumerate() {
            let names_secret = self.names_secret(word);
            let word = word
                .as_str()
                .map_or(word.to_string(), |it| expand(it, self.settings.variables, false));
            let is_program = has_program && at == 0;
            if is_program {
                self.program(&word);
            }
            let (option, value) = match word
                .split_once('=')
                .filter(|(it, _)| !it.contains('/') && !word.contains(' '))
            {
                Some((option, value)) => (option, value),
                None => (if previous.starts_with('-') { &*previous } else { "" }, &*word),
            };
            let option = if value.starts_with('-') {
                value.split([' ', '=']).next().unwrap_or_default()
            } else {
                option
            };
            let is_secret = names_secret
                || holds_token(value)
                || is_secret_variable(&option.replace('-', "_"), "secret") && value.len() > 5;
            let value_inside = if value.contains("://") && !value.contains(' ') {
                self.url(value.into())
            } else if self.path(value, is_program)
                || is_program
                || value.starts_with('-') && !value.contains(' ')
            {
                value.into()
            } else if is_secret && value.contains(' ') && !value.contains("Bearer ") {
                self.server.obstacle = Some("its command seems to hold a token");
                String::new()
            } else if is_secret {
                self.secret("argument", value)?
            } else {
                value.into()
            };
            copy.push(format!("{}{value_inside}", &word[..word.len() - value.len()]));
            previous = if word.contains('=') { String::new() } else { word };
        }
        Ok(copy.into())
    }

    fn program(&mut self, program: &str) {
        let name = program.rsplit('/').next().unwrap_or_default();
        if ["docker", "podman"].contains(&name) {
            self.server.obstacle = Some("it needs a container engine");
        }
        let launcher = LAUNCHERS.iter().find(|(names, ..)| names.contains(&name));
        self.server.registry = launcher.map(|(_, preset, host)| (*preset, *host));
    }

    /// Returns whether `text` is a path.
    fn path(&mut self, text: &str, is_program: bool) -> bool {
        let McpSettings { home, workspace, exists, read, .. } = *self.settings;
        let path = text.strip_prefix("~/").map_or(text.into(), |rest| home.join(rest));
        if !path.is_absolute() || !exists(&path) {
            return path.starts_with(home) || text.starts_with("./");
        }
        let is_visible =
            path.starts_with(workspace) || SYSTEM.iter().any(|it| path.starts_with(it));
        if is_visible || text == "/tmp" || self.server.is_projects {
            return true;
        }
        let is_project =
            |at: &&Path| ["package.json", "pyproject.toml"].iter().any(|it| exists(&at.join(it)));
        let project = path.ancestors().take_while(|at| !home.starts_with(at)).find(is_project);
        let is_script = path
            .extension()
            .is_some_and(|it| crate::user_hooks::SCRIPTS.iter().any(|kind| it == *kind));
        let text = read(&path).and_then(|content| String::from_utf8(content).ok());
        match project {
            _ if home.starts_with(&path) => {
                self.server.obstacle = Some("it needs your whole home directory")
            }
            _ if (is_program || is_script)
                && text.is_some_and(|it| {
                    has_known_token(&it) || it.len() < 16 << 10 && holds_token(&it)
                }) =>
            {
                self.server.obstacle = Some("its script seems to hold a token");
            }
            Some(project) if is_script && !is_program => self.server.paths.push(project.into()),
            _ if is_program || is_script => self.server.programs.push(path),
            _ => self.server.paths.push(path),
        }
        true
    }
}

/// Codex names variables in fields of their own. This puts their values where other agents have them.
fn inline_codex_variables(entry: &mut Value, variables: Variables) {
    let mut take =
        |key| entry.as_object_mut().and_then(|fields| fields.remove(key)).unwrap_or_default();
    let (token, headers, passed) =
        (take("bearer_token_env_var"), take("env_http_headers"), take("env_vars"));
    let value = |name: &Value| variables(name.as_str()?);
    let headers = headers.as_object().into_iter().flatten();
    let headers = headers.filter_map(|(header, name)| Some((header.clone(), value(name)?)));
    let token = value(&token).map(|token| ("Authorization".into(), format!("Bearer {token}")));
    let passed = passed
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| Some((it.as_str()?.to_owned(), value(it)?)));
    let headers = headers.chain(token).map(|it| ("http_headers", it));
    for (table, (name, value)) in headers.chain(passed.map(|it| ("env", it))) {
        crate::settings::merge(entry, json!({ table: { name: value } }));
    }
}

#[cfg(test)]
mod tests;
