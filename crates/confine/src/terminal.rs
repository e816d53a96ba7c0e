//! Relays the user's terminal to the sandbox's own, so that the real one never goes inside.
//!
//! The keyboard is shared with the rest of the user's job, such as the pager in `cmd | less`. So it
//! is taken, in raw mode, at once only when both stdin and stdout are the terminal. Otherwise the
//! command starts in the background of its terminal, where the kernel stops it the first time that
//! it reads or sets a mode, and that stop is its request for the keyboard.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::process::getpgrp;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{
    LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp,
    tcgetwinsize, tcsetattr, tcsetwinsize,
};
use sandkeep_types::{IoContext, Result};

use crate::question::{Dialog, Screen};
use crate::sys::{self, Interest};

/// How long a typed line may lie unread before it counts as meant for the command. A command that
/// polls before it reads would otherwise never ask for the keyboard.
const UNCLAIMED: Duration = Duration::from_millis(100);
/// Long enough for a program to have seen one size before it gets the next.
const BETWEEN_SIZES: Duration = Duration::from_millis(100);
const CHUNK: usize = 16 * 1024;
/// More than a terminal buffers, so that a flush ends even while a background job writes.
const FLUSH_CHUNKS: usize = 64;

pub(crate) struct HungUp;

pub(crate) struct Terminal {
    keyboard: OwnedFd,
    screen: BorrowedFd<'static>,
    master: OwnedFd,
    master_is_open: bool,
    is_stdin: bool,
    is_stdout: bool,
    wanted: bool,
    ever_taken: bool,
    /// The user's settings, while ours are in force.
    saved: Option<Termios>,
    /// Typed, and not yet accepted by the sandbox's terminal.
    typed: Vec<u8>,
    next_look: Option<Instant>,
    /// When to give the command its true size again, after a false one has made it draw.
    resize_at: Option<Instant>,
}

impl Terminal {
    pub fn new(master: OwnedFd, is_terminal: [bool; 3]) -> Result<Self> {
        let [is_stdin, is_stdout, is_stderr] = is_terminal;
        let screen = match (is_stdout, is_stderr) {
            (true, _) => stdout(),
            (_, true) => stderr(),
            _ => stdin(),
        };
        let source = if is_stdin { stdin() } else { screen };
        // A description of our own can be non-blocking without the user's shell noticing.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let keyboard = tcgetpgrp(source)
            .and_then(|_| rustix::fs::open("/dev/tty", flags, Mode::empty()))
            .or_else(|_| source.try_clone_to_owned())
            .cannot(|| "open the terminal")?;
        ioctl_fionbio(&master, true)
            .and_then(|()| tcsetattr(&master, OptionalActions::Now, &tcgetattr(&keyboard)?))
            .cannot(|| "copy the terminal's settings")?;
        Ok(Self {
            keyboard,
            screen,
            master,
            master_is_open: true,
            is_stdin,
            is_stdout,
            wanted: is_stdin && is_stdout,
            ever_taken: false,
            saved: None,
            typed: Vec::new(),
            next_look: None,
            resize_at: None,
        })
    }

    /// A terminal that is not our controlling one has no background.
    pub fn is_foreground(&self) -> bool {
        tcgetpgrp(&self.keyboard).ok().is_none_or(|group| group == getpgrp())
    }

    pub fn has_keyboard(&self) -> bool {
        self.saved.is_some()
    }

    pub fn want_keyboard(&mut self) {
        self.wanted = true;
    }

    /// A shell's `fg` sends no signal to a job that is already running.
    pub fn was_brought_forward(&self) -> bool {
        self.wanted && !self.has_keyboard() && self.next_look.is_none() && self.is_foreground()
    }

    /// Takes the keyboard if it is wanted and ours to take. Returns whether we have it.
    pub fn settle(&mut self) -> bool {
        self.copy_size();
        if !self.is_foreground() {
            // The shell has put its own settings back.
            self.saved = None;
        } else if self.wanted {
            self.wanted = self.take().is_ok();
        }
        self.has_keyboard()
    }

    fn take(&mut self) -> Result<(), Errno> {
        let users = self.saved.clone().map_or_else(|| tcgetattr(&self.keyboard), Ok)?;
        if !std::mem::replace(&mut self.ever_taken, true) {
            // What a background job copied at its start were the settings of the shell's prompt.
            tcsetattr(&self.master, OptionalActions::Now, &users)?;
        }
        self.read_finished_lines();
        let mut raw = users.clone();
        raw.make_raw();
        if !self.is_stdout {
            // The end of the pipeline writes here too, and counts on its newlines being expanded.
            raw.output_modes = users.output_modes;
        }
        tcsetattr(&self.keyboard, OptionalActions::Now, &raw)?;
        self.saved = Some(users);
        Ok(())
    }

    pub fn release(&mut self) {
        if let Some(users) = self.saved.take() {
            let _ = tcsetattr(&self.keyboard, OptionalActions::Now, &users);
        }
    }

    pub fn copy_size(&self) {
        let _ = tcgetwinsize(self.screen).and_then(|size| tcsetwinsize(&self.master, size));
    }

    /// What to poll for before [`Self::relay`]. A hang-up is reported even with no interest.
    pub fn interests(&self) -> [Interest<'_>; 2] {
        let looking = self.next_look.is_none() && (self.is_stdin || self.wanted);
        let mut keyboard = PollFlags::empty();
        keyboard.set(PollFlags::IN, self.typed.is_empty() && (self.has_keyboard() || looking));
        let mut master = PollFlags::IN;
        master.set(PollFlags::OUT, !self.typed.is_empty());
        let master = self.master_is_open.then(|| (self.master.as_fd(), master));
        [Some((self.keyboard.as_fd(), keyboard)), master]
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_look.into_iter().chain(self.resize_at).min()
    }

    pub fn screen(&self) -> Screen {
        let size = tcgetwinsize(self.screen).ok().filter(|size| size.ws_row > 0);
        let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
        let is_raw =
            tcgetattr(&self.master).is_ok_and(|it| !it.local_modes.contains(LocalModes::ICANON));
        Screen {
            rows,
            columns,
            has_keyboard: self.has_keyboard(),
            is_full_screen: is_raw && self.has_keyboard(),
        }
    }

    /// Shows what `dialog` has drawn.
    pub fn present(&mut self, dialog: &mut Dialog) -> Result<(), HungUp> {
        if std::mem::take(&mut dialog.has_left_gap)
            && let Ok(mut size) = tcgetwinsize(self.screen)
        {
            size.ws_col = size.ws_col.saturating_sub(1);
            let _ = tcsetwinsize(&self.master, size);
            self.resize_at = Some(Instant::now() + BETWEEN_SIZES);
        }
        self.write_all(std::mem::take(&mut dialog.output).as_bytes())
    }

    pub fn relay(
        &mut self,
        keyboard: PollFlags,
        master: PollFlags,
        dialog: &mut Option<Dialog>,
    ) -> Result<(), HungUp> {
        if self.resize_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.copy_size();
        }
        if keyboard.intersects(PollFlags::HUP | PollFlags::ERR) {
            return Err(HungUp);
        }
        if self.next_look.take_if(|time| *time <= Instant::now()).is_some() {
            if self.is_foreground() {
                self.read_finished_lines();
            }
        } else if keyboard.contains(PollFlags::IN) && !self.has_keyboard() {
            self.next_look = Some(Instant::now() + UNCLAIMED);
        } else if keyboard.contains(PollFlags::IN) {
            let mut buffer = [0; CHUNK];
            match read(&self.keyboard, &mut buffer) {
                Ok(length)
                    if dialog
                        .as_mut()
                        .is_some_and(|it| it.takes(&buffer[..length], self.screen())) => {}
                Ok(length) => self.typed.extend(&buffer[..length]),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return Err(HungUp),
            }
        }
        if !self.typed.is_empty() {
            match write(&self.master, &self.typed) {
                Ok(length) => drop(self.typed.drain(..length)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => self.typed.clear(),
            }
        }
        if !master.difference(PollFlags::OUT).is_empty()
            && !dialog.as_ref().is_some_and(Dialog::is_open)
        {
            self.show()?;
        }
        Ok(())
    }

    /// Takes what was typed in line mode. Raw mode would turn a pending end of file into a NUL.
    fn read_finished_lines(&mut self) {
        let Ok(settings) = tcgetattr(&self.keyboard) else { return };
        let mut line = [0; 4096];
        while settings.local_modes.contains(LocalModes::ICANON)
            && self.typed.len() < CHUNK
            && sys::poll([Some((self.keyboard.as_fd(), PollFlags::IN))], Some(Instant::now()))
                .is_ok_and(|[ready]| ready == PollFlags::IN)
            && let Ok(length) = read(&self.keyboard, &mut line)
        {
            self.typed.extend(&line[..length]);
            if !line[..length].ends_with(b"\n") {
                self.typed.push(settings.special_codes[SpecialCodeIndex::VEOF]);
            }
        }
    }

    /// Shows all that the command has written so far.
    pub fn flush(&mut self) {
        (0..FLUSH_CHUNKS).all(|_| self.show().unwrap_or(false));
    }

    /// Returns whether there may be more.
    fn show(&mut self) -> Result<bool, HungUp> {
        let mut buffer = [0; CHUNK];
        let output = match read(&self.master, &mut buffer) {
            Err(Errno::INTR) => return Ok(true),
            Err(Errno::AGAIN) => return Ok(false),
            Ok(0) | Err(_) => {
                self.master_is_open = false;
                return Ok(false);
            }
            Ok(length) => &buffer[..length],
        };
        let expands = OutputModes::OPOST | OutputModes::ONLCR;
        if tcgetattr(self.screen).is_ok_and(|settings| settings.output_modes.contains(expands)) {
            self.write_all(&without_added_returns(output))?;
        } else {
            self.write_all(output)?;
        }
        Ok(true)
    }

    fn write_all(&self, mut output: &[u8]) -> Result<(), HungUp> {
        while !output.is_empty() {
            match write(self.screen, output) {
                Ok(length) => output = &output[length..],
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => drop(sys::poll([Some((self.screen, PollFlags::OUT))], None)),
                // Only stdin is the terminal, and it was opened for reading.
                Err(Errno::BADF) => break,
                Err(_) => return Err(HungUp),
            }
        }
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.release();
    }
}

/// Undoes the inner terminal's expansion of newlines, for an outer one that will do it again.
fn without_added_returns(output: &[u8]) -> Vec<u8> {
    let kept = (0..output.len()).filter(|at| !output[*at..].starts_with(b"\r\n"));
    kept.map(|at| output[at]).collect()
}
