//! `destroy` and `snapshot prune` remove what is Sandkeep's, and nobody else's.

use sandkeep_tests::{World, cases};
use testcontainers::core::Mount;
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use super::{
    BUSYBOX, create_with_a_volume, engine_has, only_container, read_all, sandbox_id, snapshot,
    write_all,
};
use crate::projects::mark;

cases![
    destroy_removes_the_container_and_volumes_and_a_purge_the_images,
    prune_removes_the_images_that_no_snapshot_needs: EMBEDDED_ONLY,
];

/// Somebody else's image, container and volume, as like Sandkeep's as they come: the image is
/// committed from its container, so it and the container from it have its labels.
struct Bystander<'a> {
    world: &'a World,
    image: String,
    volume: String,
    container: Option<Container<GenericImage>>,
}

impl<'a> Bystander<'a> {
    fn copy_of(world: &'a World, container: &str) -> Self {
        let mark = mark(world).to_lowercase();
        let (image, volume) = (format!("fixture.test/{mark}"), format!("sandkeep-{mark}-data"));
        world.host(&format!("docker commit {container} {image}"));
        let request = GenericImage::new(image.as_str(), "latest")
            .with_entrypoint("sleep")
            .with_cmd(["600"])
            .with_mount(Mount::volume_mount(&volume, "/theirs"));
        let bystander = Self { world, image, volume, container: Some(request.start().unwrap()) };
        bystander.exec("touch /theirs/kept");
        bystander
    }

    #[track_caller]
    fn exec(&self, command: &str) -> String {
        let container = self.container.as_ref().unwrap().id();
        self.world.host(&format!("docker exec {container} {command}"))
    }

    #[track_caller]
    fn assert_unharmed(&self) {
        assert_eq!(self.exec("ls /theirs"), "kept");
        for image in [&self.image, BUSYBOX] {
            assert!(engine_has(self.world, "image", image), "{image} has gone");
        }
    }
}

impl Drop for Bystander<'_> {
    fn drop(&mut self) {
        self.container = None;
        let Self { world, image, volume, .. } = self;
        let _ = world.try_host(&format!("docker volume rm {volume}; docker rmi {image}"));
    }
}

#[track_caller]
fn assert_named_as_ours(w: &World, image: &str) {
    let tags = w.host(&format!("docker image inspect -f '{{{{.RepoTags}}}}' {image}"));
    assert!(tags.starts_with("[sandkeep-"), "{tags}");
}

fn destroy_removes_the_container_and_volumes_and_a_purge_the_images(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let (container, volume) = (only_container(w), format!("sandkeep-{}-data", sandbox_id(w)));
    let bystander = Bystander::copy_of(w, &container);
    w.run(&write_all("new"));
    let image = snapshot(w, "kept");
    assert_named_as_ours(w, &image);
    let left = || {
        [("container", &container), ("volume", &volume), ("image", &image)]
            .map(|(kind, name)| engine_has(w, kind, name))
    };
    assert_eq!(left(), [true; 3]);

    w.sandkeep("destroy box").exits(0);
    assert_eq!((left(), w.containers()), ([false, false, true], vec![]));
    bystander.assert_unharmed();
    w.host("sandkeep -n box snapshot restore kept --to copy --workspace ../copy");
    assert_eq!(read_all(w, "-n copy"), "new new new");

    w.host("sandkeep destroy copy --purge; sandkeep destroy box --purge");
    assert_eq!((left(), w.containers()), ([false; 3], vec![]));
    bystander.assert_unharmed();
    assert_eq!(w.read("file"), "new");
}

fn prune_removes_the_images_that_no_snapshot_needs(w: &mut World) {
    if !create_with_a_volume(w) {
        return;
    }
    let kept = snapshot(w, "kept");
    let bystander = Bystander::copy_of(w, &only_container(w));
    w.run(&write_all("passing"));
    let passing = snapshot(w, "passing");
    assert_named_as_ours(w, &passing);
    w.run(&write_all("new"));
    w.run("true");
    w.host("sandkeep snapshot prune");
    assert!(engine_has(w, "image", &passing));

    w.configure("retention: {checkpoints: 0s, runs: 0, safety: 0s}");
    w.host("sandkeep snapshot delete passing; sandkeep snapshot prune");
    assert_eq!([&kept, &passing].map(|image| engine_has(w, "image", image)), [true, false]);
    bystander.assert_unharmed();
    assert_eq!(read_all(w, ""), "new new new");
    w.host("sandkeep snapshot restore kept");
    assert_eq!(read_all(w, ""), "old old old");
}
