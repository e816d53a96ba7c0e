//! Which directories a tool's glob can reach.

use sandkeep_types::{Error, Result};

use crate::hook::MAX_NAMED_BYTES;

const MAX_ALTERNATIVES: usize = 256;

/// `{a,b}/c` is `a/c` and `b/c`.
pub fn alternatives(pattern: &str) -> Result<Vec<String>> {
    let (mut done, mut pending) = (Vec::new(), vec![pattern.to_owned()]);
    for _ in 0..MAX_ALTERNATIVES {
        let Some(one) = pending.pop() else { return Ok(done) };
        let innermost =
            one.match_indices('}').find_map(|(end, _)| Some((one[..end].rfind('{')?, end)));
        match innermost.filter(|_| one.len() < MAX_NAMED_BYTES) {
            None => done.push(one),
            Some((start, end)) => {
                let choices = one[start + 1..end].split(',').take(MAX_ALTERNATIVES);
                pending.extend(
                    choices.map(|choice| [&one[..start], choice, &one[end + 1..]].concat()),
                );
            }
        }
    }
    Err(Error::refused("this pattern has too many alternatives").hint("split it"))
}

/// The directory that holds every match: the pattern up to its first wildcard, and from there up
/// by each later `..`, since a wildcard may match nothing.
pub fn reach(pattern: &str) -> String {
    let is_plain = |name: &&str| !name.contains(['*', '?', '[', '(', '\\']);
    let names: Vec<_> = pattern.split('/').collect();
    let plain = names.iter().copied().take_while(is_plain).count();
    let may_go_up = |name: &&&str| {
        name.replace(['\\', '[', ']'], "") == ".." || name.contains("..)") || name.contains("..|")
    };
    let up = names[plain..].iter().filter(may_go_up).map(|_| "..");
    let kept: Vec<_> = names[..plain].iter().copied().chain(up).collect();
    if kept == [""] && pattern.starts_with('/') { "/".to_owned() } else { kept.join("/") }
}
