//! The stage at which requests are judged.

use std::sync::Arc;

use super::{Connection, HttpRules, Placed, RuleEnforcement, Traffic};
use crate::verdict::quoted;
use crate::{Denial, EnvName, HttpRequest, RuleRef, Verdict};

/// How much of a path a denial quotes.
const SHOWN: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Relay bytes. Every request would be allowed.
    Tunnel,
    /// Terminate TLS, speak only HTTP, and ask about each request. One whose `Host` is not the
    /// connection's must be refused.
    Inspect,
}

/// A connection that may be made.
#[derive(Clone, Debug)]
pub struct Route(Connection);

impl Route {
    pub(super) fn new(mut connection: Connection) -> Self {
        if connection.grants.iter().all(|placed| matches!(placed.endpoint.traffic, Traffic::Raw)) {
            connection.credentials.clear();
        }
        Self(connection)
    }

    /// The rule that allows the connection.
    pub fn rule(&self) -> &RuleRef {
        &tunnel(&self.0.grants).unwrap_or(&self.0.grants[0]).rule
    }

    pub fn mode(&self) -> Mode {
        let Connection { grants, ceiling, deniers, credentials, .. } = &self.0;
        let is_open = [grants].into_iter().chain(ceiling).all(|list| tunnel(list).is_some());
        if is_open && deniers.is_empty() && credentials.is_empty() {
            Mode::Tunnel
        } else {
            Mode::Inspect
        }
    }

    /// The variables whose placeholders are swapped here. Any makes the mode [`Mode::Inspect`].
    pub fn credentials(&self) -> &[EnvName] {
        &self.0.credentials
    }

    /// May `request` pass? For text on a WebSocket, ask with [`HttpRequest::websocket_text`].
    pub fn request(&self, request: &HttpRequest) -> Verdict {
        let decoded = request.path.decoded();
        let ceiling =
            self.0.ceiling.as_ref().map(|list| match self.grant(list, request, &decoded) {
                Verdict::Deny(denial) => Verdict::Deny(denial.at_ceiling()),
                Verdict::Audit(denial) => Verdict::Audit(denial.at_ceiling()),
                allow => allow,
            });
        let objections = self.denied(request, &decoded).into_iter().chain(ceiling);
        let mut verdict = self.grant(&self.0.grants, request, &decoded);
        for objection in objections {
            match objection {
                Verdict::Deny(_) => return objection,
                Verdict::Audit(_) if matches!(verdict, Verdict::Allow(_)) => verdict = objection,
                _ => {}
            }
        }
        verdict
    }

    /// What the `deny_rules` of all layers say against `request`.
    fn denied(&self, request: &HttpRequest, decoded: &[u8]) -> Vec<Verdict> {
        if self.0.deniers.is_empty() {
            return Vec::new();
        }
        let [directory, file] = request.path.lenient();
        let paths = [decoded.to_vec(), directory, file];
        let objection = |placed: &Arc<Placed>| {
            let http = placed.endpoint.http()?;
            paths.iter().find(|path| http.path.as_ref().is_none_or(|own| own.matches(path)))?;
            let deny = http.deny.iter().find(|deny| deny.denies(request, &paths, http.protocol))?;
            let rule = format!("{}: deny {deny}", placed.rule.rule);
            let rule = RuleRef { rule, ..placed.rule.clone() };
            Some(breach(http, Denial::by(rule, placed.role, self.describe(request))))
        };
        self.0.deniers.iter().filter_map(objection).collect()
    }

    /// The most that any endpoint of `list` gives `request`.
    fn grant(&self, list: &[Arc<Placed>], request: &HttpRequest, decoded: &[u8]) -> Verdict {
        let fits: Vec<_> = list.iter().filter_map(|x| Some((x, fit(x, decoded)?))).collect();
        let chosen = fits.iter().filter(|(placed, own)| {
            !fits.iter().any(|(other, better)| other.layer == placed.layer && better > own)
        });
        let mut nearest = None;
        for (placed, _) in chosen {
            let Some(http) = placed.endpoint.http() else {
                return Verdict::Allow(placed.rule.clone());
            };
            let matched = http.allow.iter().any(|x| x.allows(request, decoded, http.protocol));
            if matched && (http.allow_encoded_slash || !request.path.has_encoded_slash()) {
                return Verdict::Allow(placed.rule.clone());
            }
            let closeness = (http.enforcement == RuleEnforcement::Audit, matched);
            if nearest.is_none_or(|(best, _, _)| best < closeness) {
                nearest = Some((closeness, placed, http));
            }
        }
        let what = self.describe(request);
        let rule = nearest.map_or(&list[0].rule, |(_, placed, _)| &placed.rule);
        let (reason, hint) = if let Some(((_, true), ..)) = nearest {
            let hint = "give that endpoint `allow_encoded_slash: true`".to_owned();
            (format!("{rule} does not allow the `%2F` in {what}"), hint)
        } else {
            let hint = format!(
                "`sandkeep policy suggest` writes a preset for this request, and `sandkeep policy \
                 allow {}` allows every request",
                quoted(self.0.host.authority(self.0.port))
            );
            (format!("{rule} does not allow {what}"), hint)
        };
        let denial = Denial::ungranted(Some(rule), reason, hint);
        match nearest {
            Some((_, _, http)) => breach(http, denial),
            None => Verdict::Deny(denial),
        }
    }

    fn describe(&self, request: &HttpRequest) -> String {
        let path = request.path.as_str();
        let (path, more) = path.get(..SHOWN).map_or((path, ""), |start| (start, "…"));
        format!("{} {path}{more} on {}", request.method, self.0.host.authority(self.0.port))
    }
}

fn breach(http: &HttpRules, denial: Denial) -> Verdict {
    match http.enforcement {
        RuleEnforcement::Enforce => Verdict::Deny(denial),
        RuleEnforcement::Audit => Verdict::Audit(denial),
    }
}

/// How specifically the endpoint's `path` picks this one, if it does.
fn fit(placed: &Placed, decoded: &[u8]) -> Option<usize> {
    match placed.endpoint.http().and_then(|http| http.path.as_ref()) {
        Some(path) => path.matches(decoded).then(|| path.specificity()),
        None => Some(0),
    }
}

/// An endpoint that allows everything, and that no `path` in its layer takes a part from.
fn tunnel(list: &[Arc<Placed>]) -> Option<&Arc<Placed>> {
    let has_path = |placed: &Placed| placed.endpoint.http().is_some_and(|http| http.path.is_some());
    list.iter().find(|open| {
        open.endpoint.http().is_none() && !list.iter().any(|x| x.layer == open.layer && has_path(x))
    })
}
