//! The three-way merge of a config file by its keys.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Entry, GitConfig, parse};

type ByName<'a> = BTreeMap<Vec<u8>, Vec<&'a Entry>>;

fn by_name<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> ByName<'a> {
    let mut all = ByName::new();
    entries.into_iter().for_each(|entry| all.entry(entry.name()).or_default().push(entry));
    all
}

/// The second text with the changes of keys that lead from the first to the third. All its other
/// lines stay as they are. `None` if the changes conflict.
pub fn merge_configs([base, text, theirs]: [&[u8]; 3]) -> Option<Vec<u8>> {
    let (base, theirs) = (GitConfig::parse(base).ok()?, GitConfig::parse(theirs).ok()?);
    let placed = parse::entries(text).ok()?;
    let [base, theirs] = [&base, &theirs].map(|config| by_name(config.entries()));
    let ours = by_name(placed.iter().map(|(entry, _)| entry));

    let mut changed = ByName::new();
    for name in base.keys().chain(theirs.keys()) {
        let [base, ours, theirs] = [&base, &ours, &theirs].map(|side| side.get(name));
        if base != theirs && ours != theirs {
            (base == ours).then_some(())?;
            changed.insert(name.clone(), theirs.cloned().unwrap_or_default());
        }
    }

    let stays = |entry: &Entry| changed.get(&entry.name()).is_none_or(|new| !new.is_empty());
    let needed_headers: BTreeSet<_> =
        placed.iter().filter(|(entry, _)| stays(entry)).map(|(_, it)| it.header.start).collect();
    let (mut merged, mut copied) = (Vec::new(), 0);
    for (entry, place) in &placed {
        let Some(new) = changed.get_mut(&entry.name()) else { continue };
        let header = &place.header;
        if !needed_headers.contains(&header.start) && copied <= header.start {
            merged.extend(&text[copied..header.start]);
            copied = header.end + usize::from(!header.is_empty() && text[header.end] == b'\n');
        }
        merged.extend(&text[copied..place.entry.start]);
        while merged.pop_if(|byte| matches!(byte, b' ' | b'\t')).is_some() {}
        end_line(&mut merged);
        new.drain(..).for_each(|entry| entry.write_line(&mut merged));
        copied = place.entry.end;
    }
    merged.extend(&text[copied..]);
    let added = GitConfig::from_entries(changed.into_values().flatten().cloned()).ok()?;
    end_line(&mut merged);
    merged.extend(added.to_bytes());

    // A last line that ends in a backslash, say, would swallow what follows it.
    let wanted =
        |name: &Vec<u8>| if base.get(name) == theirs.get(name) { &ours } else { &theirs }.get(name);
    let result = GitConfig::parse(&merged).ok()?;
    let result = by_name(result.entries());
    let mut names = result.keys().chain(ours.keys()).chain(theirs.keys());
    names.all(|name| result.get(name) == wanted(name)).then_some(merged)
}

fn end_line(text: &mut Vec<u8>) {
    text.extend(text.last().filter(|byte| **byte != b'\n').map(|_| b'\n'));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(texts: [&str; 3]) -> Option<String> {
        let texts = texts.map(|text| text.replace('|', "\n"));
        let merged = merge_configs(texts.each_ref().map(|text| text.as_bytes()))?;
        Some(String::from_utf8(merged).unwrap().replace('\n', "|"))
    }

    #[test]
    fn only_the_lines_of_changed_keys_change() {
        let ours = "# mine|[a]|  x = 1 ; why|\ty = 1|[b]|\tz = 1|[c] w = 1|[d]|k";
        let expected = "# mine|[a]|  x = 1 ; why|\ty = \"2\"|[d]|k|[e]|\tn|";
        let sides = ["[a]|y=1|[b]|z=1|[c]|w=1", ours, "[a]|y=2|[e]|n"];
        assert_eq!(merged(sides).unwrap(), expected);
    }

    #[test]
    fn two_changes_of_one_key_conflict_and_so_does_a_text_that_cannot_be_added_to() {
        assert_eq!(merged(["[a]|x=1", "[a]|x=2", "[a]|x=3"]), None);
        assert_eq!(merged(["", "[a]|x=1\\", "[b]|y=1"]), None);
    }
}
