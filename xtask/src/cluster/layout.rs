//! Which processes a cluster has, and the files and variables of each.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use clap::Args;
use rustix::process::{getgid, getuid};
use sandkeep_testkit::NatsServer;

use super::member::Member;
use crate::Result;

const SERVER: &str = include_str!("../../../deploy/nats-server.conf");
const ACCOUNTS: &str = include_str!("../../../deploy/nats-accounts.conf");
pub const GATEWAY: &str = "gateway";

#[derive(Args)]
pub struct Shape {
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    nodes: u8,
    /// Servers of NATS, each with a copy of every event
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=5))]
    pub nats_replicas: u8,
    /// Streams that the log is split over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    streams: u8,
    /// Run NATS in containers of this image, on the host's network
    #[arg(long, value_name = "IMAGE", require_equals = true, num_args = 0..=1, default_missing_value = "nats:2")]
    docker: Option<String>,
}

/// NATS reads a value that starts with a digit as a number.
fn secret() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| cause.to_string())?;
    Ok(format!("p{}", hex::encode(bytes)))
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Shape {
    pub fn check(&self) -> Result<()> {
        let program = if self.docker.is_some() { "docker" } else { "nats-server" };
        Command::new(program).arg("--version").output().map(drop).map_err(|_| {
            format!(
                "there is no `{program}` on PATH. Get nats-server 2.10 or newer from nats.io/download, \
                 or on Debian with `.ci/install-nats`; or install Docker and add `--docker`"
            )
            .into()
        })
    }

    /// Returns the servers, the services and last the gateway, and a script for the user's shell.
    pub fn lay_out(&self, dir: &Path, binaries: &Path) -> Result<(Vec<Member>, String)> {
        let top = dir.to_str().ok_or("the directory's name is not UTF-8")?;
        let passwords = NatsServer::USERS.into_iter().map(|user| Ok((user, secret()?)));
        let passwords: BTreeMap<_, _> = passwords.collect::<Result<_>>()?;
        // All are held at once, so that they differ.
        let held = (0..2 * self.nats_replicas).map(|_| TcpListener::bind("127.0.0.1:0"));
        let held = held.collect::<std::io::Result<Vec<_>>>()?;
        let addresses = held.iter().map(|one| Ok(one.local_addr()?.to_string()));
        let addresses = addresses.collect::<Result<Vec<_>>>()?;
        let (clients, routes) = addresses.split_at(self.nats_replicas.into());
        let url = |user: &str| format!("nats://{user}:{}@{}", passwords[user], clients.join(","));
        let member = |name: String, argv, env| Member {
            log_file: dir.join(format!("logs/{name}.log")),
            name,
            argv,
            env,
            ..Member::default()
        };

        fs::write(dir.join("nats-accounts.conf"), ACCOUNTS)?;
        let (mut members, route_secret) = (Vec::new(), secret()?);
        for (at, address) in clients.iter().enumerate() {
            let (name, mut config) = (format!("nats{}", at + 1), SERVER.to_owned());
            if routes.len() > 1 {
                let peers: Vec<_> = routes
                    .iter()
                    .map(|to| format!("\"nats://route:{route_secret}@{to}\""))
                    .collect();
                config += &format!(
                    "cluster {{\n  name: sandkeep\n  listen: {}\n  routes: [{}]\n  \
                     authorization {{ user: route, password: {route_secret} }}\n}}\n",
                    routes[at],
                    peers.join(", ")
                );
            }
            let (file, store) = (format!("{top}/{name}.conf"), format!("{top}/{name}"));
            fs::write(&file, config)?;
            let variable = |(user, password): (&&str, &String)| {
                (format!("SANDKEEP_{}_PASSWORD", user.to_uppercase()), password.clone())
            };
            let mut env: BTreeMap<_, _> = passwords.iter().map(variable).collect();
            let (mut argv, mut container) = (vec!["nats-server".to_owned()], None);
            if let Some(image) = &self.docker {
                let name = container.insert(format!("sandkeep-{name}-{:.9}", secret()?));
                argv = ["docker", "run", "--rm", "--network=host", "--entrypoint=nats-server"]
                    .map(Into::into)
                    .into();
                argv.push(format!("--user={}:{}", getuid().as_raw(), getgid().as_raw()));
                argv.extend(env.keys().map(|name| format!("--env={name}")));
                argv.extend([
                    format!("--name={name}"),
                    format!("--volume={top}:{top}"),
                    image.clone(),
                ]);
                env.extend(
                    std::env::var("DOCKER_HOST").ok().map(|host| ("DOCKER_HOST".into(), host)),
                );
            }
            let port = address.rsplit(':').next().unwrap_or_default();
            argv.extend(
                ["--config", &file, "--store_dir", &store, "--name", &name, "--port", port]
                    .map(Into::into),
            );
            members.push(Member { container, ..member(name, argv, env) });
        }

        let replicas = (1..=2).flat_map(|n| ["policy", "guard"].map(|service| (service, n)));
        let of_nodes =
            (1..=self.nodes).flat_map(|n| ["snapshot", "runtime"].map(|service| (service, n)));
        for (service, n) in replicas.chain(of_nodes) {
            let env = [
                ("SANDKEEP_NATS_URL", url(service)),
                ("SANDKEEP_NATS_STREAMS", self.streams.to_string()),
                ("SANDKEEP_NATS_REPLICAS", self.nats_replicas.to_string()),
                ("SANDKEEP_NODE", format!("node{n}")),
                ("SANDKEEP_HOME", format!("{top}/node{n}")),
                ("SANDKEEP_METRICS", "127.0.0.1:0".into()),
                // Readiness is told by a line at this level.
                ("SANDKEEP_LOG", "info".into()),
            ];
            let program = format!("{}/sandkeep-{service}", binaries.display());
            members.push(member(
                format!("{service}{n}"),
                vec![program],
                env.map(|(name, to)| (name.into(), to)).into(),
            ));
        }
        let program = format!("{}/sandkeep", binaries.display());
        let env =
            [("SANDKEEP_NATS_URL", url("client")), ("SANDKEEP_HOME", format!("{top}/gateway"))];
        members.push(member(
            GATEWAY.into(),
            [&program, "serve", "--listen", "127.0.0.1:0"].map(Into::into).into(),
            env.map(|(name, to)| (name.into(), to)).into(),
        ));
        let exports = format!(
            "export SANDKEEP_NATS_URL={}\nexport SANDKEEP_AUDITOR_URL={}\nexport SANDKEEP_GUARD_URL={}\nexport SANDKEEP_NODE=node1\n\
             export SANDKEEP_HOME={}\nexport PATH={}:\"$PATH\"",
            url("client"),
            url("auditor"),
            url("guard"),
            quoted(&format!("{top}/node1")),
            quoted(&binaries.to_string_lossy())
        );
        Ok((members, exports))
    }
}
