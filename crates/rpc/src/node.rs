//! This process's settings, and the cluster that they name.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::Arc;

use sandkeep_bus::Filter;
use sandkeep_bus_nats::{NatsBus, Stream};
use sandkeep_config::{Config, Environment, MAX_FILE};
use sandkeep_protocol::subject;
use sandkeep_types::{IoContext, NodeName, Result};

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

pub async fn connect_nats(url: &str, node: NodeName) -> Result<Link> {
    let subjects = Filter::new(subject::ALL_EVENTS)?;
    let bus = NatsBus::connect(url, Stream { name: subject::STREAM.into(), subjects }).await?;
    Ok(Link::new(Arc::new(bus), node))
}
