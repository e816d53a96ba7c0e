//! Git's signing program inside a sandbox.

use std::io::{self, Read, Write};
use std::path::Path;

use sandkeep_types::{IoContext, Result};

/// It takes the object on stdin, and answers as gpg does.
pub fn serve(socket: &Path) -> Result<()> {
    let mut object = Vec::new();
    io::stdin().read_to_end(&mut object).cannot(|| "read the object to sign")?;
    let signature = crate::block_on(sandkeep_keys::request_signature(socket, &object))?;
    io::stdout()
        .write_all(&signature)
        .and(io::stderr().write_all(b"\n[GNUPG:] SIG_CREATED \n"))
        .cannot(|| "write the signature")
}
