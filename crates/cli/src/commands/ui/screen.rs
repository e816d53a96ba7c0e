//! Taking the terminal, and giving it back however the program ends.

use std::io::{IsTerminal, stdin, stdout};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, DisableBracketedPaste, EnableBracketedPaste, Event};
use ratatui::crossterm::terminal::{self, EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use sandkeep_types::{Error, IoContext, Result};
use tokio::sync::mpsc;

use super::draw::draw;
use super::state::State;
use crate::output::wants_colour;

const LOOK_FOR_THE_END: Duration = Duration::from_millis(100);

pub struct Screen {
    /// Its own `drop` would panic on a terminal that has hung up.
    terminal: ManuallyDrop<DefaultTerminal>,
    colour: bool,
    /// The thread that reads the keys, with the way to stop it.
    reader: Option<(Arc<AtomicBool>, JoinHandle<()>)>,
}

pub fn require_terminal() -> Result<()> {
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    if stdin().is_terminal() && stdout().is_terminal() && !is_dumb {
        return Ok(());
    }
    let lack = if is_dumb { "TERM is `dumb`" } else { "stdin or stdout is not one" };
    Err(Error::usage(format!("the ui needs a terminal, and {lack}"))
        .hint("`sandkeep log`, `diff`, `undo` and `events --follow` do without"))
}

fn restore() {
    let _ = terminal::disable_raw_mode();
    let _ = execute!(stdout(), DisableBracketedPaste, LeaveAlternateScreen, cursor::Show);
}

impl Screen {
    /// With the keys and resizes. Pasted text comes as one event, so that it presses no key.
    pub fn take() -> Result<(Self, mpsc::Receiver<Event>)> {
        crate::progress::clear();
        let terminal = DefaultTerminal::new(CrosstermBackend::new(stdout()));
        let terminal = ManuallyDrop::new(terminal.cannot(|| "use the terminal")?);
        let mut screen = Self { terminal, colour: wants_colour(&stdout()), reader: None };
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // No other thread may draw again.
            let _last = stdout().lock();
            restore();
            report(panic);
            std::process::abort();
        }));
        terminal::enable_raw_mode()
            .and_then(|()| execute!(stdout(), EnterAlternateScreen, EnableBracketedPaste))
            .cannot(|| "use the terminal")?;
        let (events, input) = mpsc::channel(64);
        let is_over = Arc::new(AtomicBool::new(false));
        let stop = Arc::clone(&is_over);
        let reader = std::thread::Builder::new().spawn(move || {
            while !is_over.load(Ordering::Relaxed)
                && let Ok(has_event) = event::poll(LOOK_FOR_THE_END)
            {
                if has_event
                    && !event::read().is_ok_and(|event| events.blocking_send(event).is_ok())
                {
                    return;
                }
            }
        });
        screen.reader = Some((stop, reader.cannot(|| "start a thread")?));
        Ok((screen, input))
    }

    /// Gives the terminal back with nothing left reading it, for another use. Drop the keys' receiver first.
    pub fn release(mut self) {
        if let Some((stop, reader)) = self.reader.take() {
            stop.store(true, Ordering::Relaxed);
            let _ = reader.join();
        }
    }

    pub fn draw(&mut self, state: &mut State) -> Result<()> {
        let drawn = self.terminal.draw(|frame| draw(frame.buffer_mut(), state, self.colour));
        drawn.map(drop).cannot(|| "draw on the terminal")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}
