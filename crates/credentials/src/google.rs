//! Access tokens for Google Cloud, from Application Default Credentials.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::pki_types::pem::PemObject;
use sandkeep_agents::GoogleCredentials;
use sandkeep_types::{Error, Result, Timestamp};
use serde_json::json;

use crate::Proof;
use crate::oauth::request_token;

const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const HOUR: u64 = 3600;

/// With the time at which it expires.
pub async fn token(credentials: &GoogleCredentials) -> Result<(Proof, SystemTime)> {
    let (reply, quota_project) = match credentials {
        GoogleCredentials::AuthorizedUser {
            client_id,
            client_secret,
            refresh_token,
            quota_project_id,
        } => {
            let fields = [
                ("grant_type", "refresh_token"),
                ("client_id", client_id),
                ("client_secret", client_secret),
                ("refresh_token", refresh_token),
            ];
            let cure = |error: Error| {
                error.hint("run `gcloud auth application-default login`, and start the run again")
            };
            (request_token(TOKEN_URL, &fields, true).await.map_err(cure)?, quota_project_id.clone())
        }
        GoogleCredentials::ServiceAccount { client_email, private_key } => {
            let unfit = || {
                Error::refused("the service account's `private_key` is no RSA key")
                    .hint("download a new key")
            };
            let assertion = assertion(client_email, private_key).ok_or_else(unfit)?;
            let fields = [
                ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"),
                ("assertion", &assertion),
            ];
            (request_token(TOKEN_URL, &fields, true).await?, None)
        }
    };
    let token = reply["access_token"].as_str().unwrap_or_default().into();
    let life = Duration::from_secs(reply["expires_in"].as_u64().unwrap_or(HOUR).min(12 * HOUR));
    Ok((Proof::Google { token, quota_project }, SystemTime::now() + life))
}

/// The signed JWT with which a service account asks for a token.
fn assertion(email: &str, private_key: &str) -> Option<String> {
    let key = PrivatePkcs8KeyDer::from_pem_slice(private_key.as_bytes()).ok()?;
    let key = RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok()?;
    let (now, scope) =
        (Timestamp::now().millis() / 1000, "https://www.googleapis.com/auth/cloud-platform");
    let claims =
        json!({ "iss": email, "scope": scope, "aud": TOKEN_URL, "iat": now, "exp": now + HOUR });
    let signed = [json!({ "alg": "RS256", "typ": "JWT" }), claims]
        .map(|it| URL_SAFE_NO_PAD.encode(it.to_string()))
        .join(".");
    let mut signature = vec![0; key.public().modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature).ok()?;
    Some(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
}
