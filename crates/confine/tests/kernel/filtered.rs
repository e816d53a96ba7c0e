//! Sandboxes beneath somebody else's seccomp filter, as in a container.

use std::process::Command;

use sandkeep_confine::{try_seccomp, why_no_broker};

use crate::world::World;

crate::tests![
    only_an_outer_listener_rules_the_broker_out,
    without_seccomp_the_probe_says_so_and_no_command_starts,
    landlock_that_is_turned_off_is_refused_with_the_boot_parameter,
    without_close_range_a_command_still_inherits_no_descriptor,
];

/// `CALL ERRNO FLAGS`. This program then starts by installing a filter that fails that call.
const FILTER: &str = "SANDKEEP_TEST_FILTER";
/// Makes this program say what it lacks.
const PROBE: &str = "SANDKEEP_TEST_PROBE";

#[allow(unsafe_code)]
pub fn filter_if_asked() {
    if let Ok(words) = std::env::var(FILTER) {
        let numbers = Vec::from_iter(words.split(' ').map(|word| word.parse::<u32>().unwrap()));
        let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, numbers[0], 1),
            step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | numbers[1], 0),
            step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true).unwrap();
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: the kernel only reads the program and its four steps, which outlive the call.
        let result =
            unsafe { libc::syscall(libc::SYS_seccomp, mode, numbers[2], &raw const program) };
        assert!(result >= 0);
    }
    if std::env::var_os(PROBE).is_some() {
        try_seccomp().err().inspect(|error| println!("{}", error.message));
        why_no_broker().inspect(|why| println!("no broker: {why}"));
        std::process::exit(0);
    }
}

fn refusing(call: libc::c_long, errno: i32, flags: libc::c_ulong) -> (&'static str, String) {
    (FILTER, format!("{call} {errno} {flags}"))
}

fn lacks(filter: Option<(&str, String)>) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.env(PROBE, "1").envs(filter).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn only_an_outer_listener_rules_the_broker_out(_: &mut World) {
    let plain = lacks(None);
    assert_eq!(lacks(Some(refusing(libc::SYS_acct, libc::EPERM, 0))), plain);
    if !plain.is_empty() {
        return sandkeep_testkit::missing("a machine where a run can have a broker");
    }
    let listening = refusing(libc::SYS_acct, libc::EPERM, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    assert!(lacks(Some(listening)).contains("has the one seccomp listener"));
}

fn without_seccomp_the_probe_says_so_and_no_command_starts(world: &mut World) {
    let filter = refusing(libc::SYS_seccomp, libc::EPERM, 0);
    let said = lacks(Some(filter.clone()));
    assert!(said.starts_with("cannot install a seccomp filter: Operation not permitted"), "{said}");
    world.allows("touch free");
    world.env.push(filter);
    assert!(world.exec(&["touch", "ran"]).is_err());
    assert_eq!(world.host("ls work"), "free\n");
}

fn landlock_that_is_turned_off_is_refused_with_the_boot_parameter(world: &mut World) {
    world.env.push(refusing(libc::SYS_landlock_create_ruleset, libc::EOPNOTSUPP, 0));
    assert!(world.exec(&["touch", "ran"]).unwrap_err().hint.unwrap().contains("`lsm=`"));
    assert!(!world.path("work/ran").exists());
}

fn without_close_range_a_command_still_inherits_no_descriptor(world: &mut World) {
    world.host("echo secret > file");
    world.env.push(refusing(libc::SYS_close_range, libc::ENOSYS, 0));
    let script = "cat <&9 || echo closed";
    let with_file = |command: &Command| {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"exec "$@" 9< "$0""#]).arg(&*world.path("file"));
        shell.arg(command.get_program()).args(command.get_args());
        shell.envs(command.get_envs().map(|(name, value)| (name, value.unwrap())));
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    };
    assert_eq!(with_file(Command::new("sh").args(["-c", script])), "secret\n");
    assert_eq!(with_file(&world.supervisor(&["sh", "-c", script])), "closed\n");
}
