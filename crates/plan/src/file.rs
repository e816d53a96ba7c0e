//! A plan's file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use sandkeep_types::{Digest, Error, Result, SandboxName, hidden_cause, printable, some_of};
use serde::{Deserialize, Serialize};
use serde_saphyr::Spanned;

use crate::{Resource, ResourceName, ResourceType};

pub const MAX_FILE: usize = 256 << 10;
/// Each boundary is a sandbox, and each step a checkpoint of them all.
const MAX_RESOURCES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The nearest valid name to the one that is written.
    pub name: SandboxName,
    /// With their paths as they are written.
    pub resources: BTreeMap<ResourceName, Resource>,
    /// In the order of their phases.
    pub steps: Vec<PlanStep>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Execute,
    Verify,
    /// Once the staged changes have been merged.
    Apply,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PlanStep {
    /// Unless given, such as `verify-2`.
    pub name: String,
    pub phase: Phase,
    pub on: ResourceName,
    #[serde(flatten)]
    pub work: Work,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// A script for `sh`.
    Run(String),
    /// A prompt.
    Agent(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: String,
    resources: BTreeMap<ResourceName, Spanned<ResourceEntry>>,
    steps: Option<Vec<Spanned<StepEntry>>>,
    verify: Option<Vec<Spanned<StepEntry>>>,
    apply: Option<Vec<Spanned<StepEntry>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ResourceEntry {
    #[serde(rename = "type")]
    kind: ResourceType,
    path: Option<PathBuf>,
    image: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepEntry {
    name: Option<String>,
    on: String,
    run: Option<String>,
    agent: Option<String>,
}

fn fault<T>(at: &Spanned<T>, what: impl fmt::Display) -> Error {
    Error::failed(format!("line {}: {what}", at.referenced.line()))
}

impl Plan {
    /// What a plan is kept and found under. Where that would change more than the spaces of `text`, it ends in a
    /// digest, since a rollback by name must not find another plan.
    pub fn name_for(text: &str) -> SandboxName {
        if let Ok(name) = text.parse() {
            return name;
        }
        let name = SandboxName::derive(text, 1);
        if name.as_str() == text.replace(' ', "-") {
            return name;
        }
        let marked = format!("{name}-{:.8}", Digest::of(text.as_bytes()));
        marked.parse().unwrap_or(name)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE {
            return Err(Error::refused(format!("it is larger than {} KiB", MAX_FILE >> 10)));
        }
        let file: File = serde_saphyr::from_slice(bytes).map_err(|cause| Error {
            hint: hidden_cause(bytes),
            ..Error::failed(cause.to_string())
        })?;
        if !(1..=MAX_RESOURCES).contains(&file.resources.len()) {
            return Err(Error::refused(format!("a plan has from 1 to {MAX_RESOURCES} resources")));
        }
        let resources =
            file.resources.iter().map(|(name, entry)| Ok((name.clone(), resource(entry)?)));
        let name = Self::name_for(&file.name);
        let mut plan =
            Self { name, resources: resources.collect::<Result<_>>()?, steps: Vec::new() };
        for (phase, prefix, entries) in [
            (Phase::Execute, "step", &file.steps),
            (Phase::Verify, "verify", &file.verify),
            (Phase::Apply, "apply", &file.apply),
        ] {
            for (number, entry) in (1..).zip(entries.iter().flatten()) {
                let step = plan.step(phase, format!("{prefix}-{number}"), entry)?;
                plan.steps.push(step);
            }
        }
        Ok(plan)
    }

    fn step(
        &self,
        phase: Phase,
        default_name: String,
        entry: &Spanned<StepEntry>,
    ) -> Result<PlanStep> {
        let StepEntry { name, on, run, agent } = &entry.value;
        let name = name.as_ref().map_or(default_name, |name| format!("{:.100}", printable(name)));
        if self.steps.iter().any(|step| step.name == name) {
            return Err(fault(entry, format!("another step is called `{name}`")));
        }
        let on =
            self.resources.keys().find(|known| known.as_str() == on).cloned().ok_or_else(|| {
                let known = some_of(&Vec::from_iter(self.resources.keys()));
                fault(entry, format!("there is no resource `{}`", printable(on)))
                    .hint(format!("the plan has {known}"))
            })?;
        let work = match (run.clone(), agent.clone()) {
            (Some(script), None) => Work::Run(script),
            (None, Some(prompt)) => Work::Agent(prompt),
            _ => return Err(fault(entry, "a step has either `run` or `agent`")),
        };
        Ok(PlanStep { name, phase, on, work })
    }
}

fn resource(entry: &Spanned<ResourceEntry>) -> Result<Resource> {
    let ResourceEntry { kind, path, image } = &entry.value;
    if image.is_some() != (*kind == ResourceType::ContainerInstance) {
        return Err(fault(
            entry,
            "a container-instance needs an `image`, and no other type has one",
        ));
    }
    let path = path.clone().or(kind.is_a(ResourceType::ContainerInstance).then(|| ".".into()));
    Ok(Resource {
        kind: *kind,
        path: path.ok_or_else(|| fault(entry, format!("a {kind} needs a `path`")))?,
        image: image.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: &str = "name: up grade\nresources:\n  app: {type: git-checkout, path: .}\n";

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let text =
            format!("{START}apply: [{{on: app, agent: go}}]\nsteps:\n  - {{on: app, run: true}}\n");
        let plan = Plan::parse(text.as_bytes()).unwrap();
        let steps = plan.steps.iter().map(|step| (step.name.as_str(), &step.work));
        assert!(
            steps.eq([
                ("step-1", &Work::Run("true".into())),
                ("apply-1", &Work::Agent("go".into()))
            ])
        );
        let saved = format!("\u{feff}# mine\n\n{text}verify:\n").replace('\n', "\r\n");
        assert_eq!(Plan::parse(saved.as_bytes()).unwrap(), plan);
    }

    #[test]
    fn names_in_any_script_and_of_any_length_stay_apart() {
        let long = "a".repeat(60);
        for pair in [
            ["更新", "回滚"],
            ["é", "è"],
            ["to C++", "to C#!"],
            [&format!("{long}1"), &format!("{long}2")],
        ] {
            assert_ne!(Plan::name_for(pair[0]), Plan::name_for(pair[1]));
        }
        assert_eq!(Plan::name_for("up grade").as_str(), "up-grade");
    }

    #[test]
    fn a_mistake_is_shown_with_its_line() {
        for (line, cause) in [
            ("  b: {type: git-chekout, path: .}", "git-checkout"),
            ("  b: {type: fs-file}", "needs a `path`"),
            ("  app: {type: fs-file, path: a}", "app"),
            ("steps: [{on: other, run: a}]", "no resource `other`"),
            ("steps: [{on: app}]", "either"),
            ("steps: [{on: app, run: a, name: x}, {on: app, run: b, name: x}]", "another step"),
            ("verfy: []", "verify"),
        ] {
            let message = Plan::parse(format!("{START}{line}").as_bytes()).unwrap_err().message;
            assert!(message.contains("line 4") && message.contains(cause), "{message}");
        }
    }
}
