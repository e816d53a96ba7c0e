//! From layers to the effective policy.

use sandkeep_policy::{
    Format, IpRange, Layer, LayerName, LayerOrigin, Member, Policy, Role, Roots, Rules,
};
use sandkeep_types::{Error, HostPath, Result, some_of};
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
    /// For a sandbox that has an owner: the networks of [`Policy::hosted`].
    pub hosted: Option<Vec<IpRange>>,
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
    let roots = roots.map(|(home, workspace)| Roots { home, workspace });
    Ok(match &stack.hosted {
        Some(networks) => Policy::hosted(members, roots, networks),
        None => Policy::new(members, roots),
    })
}

/// Refuses a grant that no run of a hosted sandbox would get. A built-in preset is still of use without the node's git login.
pub fn check_hosted(added: &[Layer]) -> Result<()> {
    if added.iter().any(|layer| layer.name == LayerName::base()) {
        return Err(
            Error::refused("the base layer cannot be replaced").hint("give the layer another name")
        );
    }
    let layers = added
        .iter()
        .filter(|layer| !crate::builtin(layer.name.as_str()).is_ok_and(|ours| ours == **layer))
        .cloned()
        .collect();
    let policy = compile_stack(&Stack { layers, hosted: Some(Vec::new()), ..Stack::default() })?;
    match policy.withheld() {
        [] => Ok(()),
        withheld => Err(Error::refused(format!("a gateway's user cannot {}", some_of(withheld)))
            .hint("the node's paths and keys are not theirs to grant; upload files, and pass a token as a secret")),
    }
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
