//! A bounded load on a cluster that nothing else uses. `docs/performance.md` has the method.
//!
//!     eval "$(cargo xtask cluster up --dir "$(mktemp -d)")"
//!     cargo run --release --example load

use std::error::Error;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkeep_agents::{CallEffect, ToolCall};
use sandkeep_client::protocol::event::{EventData, ToolAllowed};
use sandkeep_client::protocol::guard::Judge;
use sandkeep_client::protocol::runtime::{Create, Sandbox};
use sandkeep_client::protocol::subject::{self, ALL_EVENTS};
use sandkeep_client::{Client, Launch, new_workspace};
use sandkeep_config::Environment;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SANDBOXES: usize = 200;
const LIVE: usize = 50;
const RATES: [u32; 6] = [500, 1000, 2000, 3000, 5000, 10_000];
/// The processes whose processor time is shown, by their names in `/proc`.
const PARTS: [&str; 3] = ["nats-server", "sandkeep-guard", "load"];
const SECONDS: u32 = 4;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = Client::connect(Launch::Program("sandkeep".into())).await?;
    client.environment().nats_url.as_ref().ok_or("SANDKEEP_NATS_URL is not set")?;
    let (nodes, start) = (client.nodes().await?, Instant::now());
    let create = async |number: usize| -> Result<Sandbox> {
        let client = client.on_node(&nodes[number % nodes.len()].name);
        let name: sandkeep_types::SandboxName =
            format!("load-{}-{number}", std::process::id()).parse()?;
        let reserved = client.reserve(&name, &Default::default()).await?;
        let workspace = new_workspace(&reserved.path)?;
        Ok(client
            .call(Create { name, workspace, container: None, settings: Default::default() })
            .await?)
    };
    let sandboxes: Vec<_> =
        stream::iter(0..SANDBOXES).map(create).buffered(8).try_collect().await?;
    println!("made {SANDBOXES} sandboxes in {:.1?}", start.elapsed());

    let start = Instant::now();
    let live: Vec<_> =
        stream::iter(&sandboxes[..LIVE]).map(begin).buffered(8).try_collect().await?;
    println!("started {LIVE} runs in {:.1?}", start.elapsed());
    let mut requests = Vec::new();
    for sandbox in &sandboxes[..LIVE] {
        requests.push(request(&client.on_node(&sandbox.node), sandbox).await?);
    }
    for rate in RATES {
        judge_at(&client, &requests, rate).await?;
    }
    append_directly(&client, &requests).await?;
    for mut run in live {
        if !run.wait().await?.success() {
            return Err("a run failed".into());
        }
    }
    Ok(())
}

/// A run that lasts until its stdin is closed.
async fn begin(sandbox: &Sandbox) -> Result<Child> {
    let mut command = Command::new("sandkeep");
    command.args(["-n", sandbox.name.as_str(), "run", "--", "sh", "-c", "echo; exec cat"]);
    let mut run =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    run.stdout.as_mut().ok_or("it has no output")?.read_u8().await?;
    Ok(run)
}

async fn request(client: &Client, sandbox: &Sandbox) -> Result<Judge> {
    let file = sandkeep_types::HostPath::new(sandbox.workspace.join("src/main.rs"))?;
    let target = sandkeep_agents::CallTarget {
        access: sandkeep_agents::PathUse::Write,
        spelt: file.clone(),
        real: file,
    };
    let call = ToolCall {
        agent: "claude".parse()?,
        tool: "Edit".into(),
        key: "load".into(),
        argument: "src/main.rs".into(),
        effect: CallEffect::Named,
        targets: vec![target],
        urls: Vec::new(),
        script: None,
    };
    let stack = sandkeep_supervisor::Sources::of(client, sandbox).await?.stack_for_guard();
    Ok(Judge { sandbox: sandbox.about(), call, stack, confined: None, patience: Duration::ZERO })
}

/// Each latency counts from when its request was due, so a backlog shows.
async fn judge_at(client: &Client, requests: &[Judge], rate: u32) -> Result<()> {
    let before = client.link().end().await?;
    let spent = processor_times()?;
    let (start, total) = (tokio::time::Instant::now(), rate * SECONDS);
    let lanes = requests.iter().zip(0..).map(async |(request, lane): (_, u32)| -> Result<_> {
        let mut latencies = Vec::new();
        for number in (lane..total).step_by(requests.len()) {
            let due = start + Duration::from_secs(1) * number / rate;
            tokio::time::sleep_until(due).await;
            client.call(request.clone()).await?.map_or(Ok(()), |denial| Err(denial.to_string()))?;
            latencies.push(due.elapsed());
        }
        Ok(latencies)
    });
    let mut latencies = try_join_all(lanes).await?.concat();
    let reached = f64::from(total) / start.elapsed().as_secs_f64();
    let costs = costs_since(spent, total)?;
    latencies.sort();
    let events = client.link().events_after(ALL_EVENTS, &before, false).await?;
    let on_record = events
        .try_fold(0, async |sum, one| Ok(sum + u32::from(one.header.kind == "tool.allowed")))
        .await?;
    let [median, p99] = [50, 99].map(|percent| latencies[latencies.len() * percent / 100]);
    println!(
        "asked {rate}/s, got {reached:.0}/s: median {median:.1?}, p99 {p99:.1?}, {on_record} of {total} on record; {costs}"
    );
    if on_record == total { Ok(()) } else { Err("a verdict is not on record".into()) }
}

/// What NATS itself can take: the same events from as many writers, with no request and no verdict.
async fn append_directly(client: &Client, requests: &[Judge]) -> Result<()> {
    let url = std::env::var("SANDKEEP_GUARD_URL").map_err(|_| "SANDKEEP_GUARD_URL is not set")?;
    let environment = Environment { nats_url: Some(url), ..client.environment().clone() };
    let guard = Client::connect_to(environment, Launch::Program("sandkeep".into())).await?;
    let (spent, start) = (processor_times()?, Instant::now());
    let lanes = requests.iter().map(async |Judge { sandbox, .. }| -> Result<u32> {
        let allowed = subject::event(sandbox.id, ToolAllowed::TYPE);
        let bus = guard.link().bus();
        let record = bus.last(&allowed.try_into()?).await?.ok_or("it has no verdict")?;
        let mut count = 0;
        while start.elapsed().as_secs() < SECONDS.into() {
            bus.append(&record.subject, record.payload.clone(), sandkeep_bus::Expect::Any).await?;
            count += 1;
        }
        Ok(count)
    });
    let total: u32 = try_join_all(lanes).await?.iter().sum();
    let rate = f64::from(total) / start.elapsed().as_secs_f64();
    println!("NATS alone took {rate:.0}/s; {}", costs_since(spent, total)?);
    Ok(())
}

/// Of each of [`PARTS`], in the kernel's ticks of 10 ms.
fn processor_times() -> Result<[u64; 3]> {
    let mut sums = [0; 3];
    for process in std::fs::read_dir("/proc")? {
        let stat = std::fs::read_to_string(process?.path().join("stat")).unwrap_or_default();
        for (name, sum) in PARTS.iter().zip(&mut sums) {
            let fields = stat.split_once(&format!(" ({name}) ")).map_or("", |(_, rest)| rest);
            *sum += fields.split(' ').skip(11).take(2).flat_map(str::parse::<u64>).sum::<u64>();
        }
    }
    Ok(sums)
}

fn costs_since(before: [u64; 3], events: u32) -> Result<String> {
    let each = PARTS.iter().zip(processor_times()?).zip(before).map(|((name, now), before)| {
        format!("{name} {} µs", now.saturating_sub(before) * 10_000 / u64::from(events.max(1)))
    });
    Ok(each.collect::<Vec<_>>().join(", "))
}
