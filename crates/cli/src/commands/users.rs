use std::str::FromStr;
use std::time::Duration;

use clap::{Args, Subcommand};
use sandkeep_operations::users::{self, QuotaEdit};
use sandkeep_types::{Result, UserName};

use super::run;
use crate::context::Context;
use crate::output::{Out, answer, say, size};

/// Make, list and revoke the tokens with which users reach `sandkeep serve`
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sandkeep token create ci --expires 30d")]
pub enum Token {
    /// Make a token, and print it. Only its hash is stored, so it is shown this once
    #[command(after_help = "Example:\n  export E2B_API_KEY=$(sandkeep token create ci)")]
    Create {
        /// Whose it is. A user exists by having a token, and all of a user's tokens reach the same sandboxes
        user: UserName,
        /// Let it see that user's sandboxes, with their files and history, and change nothing
        #[arg(long)]
        read_only: bool,
        /// Let it work for only this long, such as 12h or 30d
        #[arg(long, value_name = "DURATION", value_parser = run::duration)]
        expires: Option<Duration>,
    },
    /// List the tokens that have not been revoked
    #[command(after_help = "Example:\n  sandkeep token list")]
    List,
    /// Make a token useless on every gateway. Its user's sandboxes stay
    #[command(after_help = "Example:\n  sandkeep token revoke 3fa9c1")]
    Revoke {
        /// The start of its id, as `token list` shows it
        id: String,
    },
}

/// Show or set the most that a user's sandboxes may have together
#[derive(Args)]
#[command(
    after_help = "Example:\n  sandkeep quota ci --sandboxes 20 --cpus 40 --memory 40GiB --disk none"
)]
pub struct Quota {
    /// The user, as in `token create`
    user: UserName,
    /// How many sandboxes they may have. It starts at 100
    #[arg(long, value_name = "N")]
    sandboxes: Option<u64>,
    /// The processors of those that are not paused, or `none` for no limit
    #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, u64::from_str))]
    cpus: Option<Limit>,
    /// The memory of those that are not paused, or `none`
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| limit(text, run::size))]
    memory: Option<Limit>,
    /// The sum of their disk limits, or `none`
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| limit(text, run::size))]
    disk: Option<Limit>,
}

type Limit = Option<u64>;

fn limit<E>(text: &str, parse: fn(&str) -> Result<u64, E>) -> Result<Limit, E> {
    (!text.eq_ignore_ascii_case("none")).then(|| parse(text)).transpose()
}

impl Token {
    pub async fn execute(self, Context { client, json, .. }: &Context) -> Result<u8> {
        match self {
            Self::Create { user, read_only, expires } => {
                let made = users::create_token(client, user, read_only, expires).await?;
                answer(*json, &made, &made.token)
            }
            Self::Revoke { id } => {
                let token = users::revoke_token(client, &id).await?;
                answer(*json, &token, format!("Revoked the token {} of {}", token.id, token.user))
            }
            Self::List => {
                let (tokens, mut out) = (users::tokens(client).await?, Out::new());
                let row = |one: &users::Token| {
                    let (access, end) = (
                        if one.read_only { "read-only" } else { "all" },
                        one.expires_at.map_or("never".into(), |at| at.to_string()),
                    );
                    [
                        one.id.to_string(),
                        one.user.to_string(),
                        access.into(),
                        if one.has_expired() { "expired".into() } else { end },
                    ]
                };
                let heading = ["ID", "USER", "ACCESS", "EXPIRES"].map(String::from);
                match (*json, tokens.is_empty()) {
                    (true, _) => out.json(&tokens)?,
                    (false, true) => {
                        say("there is no token; `sandkeep token create USER` makes one")
                    }
                    (false, false) => out.table(&Vec::from_iter(
                        [heading].into_iter().chain(tokens.iter().map(row)),
                    ))?,
                }
                out.finish()
            }
        }
    }
}

impl Quota {
    pub async fn execute(self, context: &Context) -> Result<u8> {
        let Self { user, sandboxes, cpus, memory, disk } = self;
        let quota = users::edit_quota(
            &context.client,
            user.clone(),
            QuotaEdit { sandboxes, cpus, memory, disk },
        )
        .await?;
        let [cpus, memory, disk] = [
            quota.cpus.map(|count| count.to_string()),
            quota.memory.map(|it| size(it).to_string()),
            quota.disk.map(|it| size(it).to_string()),
        ]
        .map(|it| it.unwrap_or("no limit".into()));
        answer(
            context.json,
            &quota,
            format!(
                "The quota of {user}\n  sandboxes  {}\n  cpus       {cpus}\n  memory     {memory}\n  disk       {disk}",
                quota.sandboxes
            ),
        )
    }
}
