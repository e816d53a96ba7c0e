//! Saying what a change does to git: which refs move, and which commits leave them.

use sandkeep_protocol::git::{Commit, Commits, RefChange, RefTarget, RepositoryDifference};
use sandkeep_protocol::snapshot::{ChangedRepository, Repositories};
use sandkeep_types::{RelPath, Result, count, printable};

use crate::output::{DIM, GREEN, Out, RED};

/// The most parts that one line names.
const MAX_PARTS: usize = 4;

pub fn print(out: &mut Out, repositories: &Repositories) -> Result<()> {
    for ChangedRepository { path, difference } in &repositories.changed {
        let RepositoryDifference { refs, more_refs, unread_refs, config, more_config } = difference;
        let label = match path.parent().filter(|_| path.name() == b".git") {
            Some(top) if top.is_root() => "git".to_owned(),
            top => format!("git in {}", top.as_ref().unwrap_or(path)),
        };
        for change in refs {
            out.line(format!("  {label}: {}", sentence(change)))?;
            for (style, sign, commits) in [(RED, '-', &change.lost), (GREEN, '+', &change.gained)] {
                for commit in &commits.newest {
                    out.line(format!("    {} {}", out.paint(style, sign), one_line(commit)))?;
                }
                if let more @ 1.. = commits.count.saturating_sub(commits.newest.len() as u64) {
                    out.line(out.paint(DIM, format!("    {sign} and {more} more")))?;
                }
            }
        }
        if *more_refs > 0 {
            out.line(format!("  {label}: and {}", count(*more_refs, "more ref")))?;
        }
        if *unread_refs {
            out.line(format!("  {label}: refs change, but are too many to list, or damaged"))?;
        }
        if !config.is_empty() {
            let more =
                if *more_config > 0 { format!(" and {more_config} more") } else { "".into() };
            out.line(format!("  {label}: the config changes in {}{more}", config.join(", ")))?;
        }
    }
    if repositories.more {
        out.line("  and more repositories change")?;
    }
    Ok(())
}

/// Such as `branch main moves from 1a2b3c4 to 5d6e7f8, and loses 2 commits`.
fn sentence(RefChange { name, old, new, lost, gained }: &RefChange) -> String {
    let is_stash = name == "refs/stash";
    let noun = if is_stash { "saved change" } else { "commit" };
    let amount = |verb, commits: &Commits| {
        let at_least = if commits.partial { "at least " } else { "" };
        (commits.count > 0).then(|| format!("{verb} {at_least}{}", count(commits.count, noun)))
    };
    let amounts: Vec<_> =
        amount("loses", lost).into_iter().chain(amount("gains", gained)).collect();
    let place = |target: &RefTarget| match target {
        RefTarget::Ref(name) => ref_name(name),
        // Otherwise the list that follows has the subjects.
        RefTarget::Commit(commit) if amounts.is_empty() => one_line(commit),
        RefTarget::Commit(commit) => format!("{:.7}", commit.id),
    };
    let (name, amounts) = (ref_name(name), amounts.join(" and "));
    let movement = match (old, new) {
        _ if is_stash && !amounts.is_empty() => return format!("{name} {amounts}"),
        (Some(old), Some(new)) => format!("moves from {} to {}", place(old), place(new)),
        (None, Some(new)) => format!("is made at {}", place(new)),
        (Some(old), None) => format!("is deleted from {}", place(old)),
        (None, None) => "changes".to_owned(),
    };
    match amounts.is_empty() {
        true => format!("{name} {movement}"),
        false => format!("{name} {movement}, and {amounts}"),
    }
}

fn one_line(Commit { id, subject }: &Commit) -> String {
    format!("{id:.7} {}", subject.as_deref().unwrap_or("(a commit that cannot be read)"))
}

fn ref_name(name: &str) -> String {
    let kinds =
        [("refs/heads/", "branch"), ("refs/tags/", "tag"), ("refs/remotes/", "remote branch")];
    let known = kinds.iter().find_map(|(start, kind)| Some((kind, name.strip_prefix(start)?)));
    match known {
        Some((kind, short)) => format!("{kind} {short}"),
        None if name == "refs/stash" => "the stash".to_owned(),
        None => name.to_owned(),
    }
}

/// What the files at `paths` in the git directory `git` are, such as `branch main, the index`.
pub fn parts<'a>(git: &RelPath, paths: impl Iterator<Item = &'a RelPath>) -> String {
    let mut parts: Vec<_> = paths.map(|path| part(git, path)).collect();
    parts.sort();
    parts.dedup();
    // Objects and logs go along with nearly every other change.
    let telling = parts.iter().filter(|(rank, _)| *rank < Rank::Routine).count();
    parts.truncate(if telling == 0 { parts.len() } else { telling });
    let names = parts.iter().take(MAX_PARTS).map(|(_, name)| &**name);
    Vec::from_iter(names.chain((parts.len() > MAX_PARTS).then_some("…"))).join(", ")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Ref,
    Other,
    Routine,
}

fn part(git: &RelPath, path: &RelPath) -> (Rank, String) {
    let names: Vec<_> = path.names().skip(git.names().count()).collect();
    match &*names {
        [b"refs", b"heads" | b"tags" | b"remotes", _, ..] | [b"refs", b"stash"] | [b"HEAD"] => {
            (Rank::Ref, ref_name(&printable(names.join(&b'/'))))
        }
        [b"refs" | b"packed-refs" | b"reftable", ..] => (Rank::Other, "refs".into()),
        [b"index"] => (Rank::Other, "the index".into()),
        [b"modules", ..] => (Rank::Other, "submodules".into()),
        [name @ (b"config" | b"hooks" | b"worktrees" | b"info"), ..] => {
            (Rank::Other, printable(name))
        }
        names => (Rank::Routine, printable(names.first().copied().unwrap_or(git.name()))),
    }
}
