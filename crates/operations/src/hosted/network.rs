//! Network rules as E2B's SDKs give them, turned into one layer of the policy.

use sandkeep_client::Client;
use sandkeep_policy::{Destination, Effect, IpRange, Layer, Section};
use sandkeep_policy_formats::{compile, web};
use sandkeep_protocol::policy::Get;
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Error, Result, printable};

use crate::policy;

const EVERYWHERE: [&str; 2] = ["0.0.0.0/0", "::/0"];

/// Each entry is a host, a pattern such as `*.example.com`, an address or a range.
#[derive(Default)]
pub struct NetworkRules {
    /// Absent: closed, unless there are only entries to deny.
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

impl NetworkRules {
    /// Whether nothing is to be reached but `allow`.
    fn is_exclusive(&self) -> bool {
        self.internet == Some(false)
            || self.deny.iter().any(|one| EVERYWHERE.contains(&one.as_str()))
    }

    /// In the policy a deny beats every grant, so one that an entry of `allow` is meant to beat is left out.
    fn layer(&self) -> Result<Layer> {
        let is_open = !self.is_exclusive()
            && self.internet.unwrap_or(self.allow.is_empty() && !self.deny.is_empty());
        let (mut hosts, mut ranges) = (Vec::<Destination>::new(), Vec::<IpRange>::new());
        for entry in
            self.allow.iter().map(String::as_str).chain(EVERYWHERE.into_iter().filter(|_| is_open))
        {
            let in_list =
                |error: Error| error.context(format!("allowOut has `{:.80}`", printable(entry)));
            match entry.contains('/') {
                true => ranges.push(entry.parse().map_err(in_list)?),
                false => hosts.push(entry.parse().map_err(in_list)?),
            }
        }
        let is_kept =
            |one: &&String| !EVERYWHERE.contains(&one.as_str()) && !self.allow.contains(one);
        let denied = match self.is_exclusive() && self.allow.is_empty() {
            true => EVERYWHERE.map(String::from).into(),
            false => Vec::from_iter(self.deny.iter().filter(is_kept).cloned()),
        };
        web(&hosts, &ranges, &denied)
    }
}

/// They take the place of earlier ones, also for commands that are running.
pub async fn set_network(client: &Client, sandbox: &Sandbox, rules: NetworkRules) -> Result<()> {
    let layer = rules.layer()?;
    if rules.is_exclusive() && !rules.allow.is_empty() {
        let mut others = compile(&client.call(Get { sandbox: sandbox.id }).await?.layers)?
            .summary()
            .rules
            .into_iter();
        if let Some(grant) = others.find(|it| {
            (it.section, it.effect) == (Section::Network, Effect::Allow) && it.layer != layer.name
        }) {
            return Err(Error::refused(format!(
                "the sandbox is to reach only allowOut, but its layer {} allows {}",
                grant.layer, grant.what
            ))
            .hint("remove that layer; or give allowOut alone, which adds to the layers"));
        }
    }
    let edited = policy::add(&client.on_node(&sandbox.node), sandbox, vec![layer]).await?;
    edited.live_runs.into_iter().find_map(|run| run.error).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use sandkeep_policy::{Address, Requester};
    use sandkeep_policy_formats::{Stack, base, compile_stack};

    use super::*;

    /// Whether each of three servers is reached: two public ones, and one of the node's network.
    fn reached(internet: Option<bool>, allow: &[&str], deny: &[&str]) -> [bool; 3] {
        let [allow, deny] = [allow, deny].map(|list| list.iter().map(|it| (*it).into()).collect());
        let layers = vec![base(), NetworkRules { internet, allow, deny }.layer().unwrap()];
        let policy =
            compile_stack(&Stack { layers, hosted: Some(Vec::new()), ..Stack::default() }).unwrap();
        [
            ("a.example.com", "93.184.216.34"),
            ("b.example.org", "151.101.1.1"),
            ("db.example.com", "10.0.0.7"),
        ]
        .map(|(host, ip)| {
            let (url, address) = (
                format!("https://{host}/").parse().unwrap(),
                Address::Resolved(ip.parse().unwrap()),
            );
            policy.check_url(&url, "GET".parse().unwrap(), &Requester::Any, Some(address)).passes()
        })
    }

    #[test]
    fn each_way_to_say_it_means_what_it_does_in_the_sdk() {
        assert_eq!(reached(None, &[], &[]), [false; 3]);
        assert_eq!(reached(Some(false), &[], &[]), [false; 3]);
        assert_eq!(reached(Some(true), &[], &[]), [true, true, false]);
        assert_eq!(reached(Some(true), &[], &["0.0.0.0/0"]), [false; 3]);
        assert_eq!(reached(None, &[], &["151.101.0.0/16"]), [true, false, false]);
        assert_eq!(reached(None, &["*.example.com"], &["0.0.0.0/0"]), [true, false, false]);
        assert_eq!(reached(Some(true), &["151.101.0.0/16"], &["0.0.0.0/0"]), [false, true, false]);
        assert_eq!(reached(None, &["10.0.0.0/8"], &[]), [false; 3]);
    }
}
