//! Which port a program will connect to, told from its command line, since a lookup names none.

use sandkeep_policy::{Host, parse_port};

const CLIENTS: [(&str, u16); 8] = [
    ("mariadb", 3306),
    ("mongosh", 27017),
    ("mysql", 3306),
    ("pg_dump", 5432),
    ("psql", 5432),
    ("redis-cli", 6379),
    ("ssh", 22),
    ("telnet", 23),
];
const SCHEMES: [(&str, u16); 7] = [
    ("git", 9418),
    ("http", 80),
    ("mongodb", 27017),
    ("mysql", 3306),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("redis", 6379),
];

pub fn program_of(command: &[String]) -> &str {
    command.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

pub fn wanted_port(command: &[String], host: &Host) -> Option<u16> {
    let name = host.name()?;
    let known = |table: &[(&str, u16)], key: &str| {
        table.iter().find(|(listed, _)| *listed == key).map(|(_, port)| *port)
    };
    let number = |text: &str| parse_port(text.split(|c: char| !c.is_ascii_digit()).next()?).ok();
    let at = command.iter().position(|word| word.contains(name));
    let around = at.and_then(|at| command[at].split_once(name));
    let option = || {
        command
            .windows(2)
            .find(|pair| matches!(&*pair[0], "-p" | "-P" | "--port"))
            .and_then(|pair| parse_port(&pair[1]).ok())
    };
    let client = known(&CLIENTS, program_of(command));
    around
        .and_then(|(_, rest)| number(rest.strip_prefix(':')?))
        .or_else(|| parse_port(command.get(at? + 1)?).ok().filter(|_| around == Some(("", ""))))
        .or_else(|| client.and_then(|_| option()))
        .or(client)
        .or_else(|| known(&SCHEMES, around?.0.split_once("://")?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_ways_to_name_a_port_are_read() {
        for (line, port) in [
            ("nc -z db.test 7000", Some(7000)),
            ("tool redis://u@db.test:7001/0", Some(7001)),
            ("tool postgres://db.test/a", Some(5432)),
            ("/usr/bin/ssh -p 2222 git@db.test ls", Some(2222)),
            ("psql -h db.test", Some(5432)),
            ("getent hosts db.test", None),
            ("tool -p 3", None),
        ] {
            assert_eq!(
                wanted_port(
                    &Vec::from_iter(line.split(' ').map(Into::into)),
                    &"db.test".parse().unwrap()
                ),
                port,
                "{line}"
            );
        }
    }
}
