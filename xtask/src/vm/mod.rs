//! Sandkeep on other people's machines: Debian's own kernels, booted under software emulation.

mod guest;
mod image;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Instant;

use clap::Args;

use self::guest::Guest;
use self::image::{Image, Release};
use crate::{Result, built, cargo, dist, output, repository, require};

/// Boot Debian's kernels in qemu, install the .deb, and run the checks in tests/vm as an ordinary user
#[derive(Args)]
#[command(
    after_help = "It needs root, qemu-system-x86, mmdebstrap and nats-server. Images and logs \
    are kept in target/vm.\n\nExamples:\n  cargo xtask vm\n  cargo xtask vm 13 --only podman --keep"
)]
pub struct Options {
    /// Debian's releases [default: all]
    releases: Vec<Release>,
    /// Run only these checks, after `install`
    #[arg(long, value_name = "CHECK", value_delimiter = ',')]
    only: Vec<String>,
    /// Pack this `sandkeep`, and build none
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Leave each machine running after its checks, until Ctrl-C, and print how to log in
    #[arg(long)]
    keep: bool,
}

/// The scripts in `tests/vm`, in the order in which they run.
const CHECKS: [&str; 9] = [
    "install",
    "main-job",
    "cgroup",
    "apparmor",
    "unit",
    "filesystems",
    "podman",
    "threats",
    "broker",
];

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        if let Some(unknown) = self.only.iter().find(|name| !CHECKS.contains(&name.as_str())) {
            return Err(format!("there is no check {unknown}, only {}", CHECKS.join(", ")).into());
        }
        require(&mut Command::new(guest::QEMU), "install qemu-system-x86")?;
        require(&mut Command::new("nats-server"), "run .ci/install-nats")?;
        let directory = repository().canonicalize()?.join("target/vm");
        let all = [Release::Bookworm, Release::Trixie];
        let releases = if self.releases.is_empty() { &all } else { &self.releases[..] };
        let images = releases.iter().map(|release| Image::find_or_make(*release, &directory));
        let images = images.collect::<Result<Vec<_>>>()?;
        let payload = tempfile::tempdir()?;
        self.gather(payload.path())?;
        let mut failures = 0;
        for image in &images {
            failures += self.check(image, payload.path())?;
        }
        Ok(u8::from(failures > 0).into())
    }

    /// The package, and what the checks need besides.
    fn gather(&self, payload: &Path) -> Result<()> {
        dist::pack(self.binary.clone(), payload)?;
        let programs = built(cargo().args(["build", "--workspace", "--bins", "--test", "e2e"]))?;
        fs::create_dir(payload.join("bin"))?;
        for program in programs {
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            let name = if name.starts_with("e2e-") { "e2e" } else { &name };
            if name == "e2e" || name.starts_with("sandkeep-") {
                let copy = payload.join("bin").join(name);
                output(Command::new("strip").arg("-o").arg(copy).arg(&program))?;
            }
        }
        let nats = output(Command::new("which").arg("nats-server"))?;
        fs::copy(nats.trim(), payload.join("bin/nats-server"))?;
        let mut copy = Command::new("cp");
        copy.args(["-r", "--parents", "deploy", "tests/vm", "tests/fixtures"]).arg(payload);
        output(copy.current_dir(repository()))?;
        // The tests look for their fixtures where they were built.
        Ok(fs::write(payload.join("checkout"), repository().canonicalize()?.display().to_string())?)
    }

    /// Returns how many checks failed.
    fn check(&self, image: &Image, payload: &Path) -> Result<usize> {
        let mut guest = Guest::boot(image, payload)?;
        let kernel = output(&mut guest.ssh("uname -r"))?;
        println!("Debian {}, Linux {}", image.release.number(), kernel.trim());
        let is_wanted = |name: &&str| {
            self.only.is_empty() || *name == "install" || self.only.iter().any(|one| one == name)
        };
        let mut failures = 0;
        for name in CHECKS.into_iter().filter(is_wanted) {
            let (began, path) = (Instant::now(), image.directory.join(format!("{name}.log")));
            let log = fs::File::create(&path)?;
            let mut script = guest.ssh(&format!("bash /payload/tests/vm/{name}.sh"));
            let passed = script.stdout(log.try_clone()?).stderr(log).status()?.success();
            let verdict = if passed { "ok".into() } else { format!("FAILED: {}", path.display()) };
            println!("  {name:12} {:4} s  {verdict}", began.elapsed().as_secs());
            let said = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
            let skipped =
                BTreeSet::from_iter(said.lines().filter(|line| line.starts_with("SKIPPED")));
            skipped.iter().for_each(|line| println!("    {line}"));
            failures += usize::from(!passed);
        }
        if self.keep {
            println!("{:?}", guest.ssh("bash"));
            guest.wait()?;
        }
        Ok(failures)
    }
}
