//! Colours for a patch on a terminal: the syntax of each line, and the words that changed.
//!
//! A hunk starts anywhere in its file, so each line is read alone and no grammar would do better.

use std::ops::Range;

use anstyle::{AnsiColor, Style};

use crate::output::{CYAN, DIM, GREEN, RED, YELLOW};

const KEYWORD: Style = AnsiColor::Magenta.on_default();
/// Longer lines, and larger runs of changed ones, are not compared.
const MAX_WORDS: usize = 200;
const MAX_RUN: usize = 200;
/// A longer line has one colour, since the search for a quote's end takes quadratic time.
const MAX_LINE: usize = 2048;
const KEYWORDS: &str = "abstract and as async await break case catch class const continue def default defer do done elif else \
    end enum esac except export extends false False fi final finally fn for from func function if impl import in interface is \
    lambda let loop match mod mut new nil None not null or package private protected pub public raise return self static struct \
    switch then this throw trait true True try type unsafe use var void where while with yield";
/// Each start of a comment, with the endings of the files that have it.
const LANGUAGES: [(&str, &str); 3] = [
    (
        "//",
        "c cc cjs cpp cs css dart go h hpp java js json jsonc jsx kt mjs php proto rs scala swift ts tsx zig",
    ),
    ("#", "Dockerfile Makefile bash ex exs fish mk nix pl py r rb sh tf toml yaml yml zsh"),
    ("--", "hs lua sql"),
];

/// Its words, strings, runs of spaces and other characters.
fn tokens<'a>(
    line: &'a str,
    comment: Option<&'a str>,
) -> impl Iterator<Item = (Range<usize>, Option<Style>)> {
    let (mut at, mut quoted_until, mut is_comment) = (0, 0, false);
    std::iter::from_fn(move || {
        let (rest, is_word) = (&line[at..], |c: char| c.is_alphanumeric() || c == '_');
        let first = rest.chars().next()?;
        let length = if is_word(first) {
            rest.find(|c| !is_word(c)).unwrap_or(rest.len())
        } else {
            first.len_utf8()
        };
        if at >= quoted_until && !is_comment {
            is_comment = comment.is_some_and(|start| rest.starts_with(start));
            // An apostrophe after a word or `&`, or with no partner, starts no string.
            if "\"'`".contains(first) && !(first == '\'' && line[..at].ends_with(['&', '<'])) {
                let end = rest
                    .match_indices(first)
                    .skip(1)
                    .find(|(end, _)| !rest[..*end].ends_with('\\'));
                quoted_until = end.map_or(0, |(end, _)| at + end + 1);
            }
        }
        let style = match &rest[..length] {
            _ if is_comment => Some(DIM),
            _ if at < quoted_until => Some(YELLOW),
            _ if first.is_ascii_digit() => Some(CYAN),
            word => KEYWORDS.split_whitespace().any(|it| it == word).then_some(KEYWORD),
        };
        at += length;
        Some((at - length..at, style.filter(|_| comment.is_some())))
    })
}

/// For each side, which of its words the other lacks. `None` if the lines have too little in common.
fn changed_words(old: &[&str], new: &[&str]) -> Option<[Vec<bool>; 2]> {
    (old.len().max(new.len()) <= MAX_WORDS).then_some(())?;
    // The lengths of the longest common subsequences of the two ends.
    let mut common = vec![vec![0u8; new.len() + 1]; old.len() + 1];
    for a in (0..old.len()).rev() {
        for b in (0..new.len()).rev() {
            common[a][b] = if old[a] == new[b] {
                common[a + 1][b + 1] + 1
            } else {
                common[a + 1][b].max(common[a][b + 1])
            };
        }
    }
    let ([mut gone, mut added], (mut a, mut b), mut kept) =
        ([old, new].map(|it| vec![true; it.len()]), (0, 0), 0);
    while a < old.len() && b < new.len() {
        if old[a] == new[b] {
            (gone[a], added[b], kept) = (false, false, kept + old[a].trim().len());
            (a, b) = (a + 1, b + 1);
        } else if common[a + 1][b] >= common[a][b + 1] {
            a += 1;
        } else {
            b += 1;
        }
    }
    let length = |words: &[&str]| words.iter().map(|it| it.trim().len()).sum::<usize>();
    (kept * 3 >= length(old).min(length(new))).then_some([gone, added])
}

/// `lines` are those of the patch of the file `name`, each with the style of its kind. Returns each in parts.
pub fn highlight<'a>(name: &str, lines: &'a [(Style, String)]) -> Vec<Vec<(Style, &'a str)>> {
    let ending = name.rsplit(['.', '/']).next().unwrap_or_default();
    let comment = LANGUAGES
        .iter()
        .find(|(_, endings)| endings.split(' ').any(|it| it == ending))
        .map(|(start, _)| *start);
    let body =
        |at: usize| lines[at].1.get(1..).filter(|it| it.len() < MAX_LINE).unwrap_or_default();
    let words =
        |at: usize| Vec::from_iter(tokens(body(at), None).map(|(range, _)| &body(at)[range]));
    let (mut marks, mut at) = (vec![Vec::new(); lines.len()], 0);
    while at < lines.len() {
        let run = |from: usize, style| lines[from..].iter().take_while(|it| it.0 == style).count();
        let (removed, added) = (run(at, RED), run(at + run(at, RED), GREEN));
        for old in (at..at + removed.min(added)).filter(|_| removed + added <= MAX_RUN) {
            if let Some([gone, new]) = changed_words(&words(old), &words(old + removed)) {
                (marks[old], marks[old + removed]) = (gone, new);
            }
        }
        at += (removed + added).max(1);
    }
    let parts = |(at, (base, text)): (usize, &'a (Style, String))| {
        let Some(sign) = text
            .get(..1)
            .filter(|_| !body(at).is_empty() && [RED, GREEN, Style::new()].contains(base))
        else {
            return vec![(*base, &**text)];
        };
        let mut parts = vec![(*base, 0..sign.len())];
        for (number, (range, syntax)) in tokens(body(at), comment).enumerate() {
            let style = if marks[at].get(number) == Some(&true) {
                base.invert()
            } else {
                syntax.unwrap_or(*base)
            };
            match parts.last_mut().filter(|(last, _)| *last == style) {
                Some((_, last)) => last.end = range.end + 1,
                None => parts.push((style, range.start + 1..range.end + 1)),
            }
        }
        parts.into_iter().map(|(style, range)| (style, &text[range])).collect()
    };
    lines.iter().enumerate().map(parts).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_changed_words_are_marked_and_no_text_is_lost() {
        let lines = [
            (RED, "-let é = old(\"a // b\", 1); // why"),
            (GREEN, "+let é = new(\"a // b\", 1); // why"),
            (GREEN, "+"),
            (GREEN, &*r#"+\""#.repeat(300_000)),
        ];
        let lines = lines.map(|(style, text)| (style, text.to_owned()));
        let parts = highlight("src/a.rs", &lines);
        let with = |line: usize, style| {
            Vec::from_iter(parts[line].iter().filter(|it| it.0 == style).map(|it| it.1))
        };
        assert_eq!([with(0, RED.invert()), with(1, GREEN.invert())], [["old"], ["new"]]);
        assert_eq!(
            [KEYWORD, YELLOW, CYAN, DIM].map(|style| with(1, style)),
            [["let"], ["\"a // b\""], ["1"], ["// why"]]
        );
        for (parts, (_, text)) in parts.iter().zip(&lines) {
            assert_eq!(String::from_iter(parts.iter().map(|it| it.1)), *text);
        }
        assert_eq!(highlight("notes.txt", &lines[1..2]), [[(GREEN, &*lines[1].1)]]);
    }
}
