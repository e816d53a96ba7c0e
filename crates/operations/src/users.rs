//! The tokens and quotas of a gateway's users.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::TryStreamExt;
use sandkeep_client::Client;
use sandkeep_protocol::event::Data;
use sandkeep_protocol::subject;
use sandkeep_protocol::users::{CreateToken, Quota, RevokeToken, SetQuota, TokenCreated};
use sandkeep_types::{
    Digest, Error, Result, SandboxId, Timestamp, TraceId, UserName, did_you_mean, printable,
};
use serde::Serialize;

/// With lowercase hex after it, this is the form that E2B's SDKs accept.
const PREFIX: &str = "e2b_";
const ID_DIGITS: usize = 24;
const EVENTS: &str = "token.*";

/// A token's events are kept under it, as a sandbox's are.
pub type TokenId = SandboxId;

/// An item of `token list`.
#[derive(Clone, Serialize)]
pub struct Token {
    pub id: TokenId,
    pub user: UserName,
    pub read_only: bool,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    #[serde(skip)]
    hash: Digest,
}

/// The result of `token create`.
#[derive(Serialize)]
pub struct NewToken {
    pub token: String,
    #[serde(flatten)]
    pub item: Token,
}

/// What is absent stays as it is, and `Some(None)` lifts a limit.
#[derive(Default, PartialEq)]
pub struct QuotaEdit {
    pub sandboxes: Option<u64>,
    pub cpus: Option<Option<u64>>,
    pub memory: Option<Option<u64>>,
    pub disk: Option<Option<u64>>,
}

impl Token {
    fn new(id: TokenId, created_at: Timestamp, created: TokenCreated) -> Self {
        let TokenCreated { user, hash, read_only, expires_at } = created;
        Self { id, user, read_only, created_at, expires_at, hash }
    }

    /// Stands for whoever visits a port that `user` has made public.
    pub fn for_visitors(user: UserName) -> Self {
        Self {
            id: SandboxId([0; 12]),
            user,
            read_only: false,
            created_at: Timestamp::now(),
            expires_at: None,
            hash: Digest([0; 32]),
        }
    }

    pub fn is_for_visitors(&self) -> bool {
        self.id == SandboxId([0; 12])
    }

    /// Whether it has been revoked or has expired since it was looked up.
    pub async fn has_lapsed(&self, client: &Client) -> bool {
        let last = client.link().last(subject::event(self.id, EVENTS)).await;
        self.has_expired()
            || last.is_ok_and(|(event, _)| {
                event.is_some_and(|it| matches!(it.data, Data::TokenRevoked(_)))
            })
    }

    pub fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|at| at <= Timestamp::now())
    }
}

fn require_operator(client: &Client) -> Result<()> {
    match client.is_through_gateway() {
        true => Err(Error::refused("only the gateway's operator manages tokens and quotas").hint(
            "do it on the gateway's machine or with a NATS account, and without SANDKEEP_URL",
        )),
        false => Ok(()),
    }
}

pub async fn create_token(
    client: &Client,
    user: UserName,
    read_only: bool,
    lifetime: Option<Duration>,
) -> Result<NewToken> {
    require_operator(client)?;
    let (id, now) = (TokenId::random()?, Timestamp::now());
    let token = format!("{PREFIX}{id}{}", TraceId::random()?);
    let created = TokenCreated {
        user,
        hash: Digest::of(token.as_bytes()),
        read_only,
        expires_at: lifetime.map(|it| now.after(it)),
    };
    client.call(CreateToken { id, token: created.clone() }).await?;
    Ok(NewToken { token, item: Token::new(id, now, created) })
}

/// Those that have not been revoked, oldest first.
pub async fn tokens(client: &Client) -> Result<Vec<Token>> {
    require_operator(client)?;
    unrevoked_tokens(client.link()).await
}

pub(crate) async fn unrevoked_tokens(link: &sandkeep_rpc::Link) -> Result<Vec<Token>> {
    let (mut events, mut all) =
        (link.events(&subject::everyones(EVENTS), 0, false).await?, BTreeMap::new());
    while let Some(event) = events.try_next().await? {
        let (id, time) = (event.header.sandbox_id, event.header.time);
        match event.data {
            Data::TokenCreated(created) => all.insert(id, Token::new(id, time, created)),
            _ => all.remove(&id),
        };
    }
    let mut all = Vec::from_iter(all.into_values());
    all.sort_by_key(|token| token.created_at);
    Ok(all)
}

/// `typed` is the start of its id, or the token itself.
pub async fn revoke_token(client: &Client, typed: &str) -> Result<Token> {
    let start = typed.strip_prefix(PREFIX).unwrap_or(typed);
    let start = start.get(..ID_DIGITS).unwrap_or(start);
    let mut found = tokens(client).await?;
    found.retain(|token| token.id.starts_with(start));
    let [token] = <[_; 1]>::try_from(found).map_err(|found| match found.len() {
        0 => Error::not_found(format!("there is no token {}", printable(start)))
            .hint("`sandkeep token list` shows their ids"),
        _ => Error::refused(format!("several tokens have ids that start with {start}"))
            .hint("give more of the id"),
    })?;
    client.call(RevokeToken { id: token.id, user: token.user.clone() }).await.map(|()| token)
}

/// `None` if it was revoked, has expired or never was. The log is asked each time.
pub async fn valid_token(client: &Client, id: TokenId) -> Result<Option<Token>> {
    let (Some(event), _) = client.link().last(subject::event(id, EVENTS)).await? else {
        return Ok(None);
    };
    let Data::TokenCreated(created) = event.data else { return Ok(None) };
    Ok(Some(Token::new(id, event.header.time, created)).filter(|token| !token.has_expired()))
}

pub async fn authenticate(client: &Client, text: &str) -> Result<Option<Token>> {
    let id = text.strip_prefix(PREFIX).and_then(|rest| rest.get(..ID_DIGITS)?.parse().ok());
    let Some(id) = id else { return Ok(None) };
    Ok(valid_token(client, id).await?.filter(|token| token.hash == Digest::of(text.as_bytes())))
}

/// Returns the quota as it is afterwards. Sandboxes that exist stay, whatever it is.
pub async fn edit_quota(client: &Client, user: UserName, edit: QuotaEdit) -> Result<Quota> {
    require_operator(client)?;
    let known = Vec::from_iter(tokens(client).await?.into_iter().map(|token| token.user));
    if !known.contains(&user) {
        return Err(Error::not_found(format!(
            "{user} has no token{}",
            did_you_mean(user.as_str(), &known)
        ))
        .hint(format!("`sandkeep token create {user}` makes one")));
    }
    let old = client.link().quota_of(&user).await?;
    if edit == QuotaEdit::default() {
        return Ok(old);
    }
    let quota = Quota {
        sandboxes: edit.sandboxes.unwrap_or(old.sandboxes),
        cpus: edit.cpus.unwrap_or(old.cpus),
        memory: edit.memory.unwrap_or(old.memory),
        disk: edit.disk.unwrap_or(old.disk),
    };
    client.call(SetQuota { user, quota }).await.map(|()| quota)
}
