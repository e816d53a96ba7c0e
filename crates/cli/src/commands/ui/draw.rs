//! Putting the state on the screen. Only the rows in view are looked at.

use std::sync::Arc;

use anstyle::{Color, Effects, Style};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{self as cell, Modifier};
use sandkeep_protocol::Undone;
use sandkeep_protocol::runtime::Step;
use sandkeep_types::{count, some_of};

use super::alerts::MAX_LISTED;
use super::keys::{HELP, PANES};
use super::list::List;
use super::patch::Patch;
use super::runs;
use super::state::{Page, Pane, Question, State, View};
use super::text::{Line, PLAIN, line, width};
use crate::commands::changes::place;
use crate::commands::log::{heading, outcome};
use crate::output::{BOLD, CYAN, DIM, RED, YELLOW};

const LEAST: (u16, u16) = (40, 12);
/// A preview lists so many files above their diffs.
const FILES_NAMED: usize = 10;

struct Canvas<'a> {
    buffer: &'a mut Buffer,
    colour: bool,
}

/// What stands beside the panes: lines that are wrapped, then a patch whose lines are not.
struct Text<'a> {
    title: String,
    head: Vec<Line>,
    patch: Option<&'a Patch>,
}

pub fn draw(buffer: &mut Buffer, state: &mut State, colour: bool) {
    let (all, mut canvas) = (buffer.area, Canvas { buffer, colour });
    if all.width < LEAST.0 || all.height < LEAST.1 {
        let plea = line(PLAIN, format!("Too small: {}x{} is the least", LEAST.0, LEAST.1));
        all.rows().zip(plea.wrapped(all.width.into())).for_each(|(row, it)| canvas.put(row, &it));
        return state.drawn(false);
    }
    let mut main = Rect { height: all.height - 2, ..all };
    if !state.has_text_alone() {
        let side = (all.width * 2 / 5).min(64);
        canvas.panes(Rect { width: side, ..main }, state);
        Rect { x: side, width: 1, ..main }.rows().for_each(|row| canvas.put(row, &line(DIM, "│")));
        main = Rect { x: side + 1, width: all.width - side - 1, ..main };
    }
    let mut view = state.view;
    let is_seen = canvas.text(main, &text(state), &mut view);
    if let Some(Page::Runs(list)) = &mut state.page {
        canvas.list(
            Rect { y: main.y + 1, height: main.height - 1, ..main },
            list,
            true,
            runs::label,
        );
    }
    state.view = view;
    state.drawn(is_seen || state.page.is_some());
    let row = |y| Rect { y, height: 1, ..all };
    canvas.put(row(all.height - 2), &status(state));
    canvas.put(row(all.height - 1), &line(CYAN, keys(state, is_seen)));
}

impl Canvas<'_> {
    fn style(&self, style: Style) -> cell::Style {
        let effects = [
            (Effects::BOLD, Modifier::BOLD),
            (Effects::DIMMED, Modifier::DIM),
            (Effects::INVERT, Modifier::REVERSED),
        ];
        let had = effects.into_iter().filter(|(effect, _)| style.get_effects().contains(*effect));
        let plain = had.fold(cell::Style::new(), |all, (_, one)| all.add_modifier(one));
        match style.get_fg_color() {
            Some(Color::Ansi(colour)) if self.colour => {
                plain.fg(cell::Color::Indexed(colour as u8))
            }
            _ => plain,
        }
    }

    fn put(&mut self, row: Rect, line: &Line) {
        self.put_from(0, row, line);
    }

    fn put_from(&mut self, left: usize, row: Rect, line: &Line) {
        let (columns, style) = (row.width.into(), self.style(line.style));
        self.buffer.set_stringn(row.x, row.y, line.clipped(left, columns), columns, style);
    }

    /// Returns the rows beneath it.
    fn title(&mut self, area: Rect, style: Style, title: &str) -> Rect {
        let rule = "─".repeat(usize::from(area.width).saturating_sub(width(title) + 3));
        self.put(area, &line(style, format!("─ {title} {rule}").trim_end()));
        Rect { y: area.y + 1, height: area.height - 1, ..area }
    }

    /// Their sizes depend on nothing but the screen's, so that no news moves a row.
    fn panes(&mut self, area: Rect, state: &mut State) {
        let (small, mut y) = ((area.height / 5).clamp(2, 8), area.y);
        let files = (area.height / 4).max(2);
        let heights = [area.height - files - 2 * small, files, small, small];
        for (number, (pane, height)) in (1..).zip(PANES.into_iter().zip(heights)) {
            let (has_focus, now) = (pane == state.pane, state.now);
            let style = if has_focus { CYAN.bold() } else { DIM };
            let title = format!("{number} {}", pane_title(state, pane));
            let rows = self.title(Rect { y, height, ..area }, style, &title);
            let alerts = &mut state.alerts;
            match pane {
                Pane::Steps => self.steps(rows, &mut state.steps, has_focus),
                Pane::Files => self.list(rows, &mut state.patch.files, has_focus, |it| it.label()),
                Pane::Denied => {
                    let mut denials = std::mem::take(&mut alerts.denials);
                    if denials.cursor.is_none() {
                        denials.top = denials.items.len();
                    }
                    self.list(rows, &mut denials, has_focus, |denial| alerts.label(denial));
                    alerts.denials = denials;
                }
                Pane::Approvals => self.list(rows, &mut alerts.asks, has_focus, |it| it.label(now)),
            }
            y += height;
        }
    }

    /// Each turn's prompt stands above its steps, and above the first row too if that is within a turn.
    fn steps(&mut self, area: Rect, steps: &mut List<Arc<Step>>, has_focus: bool) {
        let opens = |steps: &List<Arc<Step>>, at: usize, top: usize| {
            steps.items[at].turn.is_some()
                && area.height > 1
                && (at == top || steps.items[at - 1].turn != steps.items[at].turn)
        };
        let mut top = steps.window(area.height.into()).start;
        let cursor = steps.cursor.unwrap_or(top).min(steps.items.len().saturating_sub(1));
        while top < cursor
            && (top..=cursor).map(|at| 1 + usize::from(opens(steps, at, top))).sum::<usize>()
                > area.height.into()
        {
            top += 1;
        }
        let mut rows = area.rows();
        for at in (top..steps.items.len()).take(area.height.into()) {
            let step = &steps.items[at];
            if opens(steps, at, top)
                && let Some(row) = rows.next()
            {
                self.put(row, &line(CYAN, turn_heading(step).unwrap_or_default()));
            }
            let Some(row) = rows.next() else { break };
            self.item(row, &label(step), steps.cursor == Some(at), has_focus);
        }
    }

    fn item(&mut self, row: Rect, item: &Line, is_chosen: bool, has_focus: bool) {
        let mark = if is_chosen { '>' } else { ' ' };
        self.put(row, &line(item.style, format!("{mark}{}", item.text())));
        if is_chosen && has_focus {
            self.buffer.set_style(row, self.style(PLAIN.invert()));
        }
    }

    fn list<T>(
        &mut self,
        area: Rect,
        list: &mut List<T>,
        has_focus: bool,
        label: impl Fn(&T) -> Line,
    ) {
        for (row, at) in area.rows().zip(list.window(area.height.into())) {
            self.item(row, &label(&list.items[at]), list.cursor == Some(at), has_focus);
        }
    }

    /// Returns whether the end of its head has come into view.
    fn text(&mut self, area: Rect, text: &Text, view: &mut View) -> bool {
        let head: Vec<_> = text.head.iter().flat_map(|it| it.wrapped(area.width.into())).collect();
        let body = text.patch.map_or(&[][..], |patch| &patch.lines);
        let (rows, length) = (usize::from(area.height - 1), head.len() + body.len());
        (view.top, view.rows) = (view.top.min(length.saturating_sub(rows)), rows);
        let more = if text.patch.is_none_or(Patch::is_whole) { "" } else { "+" };
        let title = match length > rows {
            true => format!("{} · line {} of {length}{more}", text.title, view.top + 1),
            false => text.title.clone(),
        };
        for (row, at) in self.title(area, DIM, &title).rows().zip(view.top..length) {
            match head.get(at) {
                Some(line) => self.put(row, line),
                None => self.put_from(view.left, row, &body[at - head.len()]),
            }
        }
        head.len() <= view.top + rows
    }
}

fn pane_title(state: &State, pane: Pane) -> String {
    let State { steps, patch, alerts, .. } = state;
    let place = |cursor: Option<usize>| cursor.map(|at| format!("{}/", at + 1)).unwrap_or_default();
    match pane {
        Pane::Steps => format!("Steps {}{}", place(steps.cursor), steps.items.len()),
        Pane::Files => {
            let cursor = patch.files.selected().and(patch.files.cursor);
            format!("Files {}{}", place(cursor), patch.file_count())
        }
        Pane::Denied if alerts.has_more_denials => format!("Denied, the last {MAX_LISTED}"),
        Pane::Denied => format!("Denied {}", alerts.denials.items.len()),
        Pane::Approvals => format!("Approvals {}", alerts.waiting(state.now)),
    }
}

fn turn_heading(step: &Step) -> Option<String> {
    Some(format!("turn {}: {}", step.turn?, step.prompt.as_deref().unwrap_or_default()))
}

fn label(step: &Step) -> Line {
    let [version, command, _] = heading(step);
    let (style, remark) = match step.undone {
        Undone::Yes => (DIM, "(undone) "),
        Undone::Partly => (PLAIN, "(partly undone) "),
        Undone::No if !step.claimed => (DIM, "(unclaimed) "),
        Undone::No if step.version.is_none() => (YELLOW, ""),
        Undone::No if let Some(outcome) = outcome(step) => {
            return line(RED, format!("{version} ({outcome}) {command}"));
        }
        Undone::No if step.exit_code.is_some_and(|code| code != 0) => (RED, ""),
        Undone::No => (PLAIN, ""),
    };
    line(style, format!("{version} {remark}{command}"))
}

fn text(state: &State) -> Text<'_> {
    let plain = |title: &str, head| Text { title: title.to_owned(), head, patch: None };
    let hint = |text: &str| vec![line(DIM, text)];
    let alerts = &state.alerts;
    match (&state.page, state.pane) {
        (Some(Page::Help), _) => plain("Keys", HELP.lines().map(|it| line(PLAIN, it)).collect()),
        (Some(Page::Runs(list)), _) if list.items.is_empty() => {
            plain("Runs and forks", hint("No run is live, and there is no fork."))
        }
        (Some(Page::Runs(_)), _) => plain("Runs and forks", Vec::new()),
        (Some(Page::Failure(error)), _) => {
            let hint = error.hint.iter().map(|hint| line(CYAN, format!("hint: {hint}")));
            plain("That failed", [line(RED, &error.message)].into_iter().chain(hint).collect())
        }
        (Some(Page::Preview { plan, patch, is_second }), _) => {
            let again = "Nothing was done, since the files changed meanwhile. Look again.";
            let mut head = Vec::from_iter(is_second.then(|| line(YELLOW, again)));
            head.push(line(BOLD, format!("{}? It would change:", plan.reversal)));
            head.extend(patch.files.items.iter().take(FILES_NAMED).map(|file| file.label()));
            if patch.files.items.len() > FILES_NAMED {
                head.push(line(BOLD, format!("and more: {} files in all", patch.file_count())));
            }
            head.extend(plan.remarks.iter().map(|remark| line(YELLOW, remark)));
            head.push(line(PLAIN, ""));
            Text { title: "Preview".into(), head, patch: Some(patch) }
        }
        (None, Pane::Denied) => match (alerts.denials.selected(), alerts.denials.items.len()) {
            (Some(denial), _) => plain("Denial", alerts.details(denial)),
            (None, 0) => plain("Denial", hint("Nothing has been denied.")),
            (None, _) => plain("Denial", hint("Choose one with ↓.")),
        },
        (None, Pane::Approvals) => match (alerts.asks.selected(), alerts.asks.items.len()) {
            (Some(ask), _) => plain("Approval", ask.details(state.now)),
            (None, 0) => plain("Approval", hint("No call waits for approval.")),
            (None, _) => plain("Approval", hint("Choose one with ↓.")),
        },
        (None, pane) => match (state.steps.selected(), state.reading) {
            (Some(step), _) => Text {
                title: if state.is_behind() { "Diff, as it was" } else { "Diff" }.into(),
                head: if pane == Pane::Steps { about(step, &state.patch) } else { Vec::new() },
                patch: Some(&state.patch),
            },
            (None, Some(read)) => plain("Diff", hint(&format!("Reading the steps: {read}"))),
            (None, None) => plain("Diff", hint("No step yet. `sandkeep run -- CMD` makes one.")),
        },
    }
}

fn about(step: &Step, patch: &Patch) -> Vec<Line> {
    let [version, command, facts] = heading(step);
    let mut lines = vec![line(BOLD, format!("{version} {command}")), line(DIM, facts)];
    lines.extend(turn_heading(step).map(|text| line(CYAN, text)));
    lines.extend(step.container.iter().map(|path| line(YELLOW, format!("M {}", place(path)))));
    if !step.set_aside.is_empty() {
        lines.push(line(YELLOW, format!("set aside: {}", some_of(&step.set_aside))));
    }
    lines.push(line(PLAIN, ""));
    if patch.sides.is_some() && patch.is_listed() && patch.files.items.is_empty() {
        lines.push(line(DIM, "No file changed."));
    }
    lines
}

fn status(state: &State) -> Line {
    match (&state.notice, state.alerts.waiting(state.now)) {
        _ if state.is_busy => line(YELLOW, "Working…"),
        (_, waiting @ 1..) if state.pane != Pane::Approvals => {
            line(YELLOW.bold(), format!("{} to approve: press 4", count(waiting, "call")))
        }
        (Some(notice), _) => notice.clone(),
        (None, _) => line(DIM, format!("sandbox {}", state.name)),
    }
}

/// The keys that work now, the rarest last.
fn keys(state: &State, is_seen: bool) -> String {
    let waits = state.alerts.asks.selected().is_some_and(|ask| ask.waits(state.now));
    let own = match (&state.page, state.armed(), state.pane) {
        (Some(_), Some(_), _) => return "y do it  n cancel  ↑↓ Space scroll".into(),
        (Some(Page::Preview { .. }), ..) => return "         n cancel  ↑↓ Space scroll".into(),
        (Some(Page::Runs(_)), ..) => {
            return "Enter attach, or open  o open its sandbox  Esc back".into();
        }
        (Some(_), ..) => return "Esc back".into(),
        (_, Some(Question::Call(_)), _) => "a allow  d deny  ",
        (_, Some(_), _) => "a allow  ",
        (.., Pane::Steps) if state.steps.selected().is_some_and(|step| step.turn.is_some()) => {
            "u undo step  t undo turn  w rewind  r redo  "
        }
        (.., Pane::Steps) => "u undo step  r redo  ",
        (.., Pane::Files) => "u undo file  r redo  ",
        _ if !is_seen => "Space read on  ",
        _ if waits => "         d deny  ",
        _ => "",
    };
    let moves = if state.is_zoomed {
        "↑↓←→ scroll  Esc back"
    } else {
        "Tab pane  Space scroll  Enter zoom"
    };
    format!("{own}p runs  ? keys  q quit  {moves}")
}
