//! A working day with the sandbox on: inside is like outside, or the refusal names what allows it.

mod asking;
mod forks;
mod git;
mod hints;
mod keys;
mod projects;
mod renames;
mod same;
mod tools;

use sandkeep_tests::{Case, World, missing};

pub fn cases() -> Vec<Case> {
    [
        asking::CASES,
        forks::CASES,
        git::CASES,
        hints::CASES,
        keys::CASES,
        projects::CASES,
        renames::CASES,
        same::CASES,
        tools::CASES,
    ]
    .concat()
}

/// Puts uv, pre-commit and Node on `PATH`, and `$TOOLS` at their directory. `None` if they are not installed.
fn with_tools(w: &mut World) -> Option<()> {
    let installed = crate::agents::installed();
    if !installed.join("tools/installed").exists() {
        missing("the tools that .ci/install-tools installs");
        return None;
    }
    let node =
        std::env::split_paths(&std::env::var_os("PATH")?).find(|it| it.join("node").exists())?;
    let (top, node) = (installed.display(), node.display());
    w.set("TOOLS", &format!("{top}/tools"));
    w.set("PATH", &format!("{top}/node/bin:$PATH:{node}:{top}/tools/bin"));
    Some(())
}
