use std::fmt::{Display, Write};

use bstr::ByteSlice;

/// `bytes` as text that is safe on a terminal: control characters, marks that reorder text, and
/// bytes that are not UTF-8 become escapes.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// `1 file`, `2 files`.
pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `a, b, c`, or the first few `and 7 more`.
pub fn some_of(items: &[impl Display]) -> String {
    const SHOWN: usize = 10;
    let shown: Vec<_> = items.iter().take(SHOWN).map(ToString::to_string).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}

/// For a file that does not parse: the cure for a cause that no editor shows.
pub fn hidden_cause(text: &[u8]) -> Option<String> {
    text.contains_str("\u{a0}").then(|| {
        "the file has no-break spaces, as pasted text may; replace them with plain ones".into()
    })
}

/// Which of `known` `word` is most likely a misspelling of, if any.
pub fn nearest(word: &str, known: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let word: String = word.chars().take(64).flat_map(char::to_lowercase).collect();
    (known.into_iter().map(|near| near.to_string()))
        .map(|near| (strsim::normalized_damerau_levenshtein(&word, &near.to_lowercase()), near))
        .filter(|(likeness, _)| *likeness >= 0.4)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, near)| near)
}

/// The end of a message, which names the [`nearest`].
pub fn did_you_mean(word: &str, known: impl IntoIterator<Item = impl Display>) -> String {
    let near = nearest(word, known);
    near.map(|near| format!("; did you mean `{}`?", printable(near))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_name_that_is_alike_is_proposed() {
        let guess = |word| super::did_you_mean(word, ["npm", "pypi", "python"]);
        assert_eq!(guess("PYIP"), "; did you mean `pypi`?");
        assert_eq!(guess("cargo"), "");
    }

    #[test]
    fn a_name_cannot_drive_the_terminal() {
        assert_eq!(super::printable(b"\x1b[2J\n\xff\xc3\xa9"), r"\u{1b}[2J\n\xffé");
    }
}
