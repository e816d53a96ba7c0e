//! The supervisor's loop while the command runs: signals, job control and the terminal.

use std::os::fd::AsFd;

use rustix::event::PollFlags;
use rustix::process::{Signal, getpid, kill_current_process_group, kill_process};
use sandkeep_types::Result;

use crate::channel::{Channel, Order, Report};
use crate::launcher::unexpected;
use crate::question::{Dialog, Questions, Screen};
use crate::signals::Caught;
use crate::terminal::{HungUp, Terminal};
use crate::{Outcome, sys};

/// How often a stop may fail to happen before we conclude that no shell is left to bring us back.
const FUTILE_STOPS: u32 = 3;

struct Supervisor<'a> {
    channel: &'a Channel,
    terminal: Option<Terminal>,
    signals: Caught,
    dialog: Option<Dialog>,
    asked_to_stop: bool,
    futile_stops: u32,
}

pub(crate) fn run(
    channel: &Channel,
    terminal: Option<Terminal>,
    questions: Option<Questions>,
) -> Result<Outcome> {
    let signals = Caught::install()?;
    Supervisor {
        channel,
        terminal,
        signals,
        dialog: questions.map(Dialog::new),
        asked_to_stop: false,
        futile_stops: 0,
    }
    .run()
}

impl Supervisor<'_> {
    fn run(mut self) -> Result<Outcome> {
        let foreground = self.terminal.as_mut().is_some_and(Terminal::settle);
        self.order(Order::Start { foreground })?;
        loop {
            let [keyboard, master] = self.terminal.as_ref().map_or([None; 2], Terminal::interests);
            let reports = Some((self.channel.as_fd(), PollFlags::IN));
            let signals = Some((self.signals.as_fd(), PollFlags::IN));
            let dialog = self.dialog.as_ref();
            let master = master.filter(|_| !dialog.is_some_and(Dialog::is_open));
            let (asked, repeat) =
                (dialog.map(|it| (it.changes(), PollFlags::IN)), dialog.and_then(Dialog::deadline));
            let deadline =
                self.terminal.as_ref().and_then(Terminal::deadline).into_iter().chain(repeat).min();
            let [reports, signals, keyboard, master, asked] =
                sys::poll([reports, signals, keyboard, master, asked], deadline)?;

            if !signals.is_empty() && self.pass_signals_on()? {
                self.carry_on()?;
                continue;
            }
            if let Some(terminal) = &mut self.terminal {
                if let Err(HungUp) = terminal.relay(keyboard, master, &mut self.dialog) {
                    self.hang_up()?;
                } else if terminal.was_brought_forward() {
                    self.carry_on()?;
                }
            }
            // Between two pieces of the command's output is likely to be within one of its sequences.
            if !asked.is_empty() || master.is_empty() && (repeat.is_some() || !keyboard.is_empty())
            {
                self.in_dialog(Dialog::update);
            } else if !keyboard.is_empty() {
                self.in_dialog(|_, _| {});
            }
            if !reports.is_empty() {
                let report = self.channel.report();
                self.in_dialog(Dialog::close);
                if let Some(terminal) = &mut self.terminal {
                    terminal.flush();
                }
                match report?.0 {
                    Report::Finished(outcome) => return Ok(outcome),
                    Report::Stopped(signal) => self.follow_stop(signal)?,
                    report => return Err(unexpected(&report)),
                }
            }
        }
    }

    /// Does `work`, and shows what it has drawn. A terminal that has hung up is noticed by the relay.
    fn in_dialog(&mut self, work: impl FnOnce(&mut Dialog, Screen)) {
        let Some(dialog) = &mut self.dialog else { return };
        match &mut self.terminal {
            Some(terminal) => {
                work(dialog, terminal.screen());
                let _ = terminal.present(dialog);
            }
            None => {
                work(
                    dialog,
                    Screen { rows: 0, columns: 0, has_keyboard: false, is_full_screen: false },
                );
                let _ = rustix::io::write(
                    rustix::stdio::stderr(),
                    std::mem::take(&mut dialog.output).as_bytes(),
                );
            }
        }
    }

    fn order(&self, order: Order) -> Result<()> {
        self.channel.order(&order, &[])
    }

    /// Returns whether this process has been continued.
    fn pass_signals_on(&mut self) -> Result<bool> {
        let mut continued = false;
        for signal in self.signals.take() {
            match signal {
                Signal::CONT => continued = true,
                Signal::WINCH => self.terminal.iter().for_each(Terminal::copy_size),
                _ => {
                    self.asked_to_stop |= signal == Signal::TSTP;
                    self.order(Order::Signal(signal.as_raw()))?;
                }
            }
        }
        Ok(continued)
    }

    /// The user's shell sees only this process, so it stops when the command does.
    fn follow_stop(&mut self, signal: i32) -> Result<()> {
        let asked = std::mem::take(&mut self.asked_to_stop);
        let wish = [Signal::TTIN, Signal::TTOU].into_iter().find(|wish| wish.as_raw() == signal);
        match (&mut self.terminal, wish) {
            (Some(terminal), Some(wish)) => {
                terminal.want_keyboard();
                if terminal.is_foreground() {
                    return self.carry_on();
                }
                let _ = kill_current_process_group(wish);
            }
            (Some(terminal), None) if terminal.has_keyboard() => {
                // The terminal would have sent Ctrl-Z to the whole job, had it not been raw.
                terminal.release();
                self.signals.uncaught(Signal::TSTP, || kill_current_process_group(Signal::TSTP));
            }
            (None, _) if !asked => return Ok(()),
            _ => self.signals.uncaught(Signal::TSTP, || kill_process(getpid(), Signal::TSTP)),
        }
        // The kernel discards these signals for an orphaned job, where asking again would spin.
        let continued = self.pass_signals_on()?;
        self.futile_stops = if continued || wish.is_none() { 0 } else { self.futile_stops + 1 };
        if self.futile_stops == FUTILE_STOPS { self.hang_up() } else { self.carry_on() }
    }

    fn carry_on(&mut self) -> Result<()> {
        let foreground = self.terminal.as_mut().is_some_and(Terminal::settle);
        self.order(Order::Continue { foreground })
    }

    fn hang_up(&mut self) -> Result<()> {
        self.terminal = None;
        self.order(Order::HangUp)
    }
}
