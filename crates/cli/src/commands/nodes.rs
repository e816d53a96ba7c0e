use clap::Args;
use sandkeep_client::Node;
use sandkeep_types::{Result, some_of};
use serde_json::json;

use crate::context::Context;
use crate::output::{Out, age};

#[derive(Args)]
#[command(after_help = "Example:\n  sandkeep nodes")]
pub struct Nodes {}

impl Nodes {
    pub async fn execute(self, context: &mut Context) -> Result<u8> {
        let (nodes, mut out) = (context.client.nodes().await?, Out::new());
        if context.json {
            let item = |Node { name, started_at, status }: &Node| {
                let mut item =
                    status.as_ref().map_or_else(|| json!({ "name": name }), |status| json!(status));
                (item["up"], item["started_at"]) = (json!(status.is_some()), json!(started_at));
                item
            };
            out.json(&nodes.iter().map(item).collect::<Vec<_>>())?;
            return out.finish();
        }
        let mut rows = vec![
            ["NAME", "STATE", "STARTED", "SANDBOXES", "RUNS", "VERSION", "ROOTS"].map(String::from),
        ];
        for Node { name, started_at, status } in nodes {
            let state = if status.is_some() { "up" } else { "down" };
            let [sandboxes, runs, version, roots] =
                status.map_or_else(Default::default, |status| {
                    let roots =
                        if status.roots.is_empty() { "any".into() } else { some_of(&status.roots) };
                    [
                        status.sandboxes.to_string(),
                        status.live_runs.to_string(),
                        status.version,
                        roots,
                    ]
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
