//! A world's part of the Docker engine, which all worlds share.

use std::collections::BTreeSet;

use sandkeep_testkit::Docker;

use crate::World;

const LABEL: &str = "sandkeep.sandbox";

impl World {
    /// The ids of the containers that Sandkeep made for this world, running or not.
    pub fn containers(&self) -> Vec<String> {
        let found = Docker::given().map(|docker| self.containers_and_sandboxes(&docker));
        found.into_iter().flatten().map(|(container, _)| container).collect()
    }

    /// They are known by their mounts, which needs no service to be alive.
    fn containers_and_sandboxes(&self, docker: &Docker) -> Vec<(String, String)> {
        let format = format!("--format={{{{.ID}}}} {{{{.Label {LABEL:?}}}}} {{{{.Mounts}}}}");
        let filter = format!("--filter=label={LABEL}");
        let listing = docker.ask(&["ps", "--all", "--no-trunc", &filter, &format]);
        let (listing, top) = (listing.unwrap_or_default(), format!("{}/", self.top().display()));
        let ours = listing.lines().filter(|line| line.contains(&top)).map(|line| line.split(' '));
        ours.filter_map(|mut words| Some((words.next()?.into(), words.next()?.into()))).collect()
    }

    /// With their sandboxes' volumes and images.
    pub(crate) fn remove_containers(&self) {
        let Some(docker) = Docker::given() else { return };
        let mut sandboxes = BTreeSet::new();
        for (container, sandbox) in self.containers_and_sandboxes(&docker) {
            let _ = docker.ask(&["rm", "--force", "--volumes", &container]);
            sandboxes.insert(sandbox);
        }
        for id in sandboxes {
            let filters = [format!("name=sandkeep-{id}-"), format!("label={LABEL}={id}")];
            for (kind, filter) in ["volume", "image"].into_iter().zip(filters) {
                let all = docker.ask(&[kind, "ls", "-q", "--filter", &filter]).unwrap_or_default();
                if !all.is_empty() {
                    let _ = docker.ask(&[vec![kind, "rm", "-f"], all.lines().collect()].concat());
                }
            }
        }
    }
}
