//! The README's picture: real commands on a terminal, drawn as they printed.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use crate::bench::Lab;
use crate::{Result, repository};

const PROJECT: &str = r#"
mkdir -p ~/.ssh ~/shop/src && cd ~/shop && echo sentinel > ~/.ssh/id_rsa
echo 'my only copy' > notes.md && echo 'price = 10' > src/cart.py
cat > careless.sh <<'END'
rm notes.md
sed -i s/10/0/ src/cart.py
cd && cat .ssh/id_rsa
curl -s https://paste.test || true
END"#;
const TYPED: [&str; 4] =
    ["sandkeep run -- sh careless.sh", "sandkeep log", "sandkeep undo", "cat notes.md"];

/// Draw docs/run.svg from a real run
#[derive(Args)]
pub struct Options {
    #[arg(long, value_name = "PATH", default_value = "target/release/sandkeep")]
    binary: PathBuf,
}

impl Options {
    pub fn run(self) -> Result<ExitCode> {
        let (binary, scratch) = (self.binary.canonicalize()?, std::env::temp_dir());
        let directory = binary.parent().ok_or("that is no file")?.display();
        let lab = Lab::new(&binary, &scratch, &scratch)?;
        let workdir = lab.workdir(&scratch)?.with("PATH", format!("{directory}:/usr/bin:/bin"));
        let mut workdir = workdir.with("TERM", "xterm").with("PAGER", "cat");
        workdir.run(&["sh", "-ec", PROJECT])?;
        workdir.directory = workdir.home.join("shop");
        workdir.run(&["sandkeep", "create", "shop"])?;
        let mut screen = String::new();
        for line in TYPED {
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
