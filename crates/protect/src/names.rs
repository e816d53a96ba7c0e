//! The names that git and the agents give a meaning to.

pub const CONFIGS: [&str; 2] = ["config", "config.worktree"];
/// The entries of a git directory that make git run a program, or look for its config elsewhere.
pub const OBEYED_BY_GIT: [&str; 4] = ["commondir", CONFIGS[0], CONFIGS[1], "hooks"];
/// The entries of a git directory that hold the state of its own checkout.
pub const CHECKOUT_STATE: [&str; 5] =
    ["HEAD", "index", "rebase-apply", "rebase-merge", "sequencer"];
/// The directories that git itself keeps in a repository.
pub const GITS_DIRECTORIES: [&str; 11] = [
    "branches",
    "hooks",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "refs",
    "reftable",
    "rr-cache",
    "worktrees",
];
/// An agent's settings directory, whose `worktrees` holds checkouts of the project.
pub(crate) const AGENT_DIRECTORIES: [&str; 3] = [".claude", ".gemini", ".qwen"];

pub(crate) fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|listed| listed.as_bytes() == name)
}

/// Whether git takes a directory for a repository. `has` says whether it has an entry.
pub(crate) fn is_repository(has: impl Fn(&str) -> bool) -> bool {
    has("HEAD") && (has("commondir") || has("objects") && has("refs"))
}

/// What a directory is to git, by the names on the way to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Plain,
    GitDirectory,
    /// A git directory beneath `modules`. A submodule's name may have slashes, so this may also be
    /// only on the way to one.
    Submodule,
    Worktrees,
    Modules,
}

impl Role {
    pub fn of_child(self, name: &[u8]) -> Self {
        match (self, name) {
            (_, b".git") | (Self::Worktrees, _) => Self::GitDirectory,
            (Self::Plain, _) => Self::Plain,
            (Self::Modules, _) => Self::Submodule,
            (_, b"worktrees") => Self::Worktrees,
            (_, b"modules") => Self::Modules,
            (Self::Submodule, _) if !is_gits_own(name) => Self::Submodule,
            _ => Self::Plain,
        }
    }

    pub fn is_git_directory(self) -> bool {
        matches!(self, Self::GitDirectory | Self::Submodule)
    }
}

fn is_gits_own(name: &[u8]) -> bool {
    // `git init` makes a link such as `tX4b9Qz` to learn whether the file system has links.
    let is_probe = matches!(name, [b't', random @ ..] if random.len() == 6
        && random.iter().all(u8::is_ascii_alphanumeric)
        && !random.iter().all(u8::is_ascii_lowercase));
    is_probe || is_among(name, &GITS_DIRECTORIES) || is_among(name, &CHECKOUT_STATE)
}

/// The parts of `.claude/worktrees/NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AgentPart {
    Settings,
    Worktrees,
    Checkout,
}

impl AgentPart {
    /// `path` starts at the top of a checkout.
    pub fn of(path: &[u8]) -> Option<Self> {
        let rest = AGENT_DIRECTORIES.iter().find_map(|name| path.strip_prefix(name.as_bytes()))?;
        match rest.strip_prefix(b"/worktrees") {
            None => rest.is_empty().then_some(Self::Settings),
            Some([]) => Some(Self::Worktrees),
            Some([b'/', name @ ..]) if !name.contains(&b'/') => Some(Self::Checkout),
            Some(_) => None,
        }
    }
}
