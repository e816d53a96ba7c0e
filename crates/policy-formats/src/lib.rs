//! Reads presets and other tools' policies into rules, and holds the built-in presets.
//!
//! This crate does no I/O. It must not know where a file came from or how a rule is matched.

mod node;
mod yaml;

use node::{Node, Parsed};
use sandkeep_policy::{Format, Layer, LayerName, Origin, Policy, Rules};
use sandkeep_types::{RelPath, Result};

/// The layer that every sandbox has.
pub fn base() -> Layer {
    Layer {
        name: LayerName::derive("base"),
        origin: Origin::Builtin,
        format: Format::Preset,
        content: include_str!("../../policy/presets/base.yaml").to_owned(),
    }
}

/// The effective policy of `layers`, which include the base.
pub fn compile(layers: &[Layer]) -> Result<Policy> {
    let mut rules = Rules::default();
    for layer in layers {
        add(&layer.content, &mut rules).map_err(|fault| fault.in_file(&layer.name))?;
    }
    Ok(Policy(rules))
}

fn add(text: &str, rules: &mut Rules) -> Parsed<()> {
    let root = yaml::parse(text)?;
    let top = root.fields(&["preset", "filesystem", "env"])?;
    top.require("preset")?;
    if let Some(node) = top.get("filesystem") {
        let from = node.fields(&["read", "write", "deny_read", "deny_write", "protect"])?;
        let to = &mut rules.filesystem;
        to.read.extend(from.list("read", Node::parse)?);
        to.write.extend(from.list("write", Node::parse)?);
        to.deny_read.extend(from.list("deny_read", Node::parse)?);
        to.deny_write.extend(from.list("deny_write", Node::parse)?);
        to.protect.extend(from.list("protect", |x| x.locate(RelPath::new(x.text()?)))?);
    }
    if let Some(node) = top.get("env") {
        let from = node.fields(&["allow", "deny"])?;
        rules.env.allow.extend(from.list("allow", Node::parse)?);
        rules.env.deny.extend(from.list("deny", Node::parse)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_base_compiles() {
        assert!(super::compile(&[super::base()]).unwrap().allows_env("LC_ALL".as_ref()));
    }
}
