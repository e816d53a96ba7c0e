//! Ordinary files whose change still deserves a look, because the user's own tools will run them later.

use std::fmt;

use sandkeep_types::RelPath;
use serde::{Deserialize, Serialize};

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    /// It was deleted, and git's index did not have that content.
    DeletedUnsaved,
    PackageScripts,
    BuildScript,
    Workflow,
    NewExecutable,
    Dependencies,
}

const BUILD_SCRIPTS: &str = "Makefile GNUmakefile makefile CMakeLists.txt meson.build configure configure.ac build.rs setup.py \
    conftest.py noxfile.py tox.ini justfile Justfile Rakefile Taskfile.yml Dockerfile Containerfile compose.yaml compose.yml \
    docker-compose.yml docker-compose.yaml build.gradle build.gradle.kts settings.gradle settings.gradle.kts gradlew BUILD.bazel \
    flake.nix shell.nix default.nix mise.toml .mise.toml binding.gyp .pnpmfile.cjs .pre-commit-config.yaml lefthook.yml";
const WORKFLOWS: &str =
    ".gitlab-ci.yml .travis.yml Jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml";
const WORKFLOW_DIRECTORIES: [&str; 5] =
    [".github/workflows/", ".github/actions/", ".circleci/", ".buildkite/", ".forgejo/workflows/"];
const DEPENDENCIES: &str = "Cargo.toml Cargo.lock package-lock.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb .npmrc pyproject.toml \
    uv.lock poetry.lock Pipfile Pipfile.lock go.mod go.sum Gemfile Gemfile.lock pom.xml composer.json composer.lock .gitmodules";

impl Concern {
    /// Of a file that was added or changed, by its name alone.
    pub fn of_name(path: &RelPath) -> Option<Self> {
        let (whole, name) = (path.as_bytes(), path.name());
        let is_among = |names: &str| names.split_whitespace().any(|it| it.as_bytes() == name);
        if is_among(WORKFLOWS)
            || WORKFLOW_DIRECTORIES.iter().any(|it| whole.starts_with(it.as_bytes()))
        {
            Some(Self::Workflow)
        } else if is_among(BUILD_SCRIPTS)
            || name.ends_with(b".mk")
            || whole.ends_with(b".cargo/config.toml")
        {
            Some(Self::BuildScript)
        } else {
            (is_among(DEPENDENCIES) || name.starts_with(b"requirements") && name.ends_with(b".txt"))
                .then_some(Self::Dependencies)
        }
    }

    /// Of a `package.json`, from its old and its new content.
    pub fn of_package(sides: [&[u8]; 2]) -> Vec<Self> {
        let [old, new] = sides.map(|content| {
            let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
            serde_json::from_slice::<serde_json::Value>(content).ok()
        });
        let differs = |key: &&str| {
            new.as_ref().is_none_or(|new| new.get(key) != old.as_ref().and_then(|old| old.get(key)))
        };
        let dependencies = [
            "dependencies",
            "devDependencies",
            "optionalDependencies",
            "peerDependencies",
            "overrides",
            "resolutions",
        ];
        let found =
            [(Self::PackageScripts, &["scripts", "bin"][..]), (Self::Dependencies, &dependencies)];
        found
            .into_iter()
            .filter(|(_, keys)| keys.iter().any(differs))
            .map(|(concern, _)| concern)
            .collect()
    }
}

impl fmt::Display for Concern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::DeletedUnsaved => "deleted, and not in git",
            Self::PackageScripts => "package scripts",
            Self::BuildScript => "build scripts",
            Self::Workflow => "CI workflows",
            Self::NewExecutable => "new executables",
            Self::Dependencies => "dependencies",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_file_counts_only_for_the_parts_that_changed() {
        let of = |new: &str| {
            Concern::of_package([br#"{"version": "1", "scripts": {"a": "b"}}"#, new.as_bytes()])
        };
        assert_eq!(of("\u{feff}{\"scripts\": {\"a\": \"b\"},\r\n\"version\": \"2\"}"), []);
        assert_eq!(of(r#"{"scripts": {"a": "c"}}"#), [Concern::PackageScripts]);
        assert_eq!(of(r#"{"scripts": {"a": "b"}, "dependencies": {}}"#), [Concern::Dependencies]);
        assert_eq!(of("broken").len(), 2);
    }
}
