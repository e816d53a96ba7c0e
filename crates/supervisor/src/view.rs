//! Putting together what a run will see.

use sandkeep_client::{Client, home};
use sandkeep_hostview::{Spec, View};
use sandkeep_protocol::policy::Get;
use sandkeep_protocol::runtime::{PrivateDir, Sandbox};
use sandkeep_types::{Digest, Result};

use crate::Job;

/// Also gives the digest of the policy that it went by.
pub async fn build(client: &Client, job: &Job) -> Result<(View, Digest)> {
    with_spec(client, job, sandkeep_hostview::build).await
}

/// What a run with no grants would see. It creates nothing.
pub async fn describe(client: &Client, sandbox: &Sandbox) -> Result<View> {
    let (argv, grants, limits, service) = Default::default();
    let (sandbox, cwd) = (sandbox.clone(), sandbox.workspace.clone());
    let job = Job { sandbox, argv, cwd, grants, limits, service };
    Ok(with_spec(client, &job, sandkeep_hostview::describe).await?.0)
}

async fn with_spec(
    client: &Client,
    job: &Job,
    make: fn(&Spec) -> Result<View>,
) -> Result<(View, Digest)> {
    let sandbox = job.sandbox.id;
    let (revision, private_dir) =
        tokio::try_join!(client.call(Get { sandbox }), client.call(PrivateDir { sandbox }))?;
    let environment = client.environment();
    let spec = Spec {
        workspace: job.sandbox.workspace.clone(),
        cwd: job.cwd.clone(),
        argv: job.argv.clone(),
        env: std::env::vars_os().collect(),
        home: home(),
        hidden: vec![
            environment.state_dir.clone(),
            environment.config_dir.clone(),
            private_dir.state_dir,
        ],
        private_dir: private_dir.path,
        policy: &sandkeep_policy_formats::compile(&revision.layers)?,
        grants: job.grants.clone(),
        limits: job.limits,
    };
    Ok((make(&spec)?, revision.digest))
}
