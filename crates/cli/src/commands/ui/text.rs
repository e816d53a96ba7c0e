//! Lines of text, and fitting them to a width.

use anstyle::Style;
use ratatui::text::Span;
use sandkeep_types::printable;

pub const PLAIN: Style = Style::new();

/// It holds nothing that could drive a terminal.
#[derive(Clone)]
pub struct Line {
    pub style: Style,
    text: String,
}

pub fn line(style: Style, text: impl AsRef<str>) -> Line {
    Line { style, text: printable(text.as_ref().replace('\t', "    ")) }
}

pub fn width(text: &str) -> usize {
    Span::raw(text).width()
}

/// What fits in so many columns, and the rest.
fn split(text: &str, columns: usize) -> (&str, &str) {
    let mut used = 0;
    let end = text.char_indices().find(|(_, c)| {
        used += width(c.encode_utf8(&mut [0; 4]));
        used > columns
    });
    text.split_at(end.map_or(text.len(), |(at, _)| at))
}

impl Line {
    pub fn text(&self) -> &str {
        &self.text
    }

    /// From the column `left` on. It ends with `…` if there is more.
    pub fn clipped(&self, left: usize, columns: usize) -> String {
        let text = if left == 0 { &self.text } else { split(&self.text, left).1 };
        match split(text, columns) {
            (all, "") => all.to_owned(),
            _ => format!("{}…", split(text, columns.saturating_sub(1)).0),
        }
    }

    /// Broken at spaces where it can be. Nothing is lost.
    pub fn wrapped(&self, columns: usize) -> Vec<Self> {
        let (mut rest, mut lines) = (self.text.as_str(), Vec::new());
        loop {
            let end = match split(rest, columns) {
                (all, "") => all.len(),
                ("", _) => rest.ceil_char_boundary(1),
                (fits, _) => fits.rfind(' ').map_or(fits.len(), |space| space + 1),
            };
            lines.push(Self { style: self.style, text: rest[..end].to_owned() });
            rest = &rest[end..];
            if rest.is_empty() {
                return lines;
            }
        }
    }
}
