//! A digest's file: a chain of signed segments, each with a short entry for some events of one partition.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use sandkeep_client::Client;
use sandkeep_protocol::event::{Data, Event};
use sandkeep_protocol::{decode, encode};
use sandkeep_service::make_private_dir;
use sandkeep_types::{Digest, Error, IoContext, Result, SandboxId, Timestamp, Version};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tempfile::NamedTempFile;

const MAGIC: &[u8] = b"sandkeep digest 1\n";
pub const MAX_ENTRIES: usize = 4096;
const ENTRY_BYTES: usize = 48;
const SIGNATURE_BYTES: usize = 64;
const MAX_SEGMENT_BYTES: usize = MAX_ENTRIES * ENTRY_BYTES + 1024;

/// What is kept of one event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub seq: u64,
    /// Of its subject and payload.
    pub hash: [u8; 16],
    /// Its time in milliseconds, by which a retention can account for its absence.
    pub millis: u64,
    /// The [`sandbox_tag`] of what it is about.
    pub sandbox: u64,
    pub lifetime: Lifetime,
}

/// When Sandkeep itself may delete an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Never,
    WithItsSandbox,
    ByRetention,
    WithSnapshot(Version),
}

impl Lifetime {
    fn of(Event { header, data, .. }: &Event) -> Self {
        match (data, header.kind.split('.').next()) {
            (Data::SnapshotCreated(manifest), _) => Self::WithSnapshot(manifest.snapshot.version),
            (Data::RunCheckpointed(_) | Data::QuotaClaimed(_), _) => Self::ByRetention,
            (
                _,
                Some(
                    "tool" | "egress" | "key" | "approval" | "step" | "policy" | "settings"
                    | "container",
                ),
            ) => Self::ByRetention,
            (_, Some("plan" | "token" | "quota" | "node" | "log")) => Self::Never,
            _ => Self::WithItsSandbox,
        }
    }

    fn to_number(self) -> u64 {
        match self {
            Self::Never => 0,
            Self::WithItsSandbox => 1,
            Self::ByRetention => 2,
            Self::WithSnapshot(version) => version.0.saturating_add(3),
        }
    }

    fn from_number(number: u64) -> Self {
        match number {
            0 => Self::Never,
            1 => Self::WithItsSandbox,
            2 => Self::ByRetention,
            _ => Self::WithSnapshot(Version(number - 3)),
        }
    }
}

pub fn sandbox_tag(sandbox: SandboxId) -> u64 {
    u64::from_be_bytes(Digest::of(&sandbox.0).0.first_chunk().copied().unwrap_or_default())
}

impl Entry {
    /// An event that cannot be decoded has an entry too, and nothing accounts for its absence.
    pub fn of(seq: u64, subject: &str, payload: &[u8]) -> Self {
        let digest = Digest::of(&[subject.as_bytes(), b" ", payload].concat());
        let (millis, sandbox, lifetime) = match Event::decode(seq, payload) {
            Ok(it) => {
                (it.header.time.millis(), sandbox_tag(it.header.sandbox_id), Lifetime::of(&it))
            }
            Err(_) => (0, 0, Lifetime::Never),
        };
        Self {
            seq,
            hash: digest.0.first_chunk().copied().unwrap_or_default(),
            millis,
            sandbox,
            lifetime,
        }
    }

    fn to_bytes(self) -> Vec<u8> {
        let numbers =
            [self.seq, self.millis, self.sandbox, self.lifetime.to_number()].map(u64::to_be_bytes);
        [numbers.as_flattened(), &self.hash].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let number = |at: usize| Some(u64::from_be_bytes(*bytes.get(at..)?.first_chunk()?));
        Some(Self {
            seq: number(0)?,
            millis: number(8)?,
            sandbox: number(16)?,
            lifetime: Lifetime::from_number(number(24)?),
            hash: *bytes.last_chunk()?,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey([u8; 32]);

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut key = [0; 32];
        hex::decode_to_slice(text.trim(), &mut key).map_err(|_| {
            Error::usage("a key is the 64 hex digits that `events --digest` prints")
        })?;
        Ok(Self(key))
    }
}

sandkeep_types::serde_as_text!(PublicKey);

pub struct Signer(Ed25519KeyPair);

impl Signer {
    fn path(client: &Client) -> PathBuf {
        client.environment().state_dir.join("audit-key")
    }

    /// `None` if this reader has never signed.
    pub fn existing(client: &Client) -> Result<Option<Self>> {
        let path = Self::path(client);
        let seed = match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.cannot(|| format!("read {}", path.display()))?,
        };
        Ed25519KeyPair::from_seed_unchecked(&seed).map(|pair| Some(Self(pair))).map_err(|_| {
            Error::damaged(format!("{} is not a key", path.display()))
                .hint("put back a copy; or delete it, and start a new digest")
        })
    }

    /// The key is made at its first use.
    pub fn of(client: &Client) -> Result<Self> {
        loop {
            if let Some(signer) = Self::existing(client)? {
                return Ok(signer);
            }
            let (state, mut seed) = (&client.environment().state_dir, [0; 32]);
            make_private_dir(state)?;
            SystemRandom::new()
                .fill(&mut seed)
                .map_err(|_| Error::failed("cannot get random bytes"))?;
            let write = || {
                let mut draft = NamedTempFile::new_in(state)?;
                draft.write_all(&seed).and_then(|()| draft.as_file().sync_all())?;
                match draft.persist_noclobber(Self::path(client)) {
                    Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => {
                        Err(failed.error)
                    }
                    _ => File::open(state)?.sync_all(),
                }
            };
            write().cannot(|| format!("write a key in {state}"))?;
        }
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().try_into().unwrap_or_default())
    }
}

/// In the file it follows its length, in four bytes, and its signature follows it.
#[derive(Serialize, Deserialize)]
struct Signed {
    /// Of the segment before it, so that none can be taken out.
    previous: Digest,
    time: Timestamp,
    entries: ByteBuf,
}

pub struct Segment {
    pub time: Timestamp,
    pub entries: Vec<Entry>,
}

/// Reads a digest, and checks each segment's signature and place.
pub struct Segments {
    file: BufReader<File>,
    path: PathBuf,
    key: PublicKey,
    previous: Digest,
}

impl Segments {
    pub fn open(path: &Path, key: PublicKey) -> Result<Self> {
        let mut file =
            BufReader::new(File::open(path).cannot(|| format!("read {}", path.display()))?);
        let (mut magic, mut signer) = ([0; MAGIC.len()], [0; 32]);
        if file.read_exact(&mut magic).and_then(|()| file.read_exact(&mut signer)).is_err()
            || magic != MAGIC
        {
            return Err(Error::refused(format!("{} is not a digest of the log", path.display()))
                .hint("`sandkeep events --digest FILE` makes one in a new file"));
        }
        if signer != key.0 {
            return Err(Error::refused(format!(
                "{} is signed with another key than {key}",
                path.display()
            ))
            .hint("to verify it, give --key with the key that was printed when it was made"));
        }
        let segments = Self { file, path: path.to_owned(), key, previous: Digest::of(MAGIC) };
        Ok(segments)
    }

    pub fn next(&mut self) -> Result<Option<Segment>> {
        let has_ended =
            self.file.fill_buf().cannot(|| format!("read {}", self.path.display()))?.is_empty();
        if has_ended && self.previous != Digest::of(MAGIC) {
            return Ok(None);
        }
        self.read().map(Some).ok_or_else(|| {
            Error::damaged(format!("the digest {} was changed or cut short", self.path.display()))
                .hint("use another copy of it")
        })
    }

    fn read(&mut self) -> Option<Segment> {
        let mut length = [0; 4];
        self.file.read_exact(&mut length).ok()?;
        let length = usize::try_from(u32::from_be_bytes(length))
            .ok()
            .filter(|it| *it <= MAX_SEGMENT_BYTES)?;
        let mut bytes = vec![0; length + SIGNATURE_BYTES];
        self.file.read_exact(&mut bytes).ok()?;
        let (body, signature) = bytes.split_at(length);
        UnparsedPublicKey::new(&ED25519, self.key.0).verify(body, signature).ok()?;
        let Signed { time, entries, .. } =
            decode::<Signed>(body).ok().filter(|it| it.previous == self.previous)?;
        self.previous = Digest::of(body);
        Some(Segment {
            time,
            entries: entries.chunks(ENTRY_BYTES).map(Entry::from_bytes).collect::<Option<_>>()?,
        })
    }
}

/// Writes beside the file, which changes only when all is there.
pub struct Writer<'a> {
    draft: NamedTempFile,
    path: &'a Path,
    signer: &'a Signer,
    previous: Digest,
}

impl<'a> Writer<'a> {
    pub fn beside(path: &'a Path, signer: &'a Signer) -> Result<Self> {
        let start = || {
            let mut draft = NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
            draft.write_all(&[MAGIC, &signer.public_key().0].concat()).map(|()| draft)
        };
        let draft = start().cannot(|| format!("write {}", path.display()))?;
        Ok(Self { draft, path, signer, previous: Digest::of(MAGIC) })
    }

    /// Starts with all of a digest that has been read to its end.
    pub fn continue_after(&mut self, mut read: Segments) -> Result<()> {
        self.previous = read.previous;
        let mut copy = || {
            read.file.rewind().and_then(|()| self.draft.rewind())?;
            self.draft.as_file().set_permissions(read.file.get_ref().metadata()?.permissions())?;
            io::copy(&mut read.file, self.draft.as_file_mut()).map(drop)
        };
        copy().cannot(|| format!("write {}", self.path.display()))
    }

    pub fn add(&mut self, entries: Vec<Entry>) -> Result<()> {
        let entries =
            ByteBuf::from(entries.into_iter().flat_map(Entry::to_bytes).collect::<Vec<_>>());
        let body = encode(&Signed { previous: self.previous, time: Timestamp::now(), entries })?;
        self.previous = Digest::of(&body);
        let length = (body.len() as u32).to_be_bytes();
        let bytes = [&length, &body[..], self.signer.0.sign(&body).as_ref()].concat();
        self.draft.write_all(&bytes).cannot(|| format!("write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        let keep =
            || self.draft.as_file().sync_all().and_then(|()| Ok(self.draft.persist(self.path)?));
        keep().map(drop).cannot(|| format!("write {}", self.path.display()))
    }
}
