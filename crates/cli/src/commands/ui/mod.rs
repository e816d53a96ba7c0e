//! The timeline on a terminal.
//!
//! [`state::State`] has all that is shown and does no I/O. Keys change it and may give an order.
//! Orders and loading are carried out on other threads, which send news, so no key waits for them.

mod alerts;
mod draw;
mod keys;
mod list;
mod orders;
mod patch;
mod runs;
mod screen;
mod state;
#[cfg(test)]
mod tests;
mod text;
mod timeline;

use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use ratatui::crossterm::event::Event;
use rustix::process::Signal;
use sandkeep_operations::block_on;
use sandkeep_operations::signals::{Interrupts, status_after};
use sandkeep_protocol::runtime::Sandbox;
use sandkeep_types::{Error, Result, Timestamp};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use self::screen::Screen;
use self::state::{Flow, News, Page, State};
use super::attach;
use crate::Global;
use crate::context::Context;

/// The screen is drawn at least this often, for the times on it.
const TICK: Duration = Duration::from_secs(1);
/// So many pieces of news make one frame at most.
const BATCH: usize = 256;

/// Browse the steps beside their diffs; undo, allow and approve with one key
///
/// It follows the sandbox as runs go on, so keep it open beside an agent. `?` lists the keys.
#[derive(Args)]
#[command(after_help = "Examples:\n  sandkeep ui\n  sandkeep -n api ui")]
pub struct Ui {}

/// What the work in the background has.
#[derive(Clone)]
struct Source {
    context: Arc<Context>,
    sandbox: Sandbox,
    news: mpsc::Sender<News>,
}

impl Source {
    async fn tell(&self, news: News) {
        // Nobody listens once the user has quit.
        let _ = self.news.send(news).await;
    }

    /// On a thread of its own, since the connection's must not wait for a diff. An error is the end.
    fn start(&self, work: impl AsyncFnOnce(&Self) -> Result<()> + Send + 'static) {
        let source = self.clone();
        tokio::task::spawn_blocking(move || {
            Handle::current().block_on(async {
                let ended = tokio::select! {
                    ended = work(&source) => ended,
                    () = source.news.closed() => Ok(()),
                };
                if let Err(error) = ended {
                    source.tell(News::Lost(error)).await;
                }
            });
        });
    }
}

impl Ui {
    pub fn execute(self, global: Global) -> Result<u8> {
        screen::require_terminal()?;
        block_on(async {
            let mut context = Context::connect(global).await?;
            let mut sandbox = context.find_or_create().await?;
            // Progress would be written over the screen.
            context.client = context.client.reporting(drop);
            let client = context.client.clone();
            loop {
                match show(context, sandbox).await? {
                    Next::Exit(status) => return Ok(status),
                    Next::Open(other) => {
                        (context, sandbox) = (Context::of(&client, &other), *other)
                    }
                }
            }
        })
    }
}

enum Next {
    Exit(u8),
    Open(Box<Sandbox>),
}

async fn show(context: Context, sandbox: Sandbox) -> Result<Next> {
    let mut interrupts = Interrupts::catch()?;
    let (mut screen, mut input) = Screen::take()?;
    let mut state = State::new(sandbox.name.clone(), Timestamp::now());
    let ((news, mut inbox), (wanted, wants)) = (mpsc::channel(BATCH), watch::channel(None));
    let _attending = sandkeep_operations::runs::attend(&context.client, &sandbox).await;
    let source = Source { context: Arc::new(context), sandbox, news };
    source.start(timeline::follow);
    source.start(alerts::follow);
    let (shows_runs, is_open) = watch::channel(false);
    source.start(async move |source| runs::follow(source, is_open).await);
    source.start(async move |source| patch::serve(source, wants).await);
    loop {
        state.now = Timestamp::now();
        screen.draw(&mut state)?;
        let want = state.want();
        wanted.send_if_modified(|old| std::mem::replace(old, want.clone()) != want);
        shows_runs.send_replace(matches!(state.page, Some(Page::Runs(_))));
        let mut batch = Vec::new();
        let flow = tokio::select! {
            biased;
            signal = interrupts.next() => return Ok(Next::Exit(status_after(signal.as_raw()))),
            event = input.recv() => match event {
                None => return Err(Error::failed("the terminal has gone")),
                Some(Event::Key(key)) => state.press(key),
                Some(_) => Flow::Stay,
            },
            _ = inbox.recv_many(&mut batch, BATCH) => Flow::Stay,
            () = tokio::time::sleep(state.until_armed().unwrap_or(TICK)) => Flow::Stay,
        };
        match flow {
            Flow::Stay => {}
            Flow::Quit => return Ok(Next::Exit(0)),
            Flow::Open(other) => {
                drop(input);
                screen.release();
                return Ok(Next::Open(other));
            }
            Flow::Attach(run) => {
                drop(input);
                screen.release();
                batch.extend(attach::join(&source.context, &run).await.err().map(News::Failed));
                // The key that left the run must not end this too, but any other signal does.
                let caught = std::mem::replace(&mut interrupts, Interrupts::catch()?).pending();
                if let Some(signal) =
                    caught.iter().find(|it| ![Signal::INT, Signal::QUIT].contains(it))
                {
                    return Ok(Next::Exit(status_after(signal.as_raw())));
                }
                (screen, input) = Screen::take()?;
            }
            Flow::Order(order) => source.start(async |source| {
                source.tell(orders::carry_out(source, order).await).await;
                Ok(())
            }),
        }
        batch.into_iter().try_for_each(|news| state.hear(news))?;
    }
}
