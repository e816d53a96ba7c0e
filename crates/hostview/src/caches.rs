//! Package caches: the host's content, beneath changes that stay the sandbox's own.

use std::env::split_paths;
use std::path::{Path, PathBuf};

use sandkeep_confine::MountAccess;
use sandkeep_types::Digest;

use crate::Why;
use crate::host::{Host, Route};
use crate::layout::{Item, Layout};

/// A tool's directory: its usual place in the home, the variable that moves it, and the parts of it
/// that hold downloads. Caches of build output are left out, since they hold other projects' code.
const CACHES: &[(&str, Option<&str>, &[&str])] = &[
    (".bun/install/cache", Some("BUN_INSTALL_CACHE_DIR"), &[""]),
    (".cache/Cypress", Some("CYPRESS_CACHE_FOLDER"), &[""]),
    (".cache/composer", Some("COMPOSER_CACHE_DIR"), &["files"]),
    (".cache/coursier", None, &[""]),
    (".cache/deno", Some("DENO_DIR"), &["npm", "remote"]),
    (".cache/ms-playwright", Some("PLAYWRIGHT_BROWSERS_PATH"), &[""]),
    (".cache/node-gyp", None, &[""]),
    (".cache/node/corepack", Some("COREPACK_HOME"), &[""]),
    (".cache/pip", Some("PIP_CACHE_DIR"), &[""]),
    (".cache/pnpm", None, &[""]),
    (".cache/pre-commit", Some("PRE_COMMIT_HOME"), &[""]),
    (".cache/prek", Some("PREK_HOME"), &[""]),
    (".cache/puppeteer", Some("PUPPETEER_CACHE_DIR"), &[""]),
    (".cache/pypoetry", Some("POETRY_CACHE_DIR"), &["artifacts", "cache"]),
    (".cache/uv", Some("UV_CACHE_DIR"), &[""]),
    (".cache/yarn", Some("YARN_CACHE_FOLDER"), &[""]),
    (".cargo", Some("CARGO_HOME"), &["git", "registry"]),
    (".gradle", Some("GRADLE_USER_HOME"), &["caches/modules-2", "wrapper/dists"]),
    (".ivy2/cache", None, &[""]),
    (".local/share/pnpm/store", None, &[""]),
    (".m2/repository", None, &[""]),
    (".m2/wrapper", None, &[""]),
    (".npm", Some("npm_config_cache"), &["_cacache"]),
    (".nuget/packages", Some("NUGET_PACKAGES"), &[""]),
    (".yarn/berry/cache", None, &[""]),
    ("go", Some("GOPATH"), &["pkg/mod"]),
    ("go/pkg/mod", Some("GOMODCACHE"), &[""]),
];

/// `is_passed` says whether a variable reaches the sandbox. Where it does not, the tool inside will
/// look in the usual place, so that is where the cache goes.
pub fn add(host: &Host, is_passed: impl Fn(&str) -> bool, layout: &mut Layout) {
    for (usual, variable, parts) in CACHES {
        let moved = variable.and_then(|name| split_paths(host.var(name)?).next());
        let moved = moved.filter(|path| path.is_absolute());
        let outside = moved.clone().unwrap_or_else(|| host.xdg(usual));
        let moved = moved.filter(|_| variable.is_some_and(&is_passed));
        if moved.is_none() && !host.exists(&outside) {
            continue;
        }
        let inside = moved.unwrap_or_else(|| host.home.join(usual));
        let Some(top) = inside_route(host, &inside, layout) else { continue };
        if *parts != [""] || !top.is_dir() {
            make_writable(&top, host, layout);
        }
        for part in *parts {
            let Some(lower) = host.trusted(&outside.join(part)).filter(Route::is_dir) else {
                continue;
            };
            if host.is_too_wide(&lower.end) || host.is_tainted(&lower.end) {
                continue;
            }
            if let Some(target) = inside_route(host, &inside.join(part), layout)
                && (target.is_dir() || layout.source_of(&target.end).is_none())
            {
                layout.place(&target, Item::Cache(lower.end));
                layout.uncovered.push((target.end, Why::Cache));
            }
        }
    }
}

fn inside_route(host: &Host, path: &Path, layout: &Layout) -> Option<Route> {
    let route = host.route(path).ok()?;
    let is_free = host.planted_link(&route).is_none()
        && !host.is_too_wide(&route.end)
        && !host.is_tainted(&route.end)
        && !layout.is_granted(&route.end);
    is_free.then_some(route)
}

/// A tool takes locks beside its cache, so a directory of its outside the home needs a stand-in.
fn make_writable(top: &Route, host: &Host, layout: &mut Layout) {
    layout.link(top);
    if matches!(layout.holder(&top.end), Some((_, Item::Private(_) | Item::Cache(_)))) {
        return;
    }
    if layout.source_of(&top.end).is_some() {
        if !top.is_dir() {
            return;
        }
        // As in Docker's images, where /usr/local/cargo/bin is on PATH.
        let bin = top.end.join("bin");
        if host.route(&bin).is_ok_and(|route| route.is_dir() && route.links.is_empty()) {
            layout.put(bin, Item::Bind(MountAccess::Read));
        }
    }
    layout.put(&top.end, Item::Private(Path::new("tools").join(name_for(&top.end))));
    layout.uncovered.push((top.end.clone(), Why::Cache));
}

/// A file name that is readable, and the same only for the same path.
pub fn name_for(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(24).collect();
    format!("{name}-{:.12}", Digest::of(path.as_os_str().as_encoded_bytes())).into()
}
