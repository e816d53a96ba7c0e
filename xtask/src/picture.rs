//! The README's picture: real commands on a terminal, drawn as they printed. The agent is Claude Code,
//! and its model is scripted.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use sandkeep_testkit::{MockModel, Provider, Turn};
use serde_json::json;

use crate::bench::{Lab, isolate};
use crate::{Result, repository};

const PROJECT: &str = r#"
mkdir -p ~/shop/src && cd ~/shop
echo 'my only copy' > notes.md && echo 'price = 10' > src/cart.py
"#;
/// Each line, with the commands that the model then asks for.
const TYPED: [(&str, &[&str]); 5] = [
    ("sandkeep run -- claude -p 'Add the tax'", &["sed -i s/10/12/ src/cart.py"]),
    (
        "sandkeep run -- claude -c -p 'Tidy up'",
        &["rm notes.md", "curl -s https://paste.test || true"],
    ),
    ("sandkeep log", &[]),
    ("sandkeep rewind", &[]),
    ("cat notes.md", &[]),
];

/// Draw docs/run.svg from a real run
#[derive(Args)]
pub struct Options {
    #[arg(long, value_name = "PATH", default_value = "target/release/sandkeep")]
    binary: PathBuf,
    /// Where .ci/install-agents has put Claude Code
    #[arg(long, value_name = "DIR", default_value = "/opt/sandkeep-test-agents")]
    agents: PathBuf,
    #[arg(long, hide = true)]
    isolated: Option<PathBuf>,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let (binary, scratch) = (self.binary.canonicalize()?, std::env::temp_dir());
        if self.isolated.is_none() {
            return Err(isolate(&std::env::current_exe()?, &binary));
        }
        let directory = binary.parent().ok_or("that is no file")?.display();
        let lab = Lab::new(&binary, &scratch, &scratch)?;
        lab.raise_loopback()?;
        let (model, mut script) = (MockModel::start(), Vec::new());
        let workdir = lab
            .workdir(&scratch)?
            .with(
                "PATH",
                format!("{directory}:{}/node_modules/.bin:/usr/bin:/bin", self.agents.display()),
            )
            .with("ANTHROPIC_API_KEY", "dummy")
            .with("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", model.port()));
        let mut workdir = workdir.with("TERM", "xterm").with("PAGER", "cat");
        workdir.run(&["sh", "-ec", PROJECT])?;
        workdir.directory = workdir.home.join("shop");
        workdir.run(&["sandkeep", "create", "shop"])?;
        let mut screen = String::new();
        for (line, commands) in TYPED {
            script.extend(
                commands.iter().map(|command| Turn::call("Bash", json!({ "command": command }))),
            );
            model.script(Provider::Anthropic, [&script[..], &[Turn::Say("Done.".into())]].concat());
            let printed = workdir.run(&["script", "-qec", line, "/dev/null"])?.stdout;
            screen += &format!("\x1b[1;94m$\x1b[39m {line}\x1b[0m\n{}", printed.replace('\r', ""));
        }
        print!("{screen}");
        let picture = anstyle_svg::Term::new()
            .palette(anstyle_svg::WIN10_CONSOLE)
            .render_svg(screen.trim_end());
        fs::write(repository().join("docs/run.svg"), picture)?;
        Ok(ExitCode::SUCCESS)
    }
}
