//! A run typed at a real shell, on a terminal whose other side is the test.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use sandkeep_confine::{End, Process};

use crate::world::{SUPERVISE, World, wait_until};

crate::tests![
    the_command_has_a_terminal_of_the_users_size_and_sees_it_resized,
    ctrl_c_interrupts_the_command_and_the_shell_has_its_settings_back,
    ctrl_z_stops_the_job_and_fg_brings_it_back,
    closing_the_terminal_ends_the_run,
    a_closed_pipe_ends_the_writer,
    a_stopped_job_goes_on_in_the_background_and_gets_the_keyboard_back,
    a_command_that_polls_before_it_reads_gets_what_was_typed_and_its_end,
];

struct Shell {
    master: Option<File>,
    unread: String,
    process: Child,
}

impl Shell {
    /// At its prompt, `$RUN` runs `script` confined.
    fn open(world: &World, script: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let side = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut command = Command::new("env");
        // The tests may have been started in the background, with signals ignored.
        command.args([
            "--default-signal",
            "setsid",
            "--ctty",
            "bash",
            "--norc",
            "--noediting",
            "-i",
        ]);
        command.env("RUN", world.supervisor(&["sh", "-c", script]).get_program());
        command.env(SUPERVISE, &*world.path("control")).env("PS1", "prompt>").env("HISTFILE", "");
        let process = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let mut shell = Self { master: Some(master.into()), unread: String::new(), process };
        shell.resize(24, 80);
        shell.expect("prompt>");
        shell
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        tcsetwinsize(self.master.as_ref().unwrap(), size).unwrap();
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.master.as_ref().unwrap().write_all(keys.as_bytes()).unwrap();
        self
    }

    fn expect(&mut self, text: &str) -> &mut Self {
        wait_until(&format!("the terminal shows {text:?}"), || {
            let mut chunk = [0; 4096];
            let length = self.master.as_ref().unwrap().read(&mut chunk).unwrap_or(0);
            self.unread.push_str(&String::from_utf8_lossy(&chunk[..length]));
            self.unread.contains(text)
        });
        self.unread = self.unread.split_once(text).unwrap().1.to_owned();
        self
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the terminal shows {:?}", self.unread);
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn the_command_has_a_terminal_of_the_users_size_and_sees_it_resized(world: &mut World) {
    let mut shell = Shell::open(world, "trap 'stty size; exit' WINCH; sleep 60 & stty size; wait");
    shell.press("\"$RUN\"\n").expect("24 80").resize(50, 132);
    shell.expect("50 132").expect("prompt>");
}

fn ctrl_c_interrupts_the_command_and_the_shell_has_its_settings_back(world: &mut World) {
    let mut shell = Shell::open(world, "stty -echo; echo ready; exec sleep 60");
    shell.press("was=$(stty -g); \"$RUN\"\n").expect("ready").press("\x03").expect("prompt>");
    shell.press("[ $?$was = 130$(stty -g) ]; echo same=$?\n").expect("same=0");
    assert_eq!(world.outcome().unwrap().end, End::Signalled(2));
}

fn ctrl_z_stops_the_job_and_fg_brings_it_back(world: &mut World) {
    let script =
        "trap 'echo back-$((1 + 1))' CONT; echo ready; until read line; do :; done; echo got-$line";
    let mut shell = Shell::open(world, script);
    shell.press("\"$RUN\"\n").expect("ready").press("\x1a").expect("Stopped").expect("prompt>");
    shell.press("fg\n").expect("back-2").press("it\r").expect("got-it").expect("prompt>");
    assert_eq!(world.outcome().unwrap().end, End::Exited(0));
}

fn closing_the_terminal_ends_the_run(world: &mut World) {
    let mut shell =
        Shell::open(world, "trap 'touch hung-up; exit' HUP; sleep 60 & echo ready; wait");
    shell.press("\"$RUN\"\n").expect("ready").master = None;
    wait_until("pid 1 is gone", || !world.init().is_alive());
    assert!(world.path("work/hung-up").exists());
}

fn a_closed_pipe_ends_the_writer(world: &mut World) {
    let mut shell = Shell::open(world, "exec yes line");
    shell.press("\"$RUN\" | head -n 1; echo ${PIPESTATUS[*]}\n").expect("line\r\n141 0");
}

fn a_stopped_job_goes_on_in_the_background_and_gets_the_keyboard_back(world: &mut World) {
    let script = r#"exec perl -e '$| = 1; $SIG{CONT} = sub { print "continued\n" }; print "ready\n";
        select undef, undef, undef, 0.01 until -e "go"; print "waiting\n";
        vec($stdin, 0, 1) = 1; 1 until select(my $found = $stdin, undef, undef, undef) > 0;
        print "got-", scalar <STDIN>'"#;
    let mut shell = Shell::open(world, script);
    shell.press("\"$RUN\"\n").expect("ready").press("\x1a").expect("Stopped").expect("prompt>");
    shell.press("bg\n").expect("continued");
    world.host("touch work/go");
    shell.expect("waiting").press("fg\n").expect("\"$RUN\"\r\n");
    shell.press("it\r").expect("got-it").expect("prompt>");
    assert_eq!(world.outcome().unwrap().end, End::Exited(0));
}

fn a_command_that_polls_before_it_reads_gets_what_was_typed_and_its_end(world: &mut World) {
    let script = r#"exec perl -e 'mkdir "ready"; vec($stdin, 0, 1) = 1;
        1 until select(my $found = $stdin, undef, undef, undef) > 0; print <STDIN>'"#;
    let mut shell = Shell::open(world, script);
    shell.press(&format!("\"$RUN\" > {} 2>&1\n", world.path("output")));
    wait_until("the command has started", || world.path("work/ready").exists());
    shell.press("line\r\x04").expect("prompt>");
    assert_eq!(world.host("cat output"), "line\n");
}
