//! The files of the host that the fields of an agent's settings name.

use std::path::{Path, PathBuf};

use sandkeep_types::printable;
use serde_json::Value;

use crate::definition::SettingsFile;
use crate::settings::{at, matches};
use crate::user_hooks::scripts;
use crate::{AgentSetup, Situation};

/// Each `PATH` of a `{file:PATH}`, which OpenCode replaces with that file's content.
pub fn file_references(text: &str) -> impl Iterator<Item = &str> {
    text.split("{file:").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

fn values<'a>(settings: &'a Value, patterns: &[String]) -> Vec<&'a Value> {
    let paths = patterns.iter().flat_map(|pattern| matches(settings, pattern));
    paths.map(|path| at(settings, &path.join("/"))).collect()
}

/// The text itself, or each one in a list.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().into_iter().flatten().chain([value]).filter_map(Value::as_str)
}

/// Adds to `setup` what `copy`, the sandbox's version of `file`, names.
pub fn bring_along(
    situation: &Situation,
    file: &SettingsFile,
    copy: &mut Value,
    setup: &mut AgentSetup,
) {
    let Some(name) = &file.file else { return };
    let (outside, inside) = (situation.users_file(name), situation.inside(name));
    for command in values(copy, &file.commands) {
        let line = Vec::from_iter(strings(command)).join(" ");
        match scripts(situation, &outside, &line.into()) {
            Ok(scripts) => setup.shared.extend(scripts),
            Err(why) => setup.left_out.push(format!("a script that {name} names ({why})")),
        }
    }
    let texts = values(copy, &file.texts).into_iter().flat_map(strings).flat_map(file_references);
    let texts = Vec::from_iter(texts.map(String::from));
    let paths = values(copy, &file.paths).into_iter().flat_map(strings);
    for text in paths.chain(texts.iter().map(String::as_str)) {
        let [source, target] =
            [&outside, &inside].map(|it| situation.named(text, it.parent().unwrap_or(it)));
        // From a file that lies in the home itself, a relative path starts in the project.
        let is_projects =
            outside.parent() == Some(situation.home) && !text.starts_with(['~', '/', '$']);
        let found = if is_projects { Vec::new() } else { expand_star(situation, &source) };
        for path in found.into_iter().filter(|it| !it.starts_with(situation.workspace)) {
            let is_too_wide = situation.home.starts_with(&path)
                || outside.starts_with(&path)
                || path.ends_with("..");
            if is_too_wide || (situation.own_file)(&outside).is_none() {
                setup.left_out.push(format!("{:.80} (grant it with --read)", printable(text)));
            } else {
                let target = if path == source {
                    target.clone()
                } else {
                    target.with_file_name(path.file_name().unwrap_or_default())
                };
                setup.belongings.push((path, target));
            }
        }
    }
    // Any other file may hold a secret, and the agent would not start for lack of it.
    drop_references(copy, &texts, &mut setup.left_out);
}

/// The files that `path` stands for. Its last name may have one `*`.
pub fn expand_star(situation: &Situation, path: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let pattern = name(path);
    let Some(((start, end), directory)) = pattern.split_once('*').zip(path.parent()) else {
        return Vec::from_iter((situation.is_there)(path).then(|| path.components().collect()));
    };
    let mut found = (situation.list)(directory);
    found.retain(|it| name(it).strip_prefix(start).is_some_and(|rest| rest.ends_with(end)));
    found
}

fn drop_references(value: &mut Value, brought: &[String], left_out: &mut Vec<String>) {
    let mut keep = |value: &mut Value| {
        drop_references(value, brought, left_out);
        let lacking = file_references(value.as_str().unwrap_or_default())
            .find(|it| brought.iter().all(|known| known != it));
        left_out.extend(lacking.map(|it| format!("the setting that reads {:.80}", printable(it))));
        lacking.is_none()
    };
    match value {
        Value::Array(items) => items.retain_mut(keep),
        Value::Object(fields) => fields.retain(|_, value| keep(value)),
        _ => {}
    }
}
