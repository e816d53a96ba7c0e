//! The one login to an agent's account that serves every sandbox, and its renewal.
//!
//! A refresh token is good for one use. So a renewal holds a lock that all processes share, looks at the
//! file again under it, and has room for the new tokens on the disk before it spends the old.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;
use sandkeep_agents::{Agent, ClientConstants, LoginFormat};
use sandkeep_types::{Error, ErrorKind as Kind, IoContext, Result, Timestamp};
use serde_json::Value;

use crate::oauth::request_token;
use crate::{MARGIN, Proof};

/// Longer than a request to the token endpoint may take.
const WAIT_FOR_LOCK: Duration = Duration::from_secs(90);
const MAX_FILE: u64 = 1 << 20;
/// For tokens that are longer than the old ones.
const ROOM: usize = 16 << 10;

pub struct StoredLogin {
    agent: &'static Agent,
    format: &'static LoginFormat,
    directory: PathBuf,
    /// The agent's program, for a client that is read from it.
    pub program: Option<PathBuf>,
}

impl StoredLogin {
    /// `None` for an agent that has no kind of login. The user need not have logged in.
    pub fn of(agent: &'static Agent, state_dir: &Path) -> Option<Self> {
        let directory = state_dir.join("logins").join(agent.name.as_str());
        Some(Self { agent, format: agent.login.as_ref()?, directory, program: None })
    }

    pub fn format(&self) -> &'static LoginFormat {
        self.format
    }

    fn path(&self) -> PathBuf {
        self.directory.join(&self.format.file)
    }

    /// A place beside it, for what is no part of the login.
    pub fn beside(&self, ending: &str) -> PathBuf {
        self.directory.with_added_extension(ending)
    }

    fn again(&self, error: Error) -> Error {
        error.hint(format!("run `sandkeep login {}` again", self.agent.name))
    }

    /// `None` if the user has not logged in.
    pub fn read(&self) -> Result<Option<Value>> {
        let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
        let mut content = Vec::new();
        let file = File::options().read(true).custom_flags(flags).open(self.path());
        let stored = match file.and_then(|file| file.take(MAX_FILE).read_to_end(&mut content)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            read => {
                read.cannot(|| format!("read {}", self.path().display()))
                    .map_err(|error| self.again(error))?;
                serde_json::from_slice(&content).unwrap_or_default()
            }
        };
        let damaged =
            || self.again(Error::damaged(format!("{} holds no login", self.path().display())));
        self.format.token(&stored).is_some().then_some(Some(stored)).ok_or_else(damaged)
    }

    /// It is held until the file is dropped.
    async fn lock(&self) -> Result<File> {
        let (path, began) = (self.beside("lock"), Instant::now());
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.directory);
        let file = made
            .and_then(|()| File::create(&path))
            .cannot(|| format!("create {}", path.display()))?;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if began.elapsed() < WAIT_FOR_LOCK => {}
                Err(cause) => {
                    let error =
                        Error::unavailable(format!("cannot lock {}: {cause}", path.display()));
                    return Err(error.hint("another run is renewing the login; resume or end it"));
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Moves in the file that the vendor's program has made.
    pub async fn replace(&self, made: &Path) -> Result<()> {
        let _lock = self.lock().await?;
        let moved = File::open(made).and_then(|file| self.commit(&file, made));
        moved.cannot(|| format!("keep {}", made.display()))
    }

    pub async fn forget(&self) -> Result<()> {
        let _lock = self.lock().await?;
        fs::remove_dir_all(&self.directory)
            .cannot(|| format!("delete {}", self.directory.display()))
    }

    fn commit(&self, file: &File, at: &Path) -> std::io::Result<()> {
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        file.sync_all()?;
        fs::rename(at, self.path())?;
        File::open(&self.directory)?.sync_all()
    }

    fn expires_within(&self, stored: &Value, margin: Duration) -> bool {
        self.format.expiry(stored).is_some_and(|at| at <= Timestamp::now().after(margin).millis())
    }

    pub(crate) async fn token(&self, refused: Option<Proof>) -> Result<String> {
        let token = |stored: &Value| self.format.token(stored).unwrap_or_default().to_owned();
        let is_refused = |stored: &Value| refused == Some(Proof::Token(token(stored)));
        let is_due = |stored: &Value| {
            self.format.refresh_token(stored).is_some()
                && (self.expires_within(stored, MARGIN) || is_refused(stored))
        };
        let read = || {
            self.read()?.ok_or_else(|| self.again(Error::refused("the login has been forgotten")))
        };
        let stored = read()?;
        if !is_due(&stored) {
            return Ok(token(&stored));
        }
        let _lock = self.lock().await?;
        let mut stored = read()?;
        if is_due(&stored)
            && let Err(error) = self.renew(&mut stored).await
            && (is_refused(&stored) || self.expires_within(&stored, Duration::ZERO))
        {
            let error = error.context(format!("cannot renew the login to {}", self.agent.name));
            return Err(if error.kind == Kind::Refused { self.again(error) } else { error });
        }
        Ok(token(&stored))
    }

    async fn renew(&self, stored: &mut Value) -> Result<()> {
        let staged = self.beside("renewed");
        let action = || format!("write {}", staged.display());
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&staged)
            .cannot(action)?;
        file.write_all(&vec![b' '; stored.to_string().len() + ROOM]).cannot(action)?;

        let (id, secret) = match &self.format.client_in_program {
            None => (self.format.client_id.clone(), None),
            Some(names) => {
                self.client_in_program(names).map(|[id, secret]| (Some(id), Some(secret)))?
            }
        };
        let fields = [
            ("grant_type", Some("refresh_token")),
            ("refresh_token", self.format.refresh_token(stored)),
            ("client_id", id.as_deref()),
            ("client_secret", secret.as_deref()),
        ];
        let fields =
            Vec::from_iter(fields.into_iter().filter_map(|(name, value)| Some((name, value?))));
        let reply =
            request_token(&self.format.token_url, &fields, self.format.form_encoded).await?;
        let mut renewed = stored.clone();
        self.format.renew(&mut renewed, &reply, Timestamp::now());
        let content = renewed.to_string();
        let written = file
            .write_all_at(content.as_bytes(), 0)
            .and_then(|()| file.set_len(content.len() as u64));
        written.and_then(|()| self.commit(&file, &staged)).cannot(action)?;
        *stored = renewed;
        Ok(())
    }

    /// From the scripts that lie beside the program.
    fn client_in_program(&self, names: &ClientConstants) -> Result<[String; 2]> {
        let program = self.program.as_ref().and_then(|path| path.canonicalize().ok());
        let beside =
            program.and_then(|path| path.parent()?.read_dir().ok()).into_iter().flatten().flatten();
        let mut scripts = beside
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|it| it == "js"));
        let found = scripts.find_map(|path| {
            let code = fs::read_to_string(path).ok()?;
            let value = |name: &str| {
                Some(code.split_once(&format!(" {name} = \""))?.1.split_once('"')?.0.to_owned())
            };
            Some([value(&names.id)?, value(&names.secret)?])
        });
        found.ok_or_else(|| {
            let program = self.agent.program();
            Error::not_found(format!("the `{program}` on PATH does not say which OAuth client it is"))
                .hint(format!("put the directory of the real `{program}` on PATH, not only a version manager's shim"))
        })
    }
}
