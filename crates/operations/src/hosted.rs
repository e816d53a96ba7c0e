//! Sandboxes that have an owner: making one from a template, and reaching what runs inside.

mod checks;
mod network;
mod templates;

pub(crate) use self::checks::{checked, room_in};
pub use self::network::{NetworkRules, set_network};
pub use self::templates::{SavedSnapshot, delete_snapshot, snapshots, take_snapshot};

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use sandkeep_client::{Client, new_workspace};
use sandkeep_console::connect_in;
use sandkeep_protocol::encode;
use sandkeep_protocol::runtime::{Fork, Named, PrivateDir, Sandbox};
use sandkeep_protocol::settings::{EndSandbox, Ending, Settings};
use sandkeep_protocol::streams::Peer;
use sandkeep_protocol::users::{PORTS_SOCKET, VARIABLES_FILE};
use sandkeep_service::make_private_dir;
use sandkeep_supervisor::{ENVD_COMMAND, Job};
use sandkeep_types::{
    Digest, Error, ErrorKind, IoContext, Result, SandboxId, SandboxName, TraceId, printable,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use self::templates::Template;
use crate::container::ContainerSource;
use crate::launch::{RunRequest, detach_here};
use crate::remote::Stream;
use crate::{Session, on_node, sandboxes};

const MAX_VARIABLES_BYTES: usize = 128 << 10;

/// Every command of a sandbox gets them. They are in no event and no snapshot.
pub type Variables = BTreeMap<String, String>;

pub struct NewSandbox {
    /// A second request with the same key gets the same sandbox.
    pub idempotency_key: Option<String>,
    pub template: String,
    pub settings: Settings,
    pub variables: Variables,
    pub network: Option<NetworkRules>,
}

/// By its id or its name. Another user's is not found.
pub async fn find(client: &Client, name: &str) -> Result<Sandbox> {
    let missing = || missing(name);
    match client.call(Named { name: name.parse().map_err(|_| missing())? }).await {
        Err(error) if error.kind == ErrorKind::NotFound => Err(missing()),
        found => found,
    }
}

pub async fn find_by_id(client: &Client, id: SandboxId) -> Result<Sandbox> {
    let text = id.to_string();
    // The lookup also takes names, and one of the caller's own could be spelt like another's id.
    Some(find(client, &text).await?).filter(|found| found.id == id).ok_or_else(|| missing(&text))
}

/// One that is ending is not found either.
pub async fn find_live(client: &Client, name: &str) -> Result<Sandbox> {
    Some(find(client, name).await?).filter(is_live).ok_or_else(|| missing(name))
}

pub fn is_live(sandbox: &Sandbox) -> bool {
    !sandbox.destroyed
        && (!sandbox.settings.has_expired() || sandbox.settings.on_expiry == Ending::Pause)
}

/// E2B's SDKs look for these words.
pub fn missing(name: &str) -> Error {
    Error::not_found(format!("the sandbox {:.80} was not found", printable(name)))
}

async fn find_if_any(client: &Client, name: &str) -> Result<Option<Sandbox>> {
    match find(client, name).await {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

fn new_name(key: Option<&str>) -> Result<SandboxName> {
    let seed =
        key.map_or_else(|| TraceId::random().map(|id| id.to_string()), |key| Ok(key.into()))?;
    format!("sbx-{}", hex::encode(&Digest::of(seed.as_bytes()).0[..8])).parse()
}

pub async fn create(session: Session<'_>, new: NewSandbox) -> Result<Sandbox> {
    let NewSandbox { idempotency_key, template, settings, variables, network } = new;
    check_variables(&variables)?;
    let name = new_name(idempotency_key.as_deref())?;
    let earlier = match idempotency_key {
        Some(_) => find_if_any(session.client, name.as_str()).await?.filter(is_live),
        None => None,
    };
    let is_new = earlier.is_none();
    let mut sandbox = match earlier {
        Some(sandbox) => sandbox,
        None => make(session, name, &template, settings).await?,
    };
    let client = session.client;
    let configure = async {
        while !variables.is_empty() {
            let there = &client.on_node(&sandbox.node);
            let session = Session::silent(there, &sandbox);
            let Err(error) =
                on_node::save_variables(session, sandbox.clone(), variables.clone()).await
            else {
                break;
            };
            // A drain may take it away as soon as it is made.
            sandbox = find_by_id(client, sandbox.id)
                .await
                .ok()
                .filter(|now| now.moves > sandbox.moves)
                .ok_or(error)?;
        }
        let client = &client.on_node(&sandbox.node);
        match network {
            Some(rules) => set_network(client, &sandbox, rules).await,
            None => Ok(()),
        }
    };
    let configured = configure.await;
    if configured.is_err() && is_new {
        let _ = end(client, &sandbox, Ending::Discard).await;
    }
    configured.map(|()| sandbox)
}

async fn make(
    session: Session<'_>,
    name: SandboxName,
    template: &str,
    settings: Settings,
) -> Result<Sandbox> {
    let settings = Settings { template: Some(template.into()), ..settings };
    let container = match templates::resolve(session.client, template).await? {
        Template::Copy { of, snapshot } => {
            let fork = Fork {
                of_present: snapshot.is_none(),
                snapshot,
                settings,
                ..Fork::of_present(of.id, name, Vec::new())
            };
            return Ok(sandboxes::place_copy(session.client, &of, fork, None).await?.sandbox);
        }
        Template::Image => Some(ContainerSource::Image(template.into())),
        Template::Base => None,
    };
    let is_image = container.is_some();
    let made = async {
        let demand = sandboxes::demand_of(&settings, container.as_ref());
        let reserved = session.client.place(&name, &demand, None).await?;
        let (client, path) = (&reserved.client, &reserved.path);
        let session = Session { client, workspace: Some(path), ..session };
        let made =
            sandboxes::create_at(session, name, new_workspace(path)?, container, settings).await;
        reserved.settle(made).await
    };
    made.await.map_err(|error| match error.kind {
        ErrorKind::NotFound if is_image => error.context(format!(
            "{:.80} is no template or snapshot, and as an image",
            printable(template)
        )),
        _ => error,
    })
}

/// A copy of its files, policy and variables as they are now.
pub async fn fork(client: &Client, of: &Sandbox, settings: Settings) -> Result<Sandbox> {
    let fork = Fork { settings, ..Fork::of_present(of.id, new_name(None)?, Vec::new()) };
    Ok(sandboxes::place_copy(client, of, fork, Some(&of.node)).await?.sandbox)
}

/// Stops its runs and then ends it, wherever it is by then.
pub async fn end(client: &Client, sandbox: &Sandbox, ending: Ending) -> Result<()> {
    match client.call_at(sandbox, EndSandbox { sandbox: sandbox.id, ending }).await {
        // Its time was up too, or its new node has finished what the old one began.
        Err(error) if error.kind == ErrorKind::NotFound && ending != Ending::Pause => Ok(()),
        ended => ended,
    }
}

fn check_variables(variables: &Variables) -> Result<()> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = variables.iter().find(is_bad) {
        return Err(Error::usage(format!("`{:.80}` cannot be a variable", printable(name)))
            .hint("a name is not empty and has no `=`; neither it nor its value has a NUL"));
    }
    match variables.iter().map(|(name, value)| name.len() + value.len() + 2).sum::<usize>()
        <= MAX_VARIABLES_BYTES
    {
        true => Ok(()),
        false => Err(Error::usage(format!(
            "a sandbox's variables may take {} KiB together",
            MAX_VARIABLES_BYTES >> 10
        ))
        .hint("put large values in files")),
    }
}

pub(crate) async fn save_variables(
    session: Session<'_>,
    sandbox: Sandbox,
    variables: Variables,
) -> Result<()> {
    check_variables(&variables)?;
    let (private, bytes) =
        (session.client.call(PrivateDir { sandbox: sandbox.id }).await?.path, encode(&variables)?);
    make_private_dir(&private)?;
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(private.join(VARIABLES_FILE));
    file.and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_data()))
        .cannot(|| "save the sandbox's variables")?;
    // This fails if the sandbox has been moved without them.
    session.client.call(PrivateDir { sandbox: sandbox.id }).await.map(drop)
}

pub(crate) async fn start_envd(session: Session<'_>, sandbox: Sandbox) -> Result<()> {
    let job = Job { is_envd: true, ..Job::new(sandbox, vec![ENVD_COMMAND.into()]) };
    detach_here(session, RunRequest::new(job), None).await.map(drop)
}

/// Starts the server of its commands and files, which ends by itself when it is idle. It is no
/// error if that is running, or just ending.
pub async fn wake(client: &Client, sandbox: &Sandbox) -> Result<()> {
    match on_node::start_envd(
        Session::silent(&client.on_node(&sandbox.node), sandbox),
        sandbox.clone(),
    )
    .await
    {
        Err(error) if error.kind == ErrorKind::Conflict => Ok(()),
        started => started,
    }
}

/// A connection to a port inside. `None` if nothing listens there, as in a sandbox that is not awake.
pub async fn connect(client: &Client, sandbox: &Sandbox, port: u16) -> Result<Option<UnixStream>> {
    let client = &client.on_node(&sandbox.node);
    let opened = if client.is_remote() {
        let (ours, theirs) = UnixStream::pair().cannot(|| "make a connection")?;
        let stream = Stream::open(client, Peer::Hosted { sandbox: sandbox.id }).await;
        stream.map(|stream| tokio::spawn(stream.relay(theirs))).map(|_| ours)
    } else {
        connect_in(&client.call(PrivateDir { sandbox: sandbox.id }).await?.path, PORTS_SOCKET).await
    };
    let mut connection = match opened {
        Err(error) if error.kind == ErrorKind::Failed => return Ok(None),
        opened => opened?,
    };
    let is_open = connection.write_u16(port).await.is_ok() && connection.read_u8().await.is_ok();
    Ok(is_open.then_some(connection))
}
