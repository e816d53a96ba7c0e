//! Turns the built-in agent files into JSON, which is many times quicker to read at each start.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

const NAMES: [&str; 8] =
    ["claude", "codex", "gemini", "opencode", "copilot", "qwen", "pi", "aider"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=definitions");
    let mut table = Vec::new();
    for name in NAMES {
        let yaml = fs::read_to_string(format!("definitions/{name}.yaml"))?;
        table.push((name, serde_saphyr::from_str::<serde_json::Value>(&yaml)?.to_string()));
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("built_in.rs"), format!("&{table:?}"))?)
}
