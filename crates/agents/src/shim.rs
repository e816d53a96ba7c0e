//! The script that stands first on `PATH` for an agent that a shell or another program is to start.

use std::fmt::Write;

use crate::{Agent, AgentSetup};

/// It is first on `PATH`.
pub const SHIM_DIRECTORY: &str = "/run/sandkeep-agent/bin";

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn say(text: &str) -> String {
    format!("printf '%s\\n' {} >&2", quoted(&format!("sandkeep: {text}")))
}

fn words<'a>(words: impl IntoIterator<Item = &'a String>, between: &str) -> String {
    Vec::from_iter(words.into_iter().map(|word| quoted(word))).join(between)
}

impl Agent {
    /// Says `why` the agent cannot start.
    pub fn refusing_shim(why: &str) -> Vec<u8> {
        format!("#!/bin/sh\n{}\nexit 125\n", say(why)).into()
    }

    /// Does what `run` would: says `notes`, sets the variables and adds the arguments. It says `no_key` too,
    /// unless one of the agent's keys is set by then.
    pub fn shim(&self, setup: &AgentSetup, notes: &[String], no_key: Option<&str>) -> Vec<u8> {
        let mut lines = vec![
            "#!/bin/sh".to_owned(),
            format!(
                "p=:$PATH:; p=${{p%%:{SHIM_DIRECTORY}:*}}:${{p#*:{SHIM_DIRECTORY}:}}; p=${{p#:}}; PATH=${{p%:}}"
            ),
        ];
        lines.extend(notes.iter().map(|note| say(note)));
        let keys = self.keys().fold(String::new(), |mut all, name| {
            let _ = write!(all, "${name}");
            all
        });
        lines.extend(no_key.map(|note| format!("[ -n \"{keys}\" ] || {}", say(note))));
        for (name, value) in &setup.env {
            lines.push(format!(
                "[ -n \"${{{name}+set}}\" ] || export {name}={}",
                quoted(&value.to_string_lossy())
            ));
        }
        let program = quoted(self.program());
        if !self.subcommands.is_empty() {
            lines.push(format!(
                "case $1 in {}) exec {program} \"$@\";; esac",
                words(&self.subcommands, "|")
            ));
        }
        let added =
            |arguments: &[String]| format!("exec {program} {} \"$@\"", words(arguments, " "));
        let chosen =
            Vec::from_iter(self.choosing_options().map(|it| format!("{0}|{0}=*", quoted(it))));
        if !chosen.is_empty() {
            let for_hooks =
                &setup.arguments[self.no_prompts.arguments.len().min(setup.arguments.len())..];
            lines.push(format!(
                "for word; do case $word in --) break;; {}) {};; esac; done",
                chosen.join("|"),
                added(for_hooks)
            ));
        }
        lines.push(added(&setup.arguments));
        (lines.join("\n") + "\n").into()
    }
}
