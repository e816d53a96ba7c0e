//! The toolchains on `PATH`: each directory there, and the root that it is known to need.

use std::env::split_paths;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandkeep_confine::{MountAccess, MountGuardKind};

use crate::host::{Host, Route, entries};
use crate::layout::{Item, Layout};

/// Directories that hold nothing but installed tools: how their path ends, and the variable that
/// moves them. A program anywhere beneath one needs all of it.
const ROOTS: &[(&str, Option<&str>)] = &[
    (".asdf", Some("ASDF_DATA_DIR")),
    (".bun/install/global", None),
    (".claude/local", None),
    (".config/composer/vendor", None),
    (".config/nvm", None),
    (".config/yarn/global", None),
    (".elan", Some("ELAN_HOME")),
    (".fnm", None),
    (".ghcup", None),
    (".goenv", Some("GOENV_ROOT")),
    (".jenv", None),
    (".julia/juliaup", None),
    (".linuxbrew", Some("HOMEBREW_PREFIX")),
    (".local/lib", None),
    (".local/opt", None),
    (".local/pipx/shared", None),
    (".local/pipx/venvs", None),
    (".local/share/claude/versions", None),
    (".local/share/fnm", Some("FNM_DIR")),
    (".local/share/gem", None),
    (".local/share/mise", Some("MISE_DATA_DIR")),
    (".local/share/pipx/shared", None),
    (".local/share/pipx/venvs", None),
    (".local/share/pnpm", Some("PNPM_HOME")),
    (".local/share/uv/python", Some("UV_PYTHON_INSTALL_DIR")),
    (".local/share/uv/tools", Some("UV_TOOL_DIR")),
    (".local/share/pypoetry/venv", None),
    (".nodenv", Some("NODENV_ROOT")),
    (".nvm", Some("NVM_DIR")),
    (".opam", Some("OPAMROOT")),
    (".pixi/envs", None),
    (".pyenv", Some("PYENV_ROOT")),
    (".rbenv", Some("RBENV_ROOT")),
    (".rustup", Some("RUSTUP_HOME")),
    (".rvm", None),
    (".sdkman/candidates", Some("SDKMAN_CANDIDATES_DIR")),
    (".volta", Some("VOLTA_HOME")),
    ("/gnu/store", None),
    ("/nix/store", None),
];

/// What the programs in a directory on `PATH` start or load, though no link leads there.
const COMPANIONS: &[(&str, &[&str])] = &[
    (".asdf/shims", &[".tool-versions"]),
    (".cargo/bin", &[".rustup", ".local/share/uv/python"]),
    (".juliaup/bin", &[".julia/juliaup"]),
    (".local/bin", &[".local/lib", ".local/share/uv/python"]),
    (".local/share/mise/shims", &[".tool-versions"]),
    (".pixi/bin", &[".pixi/envs"]),
];

/// The parent of a `bin` is an installation, and is shown whole, if it has one of these.
const MARKS: [&str; 6] =
    ["pyvenv.cfg", "conda-meta", "lib/modules", "pkg/tool", "lib/rustlib", "include/node"];
/// Or else this much of it is shown, which is where npm installs.
const NODE_MODULES: &str = "lib/node_modules";

/// Files within a root that hold tokens for a registry.
const CREDENTIALS: [&str; 4] = [".condarc", ".npmrc", "etc/npmrc", "pip.conf"];

/// Directories of links to programs that are installed elsewhere. Those in other directories on
/// `PATH` are not followed, since any of these may be in another sandbox's workspace.
const LINK_FARMS: [&str; 5] = [".bun/bin", ".local/bin", ".yarn/bin", ".bin", "bin"];
const SYSTEM_LINK_FARM: &str = "/usr/local/bin";

struct Finder<'a> {
    host: &'a Host<'a>,
    layout: &'a mut Layout,
    /// The real paths of the roots that a variable or a link in the home has moved.
    moved: Vec<Route>,
}

pub fn add(host: &Host, layout: &mut Layout) {
    let moved = ROOTS.iter().filter(|(usual, _)| !usual.starts_with('/'));
    let moved = moved.filter_map(|(usual, _)| locate(host, usual));
    let moved = moved.filter(|route| !host.is_too_wide(&route.end)).collect();
    let mut finder = Finder { host, layout, moved };
    let mut seen = Vec::new();
    for directory in split_paths(host.var("PATH").unwrap_or_default()) {
        if directory.is_absolute() && !seen.contains(&directory) {
            finder.directory(&directory);
            seen.push(directory);
        }
    }
    // A system's own rustup is a link in /usr/bin, and Java and Go are found by these variables.
    if host.exists(Path::new("/usr/bin/rustup")) {
        finder.companion(".rustup");
    }
    for home in ["JAVA_HOME", "GOROOT"].into_iter().filter_map(|name| host.path_var(name)) {
        finder.directory(&home.join("bin"));
    }
}

fn locate(host: &Host, usual: &str) -> Option<Route> {
    let variable = ROOTS.iter().find(|(root, _)| *root == usual).and_then(|(_, name)| *name);
    host.trusted(&variable.and_then(|name| host.path_var(name)).unwrap_or_else(|| host.xdg(usual)))
}

impl Finder<'_> {
    fn directory(&mut self, spelt: &Path) {
        let host = self.host;
        let Some(route) = host.trusted(spelt).filter(Route::is_dir) else { return };
        let is_farm = LINK_FARMS.iter().any(|farm| host.home.join(farm) == spelt);
        if route.end == Path::new(SYSTEM_LINK_FARM) {
            self.follow_links(&route.end);
        }
        if host.is_tainted(&route.end) || !self.is_plausible(&route, is_farm) {
            return;
        }
        let is_visible = self.layout.source_of(&route.end).is_some();
        if !is_visible && host.is_too_wide(&route.end) {
            return;
        }
        self.layout.link(&route);
        if !is_visible {
            self.show_root_of(&route.end);
            self.show(&route.end);
        }
        let is_cargo = host.path_var("CARGO_HOME").is_some_and(|home| home.join("bin") == spelt);
        let name = if is_cargo { Path::new(".cargo/bin") } else { spelt };
        for (_, companions) in COMPANIONS.iter().filter(|(tail, _)| name.ends_with(tail)) {
            companions.iter().for_each(|usual| self.companion(usual));
        }
        if is_farm {
            self.follow_links(&route.end);
        }
        // A virtual environment's interpreter lies in the installation that made it.
        if !is_visible && let Some(python) = host.trusted(&route.end.join("python")) {
            self.show_known_root(&python);
        }
    }

    /// Another project's sandbox can turn its `bin` into a link to anywhere, so a directory that a
    /// link leads to must look like one of programs.
    fn is_plausible(&self, route: &Route, is_farm: bool) -> bool {
        route.links.is_empty()
            || is_farm
            || ["bin", "sbin", "shims"].iter().any(|name| route.end.ends_with(name))
            || self.known_root(&route.end).is_some()
    }

    fn companion(&mut self, usual: &str) {
        if let Some(route) = locate(self.host, usual) {
            self.layout.link(&route);
            self.show(&route.end);
        }
    }

    fn follow_links(&mut self, farm: &Path) {
        for (link, _) in entries(farm).filter(|(_, kind)| kind.is_symlink()) {
            let Some(route) = self.host.trusted(&link) else { continue };
            // So that a link which was swapped further along cannot lead to a key.
            let is_program = route.found.as_ref().is_some_and(|found| found.mode() & 0o111 != 0);
            if !is_program || !route.is_file() {
                continue;
            }
            self.show_known_root(&route);
            self.layout.link(&route);
            if self.layout.source_of(&route.end).is_none() {
                route.end.parent().inspect(|parent| self.show_root_of(parent));
                self.show(&route.end);
            }
        }
    }

    /// Shows each known root that the route passes through.
    fn show_known_root(&mut self, route: &Route) {
        for path in route.links.iter().map(|(link, _)| link).chain([&route.end]) {
            if let Some(root) = self.known_root(path) {
                self.layout.link(route);
                self.show_root(&root);
            }
        }
    }

    fn known_root(&self, path: &Path) -> Option<PathBuf> {
        let moved = self.moved.iter().map(|root| &*root.end).find(|root| path.starts_with(root));
        let is_known = |above: &&Path| ROOTS.iter().any(|(tail, _)| above.ends_with(tail));
        moved.or_else(|| path.ancestors().find(is_known)).map(Path::to_owned)
    }

    fn show_root_of(&mut self, directory: &Path) {
        let host = self.host;
        let prefix = directory
            .parent()
            .filter(|_| directory.ends_with("bin") || directory.ends_with("condabin"));
        if let Some(root) = self.known_root(directory) {
            self.show_root(&root);
        } else if let Some(modules) = directory.ancestors().find(|up| up.ends_with(NODE_MODULES)) {
            self.show(modules);
        } else if let Some(prefix) = prefix {
            let has = |name: &str| host.exists(&prefix.join(name));
            let is_shared = prefix.ends_with(".local") || has(".git");
            if !is_shared && MARKS.into_iter().any(has) {
                self.show_root(prefix);
            } else if let Some(modules) = host.trusted(&prefix.join(NODE_MODULES))
                && modules.links.is_empty()
            {
                self.show(&modules.end);
            }
        }
        // A Node.js within a version manager has an npmrc of its own.
        prefix.inspect(|prefix| self.hide_credentials(prefix));
    }

    fn show_root(&mut self, root: &Path) {
        if let Some(moved) = self.moved.iter().find(|moved| moved.end == root) {
            self.layout.link(moved);
        }
        if self.show(root) {
            self.hide_credentials(root);
            // pipx's environments take pip from the one beside them.
            if root.ends_with("pipx/venvs") {
                self.show(&root.with_file_name("shared"));
            }
        }
    }

    fn hide_credentials(&mut self, root: &Path) {
        for file in CREDENTIALS.map(|name| root.join(name)) {
            let is_shown = self.layout.source_of(&file).is_some() && !self.layout.is_granted(&file);
            if is_shown && self.host.route(&file).is_ok_and(|to| to.is_file() && to.end == file) {
                self.layout.guard(file, MountGuardKind::Hidden);
            }
        }
    }

    /// Returns whether that widened the view.
    fn show(&mut self, path: &Path) -> bool {
        let host = self.host;
        let widens = self.layout.source_of(path).is_none()
            && !self.layout.items.contains_key(path)
            && !host.is_too_wide(path)
            && !host.is_tainted(path)
            && !["/dev", "/proc", "/sys"].iter().any(|kernels| path.starts_with(kernels))
            && host.route(path).is_ok_and(|route| route.found.is_some() && route.links.is_empty());
        if widens {
            self.layout.put(path, Item::Bind(MountAccess::Read));
            self.layout.toolchains.push(path.to_owned());
        }
        widens
    }
}
