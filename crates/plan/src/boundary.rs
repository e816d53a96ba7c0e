//! A resource's boundary is the one whose sandbox contains its changes.

use std::collections::BTreeMap;

use sandkeep_types::{Error, Result};
use serde::Serialize;

use crate::ResourceType::{ContainerInstance, FsDirectory};
use crate::{Resource, ResourceName, ResourceType, Strategy};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Placed {
    #[serde(rename = "type")]
    pub kind: ResourceType,
    /// Its boundary's.
    pub strategy: Strategy,
    pub boundary: ResourceName,
}

/// The container whose workspace holds each, else the outermost directory that does, else itself.
/// Of two directories at one path, the first by name. Paths must be absolute, with no links.
pub fn boundaries(
    all: &BTreeMap<ResourceName, Resource>,
) -> Result<BTreeMap<ResourceName, Placed>> {
    let place = |(name, resource): (&ResourceName, &Resource)| {
        let holders = |kind| {
            all.iter()
                .filter(move |(_, one)| one.kind.is_a(kind) && resource.path.starts_with(&one.path))
        };
        let mut containers = holders(ContainerInstance);
        let container = containers.next();
        if let (Some((first, _)), Some((second, _))) = (container, containers.next()) {
            return Err(Error::refused(format!(
                "the containers {first} and {second} both hold {name}"
            ))
            .hint("give them workspaces that do not overlap"));
        }
        let outermost = holders(FsDirectory).min_by_key(|(_, one)| one.path.components().count());
        let (boundary, holder) = container.or(outermost).unwrap_or((name, resource));
        let strategy = holder.kind.strategy().ok_or_else(|| {
            Error::refused(format!(
                "changes to {name} could not be taken back: {} has no strategy",
                resource.kind
            ))
            .hint("add a directory or a container that holds it")
        })?;
        Ok((name.clone(), Placed { kind: resource.kind, strategy, boundary: boundary.clone() }))
    };
    all.iter().map(place).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ResourceType::{DevcontainerInstance, FsFile, GitCheckout};

    fn place(resources: &[(&str, ResourceType, &str)]) -> Result<BTreeMap<ResourceName, Placed>> {
        let all = resources.iter().map(|&(name, kind, path)| {
            (name.parse().unwrap(), Resource { kind, path: path.into(), image: None })
        });
        boundaries(&all.collect())
    }

    #[test]
    fn a_devcontainer_inherits_snapshot_and_bounds_what_its_workspace_holds() {
        let placed = place(&[
            ("repo", GitCheckout, "/a/app"),
            ("dev", DevcontainerInstance, "/a/app"),
            ("docs", FsDirectory, "/a/apple"),
            ("page", FsFile, "/a/apple/x/page"),
        ]);
        let shown = placed
            .unwrap()
            .into_iter()
            .map(|(name, one)| format!("{name} {} {}", one.boundary, one.strategy));
        let expected = [
            "dev dev snapshot",
            "docs docs copy_on_write",
            "page docs copy_on_write",
            "repo dev snapshot",
        ];
        assert_eq!(shown.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_file_that_nothing_holds_is_an_error_and_no_fallback() {
        assert!(place(&[("a", FsFile, "/a")]).unwrap_err().message.contains("no strategy"));
    }

    #[test]
    fn a_boundary_holds_its_resources_and_is_its_own_in_any_order() {
        let (mut random, mut placed_sets) = (fastrand::Rng::with_seed(5), 0);
        for _ in 0..2000 {
            let mut resources: Vec<_> = ["a", "b", "c", "d", "e"][..random.usize(1..=5)]
                .iter()
                .map(|name| {
                    let path =
                        random.choice(["/x", "/x/y", "/x/y/z", "/xy", "/w", "/w/y"]).unwrap();
                    (*name, random.choice(ResourceType::ALL).unwrap(), path)
                })
                .collect();
            let placed = place(&resources);
            random.shuffle(&mut resources);
            assert_eq!(place(&resources), placed);
            let Ok(placed) = placed else { continue };
            placed_sets += 1;
            assert_eq!(placed.len(), resources.len());
            let path = |name: &ResourceName| {
                resources.iter().find(|one| one.0 == name.as_str()).unwrap().2
            };
            for (name, Placed { boundary, strategy, .. }) in &placed {
                assert_eq!(
                    (&placed[boundary].boundary, placed[boundary].kind.strategy()),
                    (boundary, Some(*strategy))
                );
                assert!(std::path::Path::new(path(name)).starts_with(path(boundary)));
            }
        }
        assert!(placed_sets > 500, "{placed_sets}");
    }
}
