//! Signing a commit or a tag for a run.
//!
//! An agent sees only the hash of what it signs. So git sends the whole object out, where it is checked and given
//! to the user's own signing program.

use std::fs;
use std::path::{Path, PathBuf};

use sandkeep_types::{Error, IoContext, Result, printable};
use tokio::net::UnixStream;

use crate::git::setting;
use crate::program::{Programs, output, text};
use crate::wire::{self, EXTENSION, Reader, SUCCESS, string};

/// Our extension of the agent's protocol. The reply has the signature, or the reason that there is none.
pub(crate) const SIGN_OBJECT: &[u8] = b"sign-git-object@sandkeep";

pub struct Signer {
    is_ssh: bool,
    program: String,
    pub(crate) key: String,
    workspace: PathBuf,
    programs: Programs,
}

/// `commit` or `tag`, if `object` starts as git writes one.
pub(crate) fn kind_of(object: &[u8]) -> Option<&'static str> {
    let head = object.split(|byte| *byte == b'\n').take_while(|line| !line.is_empty());
    let mut fields =
        head.map(|line| line.split_at(line.iter().position(|byte| *byte == b' ').unwrap_or(0)));
    let (first, id) = fields.next()?;
    (matches!(id.len(), 41 | 65) && id[1..].iter().all(u8::is_ascii_hexdigit)).then_some(())?;
    let (kind, rest): (_, &[&str]) = match first {
        b"tree" => ("commit", &["author", "committer"]),
        b"object" => ("tag", &["type", "tag", "tagger"]),
        _ => return None,
    };
    let names = fields.map(|(name, _)| name).skip_while(|name| *name == b"parent");
    names.take(rest.len()).eq(rest.iter().map(|name| name.as_bytes())).then_some(kind)
}

impl Signer {
    /// The one that the user's git would use in `workspace`.
    pub async fn of(programs: &Programs, workspace: &Path) -> Result<Self> {
        let (format, key) = tokio::join!(
            setting(programs, workspace, "gpg.format"),
            setting(programs, workspace, "user.signingkey")
        );
        let format = format.unwrap_or("openpgp".into());
        // A repository's config chooses no program to run outside.
        let mut program = setting(programs, "/".as_ref(), &format!("gpg.{format}.program")).await;
        if format == "openpgp" && program.is_none() {
            program = setting(programs, "/".as_ref(), "gpg.program").await;
        }
        if let Some(path) =
            program.as_ref().filter(|it| it.contains('/') && !programs.is_safe(it.as_ref()))
        {
            return Err(Error::refused(format!(
                "a run could change the signing program, {}",
                printable(path)
            ))
            .hint("move it out of the project"));
        }
        let usual = match &*format {
            "ssh" => "ssh-keygen",
            "x509" => "gpgsm",
            _ => "gpg",
        };
        let key = match key {
            Some(key) => key,
            None if format == "ssh" => {
                return Err(Error::not_found("git has no key to sign with")
                    .hint("name yours with `git config --global user.signingkey FILE`"));
            }
            None => {
                let identity = text(
                    programs
                        .command("git")
                        .args(["var", "GIT_COMMITTER_IDENT"])
                        .current_dir(workspace),
                    b"",
                )
                .await?;
                identity.split_inclusive('>').next().unwrap_or_default().to_owned()
            }
        };
        Ok(Self {
            is_ssh: format == "ssh",
            program: program.unwrap_or(usual.into()),
            key,
            workspace: workspace.into(),
            programs: programs.clone(),
        })
    }

    /// A keyring with the user's public key, with which git inside can verify. It is empty for an SSH key.
    pub async fn keyring(&self) -> Vec<u8> {
        let mut export = self.programs.command(&self.program);
        export.args(["--batch", "--export", "--", &self.key]);
        if self.is_ssh { Vec::new() } else { output(&mut export, b"").await.unwrap_or_default() }
    }

    pub(crate) async fn sign(&self, object: &[u8]) -> Result<Vec<u8>> {
        let mut signer = self.programs.command(&self.program);
        if !self.is_ssh {
            return output(signer.args(["--status-fd=2", "-bsau", &self.key]), object).await;
        }
        let directory = tempfile::tempdir().cannot(|| "make a temporary directory")?;
        let [file, public] = ["object", "key"].map(|name| directory.path().join(name));
        let literal =
            self.key.strip_prefix("key::").or(self.key.starts_with("ssh-").then_some(&self.key));
        fs::write(&file, object)
            .and(fs::write(&public, literal.unwrap_or_default()))
            .cannot(|| "write the object to sign")?;
        let key = if literal.is_some() { public } else { self.workspace.join(&self.key) };
        output(signer.args(["-Y", "sign", "-n", "git", "-f"]).arg(key).arg(&file), b"").await?;
        fs::read(file.with_added_extension("sig")).cannot(|| "read the signature")
    }
}

/// For git's signing program inside the sandbox.
pub async fn request_signature(socket: &Path, object: &[u8]) -> Result<Vec<u8>> {
    let request = [vec![EXTENSION], string(SIGN_OBJECT), string(object)].concat();
    let reply = async { wire::exchange(&mut UnixStream::connect(socket).await?, &request).await };
    let reply = reply.await.cannot(|| "have it signed outside the sandbox")?;
    let content = reply.get(1..).and_then(|rest| Reader(rest).string()).unwrap_or_default();
    if reply.first() == Some(&SUCCESS) {
        Ok(content.into())
    } else {
        Err(Error::refused(printable(content)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_commit_or_a_tag_is_a_git_object() {
        let id = "a".repeat(40);
        for (object, kind) in [
            (
                format!("tree {id}\nparent {id}\nparent {id}\nauthor a\ncommitter a\n\ntext"),
                Some("commit"),
            ),
            (format!("object {id}\ntype commit\ntag v1\ntagger a\n\n"), Some("tag")),
            (format!("tree {id}\n\nauthor a\ncommitter a\n"), None),
            ("tree x\nauthor a\ncommitter a\n".into(), None),
            ("I owe the bearer a million".into(), None),
            (String::new(), None),
        ] {
            assert_eq!(kind_of(object.as_bytes()), kind, "{object}");
        }
    }
}
