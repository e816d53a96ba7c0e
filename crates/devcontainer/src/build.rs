//! Where a devcontainer's image comes from.

use std::collections::BTreeMap;

use sandkeep_types::{HostPath, Result};
use serde_json::json;

use crate::json::{Node, Value, quoted};
use crate::settings::{Settings, env_name};
use crate::variables::{Variables, absolute};

/// The image, before any feature is added.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Image(String),
    Build(Build),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Build {
    pub dockerfile: HostPath,
    pub context: HostPath,
    pub target: Option<String>,
    /// They may hold values of the host's variables, so they are never stored.
    pub args: Vec<(String, String)>,
    pub cache_from: Vec<String>,
    /// More flags for `docker build`.
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Features {
    /// By id, with their options.
    pub wanted: BTreeMap<String, serde_json::Value>,
    order: Vec<String>,
    container_user: Option<String>,
    remote_user: Option<String>,
}

impl Base {
    pub(crate) fn read(top: &Node, variables: &Variables) -> Result<Self> {
        if let Some(at) = top.get("dockerComposeFile") {
            return Err(at
                .refuse("Docker Compose is not supported: a sandbox is one container")
                .hint("use a devcontainer.json with `image` or `build`"));
        }
        top.entries_at("build")?;
        let build = top.get("build");
        let in_build = |key| build.and_then(|build| build.get(key));
        let Some(dockerfile) = top.get("dockerFile").or(in_build("dockerfile")) else {
            return match (top.get("image"), build) {
                (Some(at), _) => image(at, variables),
                (None, Some(at)) => Err(at.fault("it names no `dockerfile`")),
                (None, None) => Err(top.fault("it has neither `image` nor `build`")),
            };
        };
        let file = variables.host.file;
        let path = |at: &Node, path: String| absolute(at, file.parent().unwrap_or(file).join(path));
        let dockerfile = (dockerfile, path(dockerfile, variables.string(dockerfile)?)?);
        let mut made = Build {
            context: match top.get("context").or(in_build("context")) {
                Some(at) => path(at, variables.string(at)?)?,
                None => absolute(dockerfile.0, dockerfile.1.join(".."))?,
            },
            dockerfile: dockerfile.1,
            target: None,
            args: Vec::new(),
            cache_from: variables.strings(in_build("cacheFrom").map_or(&[], Node::one_or_many))?,
            options: Vec::new(),
        };
        if let Some(build) = build {
            made.target = variables.string_at(build, "target")?;
            made.options = variables.strings(build.list_at("options")?)?;
            for (name, at) in build.entries_at("args")? {
                made.args.push((env_name(at, name)?, variables.fixed(at, at.scalar()?)?));
            }
        }
        Ok(Self::Build(made))
    }
}

fn image(at: &Node, variables: &Variables) -> Result<Base> {
    let name = variables.string(at)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-/:@".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !name.chars().all(is_allowed) {
        return Err(at.fault(format!("{} cannot name an image", quoted(&name))));
    }
    Ok(Base::Image(name))
}

impl Features {
    pub(crate) fn read(top: &Node, settings: &Settings, variables: &Variables) -> Result<Self> {
        let option = |at: &Node| match &at.value {
            Value::Bool(value) => Ok(json!(value)),
            _ => variables.fixed(at, at.scalar()?).map(serde_json::Value::String),
        };
        let mut wanted = BTreeMap::new();
        for (id, at) in top.entries_at("features")? {
            let options = match &at.value {
                Value::Object(all) => {
                    let all = all.iter().filter(|(_, at)| !at.is_null());
                    all.map(|(name, at)| Ok((name.clone(), option(at)?))).collect::<Result<_>>()?
                }
                Value::Bool(_) | Value::String(_) => option(at)?,
                _ => return Err(at.expected("an object of options")),
            };
            if id.starts_with('/') {
                return Err(at.fault("a local feature's path starts with `./`"));
            }
            wanted.insert(id.clone(), options);
        }
        Ok(Self {
            wanted,
            order: variables.strings(top.list_at("overrideFeatureInstallOrder")?)?,
            container_user: settings.container_user.clone(),
            remote_user: settings.remote_user.clone(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    /// The directories of those that come with the project, from the file's own.
    pub fn local(&self) -> impl Iterator<Item = &str> {
        self.wanted.keys().map(String::as_str).filter(|id| is_local(id))
    }

    /// A `devcontainer.json` that adds the features to `image` and says nothing else. Given the
    /// whole file, the reference CLI would write `containerEnv`, secrets and all, into the image.
    pub fn file_for(&self, image: &str) -> String {
        let mut file = json!({ "image": image, "features": self.wanted });
        if !self.order.is_empty() {
            file["overrideFeatureInstallOrder"] = json!(self.order);
        }
        let users = [("containerUser", &self.container_user), ("remoteUser", &self.remote_user)];
        for (key, user) in users.into_iter().filter(|(_, user)| user.is_some()) {
            file[key] = json!(user);
        }
        file.to_string()
    }
}

/// The local features that a `devcontainer-feature.json` brings in. Like [`Features::local`], they
/// start at the directory of the `devcontainer.json`.
pub fn local_dependencies(feature: &[u8]) -> Result<Vec<String>> {
    let top = Node::parse(feature)?;
    let mut ids: Vec<_> = top.entries_at("dependsOn")?.iter().map(|(id, _)| id.clone()).collect();
    ids.retain(|id| is_local(id));
    Ok(ids)
}

fn is_local(id: &str) -> bool {
    ["./", "../", "/"].iter().any(|start| id.starts_with(start))
}
