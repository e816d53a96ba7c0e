//! From layers to the effective policy.

use sandkeep_policy::{Format, Layer, LayerName, LayerOrigin, Member, Policy, Role, Roots, Rules};
use sandkeep_types::{Error, HostPath, Result};
use serde::{Deserialize, Serialize};

use crate::node::{Node, Parsed, Warnings};
use crate::{openshell, preset, srt, yaml};

/// All layers of one sandbox must fit in a manifest, and that in one message.
pub const MAX_LAYERS_BYTES: usize = 512 * 1024;
/// What a layer takes in a message beside its name and content.
const LAYER_OVERHEAD: usize = 48;

/// All that a run's policy is made of. [`Role`] says what each part counts for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stack {
    /// The base, the sandbox's layers, a trusted `sandkeep.yaml` and the grants of one run.
    pub layers: Vec<Layer>,
    /// The workspace's `sandkeep.yaml`, while it is not trusted.
    pub untrusted: Option<Layer>,
    /// The files of `/etc/sandkeep/policy.d`.
    pub ceiling: Vec<Layer>,
    /// With `workspace`, lets a ceiling's `~/data` hold a grant of `/home/me/data`.
    pub home: Option<HostPath>,
    pub workspace: Option<HostPath>,
}

/// The effective policy of `layers`, which include the base.
pub fn compile(layers: &[Layer]) -> Result<Policy> {
    Ok(Policy::new(applied(layers)?, None))
}

/// [`compile`], with an untrusted layer and a ceiling.
pub fn compile_stack(stack: &Stack) -> Result<Policy> {
    let mut members = applied(&stack.layers)?;
    for layer in &stack.ceiling {
        members.extend(members_of(layer, Role::Ceiling)?);
    }
    if let Some(layer) = &stack.untrusted {
        members.extend(members_of(layer, Role::Untrusted)?);
    }
    let roots = stack.home.as_deref().zip(stack.workspace.as_deref());
    Ok(Policy::new(members, roots.map(|(home, workspace)| Roots { home, workspace })))
}

/// What one layer says, its description included.
pub fn rules(layer: &Layer) -> Result<Rules> {
    yaml::parse(&layer.content)
        .and_then(|root| read(layer.format, &root, &mut Warnings::default()))
        .map_err(|fault| fault.in_file(format_args!("layer {}", layer.name)))
}

pub(crate) fn read(format: Format, root: &Node, warnings: &mut Warnings) -> Parsed<Rules> {
    match format {
        Format::Preset => preset::read(root, warnings),
        Format::Openshell => openshell::read(root, warnings),
        Format::Srt => srt::read(root, warnings),
    }
}

pub(crate) fn check_size<'a>(layers: impl Iterator<Item = &'a Layer>) -> Result<()> {
    let size: usize =
        layers.map(|x| x.name.as_str().len() + x.content.len() + LAYER_OVERHEAD).sum();
    if size <= MAX_LAYERS_BYTES {
        return Ok(());
    }
    Err(Error::refused(format!(
        "the layers would take {} KiB, past the limit of {} KiB for one sandbox",
        size.div_ceil(1024),
        MAX_LAYERS_BYTES / 1024
    ))
    .hint("take some out with `sandkeep policy remove`, or use wildcards to shorten them"))
}

fn applied(layers: &[Layer]) -> Result<Vec<Member>> {
    check_size(layers.iter())?;
    let role = |layer: &Layer| match layer.origin {
        LayerOrigin::Builtin if layer.name == LayerName::base() => Role::Base,
        _ => Role::Applied,
    };
    Ok(layers
        .iter()
        .map(|layer| members_of(layer, role(layer)))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// The layer, and each built-in preset that it names.
fn members_of(layer: &Layer, role: Role) -> Result<Vec<Member>> {
    let member =
        |layer: &Layer| Ok(Member { name: layer.name.clone(), role, rules: rules(layer)? });
    let own: Result<Member> = member(layer);
    let names =
        std::collections::BTreeSet::from_iter(own.iter().flat_map(|own| own.rules.presets.clone()));
    [own]
        .into_iter()
        .chain(names.iter().map(|name| member(&crate::builtin(name.as_str())?)))
        .collect()
}
