//! The files that one agent gets: the user's own without their tokens, and those that are written for it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use sandkeep_agents::{AgentSetup, Hooks, Situation, may_hold_token, redact};
use sandkeep_hostview::{AgentFiles, Seen};
use sandkeep_types::{RelPath, Result, printable};

use super::choice::{AgentChoice, entries, lookup, read_settings};

/// What a run has for its agents.
pub struct Place<'a> {
    pub seen: &'a Seen<'a>,
    /// In a container, the directory for temporary files.
    pub apart: Option<&'a Path>,
    pub hooks: Option<Hooks<'a>>,
    pub placeholder: Option<&'a str>,
}

impl AgentChoice {
    pub fn files(&self, place: &Place) -> Result<(AgentSetup, AgentFiles)> {
        let Seen { home, workspace, cwd, on_host, read, own_file } = *place.seen;
        let situation = Situation {
            agent: self.agent,
            arguments: &self.arguments,
            variables: &|name| lookup(&self.variables, name),
            variable_names: &self.variable_names(),
            read: &|path| read(&on_host(path)),
            own_file: &|path| own_file(&on_host(path)),
            is_there: &|path| {
                let path = on_host(path);
                path.exists()
                    || path.starts_with(on_host(workspace))
                        && path.ancestors().any(Path::is_symlink)
            },
            list: &|path| {
                let names = entries(&on_host(path)).into_iter();
                names.filter_map(|entry| Some(path.join(entry.file_name()?))).collect()
            },
            home,
            apart: place.apart,
            workspace,
            cwd,
            provider: &self.provider,
            mcp_servers: &self.mcp_servers,
            is_passed: &|name| self.is_passed(name),
            placeholder: place.placeholder,
            login: self.login.as_ref().map(|login| &login.file),
            hooks: place.hooks.filter(|_| self.agent.dialect != sandkeep_agents::Dialect::None),
        };
        let mut setup = situation.agent_setup()?;
        let granted =
            self.mcp_servers.iter().filter(|it| it.is_granted).flat_map(|it| &it.programs);
        let mut files = AgentFiles {
            programs: self
                .program
                .iter()
                .chain(granted.filter(|it| own_file(it).is_some()))
                .cloned()
                .collect(),
            shared: Vec::new(),
            files: std::mem::take(&mut setup.files),
        };
        for (source, target) in &setup.belongings {
            for (source, target) in each_entry(on_host(source), resolve_dots(target)) {
                if files.files.iter().all(|(path, _)| *path != target) {
                    hide_tokens(&source, &target, place, &mut files, &mut setup.left_out);
                    files.shared.push((source, target));
                }
            }
        }
        files.shared.extend(setup.shared.iter().map(|path| (on_host(path), resolve_dots(path))));
        let secrets = self.mcp_servers.iter().flat_map(|it| &it.secrets).map(|(name, _)| name);
        let kept = Vec::from_iter(self.provider.keys.iter().map(|it| &it.variable).chain(secrets));
        for name in self.saved.iter().filter_map(|name| name.to_str()) {
            let is_given = setup.env.iter().any(|(given, _)| given == name) || self.is_passed(name);
            if !is_given && kept.iter().all(|it| it.as_str() != name) {
                setup.left_out.push(format!("the variable {name:.40} of your .env"));
            }
        }
        let mut named = HashSet::new();
        setup.left_out.retain(|what| named.insert(what.clone()));
        Ok((setup, files))
    }
}

/// With a last `*`, the entries of those directories. Otherwise the paths themselves, if `source` is there.
fn each_entry(source: PathBuf, target: PathBuf) -> Vec<(PathBuf, PathBuf)> {
    let Some(directory) = source.parent().filter(|_| source.ends_with("*")) else {
        return Vec::from_iter(source.exists().then_some((source, target)));
    };
    let names = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let names = names.filter(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.map(|name| (directory.join(&name), target.with_file_name(name))).collect()
}

/// Covers each file beneath `source` that has a token with a copy that has none.
fn hide_tokens(
    source: &Path,
    target: &Path,
    place: &Place,
    files: &mut AgentFiles,
    left_out: &mut Vec<String>,
) {
    let top = target.parent().and_then(Path::parent).unwrap_or(target);
    let mut pending = vec![(source.to_owned(), target.to_owned(), source.is_dir())];
    while let Some((path, inside, is_directory)) = pending.pop() {
        if !is_directory {
            let name = inside.strip_prefix(top).unwrap_or(&inside);
            let Some(real) = may_hold_token(name).then(|| (place.seen.own_file)(&path)).flatten()
            else {
                continue;
            };
            // What is too large for `read` is searched too. Its copy is empty, since it may be denied as well.
            let copy = match (place.seen.read)(&real) {
                Some(content) => redact(name, &content),
                None => read_settings(&real)
                    .and_then(|content| redact(name, &content))
                    .map(|_| Vec::new()),
            };
            let Some(copy) = copy else { continue };
            left_out
                .push(format!("the secrets in {}", printable(path.as_os_str().as_encoded_bytes())));
            // Natively, `target` is a link to the real file's own path.
            files.files.push((if place.apart.is_some() { inside } else { real }, copy));
        } else if path.ends_with(".git") {
            pending.push((path.join("config"), inside.join("config"), false));
        } else if !path.ends_with("node_modules") {
            for entry in path.read_dir().into_iter().flatten().flatten() {
                let Ok(kind) = entry.file_type() else { continue };
                if !kind.is_symlink() || place.apart.is_none() {
                    pending.push((entry.path(), inside.join(entry.file_name()), kind.is_dir()));
                }
            }
        }
    }
}

/// `path` with no `..` in it, by its spelling.
fn resolve_dots(path: &Path) -> PathBuf {
    let inner = RelPath::root().resolve(path.as_os_str().as_encoded_bytes(), "/".as_ref());
    inner.unwrap_or_default().under("/".as_ref())
}
