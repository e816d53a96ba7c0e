//! Results on stdout, and messages on stderr.

mod pager;

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use sandkeep_types::{Error, Result};
use serde::Serialize;

use crate::progress;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

/// What a shell reports for a program whose reader went away.
const BROKEN_PIPE: i32 = 141;

/// Buffered stdout. End with [`Out::finish`].
pub struct Out {
    writer: BufWriter<Box<dyn Write>>,
    pub is_terminal: bool,
    colour: bool,
}

fn is_capable() -> bool {
    std::env::var_os("TERM").is_some_and(|term| !term.is_empty() && term != "dumb")
}

pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
        && is_capable()
}

fn paint(colour: bool, style: Style, text: impl Display) -> String {
    if colour { format!("{style}{text}{style:#}") } else { text.to_string() }
}

impl Out {
    pub fn new() -> Self {
        Self::to(io::stdout())
    }

    /// Through the pager, if someone is at a terminal and this is not JSON.
    pub fn paged(json: bool) -> Self {
        let mut out = Self::new();
        if !json && out.is_terminal && io::stdin().is_terminal() && is_capable() {
            out.writer = BufWriter::new(Box::new(pager::Pager::default()));
        }
        out
    }

    pub fn to(stream: impl Write + IsTerminal + 'static) -> Self {
        let (is_terminal, colour) = (stream.is_terminal(), wants_colour(&stream));
        Self { writer: BufWriter::new(Box::new(stream)), is_terminal, colour }
    }

    pub fn plain(writer: impl Write + 'static) -> Self {
        Self { writer: BufWriter::new(Box::new(writer)), is_terminal: false, colour: false }
    }

    pub fn paint(&self, style: Style, text: impl Display) -> String {
        paint(self.colour, style, text)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Result<()> {
        progress::clear();
        checked(self.writer.write_all(bytes))
    }

    pub fn line(&mut self, line: impl Display) -> Result<()> {
        self.bytes(format!("{line}\n").as_bytes())
    }

    /// On one line.
    pub fn json(&mut self, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value);
        self.line(text.map_err(|cause| Error::failed(format!("cannot write JSON: {cause}")))?)
    }

    /// The first row is the heading.
    pub fn table<const N: usize>(&mut self, rows: &[[String; N]]) -> Result<()> {
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
        for (number, row) in rows.iter().enumerate() {
            let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
            let style = if number == 0 { DIM } else { Style::new() };
            self.line(self.paint(style, cells.collect::<String>().trim_end()))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        checked(self.writer.flush())
    }

    /// Returns the exit status of success.
    pub fn finish(mut self) -> Result<u8> {
        progress::clear();
        self.flush().map(|()| 0)
    }
}

fn checked(written: io::Result<()>) -> Result<()> {
    match written {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => std::process::exit(BROKEN_PIPE),
        written => written.map_err(|cause| Error::failed(format!("cannot write stdout: {cause}"))),
    }
}

/// A command's whole answer: `value` as JSON, or else `text`.
pub fn answer(json: bool, value: &impl Serialize, text: impl Display) -> Result<u8> {
    let mut out = Out::new();
    if json { out.json(value) } else { out.line(text) }?;
    out.finish()
}

fn labelled(style: Style, label: &str, text: impl Display) {
    progress::clear();
    let label = paint(wants_colour(&io::stderr()), style, label);
    let _ = io::stderr().write_all(format!("{label} {text}\n").as_bytes());
}

pub fn say(text: impl Display) {
    labelled(BOLD, "sandkeep:", text);
}

pub fn explain(error: &Error) {
    labelled(RED.bold(), "sandkeep:", error);
    error.hint.iter().for_each(|hint| labelled(CYAN, "    hint:", hint));
}

pub fn explain_denial(what: impl Display, cure: impl Display) {
    labelled(RED.bold(), "sandkeep: denied", what);
    labelled(CYAN, "    hint:", cure);
}

pub fn fail(error: &Error, json: bool) {
    #[derive(Serialize)]
    struct Failure<'a> {
        error: &'a Error,
    }
    explain(error);
    if json {
        let _ = answer(true, &Failure { error }, "");
    }
}

pub fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().iec()
}

/// Such as `5 min ago`.
pub fn age(time: sandkeep_types::Timestamp) -> String {
    match sandkeep_types::Timestamp::now().since(time).as_secs() {
        seconds @ 0..120 => format!("{seconds} s ago"),
        seconds @ 120..7200 => format!("{} min ago", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h ago", seconds / 3600),
        seconds => format!("{} days ago", seconds / 86_400),
    }
}

/// The name that a value has in JSON.
pub fn word(value: &impl Serialize) -> String {
    let value = serde_json::to_value(value).unwrap_or_default();
    value.as_str().unwrap_or_default().replace('_', " ")
}

/// A printable word as it would be typed in a shell.
pub fn quoted(word: impl Display) -> String {
    let word = word.to_string();
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,@%+…".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word,
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
