//! An interactive shell on a real terminal, through a tmux server of the world's own.

use sandkeep_testkit::wait_until;

use crate::{Process, World, quote};

const TMUX: &str = "tmux -S $TOP/tmux -f /dev/null";

pub struct Terminal<'a> {
    world: &'a World,
    _server: Process,
}

impl World {
    /// Bash in the project, 100 columns by 30 rows. `None` if a program is missing.
    pub fn terminal(&self) -> Option<Terminal<'_>> {
        if !self.has("tmux bash") {
            return None;
        }
        let terminal = Terminal { world: self, _server: self.spawn(&format!("exec {TMUX} -D")) };
        wait_until("tmux listens", || {
            self.try_host(&format!("{TMUX} -N info")).stderr.contains("no current")
        });
        let shell = "env PS1='host> ' HISTFILE= bash --norc";
        terminal.tmux(&format!("new-session -d -x 100 -y 30 {shell}"));
        terminal.wait_for("host>");
        Some(terminal)
    }
}

impl Terminal<'_> {
    /// Types `line`, and Enter.
    pub fn enter(&self, line: &str) {
        self.tmux(&format!("send-keys -l -- {} \\; send-keys Enter", quote(line)));
    }

    /// Presses keys by tmux's names for them, such as `C-c` or `Escape`.
    pub fn press(&self, keys: &str) {
        self.tmux(&format!("send-keys {keys}"));
    }

    /// Runs `command` in a second window, and shows that.
    pub fn open_window(&self, command: &str) {
        self.tmux(&format!("new-window {}", quote(command)));
    }

    pub fn switch_window(&self) {
        self.tmux("next-window");
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.tmux(&format!("resize-window -x {columns} -y {rows}"));
    }

    pub fn screen(&self) -> String {
        self.tmux("capture-pane -p -J")
    }

    /// With the escapes for its colours.
    pub fn painted(&self) -> String {
        self.tmux("capture-pane -p -e")
    }

    /// One of tmux's formats, such as `#{cursor_flag}`.
    pub fn show(&self, format: &str) -> String {
        self.tmux(&format!("display-message -p {}", quote(format)))
    }

    /// What was typed shows too, so wait for text that only the output has.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_until(&format!("the terminal shows {text:?}"), || self.screen().contains(text));
    }

    fn tmux(&self, arguments: &str) -> String {
        self.world.host(&format!("{TMUX} -N {arguments}"))
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.world.try_host(&format!("{TMUX} -N capture-pane -p")).stdout);
        }
    }
}
