//! The tests, with a Docker engine of their own.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use clap::Args;
use rustix::process::{Pid, Signal, kill_process};
use sandkeep_testkit::{Docker, Engine, Image};
use tokio::signal::unix::{self, SignalKind};

use crate::Result;

/// Run `cargo test --workspace` with a Docker engine that is started for it
#[derive(Args)]
#[command(after_help = "With SANDKEEP_TEST_DOCKER set to a socket, that engine is used.\n\n\
    Examples:\n  cargo xtask test\n  cargo xtask test --test e2e -- containers")]
pub struct Options {
    /// For `cargo test`
    #[arg(value_name = "ARGS", trailing_var_arg = true, allow_hyphen_values = true)]
    _arguments: Vec<OsString>,
}

/// The signals that ask this process to end. Once they are caught, it has time to clean up.
struct Endings([unix::Signal; 3]);

impl Endings {
    fn catch() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let [interrupt, terminate, hangup] = kinds.map(unix::signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    async fn next(&mut self) -> Signal {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            _ = hangup.recv() => Signal::HUP,
        }
    }
}

fn start_engine() -> Result<Engine> {
    match Engine::lacks().join("\n  ") {
        lacks if lacks.is_empty() => Ok(Engine::start(&std::env::temp_dir())?),
        lacks => Err(format!("these are missing:\n  {lacks}").into()),
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(tests: &mut Command) -> Result<ExitCode> {
    let mut endings = Endings::catch()?;
    let engine = Docker::given().is_none().then(start_engine).and_then(|started| {
        started.inspect_err(|cause| eprintln!("xtask: no engine for the tests: {cause}")).ok()
    });
    tests.envs(engine.iter().map(|engine| (Docker::VARIABLE, engine.socket())));
    let mut exits = unix::signal(SignalKind::child())?;
    let mut tests = tests.spawn()?;
    loop {
        if let Some(status) = tests.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(ExitCode::from(u8::try_from(code.unwrap_or(1))?));
        }
        tokio::select! {
            _ = exits.recv() => {}
            signal = endings.next() => kill_process(Pid::from_child(&tests), signal)?,
        }
    }
}

/// An engine for many runs of the tests, or for trying things by hand.
#[tokio::main(flavor = "current_thread")]
pub async fn keep_engine() -> Result<ExitCode> {
    let mut endings = Endings::catch()?;
    let engine = start_engine()?;
    let docker = engine.docker();
    for image in [Image::Busybox, Image::Glibc] {
        eprintln!("imported {}", docker.import(image)?);
    }
    let socket = engine.socket();
    println!("export {}={} DOCKER_HOST={}", Docker::VARIABLE, socket.display(), docker.host());
    endings.next().await;
    Ok(ExitCode::SUCCESS)
}
