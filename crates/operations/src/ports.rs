//! Offering the ports of a run on another node on this machine's loopback.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use sandkeep_client::Client;
use sandkeep_protocol::streams::Peer;
use sandkeep_supervisor::Publish;
use sandkeep_types::{Error, IoContext, Result, RunId};

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::remote::Stream;
use crate::worker::{self, Assignment, Standing, Work};
use crate::{Session, runs};

/// Its ports close when it is dropped.
pub struct Forwarder {
    client: Client,
    run: RunId,
    /// Those that the user asked for, each with the port inside. The run has not published them yet.
    reserved: RefCell<Vec<(u16, TcpListener)>>,
    serving: RefCell<JoinSet<()>>,
}

fn listen(Publish { host_port, port }: Publish) -> Result<TcpListener> {
    let wanted = SocketAddr::from((Ipv4Addr::LOCALHOST, host_port.unwrap_or(0)));
    let listener =
        std::net::TcpListener::bind(wanted).and_then(|it| it.set_nonblocking(true).map(|()| it));
    listener.and_then(TcpListener::from_std).map_err(|cause| {
        Error::io(format!("publish port {port} at {wanted}"), cause)
            .hint(format!("choose another port of this machine with `--publish HOSTPORT:{port}`"))
    })
}

impl Forwarder {
    /// Fails if one of `wanted` is taken, so call it before the run starts.
    pub fn reserve(client: &Client, run: RunId, wanted: &[Publish]) -> Result<Self> {
        let reserved =
            wanted.iter().map(|one| Ok((one.port, listen(*one)?))).collect::<Result<_>>()?;
        Ok(Self {
            client: client.clone(),
            run,
            reserved: RefCell::new(reserved),
            serving: RefCell::default(),
        })
    }

    /// One that was not reserved, such as a devcontainer's, gets the same number here if that is free.
    pub fn open(&self, port: u16) -> Result<SocketAddr> {
        let mut reserved = self.reserved.borrow_mut();
        let listener = match reserved.iter().position(|(inside, _)| *inside == port) {
            Some(at) => reserved.remove(at).1,
            None => listen(Publish { host_port: Some(port), port })
                .or_else(|_| listen(Publish { host_port: None, port }))?,
        };
        let address = listener.local_addr().cannot(|| format!("publish port {port}"))?;
        let (client, peer) = (self.client.clone(), Peer::Port { run: self.run, port });
        self.serving.borrow_mut().spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((visitor, _)) => {
                        drop(tokio::spawn(relay(client.clone(), peer.clone(), visitor)))
                    }
                    // Out of descriptors, most likely.
                    Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        });
        Ok(address)
    }
}

async fn relay(client: Client, peer: Peer, visitor: TcpStream) -> Result<()> {
    let _ = visitor.set_nodelay(true);
    Stream::open(&client, peer).await?.relay(visitor).await;
    Ok(())
}

/// Leaves a worker behind that forwards `ports` until the run ends. Returns their addresses here.
pub async fn forward_in_background(
    session: Session<'_>,
    run: RunId,
    wanted: Vec<Publish>,
    ports: Vec<u16>,
) -> Result<Vec<(u16, SocketAddr)>> {
    if ports.is_empty() {
        return Ok(Vec::new());
    }
    let standing = Standing::Detached { output: None, terminal: None };
    worker::detach(
        session,
        Assignment { work: Work::Forward { run, wanted, ports }, standing },
        Stdio::null(),
    )
    .await
}

/// That worker's side.
pub async fn forward_until_ended(
    session: Session<'_>,
    run: RunId,
    wanted: &[Publish],
    ports: &[u16],
) -> Result<()> {
    let status = runs::named(session.client, &run.to_string()).await?;
    let forwarder = Forwarder::reserve(&session.client.on_node(&status.sandbox.node), run, wanted)?;
    for port in ports {
        session.observer.published(*port, forwarder.open(*port)?);
    }
    session.observer.starting();
    runs::wait(session.client, &status).await.map(drop)
}
