//! This program's other role: a supervisor that the test gives orders to.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, thread};

use rustix::process::{DumpableBehavior, Gid, Uid};
use sandkeep_confine::Launcher;
use sandkeep_egress::{Pin, Proxy, ProxySetup, Publish, Site};
use sandkeep_hostview::{RunGrants, Spec};
use sandkeep_policy::{Layer, LayerName, Policy};
use sandkeep_types::{HostPath, Result};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

/// Holds the wishes, and makes this program a supervisor.
pub const SUPERVISE: &str = "SANDKEEP_TEST_SUPERVISE";
pub const ORDINARY_ID: u32 = 54321;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wishes {
    pub top: PathBuf,
    pub switch_user: bool,
    pub env: BTreeMap<String, String>,
    /// The sections of a layer beside the base.
    pub policy: String,
    pub pins: Vec<Pin>,
    /// The queue holds this many decisions, and is read only at the end or on order.
    pub stalled_queue: Option<usize>,
    pub script: String,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Policy(String),
    Publish(Publish),
    Drain,
}

fn compile(sections: &str) -> Result<Arc<Policy>> {
    let base = sandkeep_policy_formats::base();
    let content = format!("preset: {{name: test}}\n{sections}");
    let layer = Layer { name: LayerName::derive("test"), content, ..base.clone() };
    sandkeep_policy_formats::compile(&[base, layer]).map(Arc::new)
}

pub fn supervise_if_asked() {
    let Ok(wishes) = std::env::var(SUPERVISE) else { return };
    let wishes: Wishes = serde_json::from_str(&wishes).unwrap();
    let orders = UnixStream::connect(wishes.top.join("orders")).ok();
    if wishes.switch_user {
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_gid(Gid::from_raw(ORDINARY_ID)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(ORDINARY_ID)).unwrap();
        // An `exec` would do this. Without it our own files in /proc stay root's.
        rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable).unwrap();
    }
    let code = supervise(&wishes, orders).inspect_err(|error| eprintln!("{error:?}"));
    std::process::exit(code.unwrap_or(125).into());
}

fn supervise(wishes: &Wishes, orders: Option<UnixStream>) -> Result<u8> {
    let launcher = Launcher::fork()?;
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let (policy, path) = (compile(&wishes.policy)?, |name| HostPath::new(wishes.top.join(name)));
    let passed = wishes.env.keys().filter(|name| name.starts_with("T_"));
    let spec = Spec {
        seen_at: None,
        container: None,
        workspace: path("work")?,
        cwd: path("work")?,
        argv: ["sh", "-ec", &wishes.script].map(Into::into).into(),
        env: wishes.env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        home: Some(path("home")?),
        private_dir: path("private")?,
        hidden: Vec::new(),
        policy: &policy,
        grants: RunGrants {
            env: passed.map(|name| (name.into(), None)).collect(),
            ..RunGrants::default()
        },
        limits: Default::default(),
        git_user: Vec::new(),
        obeyed: Vec::new(),
        hosted_at: None,
        other_workspaces: Vec::new(),
        has_broker: false,
    };
    let egress = ProxySetup::new(Arc::clone(&policy), &spec.env, &wishes.pins, Site::Native)?;
    let mut view = sandkeep_hostview::build(&spec)?;
    let feed = Site::Native.feed();
    view.fit(egress.plan_additions()?)?;
    let prepared = launcher.prepare(view.plan.clone())?;
    let (sink, mut decisions) = tokio::sync::mpsc::channel(wishes.stalled_queue.unwrap_or(1024));
    let proxy = egress.start(prepared.network(), prepared.feed(&feed), sink, runtime.handle())?;

    let (drain, may_drain) = std::sync::mpsc::channel();
    let is_stalled = wishes.stalled_queue.is_some();
    let recorder = thread::spawn(move || {
        is_stalled.then(|| may_drain.recv());
        std::iter::from_fn(|| decisions.blocking_recv()).collect::<Vec<_>>()
    });
    if let Some(orders) = orders {
        let (proxy, runtime, drain) = (proxy.clone(), runtime.handle().clone(), drain.clone());
        thread::spawn(move || obey(&orders, &proxy, &runtime, || _ = drain.send(())));
    }
    let outcome = prepared.run()?;
    runtime.block_on(proxy.stop());
    let _ = drain.send(());
    fs::write(path("decisions")?, serde_json::to_vec(&recorder.join().unwrap()).unwrap()).unwrap();
    fs::write(path("status")?, fs::read("/proc/self/status").unwrap()).unwrap();
    Ok(outcome.end.exit_code())
}

fn obey(mut orders: &UnixStream, proxy: &Proxy, runtime: &Handle, drain: impl Fn()) {
    for line in BufReader::new(orders).lines().map_while(std::io::Result::ok) {
        let answer = match serde_json::from_str(&line).unwrap() {
            Order::Policy(sections) => {
                runtime.block_on(proxy.set_policy(compile(&sections).unwrap()));
                String::new()
            }
            Order::Publish(port) => {
                proxy.publish(port).map_or_else(|e| e.message, |at| at.to_string())
            }
            Order::Drain => {
                drain();
                String::new()
            }
        };
        writeln!(orders, "{answer}").unwrap();
    }
}
