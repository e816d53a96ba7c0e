//! Encrypting one message, so that the secrets in it are readable by one process alone.
//!
//! Each side makes an X25519 key for this one message. HKDF turns their shared secret into a key for
//! ChaCha20-Poly1305. That hides the message from the bus and from whoever relays it, but does not prove
//! who the recipient is: the bus is trusted to deliver to the right one. This crate must not know what a
//! message holds, or how it travels.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::error::Unspecified;
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::SystemRandom;
use sandkeep_types::{Error, Result};

const PUBLIC_KEY_BYTES: usize = 32;

pub struct KeyPair {
    private: EphemeralPrivateKey,
    pub public: Vec<u8>,
}

fn failed(_: Unspecified) -> Error {
    Error::failed("cannot seal or unseal a message")
}

/// A key encrypts only one message, so this never repeats under it.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

impl KeyPair {
    pub fn new() -> Result<Self> {
        let private =
            EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).map_err(failed)?;
        Ok(Self { public: private.compute_public_key().map_err(failed)?.as_ref().into(), private })
    }

    fn agree(self, theirs: &[u8]) -> Result<LessSafeKey, Unspecified> {
        let both = [&*self.public, theirs];
        let info = [both[0].min(both[1]), both[0].max(both[1])];
        agree_ephemeral(self.private, &UnparsedPublicKey::new(&X25519, theirs), |secret| {
            let extracted = Salt::new(HKDF_SHA256, b"sandkeep worker").extract(secret);
            Ok(LessSafeKey::new(extracted.expand(&info, &CHACHA20_POLY1305)?.into()))
        })?
    }

    pub fn open(self, sealed: &[u8]) -> Result<Vec<u8>> {
        let (theirs, text) =
            sealed.split_at_checked(PUBLIC_KEY_BYTES).ok_or(Unspecified).map_err(failed)?;
        let (key, mut text) = (self.agree(theirs).map_err(failed)?, text.to_vec());
        Ok(key.open_in_place(nonce(), Aad::empty(), &mut text).map_err(failed)?.to_vec())
    }
}

/// Returns the sender's public key, followed by the encrypted `text`.
pub fn seal(recipient: &[u8], mut text: Vec<u8>) -> Result<Vec<u8>> {
    let own = KeyPair::new()?;
    let public = own.public.clone();
    let key = own.agree(recipient).map_err(failed)?;
    key.seal_in_place_append_tag(nonce(), Aad::empty(), &mut text).map_err(failed)?;
    Ok([public, text].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recipient_reads_it_and_only_unchanged() {
        let [first, second, third] = [(); 3].map(|()| KeyPair::new().unwrap());
        let sealed = seal(&first.public, b"a secret".into()).unwrap();
        assert!(!sealed.windows(6).any(|bytes| bytes == b"secret"));
        assert!(second.open(&sealed).is_err());
        assert_eq!(first.open(&sealed).unwrap(), b"a secret");

        let mut changed = seal(&third.public, b"a secret".into()).unwrap();
        changed[PUBLIC_KEY_BYTES] ^= 1;
        assert!(third.open(&changed).is_err());
        assert!(KeyPair::new().unwrap().open(b"short").is_err());
    }
}
