//! Keys and news in, screens out. `screens/` has each as text, which `UPDATE=1` writes anew.

use std::sync::Arc;
use std::time::Duration;

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::style::Color;
use sandkeep_operations::changes::Fate;
use sandkeep_patch::{Kind, PatchSide, write_patch};
use sandkeep_protocol::event::{ApprovalSettled, Data, EgressDenied, Settlement};
use sandkeep_protocol::policy::Revision;
use sandkeep_protocol::runtime::Step;
use sandkeep_protocol::snapshot::Change;
use sandkeep_protocol::{Dir, Undone};
use sandkeep_types::{ApprovalId, Digest, Error, RelPath, RunId, SandboxId, Timestamp, Version};
use serde_json::{from_value, json};

use super::alerts::MAX_LISTED;
use super::draw::draw;
use super::orders::{Order, Plan, Reversal};
use super::patch::{File, Loaded, Part, Want, body};
use super::state::{Flow, GLANCE, News, State};
use super::text::{PLAIN, line};

const RUN: RunId = RunId([0xab; 8]);

fn trees(number: u64) -> [Dir; 2] {
    [number, number + 1].map(|at| Dir {
        mode: 0o755,
        listing: Digest::of(&at.to_le_bytes()),
        holds: Default::default(),
        attributes: None,
    })
}

fn step(version: u64, argument: &str) -> Step {
    static START: std::sync::LazyLock<std::time::SystemTime> =
        std::sync::LazyLock::new(|| std::time::SystemTime::now() - Duration::from_secs(11_000));
    Step {
        turn: None,
        prompt: None,
        outcome: Default::default(),
        rules: None,
        run: RUN,
        command: vec!["claude".into()],
        tool: Some("Bash".into()),
        argument: Some(argument.into()),
        started_at: (*START).into(),
        from: Version(version - 1),
        version: Some(Version(version)),
        claimed: true,
        writer_unknown: false,
        undone: Undone::No,
        trees: Some(trees(version)),
        exit_code: Default::default(),
        set_aside: Default::default(),
        denied: Default::default(),
        denied_tools: Default::default(),
        scope: Default::default(),
        container: Default::default(),
        not_covered: Vec::new(),
    }
}

fn patch(old: &str, new: &str) -> Vec<u8> {
    let (mut patch, [old, new]) = (
        Vec::new(),
        [old, new].map(|it| Some(PatchSide { kind: Kind::File, content: it.as_bytes() })),
    );
    write_patch(&mut patch, b"file", old, new);
    patch
}

/// A screen on which every step changed the same files.
struct Bench {
    state: State,
    files: Vec<String>,
    /// How many files' text it has asked for.
    loads: usize,
}

impl Bench {
    fn empty() -> Self {
        let files = ["src/main.rs", "odd\x1b[2Jname"].map(String::from).into();
        Self { state: State::new("app".parse().unwrap(), Timestamp::now()), files, loads: 0 }
    }

    fn new() -> Self {
        let mut bench = Self::empty();
        let undone = Step { undone: Undone::Yes, ..step(3, "rm -r \x1b]0;docs") };
        bench.steps([step(4, "cargo fmt --all -- --config use_small_heuristics=Max"), undone]);
        bench
    }

    fn hear(&mut self, news: News) {
        self.state.hear(news).unwrap();
        self.settle();
    }

    fn steps(&mut self, steps: impl IntoIterator<Item = Step>) {
        self.hear(News::Steps(steps.into_iter().map(Arc::new).collect()));
    }

    fn settle(&mut self) {
        self.buffer(80, 24, true);
        while let Some(want) = self.state.want() {
            let file = |name: &String| {
                let path = RelPath::new(name).unwrap();
                let change = Some(Change { path: path.clone(), old: None, new: None });
                File { path, fate: Fate::Modified, change, folded: None }
            };
            let loaded = match &want {
                Want(_, Part::Files { .. }) => {
                    Loaded::Files(self.files.iter().map(file).collect(), None)
                }
                Want(_, Part::Text(file)) => {
                    self.loads += 1;
                    let new =
                        format!("fn main() {{\n\tring(\"\x07\");\n// {}\n}}\n", "long ".repeat(12));
                    let text = body(&patch("fn main() {\nold();\n}\n", &new));
                    Loaded::Text([vec![file.label()], text, vec![line(PLAIN, "")]].concat())
                }
            };
            self.state.hear(News::Loaded(Box::new(want), Ok(loaded))).unwrap();
        }
        self.buffer(80, 24, true);
    }

    /// Returns the last order. `\n` is Enter.
    fn press(&mut self, keys: &str) -> Option<Order> {
        let mut order = None;
        for key in keys.chars().map(|c| if c == '\n' { KeyCode::Enter } else { KeyCode::Char(c) }) {
            if let Flow::Order(given) = self.state.press(key.into()) {
                order = Some(given);
            }
            self.settle();
        }
        order
    }

    fn wait(&mut self, time: Duration) {
        self.state.now = self.state.now.after(time);
        self.settle();
    }

    fn deny(&mut self, host: &str, grantable: bool) {
        let (reason, hint) = (format!("no rule allows {host}:443"), "ask an administrator");
        let denial = json!({ "reason": reason, "hint": hint, "grantable": grantable });
        let egress =
            json!({ "run": RUN, "host": host, "port": 443, "denial": denial, "audited": false });
        self.hear(News::Event(
            Data::EgressDenied(EgressDenied(from_value(egress).unwrap())).into(),
        ));
    }

    fn ask(&mut self, number: u8, commands: &[&str]) {
        let approval = json!({
            "id": ApprovalId([number; 6]), "sandbox_id": SandboxId([1; 12]), "sandbox": "app",
            "agent": "claude", "tool": "Bash", "argument": commands.join(" && "),
            "commands": commands, "rule": { "layer": "team", "rule": "tools.ask: git push" },
            "reason": "Pushes are public", "expires_at": self.state.now.after(Duration::from_secs(45)),
        });
        self.hear(News::Event(Data::ApprovalRequested(from_value(approval).unwrap()).into()));
    }

    fn preview(&mut self) {
        let Some(Order::Preview(reversal)) = self.press("u") else { panic!("no preview") };
        let remarks = vec!["left as it is, since your own tools would run it: .envrc".into()];
        self.hear(News::Planned(Plan { reversal, trees: trees(90), remarks }));
    }

    fn buffer(&mut self, columns: u16, rows: u16, colour: bool) -> Buffer {
        let mut terminal = Terminal::new(TestBackend::new(columns, rows)).unwrap();
        terminal.draw(|frame| draw(frame.buffer_mut(), &mut self.state, colour)).unwrap();
        terminal.backend().buffer().clone()
    }

    fn screen(&mut self, columns: u16, rows: u16) -> String {
        let buffer = self.buffer(columns, rows, true);
        let row = |y| String::from_iter((0..columns).map(|x| buffer[(x, y)].symbol()));
        (0..rows).map(|y| row(y).trim_end().to_owned() + "\n").collect()
    }

    /// At 80 by 24. It must also survive every awkward size.
    #[track_caller]
    fn shows(&mut self, name: &str) {
        let path = format!("{}/src/commands/ui/screens/{name}.txt", env!("CARGO_MANIFEST_DIR"));
        let screen = self.screen(80, 24);
        if std::env::var_os("UPDATE").is_some() {
            std::fs::write(&path, &screen).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == screen, "{name} is now:\n{screen}");
        for columns in [0, 1, 39, 40, 41, 300] {
            for rows in [0, 1, 11, 12, 13, 90] {
                assert_eq!(self.screen(columns, rows).lines().count(), usize::from(rows));
            }
        }
    }

    fn row_of_cursor(&mut self, label: &str) -> usize {
        let screen = self.screen(80, 24);
        screen.lines().position(|row| row.starts_with(&format!(">{label}"))).expect(&screen)
    }
}

fn allowed_host(order: Option<Order>) -> Option<String> {
    order.map(|order| if let Order::Allow(grant) = order { grant.to.to_string() } else { panic!() })
}

#[test]
fn before_any_step_it_says_what_it_waits_for() {
    let mut bench = Bench::empty();
    bench.hear(News::Reading(2000));
    bench.shows("reading");
    bench.steps([]);
    assert!(bench.press("ju2ju3ja4jad1").is_none());
    bench.shows("empty");
    assert_eq!(bench.screen(20, 3), "Too small: 40x12 is\nthe least\n\n");
}

#[test]
fn steps_files_and_the_zoomed_diff_show_with_control_characters_escaped() {
    let mut bench = Bench::new();
    bench.shows("steps");
    bench.press("2j");
    bench.shows("files");
    bench.press("\n");
    bench.shows("zoomed");
    bench.press("?");
    bench.shows("help");
}

#[test]
fn colour_can_be_declined_and_the_cursor_still_shows() {
    let mut bench = Bench::new();
    let is_coloured = |buffer: Buffer| buffer.content.iter().any(|cell| cell.fg != Color::Reset);
    assert!(is_coloured(bench.buffer(80, 24, true)) && !is_coloured(bench.buffer(80, 24, false)));
    assert_eq!(bench.buffer(80, 24, false)[(0, 1)].symbol(), ">");
}

#[test]
fn an_undo_is_previewed_and_needs_a_yes_that_came_after_the_preview() {
    let mut bench = Bench::new();
    bench.press("2");
    bench.preview();
    assert!(bench.press("y").is_none());
    bench.wait(GLANCE);
    bench.shows("preview");
    let Some(Order::Confirm(plan)) = bench.press("y") else { panic!("not confirmed") };
    let file = RelPath::new("src/main.rs").ok();
    assert_eq!(plan.reversal, Reversal::Undo { step: Version(4), file, unclaimed: false });
    assert!(bench.press("y").is_none());

    bench.hear(News::Planned(Plan { trees: trees(91), ..plan }));
    assert!(bench.press("y").is_none() && bench.screen(80, 24).contains("Nothing was done"));
    bench.wait(GLANCE);
    assert!(bench.press("ny").is_none());
    bench.hear(News::Failed(Error::conflict("a later change conflicts in a").hint("settle it")));
    bench.shows("failure");
}

#[test]
fn a_step_that_its_version_does_not_name_is_not_undone() {
    let mut bench = Bench::empty();
    let open = Step { version: None, ..step(5, "make") };
    let idle = Step { from: Version(4), ..step(4, "ls") };
    bench.steps([open, idle, step(4, "second"), step(4, "first")]);
    for (keys, why) in [("u", "still running"), ("ju", "changed nothing"), ("jju", "Another step")]
    {
        assert!(bench.press(keys).is_none() && bench.screen(80, 24).contains(why), "{why}");
    }
    assert!(matches!(bench.press("ku"), Some(Order::Preview(_))));
}

#[test]
fn the_cursor_follows_new_steps_only_from_the_newest() {
    let mut bench = Bench::empty();
    let upto = |last| (2..=last).rev().map(|version| step(version, "make"));
    bench.steps(upto(9_999));
    bench.steps(upto(10_000));
    assert_eq!(bench.row_of_cursor("v10000"), 1);
    bench.press("Gk");
    let row = bench.row_of_cursor("v3 ");
    bench.steps(upto(10_050));
    assert_eq!(bench.row_of_cursor("v3 "), row);
}

#[test]
fn only_the_files_near_the_view_are_loaded_and_what_is_cut_says_so() {
    let mut bench = Bench::empty();
    bench.files = (0..5000).map(|number| format!("file{number}")).collect();
    bench.steps([step(2, "make")]);
    let at_first = bench.loads;
    bench.press("     ");
    assert!(at_first < 40 && at_first < bench.loads, "{at_first}");
    bench.press("2G");
    assert!(bench.loads < 80 && bench.screen(80, 24).contains("│M file4999"));

    let lines = body(&patch("", &("x".repeat(2500) + &"\nline".repeat(20_100) + "\n")));
    assert!(lines[1].text().ends_with("x [and 501 more bytes]"));
    assert_eq!(lines.last().unwrap().text(), "cut: `sandkeep diff` has 102 more lines");
}

#[test]
fn a_denial_is_allowed_with_one_key_unless_no_grant_can() {
    let mut bench = Bench::new();
    bench.deny("barred\x1b.test", false);
    bench.deny("a.test", true);
    bench.deny("a.test", true);
    bench.press("3");
    bench.wait(GLANCE);
    bench.shows("denial");
    let Some(Order::Allow(grant)) = bench.press("a") else { panic!("not allowed") };
    assert_eq!(grant.layer.name.as_str(), "allow-a.test-443");
    bench.hear(News::Event(Data::PolicyChanged(Revision::of(vec![grant.layer])).into()));
    bench.hear(News::Done("Allowed a.test:443".into()));
    bench.shows("allowed");
    bench.press("k");
    bench.wait(GLANCE);
    assert!(bench.press("a").is_none());
    bench.shows("barred");
}

#[test]
fn a_flood_of_denials_moves_neither_the_cursor_nor_its_row() {
    let mut bench = Bench::new();
    ["a.test", "b.test", "seen.test"].into_iter().for_each(|host| bench.deny(host, true));
    bench.press("3");
    let row = bench.row_of_cursor("seen.test");
    bench.deny("a.test", true);
    (0..MAX_LISTED - 3).for_each(|number| bench.deny(&format!("{number}.test"), true));
    assert_eq!(bench.row_of_cursor("seen.test"), row);
    (0..9).for_each(|number| bench.deny(&format!("more{number}.test"), true));
    assert!(bench.screen(80, 24).contains("the last 200"));
    bench.wait(GLANCE);
    assert_eq!(allowed_host(bench.press("a")).unwrap(), "seen.test:443");
}

#[test]
fn what_came_just_before_the_key_or_is_off_the_screen_is_not_allowed() {
    let mut bench = Bench::new();
    bench.press("3");
    bench.deny("first.test", true);
    bench.wait(GLANCE);
    assert!(bench.press("a").is_none());
    bench.deny("sudden.test", true);
    assert!(bench.press("3a").is_none());
    bench.wait(GLANCE);
    assert!(bench.press("ka").is_none());

    bench.state.press(KeyCode::Char('j').into());
    bench.buffer(10, 3, true);
    bench.state.now = bench.state.now.after(GLANCE);
    assert!(bench.press("a").is_none());
    bench.wait(GLANCE);
    assert_eq!(allowed_host(bench.press("a")).unwrap(), "sudden.test:443");
}

#[test]
fn an_approval_that_is_settled_elsewhere_does_not_pass_the_cursor_on() {
    let mut bench = Bench::new();
    bench.ask(1, &["make", "git push"]);
    bench.ask(2, &["git push --force"]);
    bench.shows("waiting");
    bench.press("4");
    bench.wait(GLANCE);
    bench.shows("approval");
    let settled = ApprovalSettled { id: ApprovalId([1; 6]), settlement: Settlement::Denied };
    bench.hear(News::Event(Data::ApprovalSettled(settled).into()));
    bench.wait(GLANCE);
    assert!(bench.press("ad").is_none());
    bench.press("j");
    bench.wait(GLANCE);
    assert!(matches!(
        bench.press("a"),
        Some(Order::Settle { id: ApprovalId([2, ..]), allow: true })
    ));
}

#[test]
fn a_long_call_can_be_denied_at_once_but_allowed_only_when_read_to_its_end() {
    let mut bench = Bench::new();
    bench.ask(1, &["git push origin a-branch"; 20]);
    bench.press("4");
    bench.wait(GLANCE);
    assert!(bench.press("a").is_none() && bench.screen(80, 24).contains("Space read on"));
    assert!(matches!(bench.press("d"), Some(Order::Settle { allow: false, .. })));
    bench.hear(News::Done(String::new()));
    bench.press(" ");
    bench.wait(GLANCE);
    assert!(matches!(bench.press("a"), Some(Order::Settle { allow: true, .. })));
    bench.hear(News::Done(String::new()));
    bench.wait(Duration::from_secs(45));
    assert!(bench.press("ad").is_none() && bench.screen(80, 24).contains(">expired"));
}

#[test]
fn each_key_that_moves_has_one_that_moves_back() {
    use KeyCode::{BackTab, Char, Enter, Esc, PageDown, PageUp, Tab};
    let mut bench = Bench::new();
    bench.files = (0..30).map(|number| format!("file{number}")).collect();
    bench.steps((5..40).rev().map(|version| step(version, "make")));
    bench.press("g");
    // The top row counts the lines that have been loaded so far.
    let look = |bench: &mut Bench| bench.screen(80, 24).split_once('\n').unwrap().1.to_owned();
    let start = look(&mut bench);
    let letters = ["Gg", "JK", " b", "lh"].map(|pair| pair.chars().map(Char).collect());
    for pair in
        [vec![PageDown, PageUp], vec![Tab, BackTab], vec![Enter, Esc]].into_iter().chain(letters)
    {
        let screens = Vec::from_iter(pair.iter().map(|key| {
            bench.state.press((*key).into());
            bench.settle();
            look(&mut bench)
        }));
        assert!(screens[0] != start && screens[1] == start, "{pair:?}:\n{}", screens[1]);
    }
}
