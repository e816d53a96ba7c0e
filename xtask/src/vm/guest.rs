//! A booted image. It has no network but a port for SSH on this machine's loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::image::Image;
use crate::{Result, output};

pub const QEMU: &str = "qemu-system-x86_64";
const BOOT_PATIENCE: Duration = Duration::from_secs(600);

/// Nothing that it writes is kept, and it is switched off when it is dropped.
pub struct Guest {
    qemu: Child,
    key: PathBuf,
    port: u16,
}

impl Guest {
    /// The files in `payload` appear in `/payload`.
    pub fn boot(image: &Image, payload: &Path) -> Result<Self> {
        let directory = &image.directory;
        let mut make_disk = Command::new("mke2fs");
        make_disk.args(["-qF", "-t", "ext4", "-d"]).arg(payload).args(["payload", "2G"]);
        output(make_disk.current_dir(directory))?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let forward = format!("hostfwd=tcp:127.0.0.1:{port}-:22");
        let qemu = Command::new(QEMU)
            .args(["-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "4G", "-snapshot"])
            .args(["-nodefaults", "-display", "none", "-serial", "file:console.log"])
            .args(["-kernel", "vmlinuz", "-initrd", "initrd.img"])
            .args(["-append", "root=/dev/vda rw console=ttyS0 quiet mitigations=off"])
            .args(["-drive", "file=disk,format=raw,if=virtio,cache=unsafe"])
            .args(["-drive", "file=payload,format=raw,if=virtio,cache=unsafe"])
            .args(["-device", "virtio-rng-pci"])
            .args(["-nic", &format!("user,model=virtio-net-pci,restrict=on,{forward}")])
            .current_dir(directory)
            .stdin(Stdio::null())
            .spawn()?;
        let mut guest = Self { qemu, key: directory.join("key"), port };
        let began = Instant::now();
        while !guest.ssh("true").stderr(Stdio::null()).status()?.success() {
            if guest.qemu.try_wait()?.is_some() || began.elapsed() > BOOT_PATIENCE {
                let log = directory.join("console.log");
                return Err(format!("the machine did not boot: see {}", log.display()).into());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        Ok(guest)
    }

    /// Runs `command` in a login session of the ordinary user's.
    pub fn ssh(&self, command: &str) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &self.port.to_string(), "-i"]).arg(&self.key);
        for option in [
            "BatchMode=yes",
            "ConnectTimeout=20",
            "IdentityAgent=none",
            "LogLevel=error",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(["tester@127.0.0.1", command]).stdin(Stdio::null());
        ssh
    }

    pub fn wait(&mut self) -> Result<()> {
        Ok(self.qemu.wait().map(drop)?)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
