//! Projects that several tests start from.

use sandkeep_tests::{Tree, World};

/// Every kind of entry, outside any repository.
pub const ODDITIES: &str = r#"
    mkdir -p src/deep empty; seq 20 > src/lines; echo code > src/deep/code
    echo 'exit 0' > script; chmod 750 script; chmod 700 src/deep; : > nothing
    printf '\0\1\2\377' > binary; ln -s src/lines link; ln -s nowhere dangling; mkfifo fifo
    echo shared > one; ln one two"#;

pub fn plain(w: &World) -> Tree {
    w.host(ODDITIES);
    w.tree(".")
}

/// One commit, an untracked file and an ignored one.
pub fn repository(w: &World) -> Tree {
    w.host(
        "git init -q; mkdir src; seq 20 > src/lines; echo tracked > tracked
        echo '*.log' > .gitignore; git add .; git commit -qm first
        echo untracked > untracked; echo ignored > ignored.log",
    );
    w.tree(".")
}

/// A script that tags a directory as a cache.
pub fn cache(name: &str) -> String {
    format!(
        "mkdir -p {name}; echo 'Signature: 8a477f597d28d172789f06886806bc55' > {name}/CACHEDIR.TAG"
    )
}

/// A script that writes what no compression shrinks.
pub fn noise(name: &str, kibibytes: u32) -> String {
    format!("head -c {kibibytes}K /dev/urandom > {name}")
}

pub fn store_kibibytes(w: &World) -> u64 {
    w.host("du -sk --apparent-size $SANDKEEP_HOME/store | cut -f1").parse().unwrap()
}

/// The host's processes that have this word in their command line.
pub fn processes_with(word: &str) -> usize {
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    let lines = entries.filter_map(|entry| std::fs::read(entry.path().join("cmdline")).ok());
    lines.filter(|line| String::from_utf8_lossy(line).contains(word)).count()
}

/// A word that no other world's processes have.
pub fn mark(w: &World) -> String {
    format!("mark-{}", w.top().file_name().unwrap().display())
}
