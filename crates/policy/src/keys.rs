//! What a run may do with the user's keys and logins, all of which stay outside.

use crate::{Credential, Destination, EnvName, Policy};

#[derive(Clone, Debug, Default)]
pub struct KeyRules {
    /// Hosts, or aliases in the user's SSH config, that it may log in to.
    pub ssh: Vec<Destination>,
    /// Git may sign commits and tags.
    pub sign: bool,
    /// Hosts for which it may use the user's git login over HTTPS. Each is among the credentials too.
    pub git_credentials: Vec<Destination>,
}

impl KeyRules {
    pub fn is_empty(&self) -> bool {
        self.ssh.is_empty() && !self.sign && self.git_credentials.is_empty()
    }
}

impl Credential {
    /// The variable that holds the user's git login for `host`, under the name that the host's own tools read.
    pub fn for_git(host: &Destination) -> Option<Self> {
        let (variable, others): (String, &[&str]) = match &*host.to_string() {
            "github.com:443" => {
                ("GH_TOKEN".into(), &["api.github.com", "lfs.github.com", "uploads.github.com"])
            }
            "gitlab.com:443" => ("GITLAB_TOKEN".into(), &[]),
            other => (
                format!(
                    "GIT_TOKEN_{}",
                    other.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
                ),
                &[],
            ),
        };
        let others = others.iter().flat_map(|name| name.parse().map(Destination::or_https));
        Some(Self {
            variable: variable.parse::<EnvName>().ok()?,
            endpoints: [host.clone()].into_iter().chain(others).collect(),
        })
    }
}

impl Policy {
    /// What all the layers grant together.
    pub fn keys(&self) -> KeyRules {
        let mut all = KeyRules::default();
        for own in self
            .members
            .iter()
            .filter(|member| member.role.grants())
            .map(|member| &member.rules.keys)
        {
            all.sign |= own.sign;
            for (list, more) in
                [(&mut all.ssh, &own.ssh), (&mut all.git_credentials, &own.git_credentials)]
            {
                more.iter()
                    .for_each(|host| list.extend((!list.contains(host)).then(|| host.clone())));
            }
        }
        all
    }
}
