//! Where tools install and store things, if their own choice would not work inside.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::host::Host;
use crate::layout::{Item, Layout};
use crate::registries;

/// In the private home.
const PREFIX: &str = ".local/share/sandkeep-installs";
/// A variable that moves a tool's home, that home, and the variables that send its installs to a part of [`PREFIX`].
type Installer = (Option<&'static str>, &'static str, &'static [(&'static str, &'static str)]);
const INSTALLERS: [Installer; 3] = [
    (Some("CARGO_HOME"), ".cargo", &[("CARGO_INSTALL_ROOT", "")]),
    (Some("GOPATH"), "go", &[("GOBIN", "bin")]),
    (
        None,
        ".local",
        &[
            ("PIPX_BIN_DIR", "bin"),
            ("PIPX_HOME", "pipx"),
            ("UV_TOOL_BIN_DIR", "bin"),
            ("UV_TOOL_DIR", "uv"),
        ],
    ),
];
const NPM_CONFIG: &str = ".config/sandkeep-npmrc";
const PNPM_STORE: &str = ".local/share/pnpm/store";

pub fn add(
    host: &Host,
    read: &impl Fn(&Path) -> Option<Vec<u8>>,
    env: &mut BTreeMap<OsString, OsString>,
    layout: &mut Layout,
) {
    let prefix = host.home.join(PREFIX);
    // Where the user has granted their own home, they mean its tools.
    if matches!(layout.holder(&host.real_home), Some((_, Item::Private(_))))
        && !layout.roots.iter().any(|root| root.ends_with("bin") || root.ends_with(".cargo"))
    {
        for (variable, usual, variables) in INSTALLERS {
            let own = variable
                .and_then(|name| env.get(OsStr::new(name)))
                .map_or_else(|| host.home.join(usual), PathBuf::from);
            let Ok(programs) = host.route(&own.join("bin")) else { continue };
            if !matches!(layout.holder(&programs.end), Some((_, Item::Private(_)))) {
                for (name, part) in variables {
                    env.entry(name.into())
                        .or_insert_with(|| prefix.join(part).components().as_path().into());
                }
            }
        }
        // npm's global file is the one place for a prefix that `npm config set` overrides and nvm tolerates.
        let system = read(Path::new("/etc/npmrc")).unwrap_or_default();
        let text = format!(
            "{}\nprefix={}\n",
            registries::npm(&String::from_utf8_lossy(&system)),
            prefix.display()
        );
        layout.put(host.real_home.join(NPM_CONFIG), Item::Settings(text.into()));
        env.entry("NPM_CONFIG_GLOBALCONFIG".into())
            .or_insert_with(|| host.home.join(NPM_CONFIG).into());
        // Last, so that no run can put a program in the place of an agent, or of what starts one.
        env.entry("PATH".into())
            .or_default()
            .extend([":".as_ref(), prefix.join("bin").as_os_str()]);
    }
    // Root's tar would fail at each file, since a run can give none to another user.
    if rustix::process::geteuid().is_root() {
        env.entry("TAR_OPTIONS".into()).or_insert("--no-same-owner".into());
    }
    // pnpm would see that its store is on another mount than the project, and begin a new one there.
    if host.exists(&host.xdg(PNPM_STORE)) || host.exists(&host.workspace.join("pnpm-lock.yaml")) {
        let store = host.home.join(PNPM_STORE);
        for (name, text) in [
            ("rc", format!("store-dir={}\n", store.display())),
            ("config.yaml", format!("storeDir: {store:?}\n")),
        ] {
            layout.put(host.real_home.join(".config/pnpm").join(name), Item::Settings(text.into()));
        }
    }
}
