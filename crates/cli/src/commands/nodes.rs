use clap::Args;
use sandkeep_operations::sandboxes::{self, NodeItem};
use sandkeep_types::{Result, some_of};

use crate::context::Context;
use crate::output::{Out, age, answer};

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep nodes")]
pub struct Nodes {}

impl Nodes {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (nodes, mut out) = (sandboxes::nodes(&context.client).await?, Out::new());
        if context.json {
            return answer(true, &nodes, "");
        }
        let mut rows = vec![
            ["NAME", "STATE", "STARTED", "SANDBOXES", "RUNS", "VERSION", "ROOTS"].map(String::from),
        ];
        for NodeItem { name, up, started_at, load } in nodes {
            let state = if up { "up" } else { "down" };
            let [sandboxes, runs, version, roots] = load.map_or_else(Default::default, |status| {
                let roots =
                    if status.roots.is_empty() { "any".into() } else { some_of(&status.roots) };
                [status.sandboxes.to_string(), status.live_runs.to_string(), status.version, roots]
            });
            rows.push([
                name.to_string(),
                state.into(),
                started_at.map(age).unwrap_or_default(),
                sandboxes,
                runs,
                version,
                roots,
            ]);
        }
        out.table(&rows)?;
        out.finish()
    }
}
