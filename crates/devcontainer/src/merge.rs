//! A file over its image's `devcontainer.metadata` label, which holds its features' settings too.

use std::collections::BTreeSet;

use sandkeep_types::{Error, HostPath, Result};

use crate::json::{Node, last_of_each};
use crate::mount::anonymous;
use crate::settings::{ON_CREATE, ON_START, Settings, shell};
use crate::variables::Variables;
use crate::{
    Ask, Command, ContainerMount, Definition, Devcontainer, HostFacts, Image, MountSource, Origin,
    Privileges, Stage, Text, ask,
};

const LABEL: &str = "devcontainer.metadata";

#[derive(Clone, Debug)]
pub struct Merged {
    pub definition: Definition,
    /// What was skipped, and why.
    pub warnings: Vec<String>,
    /// All that is asked apart from the definition.
    asked: BTreeSet<Ask>,
    /// The volumes that have a name, which the engine may know.
    named: BTreeSet<String>,
}

impl Devcontainer {
    /// Before a build there is no image: the default one gives what the file alone asks.
    pub fn merge(&self, image: &Image, host: HostFacts) -> Result<Merged> {
        let variables = Variables::new(host, Some(self.folder_variable.clone()));
        let label = image.labels.get(LABEL).map_or(Ok(Vec::new()), |text| label(text, &variables));
        let label = label.map_err(|error| error.context(format!("the image's label {LABEL}")))?;
        let layers: Vec<_> = label.iter().chain([&self.settings, &self.run_args]).collect();

        let container_user = last(&layers, |one| &one.container_user).or(image.user.clone());
        let entrypoints = layers.iter().filter_map(|one| one.entrypoint.clone().map(shell));
        let keeps_command = last(&layers, |one| &one.override_command) == Some(false);
        let command = (keeps_command && !image.command.is_empty())
            .then(|| image.command.iter().map(Text::plain).collect());
        let daemons =
            entrypoints.chain(command).map(|argv| Command { argv, user: container_user.clone() });
        let definition = Definition {
            origin: Origin::Devcontainer(host.file.clone()),
            workspace_at: self.workspace_at.clone(),
            folder: self.folder.clone(),
            user: last(&layers, |one| &one.remote_user).or(container_user.clone()),
            adopt_ids: last(&layers, |one| &one.adopt_ids).unwrap_or(true),
            env: env(image, &layers),
            mounts: self.mounts(image, &layers)?,
            ports: union(&layers, |one| &one.ports),
            on_create: stages(&layers, &ON_CREATE),
            daemons: daemons.collect(),
            on_start: stages(&layers, &ON_START),
            privileges: Privileges {
                privileged: layers.iter().any(|one| one.privileges.privileged),
                capabilities: union(&layers, |one| &one.privileges.capabilities),
                security_options: union(&layers, |one| &one.privileges.security_options),
                ..self.run_args.privileges.clone()
            },
        };
        let named = definition
            .volumes()
            .filter(|(name, target)| anonymous(target) != MountSource::Volume(name.to_string()))
            .map(|(name, _)| name.clone());
        let of_label = label.iter().flat_map(|one| &one.warnings);
        let of_label = of_label.map(|warning| format!("the image's label: {warning}"));
        let of_file = self.settings.warnings.iter().chain(&self.run_args.warnings).cloned();
        let mut asked = ask::of_file(self);
        asked.extend(variables.taken.into_inner().into_iter().map(Ask::Variable));
        let (named, warnings) = (named.collect(), of_file.chain(of_label).collect());
        Ok(Merged { definition, warnings, asked, named })
    }

    /// Of those with one target, the last. Each comes after those that it lies in.
    fn mounts(&self, image: &Image, layers: &[&Settings]) -> Result<Vec<ContainerMount>> {
        let declared = image.volumes.iter().filter_map(|target| HostPath::new(target).ok());
        let declared = declared
            .filter(|target| *target != self.workspace_at)
            .map(|target| ContainerMount { source: anonymous(&target), target, read_only: false });
        let all = declared.chain(layers.iter().flat_map(|one| one.mounts.clone()));
        let mut mounts = last_of_each(all.collect(), |mount| mount.target.clone());
        if mounts.iter().any(|mount| mount.target == self.workspace_at) {
            let at = &self.workspace_at;
            return Err(Error::refused(format!("a mount at {at} would hide the workspace"))
                .hint("give it another target, or move the workspace with `workspaceMount`"));
        }
        mounts.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(mounts)
    }
}

impl Merged {
    /// Ask the engine about each, and call [`Self::mark_foreign`] for those that it has.
    pub fn named_volumes(&self) -> Vec<String> {
        self.named.iter().cloned().collect()
    }

    pub fn mark_foreign(&mut self, volume: &str) {
        for mount in &mut self.definition.mounts {
            if matches!(&mount.source, MountSource::Volume(name) if name == volume) {
                mount.source = MountSource::ForeignVolume(volume.to_owned());
            }
        }
    }

    /// All that needs trust.
    pub fn asks(&self) -> BTreeSet<Ask> {
        &self.asked | &ask::of_definition(&self.definition)
    }
}

fn label(text: &str, variables: &Variables) -> Result<Vec<Settings>> {
    let entry = |entry: &Node| {
        let entrypoint = entry.get("entrypoint").map(|at| variables.text(at, at.string()?));
        Ok(Settings { entrypoint: entrypoint.transpose()?, ..Settings::read(entry, variables)? })
    };
    if text.is_empty() {
        return Ok(Vec::new());
    }
    Node::parse(text.as_bytes())?.one_or_many().iter().map(entry).collect()
}

fn last<T: Clone>(layers: &[&Settings], of: impl Fn(&Settings) -> &Option<T>) -> Option<T> {
    layers.iter().rev().find_map(|one| of(one).clone())
}

fn union<T: Clone + Ord>(layers: &[&Settings], of: impl Fn(&Settings) -> &Vec<T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    layers.iter().flat_map(|one| of(one)).filter(|item| seen.insert(*item)).cloned().collect()
}

fn stages(layers: &[&Settings], names: &[&str]) -> Vec<Stage> {
    let all = || layers.iter().flat_map(|one| &one.stages);
    names.iter().flat_map(|name| all().filter(move |stage| stage.name == *name)).cloned().collect()
}

fn env(image: &Image, layers: &[&Settings]) -> Vec<(String, Text)> {
    let of_image = image.env.iter().map(|(name, value)| (name.clone(), Text::plain(value)));
    let container = layers.iter().flat_map(|one| one.container_env.clone());
    let container = last_of_each(container.collect(), |(name, _)| name.clone());
    let remote = layers.iter().flat_map(|one| one.remote_env.clone());
    let remote = last_of_each(remote.collect(), |(name, _)| name.clone());
    let remote = remote.into_iter().filter_map(|(name, value)| Some((name, value?)));
    of_image.chain(container).chain(remote).collect()
}
