//! Completion in shells: a short script, which calls this program back at each Tab.

mod names;

use std::env;
use std::ffi::OsString;

use clap::{Args, ValueEnum};
use clap_complete::CompleteEnv;
use clap_complete::env::{Bash, EnvCompleter, Fish, Shells, Zsh};
use sandkeep_types::{IoContext, Result};
use serde::Serialize;

use crate::output::answer;

const PROGRAM: &str = "sandkeep";
/// The script sets it to the name of its shell.
const VARIABLE: &str = "SANDKEEP_COMPLETE";
/// Loaded from `fpath`, the script is itself the function that the first Tab calls.
const ZSH_FIRST_TAB: &str =
    "if [[ $funcstack[1] == _sandkeep ]]; then $_comps[sandkeep] \"$@\"; fi";

/// Print the script that makes a shell complete commands and names
///
/// It completes commands and options, and the names of sandboxes, snapshots, runs and presets.
#[derive(Args)]
#[command(after_help = "\
Examples:
  source <(sandkeep completions bash)    # in ~/.bashrc
  source <(sandkeep completions zsh)     # in ~/.zshrc, after compinit
  sandkeep completions fish | source     # in ~/.config/fish/config.fish")]
pub struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Serialize)]
struct Script<'a> {
    script: &'a str,
}

impl Completions {
    pub fn execute(self, json: bool) -> Result<u8> {
        let completer: &dyn EnvCompleter = match self.shell {
            Shell::Bash => &Bash,
            Shell::Zsh => &Zsh,
            Shell::Fish => &Fish,
        };
        let mut script = Vec::new();
        let written =
            completer.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script);
        written.cannot(|| "write the script")?;
        if self.shell == Shell::Zsh {
            script.extend(ZSH_FIRST_TAB.bytes());
        }
        let script = String::from_utf8_lossy(&script);
        answer(json, &Script { script: &script }, script.trim_end())
    }
}

/// Prints the candidates and exits, if this is a script's call: `sandkeep -- WORD…`.
pub fn complete_if_asked() {
    let arguments: Vec<OsString> = env::args_os().collect();
    // The variable alone must not do, or it could make a guard's hook exit with 0.
    if let [_, dashes, words @ ..] = &*arguments
        && dashes == "--"
    {
        let completion = CompleteEnv::with_factory(|| names::attach(words));
        completion.var(VARIABLE).shells(Shells(&[&Bash, &Zsh, &Fish])).complete();
    }
}
