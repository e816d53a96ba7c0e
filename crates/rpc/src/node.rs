//! This process's settings, and the cluster that they name.

use std::fs::{DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use sandkeep_bus::Filter;
use sandkeep_bus_nats::{Credentials, NatsBus, StreamSettings};
use sandkeep_config::{Config, Environment, MAX_FILE, NatsAccess};
use sandkeep_protocol::subject;
use sandkeep_types::{Error, IoContext, Result, printable};

use crate::Link;

const STATE_FORMAT: &str = "2";
/// All that it has is also valid in this one.
const FIRST_FORMAT: &str = "1";

pub fn environment() -> Result<Environment> {
    let cwd = std::env::current_dir().unwrap_or_default();
    let system = rustix::system::uname();
    Environment::parse(&|name| std::env::var_os(name), &cwd, &system.nodename().to_string_lossy())
}

/// Refuses the state of a later release, and marks any other as this one's, so that an earlier
/// release refuses it in turn. Call it before anything is written there.
pub fn adopt_state(environment: &Environment) -> Result<()> {
    let path = environment.state_dir.join("format");
    let format = match std::fs::read_to_string(&path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => FIRST_FORMAT.to_owned(),
        read => read.cannot(|| format!("read {}", path.display()))?,
    };
    match format.trim() {
        STATE_FORMAT => return Ok(()),
        FIRST_FORMAT => {
            return write_format(&environment.state_dir)
                .cannot(|| format!("write {}", path.display()));
        }
        _ => {}
    }
    if format.trim().is_empty() {
        return Err(Error::damaged(format!("{} is empty", path.display()))
            .hint("put back a copy; or delete it, if no newer Sandkeep has used this state"));
    }
    let (format, state) = (printable(format.trim()), &environment.state_dir);
    Err(Error::refused(format!(
        "the state in {state} has format {format:.20}, and this Sandkeep reads only up to {STATE_FORMAT}"
    ))
    .hint("use the newer Sandkeep that wrote it, or give this one its own SANDKEEP_HOME"))
}

/// By a rename, so that a crash leaves the old format or the new. Several services may do it at once.
fn write_format(state: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(state)?;
    let mut draft = tempfile::NamedTempFile::new_in(state)?;
    writeln!(draft, "{STATE_FORMAT}").and_then(|()| draft.as_file().sync_all())?;
    sandkeep_fault::point("mark the state's format")?;
    draft.persist(state.join("format"))?;
    File::open(state)?.sync_all()
}

pub fn read_config(environment: &Environment) -> Result<Config> {
    let (path, mut bytes) = (environment.config_file(), Vec::new());
    match File::open(&path).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes))
    {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Config::default()),
        read => read.cannot(|| format!("read {}", path.display()))?,
    };
    Config::parse(&bytes).map_err(|error| error.context(format!("cannot use {}", path.display())))
}

/// `None` if no cluster is named. Only a service makes the stream.
pub async fn connect_nats(environment: &Environment, is_service: bool) -> Result<Option<Link>> {
    let Some(url) = &environment.nats_url else { return Ok(None) };
    let NatsAccess { credentials, ca, identity, replicas, .. } = environment.nats.clone();
    let stream = StreamSettings {
        name: subject::STREAM.into(),
        subjects: Filter::new(subject::ALL_EVENTS)?,
        partition_prefix: subject::PARTITIONS.into(),
        bucket: subject::BUCKET.into(),
        replicas: is_service.then_some(replicas),
    };
    let bus = NatsBus::connect(url, &Credentials { credentials, ca, identity }, stream).await?;
    Ok(Some(Link::new(Arc::new(bus), environment.node.clone())))
}
