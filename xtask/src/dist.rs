//! What a release is made of: one tree of files, as a tarball and as a `.deb`.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::Args;
use rustix::fs::Mode;

use crate::{Result, built, cargo, output, repository, require};

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/sandkeep"),
    ("zsh", "share/zsh/site-functions/_sandkeep"),
    ("fish", "share/fish/vendor_completions.d/sandkeep.fish"),
];
const SERVICES: [&str; 4] = ["policy", "guard", "snapshot", "runtime"];
/// What a cluster needs of `deploy`, by the directory that it goes to. No unit is enabled.
const FOR_A_CLUSTER: [(&str, &[&str]); 2] = [
    ("lib/systemd/system", &["systemd/sandkeep@.service", "systemd/sandkeep-gateway.service"]),
    (
        "share/sandkeep/deploy",
        &[
            "Dockerfile",
            "alerts.yaml",
            "compose.yaml",
            "nats-accounts.conf",
            "nats-restore-accounts.conf",
            "nats-server.conf",
        ],
    ),
];
const PROFILE: &str = "share/sandkeep/apparmor/sandkeep";
const MAN_PAGES: &str = "share/man/man1";
const DOCS: &str = "share/doc/sandkeep";
const DESCRIPTION: &str = "\
sandbox for coding agents, with checkpoints and undo
 Sandkeep runs a coding agent, or any command, confined to one project. What the
 command did there can be undone, and its tool calls and traffic are on record.
 The package also has the services and the gateway of a cluster, and starts none.";

/// Pack the static programs as a tarball and a .deb, with man pages, completions and checksums
#[derive(Args)]
#[command(
    after_help = "Examples:\n  cargo xtask dist\n  cargo xtask dist --binary target/debug/sandkeep"
)]
pub struct Options {
    /// Pack this `sandkeep` and the services beside it, static or not, and build none
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Where the files go [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Compress as little as possible
    #[arg(long)]
    quick: bool,
}

#[derive(Clone, Copy)]
enum Compression {
    Least,
    Usual,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let out = std::path::absolute(self.out.unwrap_or(repository().join("target/dist")))?;
        let compression = if self.quick { Compression::Least } else { Compression::Usual };
        for name in pack_with(self.binary, &out, compression)? {
            println!("{}", out.join(name).display());
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns the names of the files that it made in `out`, which is absolute.
pub fn pack(binary: Option<PathBuf>, out: &Path) -> Result<[String; 3]> {
    pack_with(binary, out, Compression::Usual)
}

fn pack_with(binary: Option<PathBuf>, out: &Path, compression: Compression) -> Result<[String; 3]> {
    require(&mut Command::new("dpkg-deb"), "install dpkg, for the .deb")?;
    let binary = std::path::absolute(binary.map_or_else(build_static, Ok)?)?;
    let version = output(Command::new(&binary).arg("--version"))?;
    let version = version.trim().strip_prefix("sandkeep ").ok_or("that is no `sandkeep`")?;
    let manual = program(cargo().args(["build", "--workspace", "--example", "manual"]))?;

    // The files' modes go into the packages.
    rustix::process::umask(Mode::from_raw_mode(0o022));
    fs::create_dir_all(out)?;
    let stage = tempfile::tempdir()?;
    let name = format!("sandkeep-{version}-{ARCH}-linux");
    let tree = stage.path().join(&name);
    lay_out(&tree, &binary, &manual)?;
    add_services(&tree, &binary)?;
    let tarball = format!("{name}.tar.gz");
    let mut tar = Command::new("tar");
    tar.args(["--sort=name", "--owner=0", "--group=0", "--numeric-owner", "-I"]);
    let (gzip, for_deb) = match compression {
        Compression::Least => ("gzip -1", "-Znone"),
        Compression::Usual => ("gzip -6", "-Zgzip"),
    };
    tar.args([gzip, "-cf"]);
    output(tar.arg(out.join(&tarball)).arg(&name).current_dir(&stage))?;
    let deb = make_deb(&tree, &stage.path().join("deb"), version, for_deb, out)?;
    let sums = output(Command::new("sha256sum").args([&tarball, &deb]).current_dir(out))?;
    fs::write(out.join("SHA256SUMS"), sums)?;
    Ok([tarball, deb, "SHA256SUMS".into()])
}

/// With a target named, the flag spares the build scripts and macros, which cannot be static.
/// Returns `sandkeep`, beside which the services are.
fn build_static() -> Result<PathBuf> {
    let mut cargo = cargo();
    cargo.args(["build", "--release", "--bins", "--target"]);
    cargo.arg(format!("{ARCH}-unknown-linux-gnu"));
    let programs = built(cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"))?;
    Ok(programs
        .into_iter()
        .find(|one| one.ends_with("sandkeep"))
        .ok_or("cargo built no sandkeep")?)
}

fn program(cargo: &mut Command) -> Result<PathBuf> {
    Ok(built(cargo)?.pop().ok_or("cargo built no program")?)
}

/// The files as they go beneath a prefix such as `/usr/local`.
fn lay_out(tree: &Path, binary: &Path, manual: &Path) -> Result<()> {
    let ask = |arguments: [&str; 2]| output(Command::new(binary).args(arguments));
    install(binary, "755", &tree.join("bin/sandkeep"))?;
    for (shell, path) in COMPLETIONS {
        write(&tree.join(path), &ask(["completions", shell])?)?;
    }
    write(&tree.join(PROFILE), &ask(["doctor", "--apparmor-profile"])?)?;
    output(Command::new(manual).arg(tree.join(MAN_PAGES)))?;
    output(Command::new("gzip").arg("-9nr").arg(tree.join(MAN_PAGES)))?;
    let pages = fs::read_dir(repository().join("docs"))?;
    let pages = pages.map(|page| Ok(Path::new("docs").join(page?.file_name())));
    for page in pages.chain(["README.md", "LICENSE"].map(|name| Result::Ok(name.into()))) {
        let page = page?;
        install(&repository().join(&page), "644", &tree.join(DOCS).join(page))?;
    }
    Ok(())
}

/// Adds the services that are beside `binary`, which are all or none, and the files that run them.
fn add_services(tree: &Path, binary: &Path) -> Result<()> {
    let names = SERVICES.map(|service| format!("sandkeep-{service}"));
    if !names.iter().any(|name| binary.with_file_name(name).exists()) {
        eprintln!("xtask: no service is beside {}, so none is packed", binary.display());
        return Ok(());
    }
    for name in names {
        install(&binary.with_file_name(&name), "755", &tree.join("bin").join(name))?;
    }
    for (directory, files) in FOR_A_CLUSTER {
        for file in files.iter().map(|file| repository().join("deploy").join(file)) {
            let name = file.file_name().unwrap_or_default();
            install(&file, "644", &tree.join(directory).join(name))?;
        }
    }
    Ok(())
}

/// Moves `tree` into the package's `root`. Returns the name of the file that it made in `out`.
fn make_deb(
    tree: &Path,
    root: &Path,
    version: &str,
    compression: &str,
    out: &Path,
) -> Result<String> {
    let usr = root.join("usr");
    fs::create_dir(root)?;
    fs::rename(tree, &usr)?;
    // Debian has its own places for these.
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    install(&repository().join("LICENSE"), "644", &usr.join(DOCS).join("copyright"))?;
    // A package must not give user namespaces to whatever any user puts in their home.
    let profile = fs::read_to_string(usr.join(PROFILE))?;
    let kept: Vec<_> = profile.split("\n\n").filter(|part| !part.contains("@{HOME}")).collect();
    fs::write(usr.join(PROFILE), kept.join("\n\n"))?;

    let architecture = output(Command::new("dpkg").arg("--print-architecture"))?;
    let size = output(Command::new("du").args(["-sk", "--apparent-size"]).arg(&usr))?;
    let (architecture, size) = (architecture.trim(), size.split('\t').next().unwrap_or_default());
    // So that a pre-release sorts before its release.
    let version = version.replace('-', "~");
    let control = format!(
        "Package: sandkeep\nVersion: {version}\nArchitecture: {architecture}\n\
         Maintainer: Sandkeep maintainers\nInstalled-Size: {size}\nSection: devel\n\
         Priority: optional\nRecommends: ca-certificates\nSuggests: docker.io, nats-server\n\
         Description: {DESCRIPTION}\n"
    );
    write(&root.join("DEBIAN/control"), &control)?;
    for script in ["postinst", "prerm"] {
        let source = repository().join("deploy/debian").join(script);
        install(&source, "755", &root.join("DEBIAN").join(script))?;
    }
    let name = format!("sandkeep_{version}_{architecture}.deb");
    let mut dpkg = Command::new("dpkg-deb");
    output(
        dpkg.args(["--root-owner-group", compression, "--build"]).arg(root).arg(out.join(&name)),
    )?;
    Ok(name)
}

fn install(source: &Path, mode: &str, target: &Path) -> Result<()> {
    output(Command::new("install").args(["-DTm", mode]).args([source, target])).map(drop)
}

fn write(path: &Path, content: &str) -> Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(fs::write(path, content)?)
}
