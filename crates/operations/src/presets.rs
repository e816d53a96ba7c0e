//! Reading preset files.

use std::path::{Path, PathBuf};

use sandkeep_policy::{Layer, Roots};
use sandkeep_policy_formats::{Loaded, rules};
use sandkeep_supervisor::{read_preset, read_presets};
use sandkeep_types::{Error, Result, printable, some_of};

use crate::Session;

pub fn description(layer: &Layer) -> String {
    printable(rules(layer).map(|rules| rules.description).unwrap_or_default())
}

pub(crate) async fn read_here(session: Session<'_>, path: PathBuf) -> Result<Layer> {
    read_preset(&path).inspect(|loaded| warn_about(session, loaded)).map(|loaded| loaded.layer)
}

/// Every preset in `directory`, and then each of `files`.
pub fn read(
    session: Session<'_>,
    directory: Option<&Path>,
    files: &[PathBuf],
) -> Result<Vec<Layer>> {
    let mut loaded = directory.map(read_presets).transpose()?.unwrap_or_default();
    for path in files {
        let one = read_preset(path)?;
        if loaded.iter().any(|other| other.layer.name == one.layer.name) {
            return Err(Error::conflict(format!("two files are called `{}`", one.layer.name))
                .hint("give one of them another `preset.name`"));
        }
        loaded.push(one);
    }
    loaded.iter().for_each(|one| warn_about(session, one));
    Ok(loaded.into_iter().map(|loaded| loaded.layer).collect())
}

pub(crate) fn warn_about(Session { client, observer, .. }: Session<'_>, loaded: &Loaded) {
    loaded.warnings.iter().for_each(|warning| observer.note(warning));
    let roots = Roots { workspace: Path::new("/"), home: Path::new("/") };
    if !client.is_remote()
        && !loaded.binaries.is_empty()
        && !loaded.binaries.iter().any(|one| one.base(roots).exists())
    {
        let (name, programs) = (&loaded.layer.name, some_of(&loaded.binaries));
        observer.note(&format!(
            "{name} allows only programs that this machine does not have: {programs}"
        ));
    }
}
