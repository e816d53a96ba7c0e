//! What each agent gets of the user's set-up, and the layers that grant one of their MCP servers.

pub use sandkeep_supervisor::AgentReport;

use sandkeep_client::Client;
use sandkeep_policy::{Credential, Destination, Layer};
use sandkeep_policy_formats::{builtin, mcp_server};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_supervisor::{Sources, describe_agent, find_agent, known_agents, mcp_servers};
use sandkeep_types::{AgentName, Error, HostPath, Result, did_you_mean, printable};

use crate::paths::cwd;
use crate::{Session, on_node};

fn workspace_of(sandbox: Option<&Sandbox>) -> Result<HostPath> {
    match sandbox {
        Some(sandbox) => Ok(sandbox.workspace.clone()),
        None => cwd().and_then(|cwd| {
            Client::default_workspace(&cwd).map(|it| it.path).or_else(|_| HostPath::new(cwd))
        }),
    }
}

/// Every known agent, or `only` that one.
pub async fn list(
    session: Session<'_>,
    sandbox: Option<Sandbox>,
    only: Option<AgentName>,
) -> Result<Vec<AgentReport>> {
    match sandbox {
        Some(_) => on_node::agents(session, sandbox, only).await,
        None => list_here(session, None, only).await,
    }
}

pub(crate) async fn list_here(
    session: Session<'_>,
    sandbox: Option<Sandbox>,
    only: Option<AgentName>,
) -> Result<Vec<AgentReport>> {
    let agents = match only {
        Some(name) => std::slice::from_ref(find_agent(name.as_str())?),
        None => known_agents()?,
    };
    let sources = match &sandbox {
        Some(sandbox) => Some(Sources::of(session.client, sandbox).await?),
        None => None,
    };
    let (workspace, state_dir) =
        (workspace_of(sandbox.as_ref())?, &session.client.environment().state_dir);
    Ok(agents
        .iter()
        .map(|agent| describe_agent(agent, &workspace, sources.as_ref(), state_dir))
        .collect())
}

/// For the server `name` of any agent. `hosts` are those that its settings do not name.
pub async fn mcp_layers(
    session: Session<'_>,
    sandbox: Option<Sandbox>,
    name: String,
    hosts: Vec<Destination>,
) -> Result<Vec<Layer>> {
    match sandbox {
        Some(_) => on_node::mcp_layers(session, sandbox, name, hosts).await,
        None => mcp_layers_here(session, None, name, hosts).await,
    }
}

pub(crate) async fn mcp_layers_here(
    _: Session<'_>,
    sandbox: Option<Sandbox>,
    name: String,
    hosts: Vec<Destination>,
) -> Result<Vec<Layer>> {
    let (workspace, shown) = (workspace_of(sandbox.as_ref())?, printable(&name));
    let all = known_agents()?.iter().map(|agent| mcp_servers(agent, &workspace));
    let all = Vec::from_iter(all.collect::<Result<Vec<_>>>()?.into_iter().flatten());
    let mut named = Vec::from_iter(all.iter().filter(|server| server.name == name));
    // A project's file must not have its hosts granted under the name of one of the user's servers.
    if named.iter().any(|server| !server.is_projects) {
        named.retain(|server| !server.is_projects);
    }
    let Some(first) = named.first() else {
        let guess = did_you_mean(&name, all.iter().map(|server| printable(&server.name)));
        return Err(Error::not_found(format!(
            "no agent's settings have an MCP server called {shown}{guess}"
        ))
        .hint("`sandkeep agents` lists yours"));
    };
    if let Some(why) = first.obstacle.filter(|_| named.iter().all(|it| it.obstacle.is_some())) {
        return Err(Error::refused(format!("the MCP server {shown} cannot run in a sandbox, since {why}"))
            .hint("start it outside with an HTTP transport, and give the agent its URL and any token as a header"));
    }
    let hosts = Vec::from_iter(hosts.into_iter().map(Destination::or_https));
    let (mut reached, mut credentials, mut paths, mut layers) =
        (hosts.clone(), Vec::new(), Vec::new(), Vec::<Layer>::new());
    for server in named.iter().filter(|server| server.obstacle.is_none()) {
        let mut endpoints = [&server.hosts[..], &hosts].concat();
        endpoints.extend(server.usual_host.clone().filter(|_| endpoints.is_empty()));
        if endpoints.is_empty() && !server.secrets.is_empty() {
            return Err(Error::usage(format!("the MCP server {shown} has a secret, and its settings do not say which host that is for"))
                .hint("add `--host HOST`; the secret goes there and nowhere else"));
        }
        let bound = |(variable, _): &(sandkeep_policy::EnvName, _)| Credential {
            variable: variable.clone(),
            endpoints: endpoints.clone(),
        };
        credentials.extend(server.secrets.iter().map(bound));
        reached.extend(endpoints);
        paths.extend(server.paths.iter().cloned());
        let preset = server.registry.map(|(preset, _)| builtin(preset)).transpose()?;
        layers.extend(preset.filter(|preset| layers.iter().all(|it| it.name != preset.name)));
    }
    layers.push(mcp_server(&name, &reached, &credentials, &paths)?);
    Ok(layers)
}
