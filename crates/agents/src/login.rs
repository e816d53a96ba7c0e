//! A vendor's login file: where its tokens are, what a sandbox sees of it, and how a renewal changes it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sandkeep_types::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Traffic;
use crate::settings::{at, merge, put};

/// The year 2100 in milliseconds. The agent never sees a reason to renew its placeholder.
const NEVER: u64 = 4_102_444_800_000;

/// Each field that names a place in the file is a path of keys, joined by `/`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoginFormat {
    /// Those with which the vendor's program logs in.
    #[serde(default)]
    pub arguments: Vec<String>,
    /// What to say before that.
    pub note: Option<String>,
    /// A JSON file in the agent's directory.
    pub file: String,
    access_token: String,
    refresh_token: String,
    /// In milliseconds. Without it, the access token is a JWT that says so itself.
    expires_at: Option<String>,
    /// The agent reads its claims, so the sandbox gets it without its signature.
    id_token: Option<String>,
    /// Where a login that is only a key has that.
    api_key: Option<String>,
    /// What else the sandbox gets.
    #[serde(default)]
    shown: Vec<String>,
    set: Option<Value>,
    pub token_url: String,
    /// The token endpoint takes a form, and no JSON.
    #[serde(default)]
    pub form_encoded: bool,
    pub client_id: Option<String>,
    pub client_in_program: Option<ClientConstants>,
    /// All that the token may be used for.
    pub hosts: Vec<Traffic>,
}

/// The names of the constants in the installed program's JavaScript that identify its OAuth client.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientConstants {
    pub id: String,
    pub secret: String,
}

fn text<'a>(stored: &'a Value, path: &str) -> Option<&'a str> {
    at(stored, path).as_str().filter(|text| !text.is_empty())
}

impl LoginFormat {
    /// What a request carries.
    pub fn token<'a>(&self, stored: &'a Value) -> Option<&'a str> {
        text(stored, &self.access_token).or_else(|| text(stored, self.api_key.as_ref()?))
    }

    pub fn refresh_token<'a>(&self, stored: &'a Value) -> Option<&'a str> {
        text(stored, &self.refresh_token)
    }

    /// In milliseconds since 1970, if that is known.
    pub fn expiry(&self, stored: &Value) -> Option<u64> {
        if let Some(path) = &self.expires_at {
            return at(stored, path).as_f64().map(|millis| millis as u64);
        }
        let claims = text(stored, &self.access_token)?.split('.').nth(1)?;
        let claims = URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?;
        serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()?.checked_mul(1000)
    }

    /// The file as a sandbox has it. Nothing is copied that is not listed.
    pub fn for_sandbox(&self, stored: &Value, placeholder: &str) -> Value {
        let mut file = json!({});
        for path in self.shown.iter().filter(|path| !at(stored, path).is_null()) {
            put(&mut file, path, at(stored, path).clone());
        }
        if let Some(path) =
            self.api_key.as_ref().filter(|_| text(stored, &self.access_token).is_none())
        {
            put(&mut file, path, placeholder.into());
            return file;
        }
        put(&mut file, &self.access_token, placeholder.into());
        put(&mut file, &self.refresh_token, "sandkeep-renews-this-login".into());
        self.expires_at.iter().for_each(|path| put(&mut file, path, NEVER.into()));
        if let Some(path) = &self.id_token
            && let Some((claims, _)) = text(stored, path).and_then(|it| it.rsplit_once('.'))
        {
            put(&mut file, path, format!("{claims}.unsigned").into());
        }
        self.set.iter().for_each(|set| merge(&mut file, set.clone()));
        file
    }

    /// Takes in the token endpoint's `reply`. What that leaves out stays as it is.
    pub fn renew(&self, stored: &mut Value, reply: &Value, now: Timestamp) {
        let places = [
            ("access_token", Some(&self.access_token)),
            ("refresh_token", Some(&self.refresh_token)),
            ("id_token", self.id_token.as_ref()),
        ];
        for (field, path) in places {
            if let Some((token, path)) = text(reply, field).zip(path) {
                put(stored, path, token.into());
            }
        }
        let life =
            Duration::from_secs(reply["expires_in"].as_u64().unwrap_or(3600).min(NEVER / 1000));
        self.expires_at.iter().for_each(|path| put(stored, path, now.after(life).millis().into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Agent;

    #[test]
    fn a_sandbox_gets_no_token_and_no_field_that_is_not_listed() {
        let claims = URL_SAFE_NO_PAD.encode(r#"{"exp": 7}"#);
        let mut stored = json!({ "OPENAI_API_KEY": "hush", "agent_identity": "hush", "tokens": {
            "access_token": format!("h.{claims}.hush"), "refresh_token": "hush", "id_token": "h.who.hush", "account_id": "a",
        }});
        let format = Agent::built_in("codex").unwrap().login.unwrap();
        let inside = format.for_sandbox(&stored, "held");
        assert!(!inside.to_string().contains("hush"), "{inside}");
        assert_eq!(
            [&inside["tokens"]["id_token"], &inside["tokens"]["account_id"]],
            ["h.who.unsigned", "a"]
        );
        assert_eq!(format.expiry(&stored), Some(7000));

        format.renew(&mut stored, &json!({ "access_token": "new" }), Timestamp::now());
        assert_eq!(
            [format.token(&stored), format.refresh_token(&stored)],
            [Some("new"), Some("hush")]
        );
        let key_alone = json!({ "OPENAI_API_KEY": "hush", "tokens": null });
        assert_eq!(format.for_sandbox(&key_alone, "held"), json!({ "OPENAI_API_KEY": "held" }));
    }
}
