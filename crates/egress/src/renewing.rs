//! Sends a request whose credential can expire, or must sign its body.

use std::sync::Arc;

use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use sandkeep_credentials::{Proof, Renewable};
use tokio::sync::Semaphore;

use crate::body::Reply;
use crate::refusal::Refusal;

/// Twice what the providers take.
const MAX_BODY: u32 = 64 << 20;
/// The bytes of all the bodies that are held at once.
static HELD: Semaphore = Semaphore::const_new(4 * MAX_BODY as usize);

/// If the server turns the credential down, it is renewed and the request is sent once more. So the body
/// is held, not streamed.
///
/// `used` has the placeholders in the request, each with its credential. The first credential is the one sent.
pub async fn send<F: Future<Output = Result<Response<Incoming>, Refusal>>>(
    (parts, body): (Parts, Incoming),
    used: &[(&str, &Arc<Renewable>)],
    send: impl Fn(Request<Reply>) -> F,
) -> Result<(Response<Incoming>, Proof), Refusal> {
    let (_, renewable) = used.first().ok_or_else(|| Refusal::malformed("it has no placeholder"))?;
    let size = body
        .size_hint()
        .upper()
        .and_then(|it| u32::try_from(it).ok())
        .unwrap_or(MAX_BODY / 2)
        .min(MAX_BODY);
    let _held = HELD.acquire_many(size).await;
    let body = Limited::new(body, size as usize).collect().await;
    let body = body
        .map_err(|cause| {
            Refusal::malformed(format!("cannot hold this request, to sign it: {cause}"))
        })?
        .to_bytes();
    let request = |proof: &Proof| {
        let mut parts = parts.clone();
        for (placeholder, _) in used.iter().filter(|(_, it)| Arc::ptr_eq(it, renewable)) {
            proof.authorise(&mut parts, &body, placeholder).map_err(Refusal::NoCredential)?;
        }
        Ok::<_, Refusal>(Request::from_parts(parts, Either::Right(Full::new(body.clone()))))
    };
    let proof = renewable.current(None).await.map_err(Refusal::NoCredential)?;
    let response = send(request(&proof)?).await?;
    // AWS says 403 of keys that have expired.
    let refusal = if matches!(proof, Proof::Aws { .. }) {
        StatusCode::FORBIDDEN
    } else {
        StatusCode::UNAUTHORIZED
    };
    if response.status() != refusal {
        return Ok((response, proof));
    }
    match renewable.current(Some(proof.clone())).await.map_err(Refusal::NoCredential)? {
        same if same == proof => Ok((response, proof)),
        renewed => Ok((send(request(&renewed)?).await?, renewed)),
    }
}
