//! The effective policy: how layers add up.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::files::Access;
use crate::network::Network;
use crate::summary::{Effect, SIGNING, Section, Statement};
use crate::{
    Credential, Filesystem, IpRange, LayerName, Roots, RuleRef, Rules, Stated, env, files,
};

/// What a layer counts for. In every role its denies hold, and beat every grant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The administrator's. It grants nothing, and all such layers together bound the others.
    ///
    /// A list of grants that none of them has is not bounded; an empty one leaves no room.
    ///
    /// - `network_policies`: a connection, its address and each request must be allowed both by
    ///   the ceiling and by another layer. `--add-host` moves a name only within `allowed_ips`.
    /// - `filesystem.read`, `filesystem.write`: a grant that does not lie wholly within them is
    ///   withheld. The base and the workspace are exempt; a deny reaches those.
    /// - `env.allow`: beyond the base's, only variables that match it can be let in.
    /// - `credentials`: only these variables can be bound, and only to these endpoints.
    /// - `ssh`: only these hosts can be granted. `sign: false`: signing cannot be.
    /// - `tools`: `ask` holds like `deny`, and only its own `allow` excuses from its `default`.
    Ceiling,
    /// What every sandbox needs in order to work.
    Base,
    /// Added by the user, for good or for one run. Grants add up.
    Applied,
    /// A workspace's `sandkeep.yaml` before `sandkeep trust`. Only what narrows holds.
    Untrusted,
}

impl Role {
    pub(crate) fn grants(self) -> bool {
        matches!(self, Self::Base | Self::Applied)
    }
}

/// One layer of a policy.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: LayerName,
    pub role: Role,
    pub rules: Rules,
}

impl Member {
    pub(crate) fn rule(&self, rule: impl fmt::Display) -> RuleRef {
        RuleRef { layer: self.name.clone(), rule: rule.to_string() }
    }
}

/// The effective policy. No verdict depends on the order of the layers.
#[derive(Clone, Debug)]
pub struct Policy {
    pub(crate) members: Vec<Member>,
    pub(crate) filesystem: Filesystem,
    pub(crate) network: Network,
    pub(crate) credentials: Vec<Credential>,
    pub(crate) withheld: Vec<Statement>,
}

impl Policy {
    /// `roots` lets a ceiling's `~/data` hold a grant of `/home/me/data`. Without it, a path is
    /// within another only if both have the same anchor, or the other is `/`.
    pub fn new(mut members: Vec<Member>, roots: Option<Roots<'_>>) -> Self {
        // The denial that is hardest to lift is the one to name, so the ceiling goes first.
        members.sort_by(|a, b| (a.role, &a.name).cmp(&(b.role, &b.name)));

        let withheld = withhold(&mut members, roots.unwrap_or_else(apart));
        Self {
            filesystem: Filesystem::of(&members),
            network: Network::new(&members),
            credentials: Credential::of(&members),
            members,
            withheld,
        }
    }

    /// For a gateway's user, whatever the ceiling allows: no layer gives a path or a key of the node's,
    /// and no address is reached that is neither public nor in `networks`.
    pub fn hosted(
        mut members: Vec<Member>,
        roots: Option<Roots<'_>>,
        networks: &[IpRange],
    ) -> Self {
        let stated = Stated {
            read: true,
            write: true,
            ssh: true,
            sign: true,
            git_credentials: true,
            ..Stated::default()
        };
        let nothing = Member {
            name: LayerName::base(),
            role: Role::Ceiling,
            rules: Rules { stated, ..Rules::default() },
        };
        let mut bounded = vec![nothing];
        bounded.extend(members.extract_if(.., |member| member.role == Role::Applied));
        let withheld = withhold(&mut bounded, roots.unwrap_or_else(apart));
        members.extend(bounded.drain(1..));
        let mut policy = Self::new(members, roots);
        policy.withheld.extend(withheld);
        policy.network.only_private = Some(networks.into());
        policy
    }

    /// The grants of paths and credentials that the ceiling took out, to be told to the user.
    /// Variables and traffic meet the ceiling one by one, in their verdicts.
    pub fn withheld(&self) -> &[Statement] {
        &self.withheld
    }
}

fn apart<'a>() -> Roots<'a> {
    Roots { home: Path::new("/\0home"), workspace: Path::new("/\0workspace") }
}

/// Takes out of the applied layers what lies past the ceiling. `members` are sorted by role.
fn withhold(members: &mut [Member], roots: Roots<'_>) -> Vec<Statement> {
    let mut withheld = Vec::new();
    let (ceiling, rest) =
        members.split_at_mut(members.partition_point(|x| x.role == Role::Ceiling));
    if ceiling.is_empty() {
        return withheld;
    }
    for Member { name, role, rules } in rest.iter_mut().filter(|x| x.role == Role::Applied) {
        let mut note = |section, what| {
            let (layer, effect) = (name.clone(), Effect::Allow);
            withheld.push(Statement { layer, role: *role, section, effect, what });
        };
        let Filesystem { read, write, .. } = &mut rules.filesystem;
        for (list, access, section) in
            [(read, Access::Read, Section::Read), (write, Access::Write, Section::Write)]
        {
            list.extract_if(.., |grant| !files::is_within_ceiling(ceiling, grant, access, roots))
                .for_each(|grant| note(section, grant.describe()));
        }
        let bounds = || ceiling.iter().map(|member| &member.rules);
        let is_bounded = bounds().any(|bound| bound.stated.ssh);
        let is_past = |to: &mut crate::Destination| {
            is_bounded && !bounds().flat_map(|bound| &bound.keys.ssh).any(|bound| bound.covers(to))
        };
        rules
            .keys
            .ssh
            .extract_if(.., is_past)
            .for_each(|to| note(Section::Credentials, format!("your SSH keys to {to}")));
        if bounds().any(|bound| bound.stated.sign && !bound.keys.sign)
            && std::mem::take(&mut rules.keys.sign)
        {
            note(Section::Credentials, SIGNING.into());
        }
        if bounds().any(|bound| bound.stated.git_credentials) {
            let is_past = |to: &mut crate::Destination| {
                !bounds().any(|bound| bound.keys.git_credentials.contains(to))
            };
            for to in rules.keys.git_credentials.extract_if(.., is_past) {
                let variable = Credential::for_git(&to).map(|it| it.variable);
                let bound = rules
                    .credentials
                    .iter_mut()
                    .filter(|it| Some(&it.variable) == variable.as_ref());
                bound.for_each(|it| it.endpoints.clear());
                note(Section::Credentials, format!("your git login to {to}"));
            }
        }
        // The variable stays listed with no endpoint, so that its value still stays outside.
        for Credential { variable, endpoints } in &mut rules.credentials {
            endpoints
                .extract_if(.., |to| !env::is_within_ceiling(ceiling, variable, to))
                .for_each(|to| note(Section::Credentials, format!("{variable} to {to}")));
        }
    }
    withheld
}
