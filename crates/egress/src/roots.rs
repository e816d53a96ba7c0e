//! The certificates that the proxy trusts: the system's, and the caller's `SSL_CERT_FILE`.

use std::fs;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use sandkeep_types::{Error, Result, printable};

/// Debian and most others, Fedora, older Fedora, openSUSE, Alpine.
///
/// openssl-probe would answer with `SSL_CERT_FILE` when that is set, and a run needs the system's own path.
const SYSTEM_BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub fn system_bundle() -> Option<&'static Path> {
    SYSTEM_BUNDLES.into_iter().map(Path::new).find(|path| path.is_file())
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds with only cc")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}

fn system_certificates() -> Vec<CertificateDer<'static>> {
    certificates(&system_bundle().and_then(|path| fs::read(path).ok()).unwrap_or_default())
}

pub struct Roots {
    system: OnceLock<Vec<CertificateDer<'static>>>,

    /// Only the certificates of the caller's file, which may hold a key too.
    pub extra: Vec<CertificateDer<'static>>,
    /// Without and with HTTP/2.
    clients: OnceLock<Result<[Arc<ClientConfig>; 2]>>,
}

impl Roots {
    pub fn load(extra: Option<&Path>) -> Result<Self> {
        let system = OnceLock::new();
        let mut extra = match extra {
            None => Vec::new(),
            Some(path) => fs::read(path).map(|text| certificates(&text)).map_err(|cause| {
                let path = printable(path.as_os_str().as_encoded_bytes());
                Error::failed(format!("cannot read SSL_CERT_FILE, {path}: {cause}"))
                    .hint("point it at a file of PEM certificates, or unset it")
            })?,
        };
        extra.retain(|certificate| !system.get_or_init(system_certificates).contains(certificate));
        Ok(Self { system, extra, clients: OnceLock::new() })
    }

    pub fn system(&self) -> &[CertificateDer<'static>] {
        self.system.get_or_init(system_certificates)
    }

    pub fn client(&self, offers_h2: bool) -> Result<Arc<ClientConfig>> {
        let clients = self.clients.get_or_init(|| self.clients()).clone()?;
        Ok(Arc::clone(&clients[usize::from(offers_h2)]))
    }

    fn clients(&self) -> Result<[Arc<ClientConfig>; 2]> {
        let provider = provider();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(self.system().iter().chain(&self.extra).cloned());
        let chains =
            WebPkiServerVerifier::builder_with_provider(store.into(), Arc::clone(&provider));
        let chains = chains.build().map_err(|_| {
            Error::failed("this machine has no root certificates: install ca-certificates")
        })?;
        let mut one = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| Error::failed(format!("cannot set up TLS: {cause}")))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier {
                chains,
                own: self.extra.clone(),
            }))
            .with_no_client_auth();
        let mut two = one.clone();
        one.alpn_protocols = vec![b"http/1.1".into()];
        two.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok([one, two].map(Arc::new))
    }
}

/// The usual checks, but a server may present the very certificate that the caller trusts.
///
/// `openssl req -x509` marks its certificates as authorities. OpenSSL takes one for a server's, and
/// webpki, having checked its dates, does not.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    own: Vec<CertificateDer<'static>>,
}

type Checked<T> = std::result::Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Checked<ServerCertVerified> {
        match self.chains.verify_server_cert(presented, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.own.iter().any(|own| own == presented) =>
            {
                verify_server_name(&presented.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.chains.verify_tls12_signature(message, by, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        by: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.chains.verify_tls13_signature(message, by, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
