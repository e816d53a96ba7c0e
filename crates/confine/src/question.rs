//! Asking the user something on a terminal that the command is using.
//!
//! The command can draw anything, and the user may be typing to it. So a question is only announced, and opens at
//! one key that the command never gets. While it is open, the command's output waits.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use sandkeep_types::{IoContext, Result};

/// `Ctrl-]`, as it is sent plainly, in kitty's keyboard protocol and with xterm's `modifyOtherKeys`.
const OPENING_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];
/// A key counts only after this long with none, so that neither typing ahead nor a terminal's reply answers.
const QUIET: Duration = Duration::from_millis(400);
/// A full-screen program may draw over the announcement.
const REPEAT: Duration = Duration::from_millis(500);
/// Ends any sequence or synchronised update that the command has begun, and saves the cursor. Then sets the
/// character set and the origin.
const TAKE_SCREEN: &str = "\x18\x1b\\\x1b[?2026l\x1b7\x1b(B\x0f\x1b[?6l";
/// White on blue, by value, since the command can change the palette.
const COLOURS: &str = "\x1b[0;38;2;255;255;255;48;2;0;64;128m";
const CHOICES: &str = "o: for this run   a: always   n: no   Esc: later";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Once,
    Always,
    No,
}

/// All of its text is printable ASCII.
pub struct Question {
    pub summary: String,
    /// What is agreed to. The end of each line matters most.
    pub lines: Vec<String>,
    /// How to answer where the keyboard is not the run's.
    pub otherwise: String,
    pub answer: Box<dyn FnOnce(Choice) + Send>,
}

/// The one question that waits, shared with the thread that relays the terminal.
#[derive(Clone)]
pub struct Questions(Arc<(Mutex<Option<Question>>, OwnedFd)>);

impl Questions {
    pub fn new() -> Result<Self> {
        let changes = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .cannot(|| "make an eventfd")?;
        Ok(Self(Arc::new((Mutex::new(None), changes))))
    }

    /// It replaces the one before, which is closed if it is open.
    pub fn set(&self, question: Option<Question>) {
        let mut current = self.current();
        *current = question;
        let _ = rustix::io::write(&self.0.1, &1u64.to_ne_bytes());
    }

    fn current(&self) -> MutexGuard<'_, Option<Question>> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What a question needs to know of the terminal.
#[derive(Clone, Copy)]
pub(crate) struct Screen {
    pub rows: u16,
    pub columns: u16,
    pub has_keyboard: bool,
    /// The command has taken its terminal out of line mode, and will draw again if asked.
    pub is_full_screen: bool,
}

enum State {
    Idle,
    Announced { again: Option<Instant> },
    Open { last_key: Instant },
}

pub(crate) struct Dialog {
    questions: Questions,
    state: State,
    /// How many of the bottom rows it has drawn over.
    rows_taken: u16,
    /// For the terminal.
    pub output: String,
    /// The command should draw its screen again.
    pub has_left_gap: bool,
}

impl Dialog {
    pub fn new(questions: Questions) -> Self {
        Self {
            questions,
            state: State::Idle,
            rows_taken: 0,
            output: String::new(),
            has_left_gap: false,
        }
    }

    /// Readable when [`Self::update`] has something to do.
    pub fn changes(&self) -> BorrowedFd<'_> {
        self.questions.0.1.as_fd()
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let State::Announced { again } = self.state { again } else { None }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open { .. })
    }

    pub fn update(&mut self, screen: Screen) {
        let questions = self.questions.clone();
        let current = questions.current();
        self.follow(current.as_ref(), screen);
    }

    fn follow(&mut self, current: Option<&Question>, screen: Screen) {
        let is_new = rustix::io::read(self.changes(), &mut [0; 8]).is_ok();
        if is_new {
            self.close(screen);
        }
        if let Some(question) =
            current.filter(|_| is_new || self.deadline().is_some_and(|at| at <= Instant::now()))
        {
            self.output += if is_new && screen.has_keyboard { "\x07" } else { "" };
            self.announce(question, screen);
        }
    }

    fn announce(&mut self, question: &Question, screen: Screen) {
        let how = if screen.has_keyboard { "press Ctrl-] to answer" } else { &question.otherwise };
        self.draw(&[format!("sandkeep: {}; {how}", question.summary)], screen);
        self.state =
            State::Announced { again: screen.is_full_screen.then(|| Instant::now() + REPEAT) };
    }

    /// Returns whether `keys` were for the question.
    pub fn takes(&mut self, keys: &[u8], screen: Screen) -> bool {
        let (questions, was_open) = (self.questions.clone(), self.is_open());
        let mut current = questions.current();
        // A key must not answer a question that has replaced the one on the screen.
        self.follow(current.as_ref(), screen);
        let Some(question) = &*current else { return was_open };
        let last_key = match &mut self.state {
            State::Open { last_key } => std::mem::replace(last_key, Instant::now()),
            _ if !OPENING_KEYS.contains(&keys) => return was_open,
            _ => {
                // Plain keys, whichever protocol the command has asked for.
                self.output += "\x1b[>0u";
                self.draw(&[&question.lines[..], &[CHOICES.into()]].concat(), screen);
                self.state = State::Open { last_key: Instant::now() };
                return true;
            }
        };
        let choice = match keys {
            b"n" | b"\x03" => Choice::No,
            b"o" if last_key.elapsed() >= QUIET => Choice::Once,
            b"a" if last_key.elapsed() >= QUIET => Choice::Always,
            b"\x1b" => {
                self.close(screen);
                self.announce(question, screen);
                return true;
            }
            _ => return true,
        };
        self.close(screen);
        // A full-screen command draws over the question, which says as much.
        if !screen.is_full_screen {
            let word = match choice {
                Choice::Once => "for this run",
                Choice::Always => "always",
                Choice::No => "no",
            };
            self.draw(&[format!("sandkeep: you answered \"{word}\"")], screen);
        }
        current.take().into_iter().for_each(|question| (question.answer)(choice));
        true
    }

    fn draw(&mut self, lines: &[String], screen: Screen) {
        if !screen.has_keyboard {
            return lines.iter().for_each(|line| self.output += &format!("{line}\n"));
        }
        self.output += TAKE_SCREEN;
        if !screen.is_full_screen {
            return lines
                .iter()
                .for_each(|line| self.output += &format!("\r{COLOURS}\x1b[K{line}\x1b[0m\r\n"));
        }
        for (row, line) in (1..=screen.rows).rev().zip(lines.iter().rev()) {
            let excess = (line.len() + 1).saturating_sub(screen.columns.into());
            let (mark, line) = if excess > 0 {
                ("...", line.get(excess + 3..).unwrap_or_default())
            } else {
                ("", &**line)
            };
            self.output += &format!("\x1b[{row};1H{COLOURS}\x1b[2K{mark}{line}");
        }
        self.output += "\x1b8";
        self.rows_taken = self.rows_taken.max(lines.len() as u16);
    }

    pub fn close(&mut self, screen: Screen) {
        if let State::Open { .. } = std::mem::replace(&mut self.state, State::Idle) {
            self.output += "\x1b[<u";
        }
        if let taken @ 1.. = std::mem::take(&mut self.rows_taken) {
            self.output += &format!(
                "\x1b7\x1b[0m\x1b[{};1H\x1b[J\x1b8",
                screen.rows.saturating_sub(taken) + 1
            );
            self.has_left_gap = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    const SCREEN: Screen =
        Screen { rows: 24, columns: 20, has_keyboard: true, is_full_screen: true };

    #[test]
    fn only_a_deliberate_key_answers_and_only_the_question_that_was_shown() {
        let (questions, (send, answers)) = (Questions::new().unwrap(), mpsc::channel());
        let ask = |host: &'static str| {
            let send = send.clone();
            let answer = Box::new(move |choice| send.send((host, choice)).unwrap());
            questions.set(Some(Question {
                summary: host.into(),
                lines: vec![host.into()],
                otherwise: String::new(),
                answer,
            }));
        };
        let mut dialog = Dialog::new(questions.clone());
        let pause =
            |dialog: &mut Dialog| dialog.state = State::Open { last_key: Instant::now() - QUIET };
        assert!(!dialog.takes(b"\x1d", SCREEN));
        ask("first");
        assert!(
            !dialog.takes(b"a", SCREEN)
                && dialog.takes(b"\x1d", SCREEN)
                && dialog.takes(b"a", SCREEN)
        );
        pause(&mut dialog);
        assert!(dialog.takes(b"pasted a", SCREEN));
        pause(&mut dialog);
        ask("github.com.a-long-way.evil.test");
        assert!(dialog.takes(b"a", SCREEN) && answers.try_recv().is_err());
        assert!(
            dialog.takes(b"\x1d", SCREEN) && dialog.output.contains("...ng-way.evil.test\x1b8")
        );
        pause(&mut dialog);
        assert!(dialog.takes(b"o", SCREEN));
        assert_eq!(answers.try_recv(), Ok(("github.com.a-long-way.evil.test", Choice::Once)));

        let in_lines = Screen { is_full_screen: false, ..SCREEN };
        ask("last");
        assert!(dialog.takes(b"\x1d", in_lines) && dialog.takes(b"n", in_lines));
        assert!(dialog.output.contains("you answered \"no\""));
    }
}
