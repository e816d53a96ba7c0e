//! The files that trust is tied to. They are read once, and a build is given those same bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use sandkeep_devcontainer::{
    Base, Devcontainer, HostFacts, Image, MAX_FILE, Merged, local_dependencies,
};
use sandkeep_types::{Digest, Error, HostPath, IoContext, RelPath, Result, printable, some_of};

/// For the Dockerfile and the local features together.
const MAX_BYTES: usize = 64 << 20;
const MAX_ENTRIES: usize = 10_000;

/// A `devcontainer.json`, and the workspace that it is read for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub workspace: HostPath,
    pub file: HostPath,
}

pub struct Files {
    pub place: Place,
    pub file: Devcontainer,
    /// By their paths in the directory that a build is staged in.
    pub staged: BTreeMap<PathBuf, Staged>,
    /// Where in that directory the file that asks for the features belongs.
    pub features_file: PathBuf,
    pub digest: Digest,
}

pub struct Staged {
    pub bytes: Vec<u8>,
    pub is_executable: bool,
}

pub const DOCKERFILE: &str = "Dockerfile";
/// Stands for the workspace.
pub const PROJECT: &str = "project";

impl Place {
    /// `file` is as the user typed it. Without it, the workspace must have exactly one.
    pub fn of(workspace: &Path, file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else {
            return Self::find(workspace)?.ok_or_else(|| {
                Error::not_found(format!("{} has no devcontainer.json", shown(workspace)))
                    .hint("it belongs in .devcontainer/, or name one with `--devcontainer=FILE`")
            });
        };
        let whole = Path::new(".").join(file);
        let (directory, name) =
            whole.parent().zip(whole.file_name()).unwrap_or((&whole, "".as_ref()));
        let directory = directory.canonicalize().cannot(|| format!("read {}", shown(file)))?;
        Ok(Self { workspace: real(workspace)?, file: HostPath::new(directory.join(name))? })
    }

    /// Looks in the three usual places.
    pub fn find(workspace: &Path) -> Result<Option<Self>> {
        let workspace = real(workspace)?;
        let directory = workspace.join(".devcontainer");
        let named = fs::read_dir(&directory).into_iter().flatten().flatten().map(|one| one.path());
        let named: BTreeSet<_> = named.collect();
        let all = [&directory].into_iter().chain(&named).map(|one| one.join("devcontainer.json"));
        let all = all.chain([workspace.join(".devcontainer.json")]).filter(|one| one.exists());
        match &all.collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [file] => Self::of(&workspace, Some(file)).map(Some),
            all => {
                let all: Vec<_> =
                    all.iter().filter_map(|one| RelPath::within(one, &workspace)).collect();
                Err(Error::refused(format!(
                    "{workspace} has several devcontainers: {}",
                    some_of(&all)
                ))
                .hint("pick one with `--devcontainer=FILE`"))
            }
        }
    }

    pub(super) fn read(&self) -> Result<Files> {
        let bytes = read(&self.file, MAX_FILE).cannot(|| format!("read {}", self.file))?.bytes;
        let file = self.on_host(|host| Devcontainer::parse(&bytes, host))?;
        let within = RelPath::within(&self.file, &self.workspace).and_then(|file| file.parent());
        let mut reader = Reader { place: self, staged: BTreeMap::new(), bytes: 0, entries: 0 };
        if let Base::Build(build) = &file.base {
            // `initializeCommand` may write it.
            if file.initialize.is_none() || build.dockerfile.exists() {
                reader.add(&build.dockerfile, DOCKERFILE.into())?;
            }
            let ignore = build.dockerfile.with_added_extension("dockerignore");
            reader.add_if_there(&ignore, format!("{DOCKERFILE}.dockerignore").into())?;
        }
        let directory = within.clone().unwrap_or_default().under(PROJECT.as_ref());
        if !file.features.is_empty() {
            let is_hidden = self.file.ends_with(".devcontainer.json");
            let lock = format!("{}devcontainer-lock.json", if is_hidden { "." } else { "" });
            let to = directory.join("devcontainer-lock.json");
            reader.add_if_there(&self.file.with_file_name(lock), to)?;
            reader.add_features(within, file.features.local().map(String::from).collect())?;
        }
        let mut parts = vec![self.digest(), Digest::of(&bytes)];
        for (path, one) in &reader.staged {
            let name = [path.as_os_str().as_encoded_bytes(), &[one.is_executable.into()]].concat();
            parts.extend([Digest::of(&name), Digest::of(&one.bytes)]);
        }
        Ok(Files {
            place: self.clone(),
            file,
            staged: reader.staged,
            features_file: directory.join("devcontainer.json"),
            digest: digest_of(parts),
        })
    }

    pub(super) fn digest(&self) -> Digest {
        digest_of([&self.workspace, &self.file].map(|path| Digest::of(path.as_bytes())))
    }

    fn on_host<T>(&self, work: impl FnOnce(HostFacts) -> Result<T>) -> Result<T> {
        let host = HostFacts {
            workspace: &self.workspace,
            file: &self.file,
            variable: &variable,
            real_path: &|path| path.canonicalize().ok(),
        };
        work(host).map_err(|error| error.context(&self.file))
    }
}

impl Files {
    pub fn merge(&self, image: &Image) -> Result<Merged> {
        self.place.on_host(|host| self.file.merge(image, host))
    }

    /// Of the image that is built from them, until a sandbox has it.
    pub fn tag(&self) -> String {
        format!("sandkeep-build:{}", self.digest)
    }
}

struct Reader<'a> {
    place: &'a Place,
    staged: BTreeMap<PathBuf, Staged>,
    bytes: usize,
    entries: usize,
}

impl Reader<'_> {
    fn add(&mut self, from: &Path, to: PathBuf) -> Result<()> {
        let one = read(from, MAX_BYTES - self.bytes).cannot(|| format!("read {}", shown(from)))?;
        self.bytes += one.bytes.len();
        if self.bytes > MAX_BYTES {
            return Err(too_much(from, format!("{} MiB", MAX_BYTES >> 20)));
        }
        self.staged.insert(to, one);
        Ok(())
    }

    fn add_if_there(&mut self, from: &Path, to: PathBuf) -> Result<()> {
        if from.exists() { self.add(from, to) } else { Ok(()) }
    }

    /// With the local features that they depend on. Their ids start at `directory`.
    fn add_features(&mut self, directory: Option<RelPath>, mut ids: Vec<String>) -> Result<()> {
        let (workspace, mut seen) = (&self.place.workspace, BTreeSet::new());
        while let Some(id) = ids.pop() {
            let path = directory.as_ref().and_then(|from| from.resolve(id.as_bytes(), workspace));
            let path = path.ok_or_else(|| outside(&format!("the feature {}", printable(&id))))?;
            if !seen.insert(path.clone()) {
                continue;
            }
            let (from, to) = (path.under(workspace), path.under(PROJECT.as_ref()));
            self.add_tree(&from, &to)?;
            let name = "devcontainer-feature.json";
            if let Some(manifest) = self.staged.get(&to.join(name)) {
                let more = local_dependencies(&manifest.bytes);
                ids.extend(more.map_err(|error| error.context(shown(&from.join(name))))?);
            }
        }
        Ok(())
    }

    /// Links are followed, but none may bring a file from elsewhere into the image.
    fn add_tree(&mut self, from: &Path, to: &Path) -> Result<()> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return Err(too_much(from, format!("{MAX_ENTRIES} entries")));
        }
        let real = real(from)?;
        if !real.starts_with(&self.place.workspace) {
            return Err(outside(&shown(from)));
        }
        if !real.is_dir() {
            return self.add(&real, to.to_owned());
        }
        let names = fs::read_dir(&real).and_then(|all| {
            all.take(MAX_ENTRIES).map(|one| Ok(one?.file_name())).collect::<io::Result<Vec<_>>>()
        });
        let names = names.cannot(|| format!("list {real}"))?;
        names.iter().try_for_each(|name| self.add_tree(&from.join(name), &to.join(name)))
    }
}

fn too_much(path: &Path, limit: String) -> Error {
    let path = shown(path);
    Error::refused(format!("at {path}, the Dockerfile and the local features pass {limit}"))
}

fn outside(what: &str) -> Error {
    Error::refused(format!("{what} leads out of the workspace"))
        .hint("keep a local feature's files in .devcontainer/")
}

/// Up to one byte past `limit`. A FIFO must not keep the command waiting.
fn read(path: &Path, limit: usize) -> io::Result<Staged> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Staged { bytes, is_executable: metadata.mode() & 0o100 != 0 })
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

pub fn digest_of(parts: impl IntoIterator<Item = Digest>) -> Digest {
    Digest::of(&parts.into_iter().flat_map(|part| part.0).collect::<Vec<_>>())
}

fn real(path: &Path) -> Result<HostPath> {
    HostPath::new(path.canonicalize().cannot(|| format!("read {}", shown(path)))?)
}

fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = ".devcontainer/devcontainer.json";

    fn write(top: &Path, path: &str, text: &str) {
        fs::create_dir_all(top.join(path).parent().unwrap()).unwrap();
        fs::write(top.join(path), text).unwrap();
    }

    fn digest(top: &Path) -> Result<Digest> {
        Ok(Place::of(top, None)?.read()?.digest)
    }

    #[test]
    fn a_file_is_found_in_each_usual_place_and_several_are_listed() {
        let all = tempfile::tempdir().unwrap();
        let places = [FILE, ".devcontainer.json", ".devcontainer/api/devcontainer.json"];
        assert_eq!(Place::find(all.path()), Ok(None));
        for place in places {
            let one = tempfile::tempdir().unwrap();
            [&one, &all].iter().for_each(|top| write(top.path(), place, "{}"));
            assert!(Place::of(one.path(), None).unwrap().file.ends_with(place));
        }
        let message = Place::find(all.path()).unwrap_err().message;
        assert!(places.iter().all(|place| message.contains(place)), "{message}");
    }

    #[test]
    fn the_digest_follows_the_dockerfile_and_every_local_feature() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        write(top, FILE, r#"{"build": {"dockerfile": "Dockerfile"}, "features": {"./a": {}}}"#);
        write(top, ".devcontainer/Dockerfile", "");
        write(top, ".devcontainer/a/devcontainer-feature.json", r#"{"dependsOn": {"./b": {}}}"#);
        write(top, ".devcontainer/b/devcontainer-feature.json", r#"{"dependsOn": {"./a": {}}}"#);
        let mut last = digest(top);
        write(top, ".devcontainer/notes", "unrelated");
        assert_eq!(digest(top), last);
        for path in ["Dockerfile", "a/lib/x.sh", "b/install.sh", "devcontainer-lock.json"] {
            write(top, &format!(".devcontainer/{path}"), "changed");
            assert_ne!(std::mem::replace(&mut last, Ok(digest(top).unwrap())), last, "{path}");
        }
    }

    #[test]
    fn a_link_in_a_feature_may_not_leave_the_workspace() {
        let scratch = tempfile::tempdir().unwrap();
        let top = scratch.path().join("app");
        write(&top, FILE, r#"{"image": "a", "features": {"./a": {}}}"#);
        write(&top, ".devcontainer/a/install.sh", "");
        write(scratch.path(), "sentinel", "");
        let link =
            |to, name| std::os::unix::fs::symlink(to, top.join(".devcontainer/a").join(name));
        link("install.sh", "near").unwrap();
        digest(&top).unwrap();
        link("../../../sentinel", "far").unwrap();
        assert!(digest(&top).unwrap_err().message.contains("leads out"));
    }
}
