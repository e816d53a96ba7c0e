//! The container's users, read from its own files: an image need have no C library.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use sandkeep_types::{Error, IoContext, Result, printable};

use super::area::Owner;
use crate::container_init::InitSettings;

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

pub struct User {
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
    groups: Vec<u32>,
}

/// The rows of `/etc/passwd` or `/etc/group`: a name first, and an id third.
struct Table(Vec<Vec<String>>);

impl Table {
    fn read(path: &str) -> Self {
        let text = fs::read_to_string(path).unwrap_or_default();
        Self(text.lines().map(|line| line.split(':').map(Into::into).collect()).collect())
    }

    fn find(&mut self, key: &str) -> Option<&mut Vec<String>> {
        let column = if key.parse::<u32>().is_ok() { 2 } else { 0 };
        self.0.iter_mut().find(|row| row.len() >= 4 && row[column] == key)
    }

    fn id(&mut self, key: &str, path: &str) -> Result<u32> {
        key.parse().ok().or_else(|| self.find(key)?[2].parse().ok()).ok_or_else(|| {
            Error::not_found(format!("the container's {path} has no `{}`", printable(key)))
                .hint("name another user and `sandkeep rebuild`, or `sandkeep undo`")
        })
    }

    fn write(&self, path: &str) -> Result<()> {
        let text: String = self.0.iter().map(|row| row.join(":") + "\n").collect();
        fs::write(path, text).cannot(|| format!("write {path} in the container"))
    }
}

impl User {
    pub fn find(named: Option<&str>) -> Result<Self> {
        let named = named.unwrap_or("0");
        let (user, group) = named.split_once(':').map_or((named, None), |(u, g)| (u, Some(g)));
        let user = if user == "root" { "0" } else { user };
        let (mut users, mut groups) = (Table::read(USERS), Table::read(GROUPS));
        let uid = users.id(user, USERS)?;
        let row = users.find(user).cloned().unwrap_or_default();
        let own_group = row.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0);
        let gid = group.map_or(Ok(own_group), |group| groups.id(group, GROUPS))?;
        let name = row.first().cloned();
        let has_user = |row: &&Vec<String>| {
            row.get(3).is_some_and(|all| all.split(',').any(|one| Some(one) == name.as_deref()))
        };
        let groups = groups.0.iter().filter(has_user).filter_map(|row| row[2].parse().ok());
        let home = row.get(5).cloned().unwrap_or("/".into());
        Ok(Self { uid, gid, home, groups: groups.collect(), name })
    }

    /// Takes the owner's ids, with its home and its files in volumes. Root is left alone.
    pub fn adopt(&mut self, Owner { uid, gid }: Owner, init_settings: &InitSettings) -> Result<()> {
        if self.uid == uid || self.uid == 0 || uid == 0 {
            return Ok(());
        }
        let (mut users, mut groups) = (Table::read(USERS), Table::read(GROUPS));
        if let Some(row) = self.name.as_ref().and_then(|name| users.find(name)) {
            let home = Some(Path::new(&self.home)).filter(|home| home.parent().is_some());
            let volumes = init_settings.counted.iter().map(|volume| &**volume);
            let mut paths: Vec<PathBuf> = home.into_iter().chain(volumes).map(Into::into).collect();
            let is_hosts = |path: &Path| {
                init_settings
                    .foreign
                    .iter()
                    .chain(&init_settings.handed_over)
                    .any(|mount| **mount == *path)
            };
            while let Some(path) = paths.pop() {
                let Some(found) = path.symlink_metadata().ok().filter(|_| !is_hosts(&path)) else {
                    continue;
                };
                if found.uid() == self.uid {
                    let _ = lchown(&path, Some(uid), Some(gid));
                }
                let entries = found.is_dir().then(|| fs::read_dir(&path).ok()).flatten();
                paths.extend(entries.into_iter().flatten().flatten().map(|entry| entry.path()));
            }
            (row[2], row[3]) = (uid.to_string(), gid.to_string());
            if self.gid != 0
                && groups.find(&gid.to_string()).is_none()
                && let Some(row) = groups.find(&self.gid.to_string())
            {
                row[2] = gid.to_string();
                groups.write(GROUPS)?;
            }
            users.write(USERS)?;
        }
        (self.uid, self.gid) = (uid, gid);
        Ok(())
    }

    /// The process must have one thread. The groups that the engine added stay.
    pub fn take_over(&self) -> Result<()> {
        let added = rustix::process::getgroups().unwrap_or_default().into_iter();
        let own = self.groups.iter().chain([&self.gid]).map(|gid| Gid::from_raw_unchecked(*gid));
        let groups: Vec<_> = own.chain(added.filter(|gid| !gid.is_root())).collect();
        set_thread_groups(&groups)
            .and_then(|()| set_thread_gid(Gid::from_raw_unchecked(self.gid)))
            .and_then(|()| set_thread_uid(Uid::from_raw_unchecked(self.uid)))
            .cannot(|| format!("become the user {}", self.uid))
    }
}
