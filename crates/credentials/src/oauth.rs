//! One request to an OAuth token endpoint.

use sandkeep_types::{Error, Result, printable};
use serde_json::Value;

/// The reply has an `access_token`. The error is a refusal if asking again would not help.
pub async fn request_token(url: &str, fields: &[(&str, &str)], is_form: bool) -> Result<Value> {
    let (kind, body) = match is_form {
        true => {
            let form =
                form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
            ("application/x-www-form-urlencoded", form)
        }
        false => ("application/json", Value::from_iter(fields.iter().copied()).to_string()),
    };
    let (status, reply) = sandkeep_completion::post(url, kind, body).await?;
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    if status.is_success() && reply["access_token"].as_str().is_some_and(|it| !it.is_empty()) {
        return Ok(reply);
    }
    // Only the code, since the sandbox reads this and a description could quote the token.
    let code = [&reply["error"], &reply["error"]["code"]].into_iter().find_map(Value::as_str);
    let code = code.filter(|it| {
        it.len() < 40 && it.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    });
    let message =
        format!("{} answered {status} {}", printable(url), code.unwrap_or("and no token"));
    Err(if [400, 401, 403].contains(&status.as_u16()) {
        Error::refused(message)
    } else {
        Error::unavailable(message)
    })
}
