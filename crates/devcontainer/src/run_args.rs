//! `runArgs`: the flags of `docker run`. Each is honoured, has no effect here, or is refused.

use sandkeep_types::{Error, Result};

use crate::json::{Node, quoted};
use crate::settings::{Settings, env_name};
use crate::variables::Variables;
use crate::{Text, TextPiece, mount};

pub fn read(words: &[Node], variables: &Variables) -> Result<Settings> {
    let (mut settings, mut words) = (Settings::default(), words.iter());
    while let Some(at) = words.next() {
        let (flag, joined) = split(at.string()?);
        let mut written = || match joined {
            Some(value) => Ok(value),
            None => words.next().ok_or_else(|| at.fault(format!("{flag} needs a value")))?.scalar(),
        };
        let mut value = || variables.fixed(at, written()?);
        let privileges = &mut settings.privileges;
        match flag {
            "--privileged" => {
                privileges.privileged = match joined {
                    None | Some("true" | "1") => true,
                    Some("false" | "0") => false,
                    Some(_) => return Err(at.fault("--privileged is true or false")),
                }
            }
            "--cap-add" => settings.add_capability(at, &value()?)?,
            "--security-opt" => settings.add_security_option(at, value()?)?,
            "--network" | "--net" => privileges.network = Some(value()?).filter(|v| v != "none"),
            "--ipc" => privileges.ipc = Some(value()?).filter(|mode| mode != "private"),
            "--device" => privileges.devices.push(value()?),
            "--group-add" => privileges.groups.push(value()?),
            "--shm-size" => privileges.shm_size = size(at, &value()?)?,
            "--memory" | "-m" => privileges.memory = size(at, &value()?)?,
            "--cpus" => privileges.nano_cpus = cpus(at, &value()?)?,
            "--user" | "-u" => settings.container_user = Some(value()?).filter(|v| !v.is_empty()),
            "--env" | "-e" => settings.container_env.push(variable(at, written()?, variables)?),
            "--mount" => settings.mounts.push(mount::of_fields(at, written()?, variables)?),
            "--volume" | "-v" => settings.mounts.push(mount::of_volume(at, &value()?, variables)?),
            "--tmpfs" => settings.mounts.push(mount::of_tmpfs(at, &value()?, variables)?),
            "--publish" | "-p" => settings.publish(at, &value()?)?,
            // Sandkeep names, starts, attaches to and removes its containers itself.
            "--name" | "--hostname" | "-h" | "--label" | "-l" => drop(written()?),
            "--init" | "--rm" | "--interactive" | "--tty" | "--detach" => {}
            "-i" | "-t" | "-d" if joined.is_none_or(|more| matches!(more, "i" | "t" | "d")) => {}
            "-i" | "-t" | "-d" => return Err(unsupported(at, at.string()?)),
            _ => return Err(unsupported(at, flag)),
        }
    }
    Ok(settings)
}

/// `--flag=value`, `-f=value` and `-fvalue`.
fn split(word: &str) -> (&str, Option<&str>) {
    match word.split_at_checked(2) {
        Some(("--", _)) => word.split_once('=').map_or((word, None), |(f, v)| (f, Some(v))),
        Some((flag, value)) if flag.starts_with('-') && !value.is_empty() => {
            (flag, Some(value.strip_prefix('=').unwrap_or(value)))
        }
        _ => (word, None),
    }
}

fn unsupported(at: &Node, flag: &str) -> Error {
    at.refuse(format!("{} is not supported", quoted(flag))).hint(match flag {
        "--add-host" => "remove it, and use `sandkeep run --add-host NAME=IP`",
        "--env-file" => "remove it, and put the variables in `containerEnv`",
        "--workdir" | "-w" => "remove it, and set `workspaceFolder`",
        "--pids-limit" => "remove it, and use `sandkeep run --pids N`",
        _ if flag.contains(' ') => "write the flag and its value as two strings, or join with `=`",
        _ => "remove it: Sandkeep accepts no flag that it would not honour",
    })
}

/// A name alone passes on the host's value.
fn variable(at: &Node, written: &str, variables: &Variables) -> Result<(String, Text)> {
    let (name, value) = match written.split_once('=') {
        Some((name, value)) => (name, variables.text(at, value)?),
        None => (written, Text(vec![TextPiece::Local(written.to_owned(), String::new())])),
    };
    Ok((env_name(at, name)?, value))
}

/// Docker counts in powers of 1024, however the unit is spelt.
fn size(at: &Node, text: &str) -> Result<Option<u64>> {
    let lower = text.to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let power = ["", "k", "m", "g", "t"].iter().zip(0..).find_map(|(unit, power)| {
        matches!(lower[number.len()..].strip_prefix(unit)?, "" | "b" | "ib").then_some(power)
    });
    let bytes = power.and_then(|power| scaled(number.trim_end(), 1024_f64.powi(power)));
    let bytes =
        bytes.ok_or_else(|| at.fault(format!("{} is no size, such as 2g", quoted(text))))?;
    Ok((bytes > 0).then_some(bytes))
}

fn cpus(at: &Node, text: &str) -> Result<Option<u64>> {
    let nanos = scaled(text, 1e9)
        .ok_or_else(|| at.fault(format!("{} is no number of CPUs, such as 1.5", quoted(text))))?;
    Ok((nanos > 0).then_some(nanos))
}

fn scaled(number: &str, unit: f64) -> Option<u64> {
    let value = (number.parse::<f64>().ok()? * unit).round();
    (0.0..i64::MAX as f64).contains(&value).then_some(value as u64)
}
