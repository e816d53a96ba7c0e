//! The page that lists every live run and fork, in all sandboxes.

use sandkeep_operations::runs::{self, Activity};
use sandkeep_types::{Result, count};
use tokio::sync::watch;

use super::state::News;
use super::text::{Line, PLAIN, line};
use super::{Source, TICK};
use crate::output::{YELLOW, quoted};

/// Reads the list anew for as long as the page is open.
pub async fn follow(source: &Source, mut is_open: watch::Receiver<bool>) -> Result<()> {
    while is_open.wait_for(|is_open| *is_open).await.is_ok() {
        let read = runs::activities(&source.context.client).await;
        source.tell(read.map_or_else(News::Failed, News::Runs)).await;
        tokio::time::sleep(TICK).await;
    }
    Ok(())
}

pub fn is_same(a: &Activity, b: &Activity) -> bool {
    let key = |one: &Activity| (one.sandbox.id, one.run.as_ref().map(|run| run.run));
    key(a) == key(b)
}

pub fn label(Activity { sandbox, run, is_fork, approvals }: &Activity) -> Line {
    let (style, condition) = match run {
        _ if *approvals > 0 => (YELLOW, format!("{} to approve", count(*approvals, "call"))),
        Some(run) if run.detached => (PLAIN, "detached".into()),
        Some(_) => (PLAIN, "running".into()),
        None => (YELLOW, "ended; to review".into()),
    };
    let name = format!("{}{}", sandbox.name, if *is_fork { " (fork)" } else { "" });
    let command = run.iter().flat_map(|run| &run.command).map(quoted);
    line(
        style,
        format!("{name:24} {condition:19} {}", Vec::from_iter(command).join(" ")).trim_end(),
    )
}
