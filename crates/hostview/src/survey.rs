//! Gathers the view, changing nothing. Each step may rely on those before it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use sandkeep_confine::{MountAccess, container_init};
use sandkeep_policy::Roots;
use sandkeep_types::{Error, IoContext, Result};

use crate::agent_files::{AgentFiles, ChooseAgentFiles, Seen};
use crate::container::{self, moved};
use crate::denies::Denies;
use crate::host::{Host, Route};
use crate::layout::{Item, Layout};
use crate::{
    GitWishes, Relocation, Spec, UserSettings, caches, environment, etc, git_config, git_dir,
    grants, hosted, installs, patterns, private, registries, shown, ssh_config, system, toolchains,
    user_settings,
};

/// Where the private home is for a user who has none, or whose home is `/`.
const STAND_IN_HOME: &str = "/home/sandkeep";

pub struct Survey {
    pub layout: Layout,
    pub env: BTreeMap<OsString, OsString>,
    pub cwd: PathBuf,
    pub real_home: PathBuf,
    pub workspace: PathBuf,
    /// The workspace's own git directory, which need not exist.
    pub git_dir: PathBuf,
    /// The name and the real path of the program that was set up as an agent.
    pub program: Option<(OsString, PathBuf)>,
    /// The real path of the sandbox's directory.
    pub private: PathBuf,
    /// Directories of Sandkeep's own that the run could otherwise create.
    pub missing: Vec<PathBuf>,
    pub etc_listing: Option<Vec<u8>>,
    pub user_settings: UserSettings,
    pub relocation: Option<Relocation>,
    pub git_wishes: GitWishes,
}

pub fn survey(spec: &Spec, choose_files: Option<ChooseAgentFiles>) -> Result<Survey> {
    if let Some(at) = &spec.hosted_at {
        return survey_hosted(spec, at);
    }
    let etc = etc::Search::start(spec)?;
    let home = spec.home.as_deref().filter(|home| home.parent().is_some());
    let home = home.filter(|home| !home.starts_with("/dev")).unwrap_or(Path::new(STAND_IN_HOME));
    let (mut host, mut layout) = (Host::new(&spec.env, home), Layout::default());
    let rules = spec.policy.filesystem();

    add_workspace(spec, &mut host, &mut layout)?;
    let workspace = host.workspace.clone();
    let roots = Roots { home, workspace: &workspace };
    let expand = |patterns, host: &Host| {
        let mut paths = patterns::expand(patterns, roots, host);
        paths.retain(|path| spec.container.is_none() || !container::is_own(path));
        paths
    };
    let written = expand(&rules.write, &host);
    let typed = grants::add(spec, &written, &mut host, &mut layout)?;
    let git = git_dir::add(&host, spec.has_broker, &mut layout);
    host.tainted.push(git.common.clone());

    let denies = Denies::new(spec, roots, &host)?;
    denies.check_workspace()?;
    for grant in typed {
        denies.check(&grant.words, &grant.path, grant.access != MountAccess::Read)?;
    }
    if spec.container.is_some() {
        system::add_readable(&expand(&rules.read, &host), &host, &mut layout);
    } else {
        system::add(&expand(&rules.read, &host), &host, &mut layout);
        toolchains::add(&host, &mut layout);
    }

    let cwd = host.route(&spec.cwd).cannot(|| format!("look up {}", spec.cwd))?;
    layout.link(&cwd);
    let relocation = Relocation::of(spec, &host, &layout);
    let inside =
        |path: &Path| relocation.as_ref().map_or_else(|| path.into(), |it| it.inside(path));
    let mut env = environment::build(spec, home, &inside(&cwd.end))?;
    let is_passed = |name: &str| env.get(OsStr::new(name)).map(|value| &**value) == host.var(name);
    let read = |path: &Path| denies.read(path);
    if spec.container.is_none() {
        caches::add(&host, is_passed, &mut layout);
        registries::add(&host, &read, is_passed("CARGO_HOME"), &mut layout);
        installs::add(&host, &read, &mut env, &mut layout);
        ssh_config::add(&host, &read, &mut layout);
    }
    let git_wishes = git_config::add(&host, &read, &git, &inside(&git.own), spec, &mut layout);
    let chosen_files = choose_files.map(|one| {
        agent_files(one, spec, &host, &cwd.end, relocation.as_ref(), &read, &mut layout)
    });
    let chosen_files = chosen_files.transpose()?.unwrap_or_default();
    chosen_files.share(&host, &mut layout);
    let program = chosen_files.programs.first();
    let program =
        program.and_then(|path| Some((path.file_name()?.into(), host.trusted(path)?.end)));

    relocation.iter().for_each(|it| it.clear_place(&mut layout));
    layout.reduce();
    let private =
        host.route(&spec.private_dir).cannot(|| format!("look up {}", spec.private_dir))?;
    let etc_listing = etc.hide_secrets(&mut layout)?;
    let missing = denies.apply(&mut layout);
    chosen_files.place_files(&host, &mut layout)?;
    if layout.source_of(&cwd.end).is_none() {
        let message = format!("the sandbox cannot see the current directory, {}", spec.cwd);
        let hint = format!("run it from {}, or add `--read .`", shown(&workspace));
        return Err(Error::refused(message).hint(hint));
    }
    let (real_home, cwd, private) = (host.real_home.clone(), cwd.end, private.end);
    let user_settings = user_settings::find(&host, &spec.obeyed);
    Ok(Survey {
        layout,
        env,
        real_home,
        workspace,
        git_dir: git.own,
        program,
        cwd,
        private,
        missing,
        etc_listing,
        user_settings,
        relocation,
        git_wishes,
    })
}

/// It asks nothing of the node's home, and follows nothing that the workspace says, such as a `.git` file.
fn survey_hosted(spec: &Spec, at: &Path) -> Result<Survey> {
    let etc = etc::Search::start(spec)?;
    let (mut host, mut layout) =
        (Host::new(&spec.env, Path::new(STAND_IN_HOME)), Layout::default());
    add_workspace(spec, &mut host, &mut layout)?;
    let workspace = host.workspace.clone();
    let roots = Roots { home: &workspace, workspace: &workspace };
    let denies = Denies::new(spec, roots, &host)?;
    denies.check_workspace()?;
    let mut relocation = None;
    if spec.container.is_none() {
        hosted::add(
            &patterns::expand(&spec.policy.filesystem().read, roots, &host),
            at,
            &host,
            &mut layout,
        );
        relocation = Some(Relocation { real: workspace.clone(), seen_at: at.into() });
    }
    let cwd = host
        .route(&spec.cwd)
        .ok()
        .map(|route| route.end)
        .filter(|end| end.starts_with(&workspace) && end.is_dir());
    let cwd = cwd.ok_or_else(|| {
        Error::refused("a command must start in a directory of the workspace")
            .hint("name one with `--cwd`")
    })?;
    let env = environment::build(spec, at, &moved(&cwd, &workspace, at).unwrap_or_default())?;
    layout.reduce();
    let private =
        host.route(&spec.private_dir).cannot(|| format!("look up {}", spec.private_dir))?;
    Ok(Survey {
        etc_listing: etc.hide_secrets(&mut layout)?,
        missing: denies.apply(&mut layout),
        layout,
        env,
        cwd,
        real_home: host.real_home.clone(),
        workspace: workspace.clone(),
        git_dir: workspace.join(".git"),
        program: None,
        private: private.end,
        user_settings: UserSettings::default(),
        relocation,
        git_wishes: GitWishes::default(),
    })
}

/// In a container the private home is apart from `HOME`, which belongs to the root filesystem.
fn agent_files(
    choose_files: ChooseAgentFiles,
    spec: &Spec,
    host: &Host,
    cwd: &Path,
    relocation: Option<&Relocation>,
    read: &dyn Fn(&Path) -> Option<Vec<u8>>,
    layout: &mut Layout,
) -> Result<AgentFiles> {
    let Host { real_home, workspace, .. } = host;
    let own_file = &|path: &Path| {
        let route =
            host.trusted(path).filter(|route| route.is_file() && !host.is_tainted(&route.end));
        let leaves = |route: &Route, other: &Path| {
            !route.end.starts_with(other)
                && route.links.iter().any(|(link, _)| link.starts_with(other))
        };
        route
            .filter(|route| spec.other_workspaces.iter().all(|other| !leaves(route, other)))
            .map(|route| route.end)
    };
    let Some(container) = &spec.container else {
        let Some(relocation) = relocation else {
            return choose_files(&Seen {
                home: real_home,
                workspace,
                cwd,
                on_host: &Path::to_path_buf,
                read,
                own_file,
            });
        };
        let (workspace, cwd, on_host) =
            (&*relocation.seen_at, &*relocation.inside(cwd), &|path: &Path| {
                relocation.on_host(path)
            });
        let mut chosen_files =
            choose_files(&Seen { home: real_home, workspace, cwd, on_host, read, own_file })?;
        chosen_files.files.iter_mut().for_each(|(path, _)| *path = on_host(path));
        return Ok(chosen_files);
    };
    let (home, at) = (Path::new(container_init::HOME), &*container.workspace_at);
    layout.put(home, Item::Private(private::HOME.into()));
    let in_workspace = |path: &Path| moved(path, at, workspace).unwrap_or_else(|| path.to_owned());
    let on_host = &|path: &Path| moved(path, home, real_home).unwrap_or_else(|| in_workspace(path));
    let cwd = &container.start_of(cwd, workspace);
    let mut chosen_files =
        choose_files(&Seen { home, workspace: at, cwd, on_host, read, own_file })?;
    chosen_files.files.iter_mut().for_each(|(path, _)| *path = in_workspace(path));
    Ok(chosen_files)
}

fn add_workspace(spec: &Spec, host: &mut Host, layout: &mut Layout) -> Result<()> {
    let path = &spec.workspace;
    let route = host.route(path).cannot(|| format!("look up the workspace {path}"))?;
    if !route.is_dir() {
        return Err(Error::not_found(format!("the workspace {path} is not a directory"))
            .hint("if the project has moved, run Sandkeep in its new place"));
    }
    if host.real_home.starts_with(&route.end) {
        return Err(Error::refused(format!("the workspace {path} holds the home directory"))
            .hint("run Sandkeep in a project's directory"));
    }
    layout.place(&route, Item::Bind(MountAccess::Write));
    host.tainted.push(route.end.clone());
    host.workspace = route.end;
    Ok(())
}
