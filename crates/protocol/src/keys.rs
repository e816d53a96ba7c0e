//! A run's uses of the user's keys.

use sandkeep_types::RunId;
use serde::{Deserialize, Serialize};

use crate::messages;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyPurpose {
    Ssh,
    Sign,
    #[serde(other)]
    Other,
}

messages! {
    /// A run has asked to use one of the user's keys. This is on record before the key is used.
    KeyUsed {
        run: RunId,
        /// `ssh`, `sign` or `other`.
        purpose: KeyPurpose,
        /// The granted `HOST:PORT`; or `commit` or `tag`.
        target: Option<String>,
        /// Its fingerprint, or git's `user.signingkey`.
        key: Option<String>,
        /// Why it was refused.
        refusal: Option<String>,
    }
}
