//! The files through which programs inside come to trust the sandbox's authority.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustix::fs::{Mode, OFlags, openat};
use rustls::pki_types::CertificateDer;
use sandkeep_types::{IoContext, Result};

use crate::authority::Authority;
use crate::roots::{Roots, system_bundle};

/// Every root, and the sandbox's authority.
pub const BUNDLE: &str = "bundle.pem";
/// Those that the system lacks, for programs that add a file to their own roots.
pub const EXTRA: &str = "extra.pem";
/// The bundle as a Java key store.
pub const KEY_STORE: &str = "bundle.jks";

pub struct Trust {
    pub authority: Authority,
    pub roots: Roots,
}

impl Trust {
    pub fn new(extra_roots: Option<&Path>) -> Result<Self> {
        Ok(Self { authority: Authority::new()?, roots: Roots::load(extra_roots)? })
    }

    fn extra(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        [&self.authority.certificate].into_iter().chain(&self.roots.extra)
    }

    fn all(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        self.extra().chain(self.roots.system())
    }

    pub fn write(&self, directory: &OwnedFd, has_key_store: bool) -> Result<()> {
        let write = || {
            let extra = pem(self.extra());
            put(directory, EXTRA, &extra)?;
            let mut bundle = put(directory, BUNDLE, &extra)?;
            // Within the kernel, since every start waits for it.
            if let Some(Ok(mut system)) = system_bundle().map(File::open) {
                io::copy(&mut system, &mut bundle)?;
            }
            if has_key_store {
                put(directory, KEY_STORE, &key_store(&self.all().collect::<Vec<_>>()))?;
            }
            io::Result::Ok(())
        };
        write().cannot(|| "write the sandbox's certificates")
    }
}

fn put(directory: &OwnedFd, name: &str, content: &[u8]) -> io::Result<File> {
    let flags =
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut file = File::from(openat(directory, name, flags, Mode::from_raw_mode(0o644))?);
    file.write_all(content).map(|()| file)
}

fn pem<'a>(certificates: impl Iterator<Item = &'a CertificateDer<'static>>) -> Vec<u8> {
    let mut text = Vec::new();
    for certificate in certificates {
        text.extend(b"-----BEGIN CERTIFICATE-----\n");
        for line in STANDARD.encode(certificate).as_bytes().chunks(64) {
            text.extend(line);
            text.push(b'\n');
        }
        text.extend(b"-----END CERTIFICATE-----\n");
    }
    text
}

/// JKS, version 2. It lacks the closing checksum, which Java reads only when given a password.
fn key_store(certificates: &[&CertificateDer<'static>]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, 2, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&alias.to_string()));
        let added_at = 0u64;
        store.extend(added_at.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    store
}
