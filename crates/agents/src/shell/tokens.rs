//! A line's tokens, clear of the cases that brush-parser 0.4 gets wrong or panics on.

use brush_parser::{Token, TokenizerOptions, uncached_tokenize_str};

use super::{Outcome, brief};

pub(super) fn of(text: &str) -> Outcome<Vec<Token>> {
    let text = padded(text);
    let tokens = uncached_tokenize_str(&text, &TokenizerOptions::default()).map_err(brief)?;
    let tokens = rejoined(&text, tokens);
    if has_huge_number(&tokens) {
        return Err("a number before a redirection or after a `~` is too large".into());
    }
    Ok(tokens)
}

/// With a here-document open, the tokenizer reads on without looking for the end of its input:
/// at most once for each of these characters. Blank lines give it something to read.
fn padded(text: &str) -> String {
    let reads =
        if text.contains("<<") { text.matches([')', '}', ']', '<', '\n']).count() } else { 0 };
    text.to_owned() + &"\n".repeat(reads)
}

/// On the line that opens a here-document, `$(a b)` comes out as `a`, `b` and an empty `$()`.
fn rejoined(text: &str, tokens: Vec<Token>) -> Vec<Token> {
    let characters = text.chars().collect::<Vec<_>>();
    let mut joined = Vec::<Token>::with_capacity(tokens.len());
    for mut token in tokens {
        if let Token::Word(word, at) = &mut token {
            let (start, end) = (at.start.index, at.end.index);
            let is_inside = |other: &&Token| {
                other.location().start.index > start && other.location().end.index <= end
            };
            let inside = joined.iter().rev().take_while(is_inside).count();
            if let Some(spelt) = characters.get(start..end).filter(|_| inside > 0) {
                joined.truncate(joined.len() - inside);
                *word = spelt.iter().collect();
            }
        }
        joined.push(token);
    }
    joined
}

/// The parser would panic on it.
fn has_huge_number(tokens: &[Token]) -> bool {
    let is_descriptor = |pair: &[Token]| match pair {
        [Token::Word(word, at), Token::Operator(operator, next)] => {
            let redirects = operator.starts_with(['<', '>']) && at.end.index == next.start.index;
            redirects
                && word.bytes().all(|byte| byte.is_ascii_digit())
                && word.parse::<i32>().is_err()
        }
        _ => false,
    };
    let is_directory = |rest: &str| {
        let mut parts = rest.trim_start_matches(['+', '-']).split(|c: char| !c.is_ascii_digit());
        parts.next().is_some_and(|digits| !digits.is_empty() && digits.parse::<usize>().is_err())
    };
    tokens.windows(2).any(is_descriptor)
        || tokens.iter().any(|token| token.to_str().split('~').skip(1).any(is_directory))
}
