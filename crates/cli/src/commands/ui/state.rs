//! All that is on the screen, and what news does to it.

use std::sync::Arc;
use std::time::Duration;

use sandkeep_operations::runs::Activity;
use sandkeep_protocol::Scope;
use sandkeep_protocol::event::Data;
use sandkeep_protocol::runs::RunStatus;
use sandkeep_protocol::runtime::{Sandbox, Step};
use sandkeep_types::{ApprovalId, Error, Result, SandboxName, Timestamp};

use super::alerts::Alerts;
use super::list::List;
use super::orders::{Order, Plan};
use super::patch::{Loaded, Patch, Sides, Want};
use super::runs;
use super::text::{Line, line};
use crate::output::GREEN;

/// A key that comes sooner than this after its question was not an answer to it.
pub const GLANCE: Duration = Duration::from_millis(300);

pub enum News {
    /// How many steps have been read so far.
    Reading(usize),
    /// Newest first.
    Steps(Vec<Arc<Step>>),
    Event(Box<Data>),
    Runs(Vec<Activity>),
    Loaded(Box<Want>, Result<Loaded>),
    /// These three end an order.
    Planned(Plan),
    Done(String),
    Failed(Error),
    /// The screen can no longer be kept true.
    Lost(Error),
}

pub enum Flow {
    Stay,
    Order(Order),
    /// Show this sandbox instead.
    Open(Box<Sandbox>),
    Attach(Box<RunStatus>),
    Quit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Steps,
    Files,
    Denied,
    Approvals,
}

/// It covers the panes.
pub enum Page {
    Help,
    Runs(List<Activity>),
    Failure(Error),
    /// `is_second`: the first was confirmed, and no longer held.
    Preview {
        plan: Box<Plan>,
        patch: Box<Patch>,
        is_second: bool,
    },
}

/// What `a` or `y` would agree to.
#[derive(PartialEq)]
pub enum Question {
    Grant(String),
    Call(ApprovalId),
    Plan,
}

/// The part of a text that is in view.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub top: usize,
    pub left: usize,
    /// As last drawn.
    pub rows: usize,
}

pub struct State {
    pub name: SandboxName,
    pub now: Timestamp,
    pub pane: Pane,
    /// The text has the whole width.
    pub is_zoomed: bool,
    pub page: Option<Page>,
    pub view: View,
    /// Until the first list has come.
    pub reading: Option<usize>,
    pub steps: List<Arc<Step>>,
    /// Of the step under the cursor.
    pub patch: Patch,
    pub alerts: Alerts,
    pub notice: Option<Line>,
    /// An order is being carried out.
    pub is_busy: bool,
    /// The question that is on the screen, and since when.
    asked: Option<(Question, Timestamp)>,
}

fn sides(step: &Step) -> Option<Sides> {
    step.trees.map(|trees| Sides { trees, scope: step.scope.clone(), rules: step.rules })
}

/// An open step is still the same when it has ended.
fn is_same(a: &Step, b: &Step) -> bool {
    (a.run, a.started_at, a.from, a.claimed, &a.argument)
        == (b.run, b.started_at, b.from, b.claimed, &b.argument)
}

impl State {
    pub fn new(name: SandboxName, now: Timestamp) -> Self {
        Self {
            name,
            now,
            pane: Pane::Steps,
            is_zoomed: false,
            page: None,
            view: View::default(),
            reading: Some(0),
            steps: List::default(),
            patch: Patch::default(),
            alerts: Alerts::default(),
            notice: None,
            is_busy: false,
            asked: None,
        }
    }

    pub fn hear(&mut self, news: News) -> Result<()> {
        self.is_busy &= !matches!(news, News::Planned(_) | News::Done(_) | News::Failed(_));
        match news {
            News::Reading(count) => self.reading = self.reading.and(Some(count)),
            News::Steps(steps) => self.replace_steps(steps),
            News::Runs(items) => {
                if let Some(Page::Runs(list)) = &mut self.page {
                    let same = list
                        .selected()
                        .and_then(|old| items.iter().position(|new| runs::is_same(old, new)));
                    *list = List { cursor: same.or(list.cursor).or(Some(0)), items, top: list.top };
                    list.advance(0);
                }
            }
            News::Event(event) => self.alerts.hear(*event, self.now),
            News::Loaded(want, loaded) => match &mut self.page {
                Some(Page::Preview { patch, .. }) => patch.take(*want, loaded),
                _ => self.patch.take(*want, loaded),
            },
            News::Planned(plan) => {
                let patch = Patch::new(Some(Sides {
                    trees: plan.trees,
                    scope: Scope::default(),
                    rules: None,
                }));
                let is_second = matches!(self.page, Some(Page::Preview { .. }));
                self.turn_to(Some(Page::Preview {
                    plan: plan.into(),
                    patch: patch.into(),
                    is_second,
                }));
            }
            News::Done(text) => {
                self.notice = Some(line(GREEN, text));
                if matches!(self.page, Some(Page::Preview { .. })) {
                    self.turn_to(None);
                }
            }
            News::Failed(error) => self.turn_to(Some(Page::Failure(error))),
            News::Lost(error) => return Err(error),
        }
        if self.pane != Pane::Approvals {
            self.alerts.asks.items.retain(|ask| ask.waits(self.now));
        }
        Ok(())
    }

    pub fn turn_to(&mut self, page: Option<Page>) {
        (self.page, self.view, self.asked) = (page, View::default(), None);
    }

    /// The cursor follows the newest step only while the user is not looking into anything.
    fn replace_steps(&mut self, steps: Vec<Arc<Step>>) {
        let is_looking = self.pane == Pane::Files
            || self.page.is_some()
            || self.is_busy
            || self.pane == Pane::Steps && (self.is_zoomed || self.view.top > 0);
        let at = self.steps.cursor.unwrap_or(0);
        let old = self.steps.selected().filter(|_| is_looking || at > 0);
        let same = old.and_then(|old| steps.iter().position(|new| is_same(old, new)));
        let cursor = same.unwrap_or(at);
        let top = if self.steps.top > 0 { (self.steps.top + cursor).saturating_sub(at) } else { 0 };
        (self.steps, self.reading) = (List { items: steps, cursor: Some(cursor), top }, None);
        self.steps.advance(0);
        if !is_looking || same.is_none() {
            self.show_step();
        }
    }

    /// Whether the step has gone on since its diff was loaded.
    pub fn is_behind(&self) -> bool {
        self.steps.selected().and_then(|step| sides(step)) != self.patch.sides
    }

    pub fn show_step(&mut self) {
        if self.is_behind() {
            self.patch = Patch::new(self.steps.selected().and_then(|step| sides(step)));
        }
    }

    pub fn want(&self) -> Option<Want> {
        let bottom = self.view.top + self.view.rows;
        match &self.page {
            Some(Page::Preview { patch, .. }) => patch.want(bottom),
            _ => self.patch.want(bottom),
        }
    }

    fn question(&self) -> Option<Question> {
        let Alerts { denials, asks, .. } = &self.alerts;
        match (&self.page, self.pane) {
            _ if self.is_busy => None,
            (Some(Page::Preview { patch, .. }), _) => {
                (patch.is_listed() || !patch.files.items.is_empty()).then_some(Question::Plan)
            }
            (None, Pane::Denied) => {
                let open = |one: &&_| !self.alerts.is_granted(one);
                let denial = denials.selected().filter(open).filter(|one| one.grant.is_some())?;
                Some(Question::Grant(denial.what.clone()))
            }
            (None, Pane::Approvals) => {
                Some(Question::Call(asks.selected().filter(|ask| ask.waits(self.now))?.approval.id))
            }
            _ => None,
        }
    }

    /// After each frame. `is_seen`: it showed the question to its end.
    pub fn drawn(&mut self, is_seen: bool) {
        let question = self.question();
        if self.asked.as_ref().map(|(asked, _)| asked) != question.as_ref() {
            self.asked = question.filter(|_| is_seen).map(|question| (question, self.now));
        }
    }

    /// The question, once the user has had the time to see it.
    pub fn armed(&self) -> Option<Question> {
        let (asked, since) = self.asked.as_ref()?;
        self.question().filter(|question| question == asked && self.now.since(*since) >= GLANCE)
    }

    pub fn until_armed(&self) -> Option<Duration> {
        let (_, since) = self.asked.as_ref()?;
        GLANCE.checked_sub(self.now.since(*since)).filter(|left| !left.is_zero())
    }
}
