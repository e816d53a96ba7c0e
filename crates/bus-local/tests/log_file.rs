//! The log as a file: its owner, its format, damage, a crash and a full disk.

#![cfg(test)]

use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use sandkeep_bus::conformance::{EVENTS, append, replayed, subject};
use sandkeep_bus::{Bus, Expect};
use sandkeep_bus_local::LocalBus;
use sandkeep_types::{Error, ErrorKind};

/// Set in a test's own child process, to the directory that it is to use.
const CHILD: &str = "SANDKEEP_TEST_CHILD";

/// Makes `command`, which ends in this program, run the calling test again as a child.
fn rerun<'a>(command: &'a mut Command, directory: &Path) -> &'a mut Command {
    let thread = std::thread::current();
    command.args(["--exact", "--nocapture", thread.name().unwrap()]).env(CHILD, directory)
}

fn refusal(log: &Path) -> Error {
    LocalBus::open(log).err().unwrap()
}

#[test]
fn a_log_is_private_and_has_one_owner_at_a_time() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("new/log");
    let bus = LocalBus::open(&log).unwrap();
    assert_eq!(fs::metadata(&log).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(refusal(&log).kind, ErrorKind::Conflict);
    drop(bus);
    assert!(LocalBus::open(&log).is_ok());
}

#[test]
fn a_log_of_a_newer_format_is_refused_with_the_cure() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let database = redb::Database::create(&log).unwrap();
    let transaction = database.begin_write().unwrap();
    let numbers = redb::TableDefinition::<&str, u64>::new("numbers");
    transaction.open_table(numbers).unwrap().insert("format", 2).unwrap();
    transaction.commit().unwrap();
    drop(database);
    let error = refusal(&log);
    assert_eq!(error.kind, ErrorKind::Refused);
    assert!(error.message.contains("format 2") && error.hint.unwrap().contains("newer"));
}

#[test]
fn a_damaged_log_is_reported_and_left_as_it_is() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    drop(LocalBus::open(&log).unwrap());
    let whole = fs::read(&log).unwrap();
    for damaged in [&[][..], &[b'x'; 10_000], &whole[..100], &whole[..whole.len() / 2]] {
        fs::write(&log, damaged).unwrap();
        let error = refusal(&log);
        assert_eq!(error.kind, ErrorKind::Damaged, "{} bytes: {error}", damaged.len());
        assert!(fs::read(&log).unwrap() == damaged);
    }
}

#[tokio::test]
async fn a_large_log_that_was_found_damaged_stays_refused() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let bus = LocalBus::open(&log).unwrap();
    for _ in 0..34 {
        bus.append(&subject("evt.a"), vec![b'x'; 1_000_000].into(), Expect::Any).await.unwrap();
    }
    bus.check_log().await.unwrap();
    let whole = fs::read(&log).unwrap();
    let at = whole.chunks(4096).position(|page| page == [b'x'; 4096]).unwrap() * 4096;
    let write =
        |byte| fs::File::options().write(true).open(&log).unwrap().write_at(byte, at as u64);
    write(b"y").unwrap();
    assert_eq!(bus.check_log().await.unwrap_err().kind, ErrorKind::Damaged);
    assert_eq!(refusal(&log).kind, ErrorKind::Damaged);
    write(b"x").unwrap();
    LocalBus::open(&log).unwrap();
}

#[tokio::test]
async fn an_acknowledged_event_outlasts_a_killed_process() {
    if let Some(directory) = env::var_os(CHILD) {
        let bus = LocalBus::open(&Path::new(&directory).join("log")).unwrap();
        loop {
            println!("\nappended {}", append(&bus, "evt.a").await);
        }
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    let mut child = rerun(&mut command, directory.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let got_there = lines.any(|line| line.unwrap() == "appended 50");
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(got_there);
    let bus = LocalBus::open(&directory.path().join("log")).unwrap();
    let newest = append(&bus, "evt.a").await.0;
    assert!(newest > 50);
    assert_eq!(replayed(&bus, EVENTS, 1).await, Vec::from_iter(1..=newest));
}

#[tokio::test]
async fn a_full_disk_stops_appends_only_until_there_is_space() {
    if let Some(disk) = env::var_os(CHILD) {
        return fill_and_free(disk.into()).await;
    }
    let directory = tempfile::tempdir().unwrap();
    let on_small_disk = |program: &Path| {
        let mut command = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=8m small "$0" && exec "$@""#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script]);
        command.arg(directory.path()).arg(program);
        command
    };
    if !on_small_disk(Path::new("true")).output().is_ok_and(|output| output.status.success()) {
        return sandkeep_testkit::missing("unshare and user namespaces, for a small disk");
    }
    let mut command = on_small_disk(&env::current_exe().unwrap());
    let output = rerun(&mut command, directory.path()).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("1 passed"), "{said}");
}

async fn fill_and_free(disk: PathBuf) {
    let bus = LocalBus::open(&disk.join("log")).unwrap();
    append(&bus, "evt.a").await;
    fs::write(disk.join("filler"), vec![1; 8 << 20]).unwrap_err();
    let on = subject("evt.a");
    for _ in 0..3 {
        let error = bus.append(&on, vec![1; 500_000].into(), Expect::Any).await.unwrap_err();
        assert!(error.hint.as_ref().is_some_and(|hint| hint.contains("free some")), "{error:?}");
        assert_eq!(replayed(&bus, EVENTS, 1).await, [1]);
    }
    fs::remove_file(disk.join("filler")).unwrap();
    bus.append(&on, vec![1; 500_000].into(), Expect::Any).await.unwrap();
    drop(bus);
    sandkeep_testkit::wait_until("the writer lets go", || {
        LocalBus::open(&disk.join("log")).is_ok()
    });
    assert_eq!(replayed(&LocalBus::open(&disk.join("log")).unwrap(), EVENTS, 1).await, [1, 2]);
}
