//! A run in namespaces of its own, on this machine's kernel.

use std::env;

use async_trait::async_trait;
use sandkeep_confine::{
    BrokerRules, Building, Launcher, Mount, MountAccess, MountKind, why_no_broker,
};
use sandkeep_egress::{ProxySetup, Site};
use sandkeep_hostview::View;
use sandkeep_journal::Directory;
use sandkeep_policy::Policy;
use sandkeep_types::{Error, HostPath, IoContext, RelPath, Result, printable};

use crate::access_map::AccessMap;
use crate::agent::bind;
use crate::backend::{AgentPlace, Backend, Prepared, Starting, add_guards};
use crate::{Connections, Job, Opened, Ran, stored};

/// Where the sandbox has the program that an agent's hooks run.
const HOOK_PROGRAM: &str = "/run/sandkeep-agent/sandkeep";

#[derive(Default)]
pub struct Native {
    building: Option<Result<Building>>,
}

fn seen_at(view: &View, workspace: &HostPath) -> Result<HostPath> {
    view.relocation.as_ref().map_or(Ok(workspace.clone()), |it| HostPath::new(&it.seen_at))
}

#[async_trait(?Send)]
impl Backend for Native {
    fn site(&self) -> Site {
        Site::Native
    }

    fn own_view(&self, _: &Job, _: &Policy) -> Option<sandkeep_hostview::ContainerView> {
        None
    }

    fn has_broker(&self) -> bool {
        why_no_broker().is_none()
    }

    fn why_no_broker(&self) -> Option<&'static str> {
        why_no_broker()
    }

    fn agent_place(&self) -> Result<AgentPlace> {
        let own = env::current_exe().and_then(|path| path.canonicalize());
        let own = own.cannot(|| "find Sandkeep's own program, for the hooks")?;
        Ok(AgentPlace {
            hook_program: HOOK_PROGRAM.into(),
            hook_mount: Some(bind(own, HOOK_PROGRAM.into(), MountAccess::Read)?),
            scratch: None,
            has_host_tools: true,
        })
    }

    fn prepare(&mut self, starting: Starting, launcher: Result<Launcher>) -> Result<Prepared> {
        let Starting { client, job, run, inputs, view } = starting;
        let (mut launcher, workspace) = (launcher?, &job.sandbox.workspace);
        let records = self.has_broker().then(|| Directory::of(&inputs.private.path, run));
        if let Some(records) = &records {
            let questions =
                launcher.record_writes(&seen_at(view, workspace)?, view.roots.clone(), records)?;
            tokio::spawn(stored::answer_questions(client.clone(), job.sandbox.id, run, questions));
        }
        let init = launcher.init()?;
        // The guards within the workspace depend on what the checkpoint finds.
        let mut outside = view.plan.clone();
        outside.guards.retain(|guard| !guard.path.starts_with(workspace));
        view.relocation.iter().try_for_each(|it| it.apply(&mut outside))?;
        self.building = Some(launcher.build(outside));
        Ok(Prepared { init, records, needs: None })
    }

    /// If the mounts failed, runtime has seen only that pid 1 is gone.
    fn abandon(&mut self) -> Option<Error> {
        self.building.take()?.and_then(|it| it.guard(Vec::new(), BrokerRules::default())).err()
    }

    async fn run(&mut self, opened: &Opened, view: &View, egress: ProxySetup) -> Result<Ran> {
        let building = self
            .building
            .take()
            .unwrap_or_else(|| Err(Error::failed("the sandbox was never prepared")))?;
        let mut plan = view.plan.clone();
        let Opened { job, inputs, started, observer, .. } = *opened;
        let workspace = &job.sandbox.workspace;
        // They were mounted before the run was on record, when nothing kept a rebuild away.
        let is_gone = |mount: &Mount| matches!(&mount.kind, MountKind::Overlay { upper, .. } if !upper.exists());
        if plan.mounts.iter().any(is_gone) {
            return Err(Error::conflict("the sandbox was rebuilt while the run was starting")
                .hint("run the command again"));
        }
        add_guards(&mut plan, workspace, &started.guards)?;
        let access_map = AccessMap::native(&plan, view.relocation.clone());
        let mut rules = started.rules.clone();
        let mounted =
            plan.guards.iter().map(|it| &it.path).chain(plan.mounts.iter().map(|it| &it.target));
        let mounted = mounted.filter(|path| !view.roots.contains(path));
        rules.split_around(
            mounted
                .filter_map(|path| RelPath::covered(path, workspace, &view.roots))
                .filter(|path| !path.is_root()),
        );
        plan.guards.retain(|guard| guard.path.starts_with(workspace));
        rules.allow_hosts(inputs.policy.granted_hosts());
        view.relocation.iter().try_for_each(|it| it.apply(&mut plan))?;
        let (left_out, enclosing) =
            (started.left_out.clone(), view.enclosing(&seen_at(view, workspace)?));
        let prepared = building.guard(plan.guards, BrokerRules { rules, left_out, enclosing })?;
        prepared.notes().iter().for_each(|note| observer.note(note));
        let connections = Connections {
            network: prepared.network(),
            feed: prepared.feed(&Site::Native.feed()),
            egress,
            access_map,
        };
        let ran = opened.serve(connections, |_, questions| {
            observer.starting();
            prepared.run_with(Some(questions))
        });
        let ran = ran.await?;
        for path in &ran.outcome.refused_rewrites {
            observer.note(&format!(
                "{path} is read-only in the sandbox, so that setting was not saved; make it from outside"
            ));
        }
        for path in &ran.outcome.refused_beside {
            let directory = printable(path.parent().unwrap_or(path).as_os_str().as_encoded_bytes());
            // Nobody should grant their whole home for one file.
            let cure = match inputs.sources.home.as_deref() == path.parent() {
                true => format!("create it yourself, and `--write {path}` allows it"),
                false => format!(
                    "`--write {directory}` allows it. A grant of one file is for a file that exists, and that is written in place"
                ),
            };
            observer
                .note(&format!("refused to create {path}, which is outside the project; {cure}"));
        }
        Ok(ran)
    }
}
