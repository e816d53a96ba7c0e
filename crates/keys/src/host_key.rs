//! Whether a server has proved that it is a known host.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use ring::signature::{self, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};

use crate::wire::{Reader, string};

const CERTIFICATE: &[u8] = b"-cert-v01@openssh.com";
const FOR_A_HOST: u32 = 2;

/// The lines of `known_hosts` for one host.
#[derive(Debug, Default)]
pub struct KnownKeys {
    plain: Vec<Vec<u8>>,
    authorities: Vec<Vec<u8>>,
    revoked: Vec<Vec<u8>>,
}

/// The key in a line of `known_hosts` or of a `.pub` file.
pub fn decode(line: &str) -> Option<Vec<u8>> {
    line.split_whitespace()
        .skip(1)
        .filter(|word| word.starts_with("AAAA"))
        .find_map(|word| STANDARD.decode(word).ok())
}

/// As `ssh-keygen -l` shows it.
pub fn fingerprint(key: &[u8]) -> String {
    format!("SHA256:{}", STANDARD_NO_PAD.encode(ring::digest::digest(&ring::digest::SHA256, key)))
}

impl KnownKeys {
    pub fn parse(lines: &str) -> Self {
        let mut all = Self::default();
        for line in lines.lines() {
            let list = match line.split_whitespace().next() {
                Some("@cert-authority") => &mut all.authorities,
                Some("@revoked") => &mut all.revoked,
                _ => &mut all.plain,
            };
            list.extend(decode(line));
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.authorities.is_empty()
    }

    /// Whether `signature` of a session's id is by `key`, and that is a key of the host `name`. `now` is in
    /// seconds since 1970.
    pub fn vouch_for(
        &self,
        name: &str,
        key: &[u8],
        [session, signature]: [&[u8]; 2],
        now: u64,
    ) -> bool {
        let certified = Certificate::parse(key);
        let key = certified.as_ref().map_or(key, |it| &it.key);
        let is_among = |list: &[Vec<u8>], key: &[u8]| {
            list.iter().any(|it| it == key) && !self.revoked.iter().any(|it| it == key)
        };
        let is_certified = certified.as_ref().is_some_and(|it| {
            is_among(&self.authorities, it.authority)
                && !self.revoked.contains(&it.key)
                && it.is_for(name, now)
        });
        (is_among(&self.plain, key) || is_certified) && verify(key, session, signature).is_some()
    }
}

/// See OpenSSH's `PROTOCOL.certkeys`.
struct Certificate<'a> {
    key: Vec<u8>,
    kind: u32,
    names: Reader<'a>,
    valid: std::ops::Range<u64>,
    authority: &'a [u8],
    signed: &'a [u8],
    signature: &'a [u8],
}

impl<'a> Certificate<'a> {
    fn parse(whole: &'a [u8]) -> Option<Self> {
        let mut rest = Reader(whole);
        let (algorithm, _nonce) = (rest.string()?.strip_suffix(CERTIFICATE)?, rest.string()?);
        let mut key = string(algorithm);
        for _ in 0..if algorithm == b"ssh-ed25519" { 1 } else { 2 } {
            key.extend(string(rest.string()?));
        }
        let (_serial, kind, _id) =
            (rest.bytes::<8>()?, u32::from_be_bytes(rest.bytes()?), rest.string()?);
        let names = Reader(rest.string()?);
        let valid = u64::from_be_bytes(rest.bytes()?)..u64::from_be_bytes(rest.bytes()?);
        let (_options, _extensions, _reserved) = (rest.string()?, rest.string()?, rest.string()?);
        let authority = rest.string()?;
        let signed = &whole[..whole.len() - rest.0.len()];
        Some(Self { key, kind, names, valid, authority, signed, signature: rest.string()? })
    }

    fn is_for(&self, name: &str, now: u64) -> bool {
        let mut names = self.names;
        self.kind == FOR_A_HOST
            && self.valid.contains(&now)
            && (names.0.is_empty()
                || std::iter::from_fn(|| names.string()).any(|it| it == name.as_bytes()))
            && verify(self.authority, self.signed, self.signature).is_some()
    }
}

fn verify(key: &[u8], message: &[u8], signature: &[u8]) -> Option<()> {
    let (mut key, mut outer) = (Reader(key), Reader(signature));
    let (kind, algorithm, signature) = (key.string()?, outer.string()?, outer.string()?);
    let by = |algorithm: &'static dyn VerificationAlgorithm, key, signature: &[u8]| {
        UnparsedPublicKey::new(algorithm, key).verify(message, signature).ok()
    };
    let padded = |number: &[u8], size: usize| {
        Some([&vec![0; size.checked_sub(number.len())?], number].concat())
    };
    let (curve, size) = match (kind, algorithm) {
        (b"ssh-ed25519", b"ssh-ed25519") => {
            return by(&signature::ED25519, key.string()?, signature);
        }
        (b"ssh-rsa", b"rsa-sha2-256" | b"rsa-sha2-512") => {
            let hash = if algorithm.ends_with(b"256") {
                &signature::RSA_PKCS1_2048_8192_SHA256
            } else {
                &signature::RSA_PKCS1_2048_8192_SHA512
            };
            let (e, n) = (key.integer()?, key.integer()?);
            return RsaPublicKeyComponents { n, e }
                .verify(hash, message, &padded(signature, n.len())?)
                .ok();
        }
        (b"ecdsa-sha2-nistp256", _) => (&signature::ECDSA_P256_SHA256_FIXED, 32),
        (b"ecdsa-sha2-nistp384", _) => (&signature::ECDSA_P384_SHA384_FIXED, 48),
        _ => return None,
    };
    let (_name, point, mut pair) = (key.string()?, key.string()?, Reader(signature));
    by(curve, point, &[padded(pair.integer()?, size)?, padded(pair.integer()?, size)?].concat())
}

#[cfg(test)]
mod tests {
    use ring::signature::{Ed25519KeyPair, KeyPair};

    use super::*;

    #[test]
    fn only_a_known_keys_signature_of_that_session_counts() {
        let [known, other] =
            [1, 2].map(|seed| Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap());
        let tagged = |bytes: &[u8]| [string(b"ssh-ed25519"), string(bytes)].concat();
        let line = format!(
            "host ssh-ed25519 {}\r\n",
            STANDARD.encode(tagged(known.public_key().as_ref()))
        );
        let vouches =
            |lines: &str, key: &Ed25519KeyPair, signer: &Ed25519KeyPair, signed: &[u8]| {
                let signature = tagged(signer.sign(signed).as_ref());
                KnownKeys::parse(lines).vouch_for(
                    "host",
                    &tagged(key.public_key().as_ref()),
                    [b"session", &signature],
                    0,
                )
            };
        assert!(vouches(&line, &known, &known, b"session"));
        assert!(
            !vouches(&line, &known, &known, b"another")
                && !vouches(&line, &known, &other, b"session")
        );
        assert!(!vouches(&line, &other, &other, b"session"));
        assert!(!vouches(&format!("{line}@revoked {line}"), &known, &known, b"session"));
        assert!(!vouches(&format!("@cert-authority {line}"), &known, &known, b"session"));
    }
}
