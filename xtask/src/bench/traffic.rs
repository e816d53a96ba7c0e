//! The work that goes through a run's proxy, to a server in this process.

use std::time::Instant;

use sandkeep_testkit::WebServer;

use super::lab::{Lab, Shell, Workdir, check, memory_of, text};
use super::sample::{Pair, Side, turns};
use crate::Result;

const GIB: u64 = 1 << 30;
const INSPECTED: &str = ", protocol: rest, access: full";
const REQUESTS: usize = 1000;
const PIN: [&str; 2] = ["--add-host", "a.test=127.0.0.1"];

fn serve(lab: &mut Lab) -> Result<(WebServer, Workdir)> {
    lab.raise_loopback()?;
    let (server, tree) = (WebServer::start(&["a.test"]), lab.small_tree()?);
    let workdir = lab.workdir(&tree)?.with("SSL_CERT_FILE", server.ca_file());
    Ok((server, workdir))
}

/// The seconds that curl takes for a GiB.
fn download(shell: &mut Shell, flags: &str, origin: &str) -> Result<f64> {
    let report = "'%{size_download} %{time_total}\\n'";
    let said =
        shell.ask(&format!("curl -sfo /dev/null -w {report} {flags} {origin}/bytes/{GIB}"))?;
    let (bytes, seconds) = said.split_once(' ').ok_or("curl said nothing")?;
    check(bytes.parse::<u64>()? == GIB, "the whole body came")?;
    Ok(seconds.parse()?)
}

/// Without TLS, whose cost at both ends would hide the proxy's.
pub fn tunnel(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (server, workdir) = serve(lab)?;
    let at = format!("a.test:{}", server.port());
    let mut inside =
        workdir.shell(&[&["sandkeep", "run", "--allow", &at], &PIN[..], &["--"]].concat())?;
    let (mut outside, origin, mut pair) =
        (workdir.shell(&[])?, format!("http://{at}"), Pair::default());
    for side in turns(rounds) {
        let seconds = match side {
            Side::Ours => download(&mut inside, "--proxytunnel", &origin)?,
            Side::Theirs => download(&mut outside, &format!("--resolve {at}:127.0.0.1"), &origin)?,
        };
        pair.push(side, seconds);
    }
    Ok(vec![pair])
}

/// A live run that may reach `server`. `rules` are more fields of that endpoint.
fn run_under(workdir: &Workdir, server: &WebServer, rules: &str) -> Result<Shell> {
    let (port, preset) = (server.port(), workdir.home.join("preset.yaml"));
    let endpoint = format!("{{host: a.test, port: {port}{rules}}}");
    let policy =
        format!("preset: {{name: a}}\nnetwork_policies: {{a: {{endpoints: [{endpoint}]}}}}");
    std::fs::write(&preset, policy)?;
    workdir.shell(&[&["sandkeep", "run", "--preset", text(&preset)?], &PIN[..], &["--"]].concat())
}

/// The verdicts go on record beside the requests, and the next side waits until they all are.
pub fn requests(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (server, workdir) = serve(lab)?;
    let (mut inside, mut outside) = (run_under(&workdir, &server, INSPECTED)?, workdir.shell(&[])?);
    let at = format!("a.test:{}", server.port());
    let fetch = format!("curl -sf --resolve {at}:127.0.0.1 'https://{at}/[1-{REQUESTS}]'; echo");
    let verdicts = || -> Result<usize> {
        let events = workdir.run(&["sandkeep", "events", "--type", "egress.allowed"])?.stdout;
        Ok(events.lines().filter(|event| event.contains("GET")).count())
    };
    let mut pair = Pair::default();
    for side in turns(rounds) {
        let (connections, start) = (server.connections(), Instant::now());
        let bodies = match side {
            Side::Ours => inside.ask(&fetch)?,
            Side::Theirs => outside.ask(&fetch)?,
        };
        pair.push(side, start.elapsed().as_secs_f64());
        check(bodies == "ok".repeat(REQUESTS), "every request was answered")?;
        check(server.connections() == connections + 1, "they shared one connection")?;
        while verdicts()? < pair.ours.len() * REQUESTS {
            check(start.elapsed().as_secs() < 60, "every request is on record")?;
        }
    }
    Ok(vec![pair])
}

/// Of the supervisor, after a GiB each way: through a tunnel, and then with TLS opened.
pub fn body_memory(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (server, workdir) = serve(lab)?;
    let origin = format!("https://a.test:{}", server.port());
    let measure = |rules: &str| {
        let mut pair = Pair::default();
        for _ in 0..rounds {
            let mut run = run_under(&workdir, &server, rules)?;
            download(&mut run, "", &origin)?;
            let sent =
                run.ask(&format!("head -c {GIB} /dev/zero | curl -sfT - {origin}/count; echo"))?;
            check(sent == GIB.to_string(), "the whole body went")?;
            pair.ours.push(memory_of(run.id(), "VmHWM:")?);
        }
        Ok(pair)
    };
    ["", INSPECTED].into_iter().map(measure).collect()
}

/// The live run tries the server as soon as each command has returned.
pub fn policy_change(lab: &mut Lab, rounds: u32) -> Result<Vec<Pair>> {
    let (server, workdir) = serve(lab)?;
    let port = server.port();
    let mut run = workdir.shell(&[&["sandkeep", "run"], &PIN[..], &["--"]].concat())?;
    let status = format!("curl -so /dev/null -w '%{{http_code}}\\n' http://a.test:{port}/");
    let changes = [
        ("allow", format!("a.test:{port}"), "200"),
        ("remove", format!("allow-a.test-{port}"), "403"),
    ];
    let mut pair = Pair::default();
    for (verb, what, expected) in changes.iter().cycle().take(rounds as usize) {
        pair.ours.push(workdir.run(&["sandkeep", "policy", verb, what])?.seconds);
        check(run.ask(&status)? == *expected, "the change holds")?;
    }
    Ok(vec![pair])
}
