//! Which Linux this is, and how a package is installed on it.

use std::fs;

use sandkeep_supervisor::find_program;
use sandkeep_types::{Error, printable};

pub struct Distribution {
    pub name: String,
    family: Option<Family>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Alpine,
    Arch,
    Debian,
    Fedora,
    RedHat,
    Suse,
}

#[derive(Clone, Copy)]
pub enum Package {
    Docker,
    Npm,
}

impl Package {
    fn program(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Npm => "npm",
        }
    }
}

impl Distribution {
    pub fn of_this_machine() -> Self {
        let read = fs::read_to_string;
        Self::parse(&read("/etc/os-release").or(read("/usr/lib/os-release")).unwrap_or_default())
    }

    fn parse(os_release: &str) -> Self {
        let field = |name| {
            let mut fields = os_release.lines().filter_map(|line| line.split_once('='));
            fields.find(|(key, _)| *key == name).map(|(_, to)| to.trim().trim_matches(['"', '\'']))
        };
        // The nearest relative comes first.
        let mut ids =
            ["ID", "ID_LIKE"].into_iter().filter_map(field).flat_map(|ids| ids.split(' '));
        let family = ids.find_map(|id| match id {
            "alpine" => Some(Family::Alpine),
            "arch" => Some(Family::Arch),
            "debian" | "ubuntu" => Some(Family::Debian),
            "fedora" => Some(Family::Fedora),
            "rhel" => Some(Family::RedHat),
            "suse" | "opensuse" => Some(Family::Suse),
            _ => None,
        });
        Self { name: printable(field("PRETTY_NAME").unwrap_or("Linux")), family }
    }

    fn how_to_install(&self, package: Package) -> String {
        let name = match (package, self.family) {
            (Package::Docker, Some(Family::Debian)) => "docker.io",
            (Package::Docker, Some(Family::Fedora)) => "moby-engine",
            (Package::Docker, Some(Family::RedHat)) => return "install Docker Engine".into(),
            _ => package.program(),
        };
        let manager = match self.family {
            Some(Family::Alpine) => "apk add",
            Some(Family::Arch) => "pacman -S",
            Some(Family::Debian) => "apt install",
            Some(Family::Fedora | Family::RedHat) => "dnf install",
            Some(Family::Suse) => "zypper install",
            None => return format!("install {name}"),
        };
        format!("`sudo {manager} {name}`")
    }

    /// Puts the installing of `package` before the cure of `error`, unless it is there already.
    pub fn needing(&self, package: Package, error: Error) -> Error {
        if find_program(package.program().as_ref(), "/".as_ref()).is_some() {
            return error;
        }
        let then = error.hint.as_ref().map(|hint| format!(", then {hint}")).unwrap_or_default();
        error.hint(self.how_to_install(package) + &then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distribution_installs_as_its_nearest_known_relative_does() {
        for (os_release, expected) in [
            ("ID=linuxmint\nID_LIKE=\"ubuntu debian\"", "`sudo apt install docker.io`"),
            ("VERSION_ID=43\nID=fedora", "`sudo dnf install moby-engine`"),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"", "install Docker Engine"),
            ("ID=manjaro\nID_LIKE=arch\r\n", "`sudo pacman -S docker`"),
            ("ID='opensuse-leap'\nID_LIKE='suse opensuse'", "`sudo zypper install docker`"),
            ("ID=alpine", "`sudo apk add docker`"),
            ("ID=nixos", "install docker"),
            ("", "install docker"),
        ] {
            assert_eq!(Distribution::parse(os_release).how_to_install(Package::Docker), expected);
        }
    }
}
