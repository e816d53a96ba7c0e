//! This process's settings, and the cluster that they name.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::Arc;

use sandkeep_bus::Filter;
use sandkeep_bus_nats::{Access, NatsBus, Stream};
use sandkeep_config::{Config, Environment, MAX_FILE, NatsAccess};
use sandkeep_protocol::subject;
use sandkeep_types::{IoContext, Result};

use crate::Link;

pub fn environment() -> Result<Environment> {
    let cwd = std::env::current_dir().unwrap_or_default();
    let system = rustix::system::uname();
    Environment::parse(&|name| std::env::var_os(name), &cwd, &system.nodename().to_string_lossy())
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
    let NatsAccess { credentials, ca, identity, replicas } = environment.nats.clone();
    let stream = Stream {
        name: subject::STREAM.into(),
        subjects: Filter::new(subject::ALL_EVENTS)?,
        bucket: subject::BUCKET.into(),
        replicas: is_service.then_some(replicas),
    };
    let bus = NatsBus::connect(url, &Access { credentials, ca, identity }, stream).await?;
    Ok(Some(Link::new(Arc::new(bus), environment.node.clone())))
}
