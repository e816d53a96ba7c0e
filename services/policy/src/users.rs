//! What a gateway's users may have.

use std::sync::Arc;

use sandkeep_bus::Expect;

use sandkeep_protocol::event::About;
use sandkeep_protocol::users::{CreateToken, RevokeToken, SetQuota, TokenRevoked, account};
use sandkeep_rpc::Link;
use sandkeep_types::Result;

pub async fn create_token(_: Arc<()>, link: Link, call: CreateToken) -> Result<()> {
    let about = About { id: call.id, ..account(&call.token.user) };
    link.append(&about, &call.token, Expect::Empty).await.map(drop)
}

pub async fn revoke_token(_: Arc<()>, link: Link, call: RevokeToken) -> Result<()> {
    let about = About { id: call.id, ..account(&call.user) };
    link.append(&about, &TokenRevoked { by_restore: false }, Expect::Any).await.map(drop)
}

pub async fn set_quota(_: Arc<()>, link: Link, call: SetQuota) -> Result<()> {
    link.append(&account(&call.user), &call.quota, Expect::Any).await.map(drop)
}
