//! What a file and each entry of an image's label have in common.

use sandkeep_types::Result;

use crate::json::{Node, Value, quoted};
use crate::variables::Variables;
use crate::{Command, ContainerMount, Privileges, Stage, Text, mount};

pub const ON_CREATE: [&str; 3] = ["onCreateCommand", "updateContentCommand", "postCreateCommand"];
pub const ON_START: [&str; 1] = ["postStartCommand"];

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub container_user: Option<String>,
    pub remote_user: Option<String>,
    pub adopt_ids: Option<bool>,
    pub override_command: Option<bool>,
    pub container_env: Vec<(String, Text)>,
    /// `None` takes back what an earlier entry set.
    pub remote_env: Vec<(String, Option<Text>)>,
    pub mounts: Vec<ContainerMount>,
    pub ports: Vec<u16>,
    pub stages: Vec<Stage>,
    /// A feature's, as a line for the shell.
    pub entrypoint: Option<Text>,
    pub privileges: Privileges,
    pub warnings: Vec<String>,
}

impl Settings {
    pub fn read(object: &Node, variables: &Variables) -> Result<Self> {
        object.entries()?;
        let mounts = object.list_at("mounts")?.iter().map(|one| mount::parse(one, variables));
        let mut settings = Self {
            container_user: variables.string_at(object, "containerUser")?,
            remote_user: variables.string_at(object, "remoteUser")?,
            adopt_ids: object.flag_at("updateRemoteUserUID")?,
            override_command: object.flag_at("overrideCommand")?,
            mounts: mounts.collect::<Result<_>>()?,
            ..Self::default()
        };
        for (name, at) in object.entries_at("containerEnv")? {
            settings.container_env.push((env_name(at, name)?, variables.text(at, at.scalar()?)?));
        }
        for (name, at) in object.entries_at("remoteEnv")? {
            let value = (!at.is_null()).then(|| variables.text(at, at.scalar()?));
            settings.remote_env.push((env_name(at, name)?, value.transpose()?));
        }
        for at in object.list_at("forwardPorts")? {
            settings.forward(at, &variables.fixed(at, at.scalar()?)?)?;
        }
        for name in ON_CREATE.into_iter().chain(ON_START) {
            settings.stages.extend(stage(object, name, variables)?);
        }
        settings.privileges.privileged = object.flag_at("privileged")?.unwrap_or(false);
        for at in object.list_at("capAdd")? {
            settings.add_capability(at, &variables.string(at)?)?;
        }
        for at in object.list_at("securityOpt")? {
            settings.add_security_option(at, variables.string(at)?)?;
        }
        Ok(settings)
    }

    pub fn add_capability(&mut self, at: &Node, name: &str) -> Result<()> {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphabetic() || c == '_') {
            return Err(at.fault(format!("{} is no capability, such as SYS_PTRACE", quoted(name))));
        }
        let name = name.to_ascii_uppercase();
        self.privileges.capabilities.push(name.trim_start_matches("CAP_").to_owned());
        Ok(())
    }

    pub fn add_security_option(&mut self, at: &Node, option: String) -> Result<()> {
        // The `docker` program reads such a file; the engine would take its name for the profile.
        if let Some(("seccomp", profile)) = option.split_once(['=', ':'])
            && !matches!(profile, "unconfined" | "builtin")
        {
            return Err(at
                .refuse(format!("the seccomp profile {} is not supported", quoted(profile)))
                .hint("leave it out to get the engine's own"));
        }
        self.privileges.security_options.push(option);
        Ok(())
    }

    /// `PORT` or `HOST:PORT`.
    fn forward(&mut self, at: &Node, text: &str) -> Result<()> {
        let (host, number) = text.rsplit_once(':').unwrap_or(("localhost", text));
        let number = port(at, number)?;
        match host {
            "localhost" | "127.0.0.1" => self.ports.push(number),
            _ => self.warn(at, format!("{} is skipped: it is another host's", quoted(text))),
        }
        Ok(())
    }

    /// `[[ADDRESS:]HOSTPORT:]PORT[/PROTOCOL]`, as for `--publish`.
    pub fn publish(&mut self, at: &Node, text: &str) -> Result<()> {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        if protocol != "tcp" {
            self.warn(at, format!("{} is skipped: only TCP is published", quoted(text)));
            return Ok(());
        }
        let (outside, inside) = ports.rsplit_once(':').unwrap_or((ports, ports));
        let number = port(at, inside)?;
        if outside.trim_start_matches("127.0.0.1:") != inside {
            self.warn(at, format!("{} is published as 127.0.0.1:{number}", quoted(text)));
        }
        self.ports.push(number);
        Ok(())
    }

    pub fn warn(&mut self, at: &Node, what: impl std::fmt::Display) {
        self.warnings.push(at.note(what));
    }
}

fn port(at: &Node, text: &str) -> Result<u16> {
    let number = text.parse().ok().filter(|number| *number != 0);
    number.ok_or_else(|| at.fault(format!("{} is not a port from 1 to 65535", quoted(text))))
}

pub fn env_name(at: &Node, name: &str) -> Result<String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err(at.fault(format!("{} cannot name a variable", quoted(name))));
    }
    Ok(name.to_owned())
}

pub fn shell(line: Text) -> Vec<Text> {
    vec![Text::plain("/bin/sh"), Text::plain("-c"), line]
}

/// A string is for the shell, a list runs as it is, and an object's entries run side by side.
pub fn stage(object: &Node, name: &str, variables: &Variables) -> Result<Option<Stage>> {
    let Some(at) = object.get(name) else { return Ok(None) };
    let all = match &at.value {
        Value::Object(entries) => entries.iter().map(|(_, one)| one).collect(),
        _ => vec![at],
    };
    let mut commands = Vec::new();
    for one in all {
        let argv = match &one.value {
            Value::Null => Vec::new(),
            Value::String(line) if line.is_empty() => Vec::new(),
            Value::String(line) => shell(variables.text(one, line)?),
            Value::List(words) => {
                words.iter().map(|at| variables.text(at, at.scalar()?)).collect::<Result<_>>()?
            }
            _ => return Err(one.expected("a command, as a string or a list")),
        };
        commands.extend((!argv.is_empty()).then_some(Command { argv, user: None }));
    }
    Ok((!commands.is_empty()).then(|| Stage { name: name.to_owned(), commands }))
}
