//! Files that are one database, and so are reverted together or not at all.

use sandkeep_tree::{Entry, Node, ObjectSource, find, read_part};
use sandkeep_types::{RelPath, Result};

/// SQLite keeps these beside a database. The last is only an index, which readers write too.
const SUFFIXES: [&str; 3] = ["-wal", "-journal", "-shm"];

/// What marks the directory of PostgreSQL, MySQL, MongoDB, LMDB, and LevelDB or RocksDB.
const MARKERS: [&[&str]; 5] =
    [&["PG_VERSION"], &["ibdata1"], &["WiredTiger"], &["data.mdb"], &["CURRENT", "LOCK"]];

/// The name of the database that `name` would be a companion of.
pub(crate) fn accompanied_by(name: &[u8]) -> Option<&[u8]> {
    let main = SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix.as_bytes()));
    main.filter(|main| RelPath::is_name(main))
}

/// The paths that an SQLite database has, if `path` is one of them. Its own comes first, and its
/// index last.
pub fn database_files(path: &RelPath) -> [RelPath; 4] {
    let (directory, main) =
        (path.parent().unwrap_or_default(), accompanied_by(path.name()).unwrap_or(path.name()));
    let [wal, journal, index] = SUFFIXES;
    ["", wal, journal, index].map(|suffix| directory.join([main, suffix.as_bytes()].concat()))
}

/// Whether all these versions of a file are text, so that it is no database whatever lies beside it.
pub(crate) fn is_text(source: &dyn ObjectSource, versions: &[Option<&Node>]) -> Result<bool> {
    let mut start = Vec::new();
    for file in versions.iter().flatten().filter_map(|node| node.as_file()) {
        start.extend(read_part(source, file, 0, 4096)?);
    }
    Ok(!start.is_empty() && !start.contains(&0))
}

pub fn is_database_directory(entries: &[Entry]) -> bool {
    MARKERS.iter().any(|names| names.iter().all(|name| find(entries, name.as_bytes()).is_some()))
}
