//! Presets for the registries that a project fetches from.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdin};
use std::path::Path;

use clap::Args;
use sandkeep_client::Client;
use sandkeep_client::protocol::policy::{Change, Get, user_wide};
use sandkeep_client::protocol::runtime::Enforce;
use sandkeep_policy::Layer;
use sandkeep_policy_formats::{builtin, rules};
use sandkeep_types::{RelPath, Result, some_of};
use serde_json::json;

use super::policy::report_enforced;
use crate::context::{Context, cwd};
use crate::output::{BOLD, DIM, Out, answer};
use crate::question::agrees;

/// Each preset, and the files that call for it. Some tools have only a manifest.
const SIGNS: [(&str, &str); 6] = [
    ("cargo", "Cargo.lock"),
    ("go", "go.sum"),
    ("maven", "gradle.lockfile build.gradle build.gradle.kts pom.xml"),
    ("npm", "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb"),
    ("pypi", "uv.lock poetry.lock pdm.lock pylock.toml Pipfile.lock requirements.txt"),
    ("rubygems", "Gemfile.lock"),
];
/// What lies in these is other people's.
const FOREIGN: [&str; 5] = ["node_modules", "target", "third_party", "vendor", "venv"];
/// Enough for a monorepo's `packages/NAME`.
const DEPTH: usize = 2;

/// Propose presets for this project, from its lock files
///
/// It looks at the top of the project and two levels down. On a terminal it asks before it adds
/// them; elsewhere it only proposes, unless you give --yes.
#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep init\n  sandkeep init --yes")]
pub struct Init {
    /// Add them without asking
    #[arg(short, long)]
    yes: bool,
}

struct Proposal {
    layer: Layer,
    files: Vec<RelPath>,
    /// The policy had it before.
    present: bool,
}

impl Init {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (workspace, sandbox) = match context.find().await? {
            Some(sandbox) => (sandbox.workspace, sandbox.id),
            // A new sandbox starts with the user-wide layers.
            None => (Client::default_workspace(&cwd()?)?.path, user_wide().id),
        };
        let proposals = propose(&workspace, &context.client.call(Get { sandbox }).await?.layers)?;
        let new = proposals.iter().filter(|one| !one.present);
        let add: Vec<_> = new.map(|one| one.layer.clone()).collect();
        let names = some_of(&add.iter().map(|layer| &layer.name).collect::<Vec<_>>());
        if !context.json {
            print(&proposals)?;
        }
        let can_ask = !context.json && stdin().is_terminal();
        let agreed = !add.is_empty() && (self.yes || can_ask && agrees(&format!("add {names}?"))?);
        let outcome = if agreed {
            let (sandbox, client) = (context.find_or_create().await?, &context.client);
            let (remove, dry_run) = Default::default();
            client.call(Change { sandbox: sandbox.about(), add, remove, dry_run }).await?;
            report_enforced(&client.call(Enforce { sandbox: sandbox.id }).await?, true)?;
            let show = context.suggest("policy show");
            format!("Added {names} to the policy of {}; {show} has the rules", sandbox.name)
        } else if proposals.is_empty() {
            let list = context.suggest("policy list --available");
            format!("Found no lock file in {workspace}; {list} has the presets")
        } else if add.is_empty() {
            "The policy already has all that".to_owned()
        } else {
            format!("Nothing was changed; {} adds {names}", context.suggest("init --yes"))
        };
        let item = |Proposal { layer, files, present }: &Proposal| json!({ "name": layer.name, "files": files, "in_policy": *present || agreed });
        let presets: Vec<_> = proposals.iter().map(item).collect();
        let value = json!({ "workspace": workspace, "presets": presets, "changed": agreed });
        answer(context.json, &value, outcome)
    }
}

fn propose(workspace: &Path, layers: &[Layer]) -> Result<Vec<Proposal>> {
    let mut found = BTreeMap::new();
    search(workspace, workspace, DEPTH, &mut found);
    let proposal = |(preset, mut files): (_, Vec<_>)| {
        let layer = builtin(preset)?;
        files.sort();
        Ok(Proposal { present: layers.iter().any(|one| one.name == layer.name), layer, files })
    };
    found.into_iter().map(proposal).collect()
}

/// Reads only names, and enters no link.
fn search(top: &Path, at: &Path, depth: usize, found: &mut BTreeMap<&str, Vec<RelPath>>) {
    for entry in at.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let name = &*name.to_string_lossy();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            if depth > 0 && !name.starts_with('.') && !FOREIGN.contains(&name) {
                search(top, &entry.path(), depth - 1, found);
            }
        } else if let Some((preset, _)) =
            SIGNS.iter().find(|(_, files)| files.split(' ').any(|file| file == name))
        {
            found.entry(preset).or_default().extend(RelPath::within(&entry.path(), top));
        }
    }
}

fn print(proposals: &[Proposal]) -> Result<()> {
    let mut out = Out::new();
    for Proposal { layer, files, present } in proposals {
        let name = out.paint(BOLD, format!("{:10}", layer.name.as_str()));
        let present = if *present { "; in the policy already" } else { "" };
        out.line(format!("{name}{}", rules(layer)?.description))?;
        out.line(out.paint(DIM, format!("{:10}for {}{present}", "", some_of(files))))?;
    }
    out.flush()
}
