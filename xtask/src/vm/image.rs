//! A Debian system on a disk image, with its kernel beside it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;

use crate::{Result, output, require};

const PACKAGES: &str = "acl apparmor attr btrfs-progs busybox-static ca-certificates catatonit crun curl \
    dbus dbus-user-session fuse-overlayfs gcc git golang-go iproute2 libc6-dev libpam-systemd \
    linux-image-cloud-amd64 make openssh-server podman procps python3 sudo systemd-sysv tmux udev \
    uidmap xfsprogs";
const SET_UP: &str = include_str!("../../../tests/vm/image.sh");

#[derive(Clone, Copy, ValueEnum)]
pub enum Release {
    #[value(name = "12")]
    Bookworm,
    #[value(name = "13")]
    Trixie,
}

impl Release {
    pub fn number(self) -> u8 {
        match self {
            Self::Bookworm => 12,
            Self::Trixie => 13,
        }
    }

    fn suite(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
        }
    }
}

/// Its directory has `disk`, `vmlinuz`, `initrd.img` and the user's SSH `key`.
pub struct Image {
    pub release: Release,
    pub directory: PathBuf,
}

impl Image {
    /// An image is made again when its packages or its set-up have changed.
    pub fn find_or_make(release: Release, parent: &Path) -> Result<Self> {
        let image = Self { release, directory: parent.join(release.suite()) };
        let (recipe, record) = (format!("{PACKAGES}\n{SET_UP}"), image.directory.join("recipe"));
        if fs::read_to_string(&record).ok().as_ref() != Some(&recipe) {
            eprintln!("xtask: making an image of Debian {}", release.number());
            image.make()?;
            fs::write(record, recipe)?;
        }
        Ok(image)
    }

    fn make(&self) -> Result<()> {
        require(&mut Command::new("mmdebstrap"), "install mmdebstrap")?;
        let directory = &self.directory;
        if directory.exists() {
            output(Command::new("rm").args(["-rf", "--one-file-system"]).arg(directory))?;
        }
        fs::create_dir_all(directory)?;
        fs::write(directory.join("image.sh"), SET_UP)?;
        let run = |program: &str, arguments: &[&str]| {
            output(Command::new(program).args(arguments).current_dir(directory))
        };
        run("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-C", "tester", "-f", "key"])?;
        // In a mount namespace, so that no mount in the new root can outlive an interruption.
        run(
            "unshare",
            &[
                "--mount",
                "mmdebstrap",
                "--quiet",
                "--variant=apt",
                &format!("--include={PACKAGES}"),
                "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
                r#"--aptopt=Acquire::Check-Valid-Until "false""#,
                r#"--customize-hook=cp key.pub "$1"/key.pub; chroot "$1" sh -e < image.sh"#,
                self.release.suite(),
                "root",
            ],
        )?;
        run("cp", &["-L", "root/vmlinuz", "root/initrd.img", "."])?;
        run("mke2fs", &["-q", "-t", "ext4", "-d", "root", "disk", "12G"])?;
        run("rm", &["-rf", "--one-file-system", "root"]).map(drop)
    }
}
