//! The sandbox's certificate authority. Its key is made for one run, and never leaves this process.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SerialNumber,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use sandkeep_policy::Host;
use sandkeep_types::{Digest, Error, Result};

use crate::roots;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Browsers refuse a certificate that lasts much longer.
const LIFE_IN_DAYS: u32 = 390;
const MAX_CACHED: usize = 256;

pub struct Authority {
    pub certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::failed(format!("cannot make a certificate for the sandbox: {cause}"))
}

/// Strict verifiers, such as Python's from 3.13, want key identifiers and usages spelt out.
fn new_certificate(name: &str, hosts: Vec<String>) -> Result<(CertificateParams, KeyPair)> {
    // The default, P-384, would add 3 ms to every start.
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(failure)?;
    let mut params = CertificateParams::new(hosts).map_err(failure)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number =
        Some(SerialNumber::from_slice(&Digest::of(key.public_key_raw()).0[..16]));
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * LIFE_IN_DAYS).into();
    params.use_authority_key_identifier_extension = true;
    Ok((params, key))
}

impl Authority {
    pub fn new() -> Result<Self> {
        let (mut params, key) = new_certificate("Sandkeep sandbox CA", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key).map_err(failure)?.into();
        Ok(Self { certificate, issuer: Issuer::new(params, key), servers: Mutex::default() })
    }

    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>> {
        let mut servers = self.servers.lock();
        if let Some(known) = servers.get(host) {
            return Ok(Arc::clone(known));
        }
        let mut names = vec![host.to_string()];
        if host.is_local() {
            names.extend(["localhost", "127.0.0.1", "::1"].map(str::to_owned));
        }
        let (mut params, key) = new_certificate("Sandkeep proxy", names)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer).map_err(failure)?.into()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(roots::provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(failure)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        if servers.len() == MAX_CACHED {
            servers.clear();
        }
        Ok(Arc::clone(servers.entry(host.clone()).or_insert(Arc::new(config))))
    }
}
