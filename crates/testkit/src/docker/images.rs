//! Images made from this machine's own programs. None is ever pulled.

use std::io;
use std::sync::{Mutex, PoisonError};

use super::{Docker, find, output};

/// Each has the users `root` and `dev` (uid 1000, with a home), and `FROM_IMAGE=yes` set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// A static busybox and no library.
    Busybox,
    /// The same with glibc, bash and node, which is enough for the agent CLIs.
    Glibc,
    /// Busybox and `nats-server`.
    Nats,
}

/// Its arguments are busybox, then the dynamic programs to add.
const IMPORT: &str = r#"
    umask 022
    mkdir -p bin etc home/dev root tmp usr/bin usr/local/bin var
    chmod 755 .; chmod 700 root; chmod 1777 tmp
    printf '%s\n' root:x:0:0::/root:/bin/sh dev:x:1000:1000::/home/dev:/bin/sh >etc/passwd
    printf '%s\n' root:x:0: dev:x:1000: >etc/group
    cp "$1" bin/busybox; shift
    for applet in $(bin/busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
    ln -s /bin/env usr/bin/env
    for program; do
        cp --remove-destination "$program" bin/
        for library in $(ldd "$program" | grep -o '/[^ ]*'); do cp --parents -L "$library" .; done
    done
    if [ $# != 0 ]; then
        # Programs that are mounted in later may want the parts that glibc once had apart.
        libc=$(ldd "$1" | grep -o '/[^ ]*/libc\.so[^ ]*')
        for part in dl pthread rt util; do cp --parents -L "${libc%/*}/lib$part".so.* .; done
        # Debian's node keeps some of its built-in modules in files.
        for part in acorn acorn-walk cjs-module-lexer minimatch undici; do
            if [ -d "/usr/share/nodejs/$part" ]; then cp --parents -RL "/usr/share/nodejs/$part" .; fi
        done
    fi
    tar -cf "$ARCHIVE" --numeric-owner --owner=0 --group=0 --exclude=./home/dev .
    tar -rf "$ARCHIVE" --numeric-owner --owner=1000 --group=1000 ./home/dev
    docker import -c 'ENV PATH=/usr/local/bin:/usr/bin:/bin FROM_IMAGE=yes' -c 'CMD ["sh"]' \
        "$ARCHIVE" "$NAME"
"#;

impl Image {
    /// Under a reserved domain, so that no registry could answer for it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Busybox => "fixture.test/busybox",
            Self::Glibc => "fixture.test/glibc",
            Self::Nats => "fixture.test/nats",
        }
    }

    /// What is copied into it from this machine.
    pub fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Busybox => &["busybox"],
            Self::Glibc => &["busybox", "bash", "node"],
            Self::Nats => &["busybox", "bash", "nats-server"],
        }
    }
}

impl Docker {
    /// Makes `image` unless the engine has it. A program that it needs may be `NotFound`.
    pub fn import(&self, image: Image) -> io::Result<&'static str> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        if self.ask(&["image", "inspect", image.name()]).is_err() {
            let scratch = tempfile::tempdir()?;
            let root = scratch.path().join("root");
            std::fs::create_dir(&root)?;
            let mut shell = self.command("sh");
            shell.args(["-ec", IMPORT, "import"]).current_dir(root);
            shell.env("NAME", image.name()).env("ARCHIVE", scratch.path().join("tar"));
            for &program in image.programs() {
                shell.arg(find(program).ok_or(io::Error::new(io::ErrorKind::NotFound, program))?);
            }
            output(&mut shell)?;
        }
        Ok(image.name())
    }
}
