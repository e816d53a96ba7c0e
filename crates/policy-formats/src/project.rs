//! Adding grants to a `sandkeep.yaml`, and keeping the rest of its text as it is.

use sandkeep_policy::{Destination, LayerName};
use sandkeep_types::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{PROJECT_FILE, load_unnamed, rules};

const HEADING: &str = "# What Sandkeep lets a run do in this project. Each person agrees to it with `sandkeep trust`.\n";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProjectGrants {
    pub presets: Vec<LayerName>,
    pub ssh: Vec<Destination>,
    pub sign: bool,
}

fn read(text: &str) -> Result<ProjectGrants> {
    let rules = rules(&load_unnamed(PROJECT_FILE, text.as_bytes())?.layer)?;
    Ok(ProjectGrants { presets: rules.presets, ssh: rules.keys.ssh, sign: rules.keys.sign })
}

impl ProjectGrants {
    /// `text`, or a new file, with these too.
    pub fn added_to(&self, text: Option<&str>) -> Result<String> {
        let text = text.unwrap_or(HEADING);
        let (old, ending) = (read(text)?, if text.contains("\r\n") { "\r\n" } else { "\n" });
        let (mark, body) = text.split_at(text.len() - text.trim_start_matches('\u{feff}').len());
        let mut lines = Vec::from_iter(body.lines().map(str::to_owned));
        let presets = Vec::from_iter(self.presets.iter().filter(|it| !old.presets.contains(it)));
        let ssh = Vec::from_iter(self.ssh.iter().filter(|it| !old.ssh.contains(it)));
        extend(&mut lines, "presets:", presets.iter().map(ToString::to_string).collect());
        extend(
            &mut lines,
            "ssh:",
            ssh.iter()
                .map(|to| {
                    if to.to_string().starts_with('[') {
                        format!("\"{to}\"")
                    } else {
                        to.to_string()
                    }
                })
                .collect(),
        );
        if self.sign && !old.sign {
            lines.retain(|line| !line.starts_with("sign:"));
            lines.push("sign: true".into());
        }
        let new = mark.to_owned() + &lines.join(ending) + ending;
        let has_all = |now: ProjectGrants| {
            now.presets.len() == old.presets.len() + presets.len()
                && now.ssh.len() == old.ssh.len() + ssh.len()
                && now.sign >= self.sign
        };
        let error = || {
            Error::refused(format!("{PROJECT_FILE} is in a form that cannot be added to"))
                .hint("add to its `presets`, `ssh` and `sign` by hand")
        };
        read(&new).is_ok_and(has_all).then_some(new).ok_or_else(error)
    }
}

/// The list under `key` may be in brackets, in dashes or absent.
fn extend(lines: &mut Vec<String>, key: &str, items: Vec<String>) {
    if items.is_empty() {
        return;
    }
    let Some(at) = lines.iter().position(|line| line.starts_with(key)) else {
        return lines.push(format!("{key} [{}]", items.join(", ")));
    };
    if let Some((start, rest)) = lines[at].split_once('[').filter(|(start, _)| !start.contains('#'))
    {
        lines[at] = format!(
            "{start}[{}{}{rest}",
            items.join(", "),
            if rest.trim_start().starts_with(']') { "" } else { ", " }
        );
    } else {
        let first = lines[at + 1..]
            .iter()
            .find(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
        let indent = first
            .and_then(|line| line.split_once('-'))
            .map(|(indent, _)| indent)
            .filter(|it| it.trim().is_empty())
            .unwrap_or("  ")
            .to_owned();
        lines.splice(at + 1..at + 1, items.iter().map(|item| format!("{indent}- {item}")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_comments_and_its_form() {
        let grants =
            ProjectGrants { presets: vec!["npm".parse().unwrap()], ssh: Vec::new(), sign: true };
        for (old, new) in [
            ("presets: [go] # ours", "presets: [npm, go] # ours\nsign: true\n"),
            (
                "\u{feff}presets:\r\n# ours\r\n- go\r\nsign: false\r\n",
                "\u{feff}presets:\r\n- npm\r\n# ours\r\n- go\r\nsign: true\r\n",
            ),
            ("env: {deny: [A]}\n", "env: {deny: [A]}\npresets: [npm]\nsign: true\n"),
        ] {
            assert_eq!(grants.added_to(Some(old)).as_deref(), Ok(new));
        }
        assert!(grants.added_to(Some("{presets: [go]}")).is_err());
    }
}
