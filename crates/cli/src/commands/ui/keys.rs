//! What each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use sandkeep_operations::runs::Activity;
use sandkeep_protocol::runtime::Step;
use sandkeep_types::{Result, Version};

use super::list::List;
use super::orders::{Order, Reversal};
use super::state::{Flow, Page, Pane, Question, State, View};
use super::text::line;
use crate::output::YELLOW;

pub const PANES: [Pane; 4] = [Pane::Steps, Pane::Files, Pane::Denied, Pane::Approvals];
const SIDEWAYS: usize = 20;

pub const HELP: &str = "\
Tab, 1-4       choose a pane
↑ ↓, k j       move; Home and End, or g and G, go all the way
PgUp PgDn      move by ten
Space b, J K   scroll the text by a page, or by a line
← →, h l       scroll it sideways
Enter          give it the whole width; Esc goes back

u              undo the step, or in Files the one file, after a preview
t              undo the step's whole turn, after a preview
w              rewind the files and the conversation to before that turn
r              redo the last undo or rewind, after a preview
a, A           allow what was denied or waits; a host that waits, for good
d              deny what waits

p              list all live runs and forks, to attach to one or open it
q, Ctrl-C      quit

The cursor follows new steps while it is on the newest. `a` and `y` work
once what they agree to has been on the screen for a moment.";

impl State {
    pub fn press(&mut self, key: KeyEvent) -> Flow {
        use KeyCode::*;
        if key.modifiers.intersects(KeyModifiers::CONTROL | KeyModifiers::ALT) {
            let is_interrupt = (key.code, key.modifiers) == (Char('c'), KeyModifiers::CONTROL);
            return if is_interrupt { Flow::Quit } else { Flow::Stay };
        }
        self.notice = None;
        let page = self.view.rows.saturating_sub(1).max(1).cast_signed();
        let leap = if self.has_text_alone() { page } else { 10 };
        match (key.code, &self.page) {
            (Up | Char('k'), _) => self.advance(-1),
            (Down | Char('j'), _) => self.advance(1),
            (PageUp, _) => self.advance(-leap),
            (PageDown, _) => self.advance(leap),
            (Home | Char('g'), _) => self.advance(isize::MIN),
            (End | Char('G'), _) => self.advance(isize::MAX),
            (Char('K'), _) => self.scroll(-1),
            (Char('J'), _) => self.scroll(1),
            (Char('b'), _) => self.scroll(-page),
            (Char(' '), _) => self.scroll(page),
            (Left | Char('h'), _) => self.view.left = self.view.left.saturating_sub(SIDEWAYS),
            (Right | Char('l'), _) => self.view.left += SIDEWAYS,

            (Char('y'), Some(Page::Preview { plan, .. })) if self.armed().is_some() => {
                return self.order(Order::Confirm((**plan).clone()));
            }
            // What has been confirmed cannot be called off.
            (_, Some(Page::Preview { .. })) if self.is_busy => {}
            (Enter | Char('o'), Some(Page::Runs(list))) => {
                let Some(Activity { sandbox, run, .. }) = list.selected().cloned() else {
                    return Flow::Stay;
                };
                return match run.filter(|run| run.detached && key.code == Enter) {
                    Some(run) => Flow::Attach(run.into()),
                    None => Flow::Open(sandbox.into()),
                };
            }
            (Esc | Char('n' | 'q'), Some(_)) => self.turn_to(None),
            (_, Some(_)) => {}

            (Char('q'), None) => return Flow::Quit,
            (Char('p'), None) => self.turn_to(Some(Page::Runs(List::default()))),
            (Char('?'), None) => self.turn_to(Some(Page::Help)),
            (Enter, None) => self.is_zoomed = !self.is_zoomed,
            (Esc, None) => self.is_zoomed = false,
            (Tab, None) => self.focus(self.pane as usize + 1),
            (BackTab, None) => self.focus(self.pane as usize + PANES.len() - 1),
            (Char(digit @ '1'..='4'), None) => self.focus(digit as usize - '1' as usize),
            (Char('r'), None) => return self.order(Order::Preview(Reversal::Redo)),
            (Char(key @ ('t' | 'w')), None) => {
                match self.steps.selected().and_then(|step| step.turn) {
                    Some(turn) if key == 't' => {
                        return self.order(Order::Preview(Reversal::UndoTurn(turn)));
                    }
                    Some(turn) => return self.order(Order::Preview(Reversal::Rewind(turn))),
                    None => self.notice = Some(line(YELLOW, "Choose a step that follows a prompt")),
                }
            }
            (Char('u'), None) => match self.undo() {
                Ok(undo) => return self.order(Order::Preview(undo)),
                Err(why) => self.notice = Some(line(YELLOW, why)),
            },
            (Char('A'), None) if let Some(Question::Call(id)) = self.armed() => {
                return self.order(Order::AllowAlways(id));
            }
            (Char(key @ ('a' | 'd')), None) => return self.answer(key == 'a'),
            _ => {}
        }
        Flow::Stay
    }

    fn order(&mut self, order: Order) -> Flow {
        if std::mem::replace(&mut self.is_busy, true) { Flow::Stay } else { Flow::Order(order) }
    }

    pub fn has_text_alone(&self) -> bool {
        self.is_zoomed || self.page.is_some()
    }

    /// Drawing brings it back within the text.
    fn scroll(&mut self, by: isize) {
        self.view.top = self.view.top.saturating_add_signed(by);
    }

    fn advance(&mut self, by: isize) {
        if let Some(Page::Runs(list)) = &mut self.page {
            return list.advance(by);
        } else if self.has_text_alone() {
            return self.scroll(by);
        }
        match self.pane {
            Pane::Steps => {
                self.steps.advance(by);
                self.show_step();
            }
            Pane::Files => self.patch.move_cursor(|files| files.advance(by)),
            Pane::Denied => self.alerts.denials.advance(by),
            Pane::Approvals => self.alerts.asks.advance(by),
        }
        self.view = View::default();
    }

    fn focus(&mut self, number: usize) {
        let (pane, now) = (PANES[number % PANES.len()], self.now);
        (self.pane, self.is_zoomed, self.view) = (pane, false, View::default());
        self.show_step();
        self.patch.move_cursor(|files| files.cursor = (pane == Pane::Files).then_some(0));
        let (denials, asks) = (&mut self.alerts.denials, &mut self.alerts.asks);
        denials.cursor = denials.items.len().checked_sub(1).filter(|_| pane == Pane::Denied);
        asks.items.retain(|ask| ask.waits(now));
        asks.cursor = (pane == Pane::Approvals && !asks.items.is_empty()).then_some(0);
    }

    fn undo(&self) -> Result<Reversal, &'static str> {
        let file = match self.pane {
            Pane::Steps => None,
            Pane::Files => Some(self.patch.files.selected().ok_or("Choose a file first")?),
            _ => return Err("Choose a step or a file first"),
        };
        let step = self.steps.selected().ok_or("There is no step to undo")?;
        let version = step.version.ok_or("This step is still running")?;
        if step.from == version {
            return Err("This step changed nothing");
        } else if self.named_by(version).is_none_or(|named| !std::ptr::eq(named, &**step)) {
            return Err("Another step ended with this one, and an undo would revert that");
        }
        if file.is_some_and(|file| file.folded.is_some()) {
            return Err("That row stands for ignored files; undo the step, or name them to `undo`");
        }
        let file = file.map(|file| file.path.clone());
        Ok(Reversal::Undo { step: version, file, unclaimed: !step.claimed })
    }

    /// The step that runtime takes `undo VERSION` to mean.
    fn named_by(&self, version: Version) -> Option<&Step> {
        let ending = self.steps.items.iter().rev().filter(|step| step.version == Some(version));
        ending
            .max_by_key(|step| (step.from < version, step.claimed, step.tool.is_some()))
            .map(|step| &**step)
    }

    fn answer(&mut self, allow: bool) -> Flow {
        let grant = self.alerts.denials.selected().and_then(|denial| denial.grant.clone());
        let waiting = self.alerts.asks.selected().filter(|ask| ask.waits(self.now));
        match (self.armed(), grant, waiting) {
            (Some(Question::Grant(_)), Some(grant), _) if allow => self.order(Order::Allow(grant)),
            (Some(Question::Call(id)), ..) => self.order(Order::Settle { id, allow }),
            // A refusal need not wait until all has been read.
            (.., Some(ask)) if !allow => self.order(Order::Settle { id: ask.approval.id, allow }),
            _ => Flow::Stay,
        }
    }
}
