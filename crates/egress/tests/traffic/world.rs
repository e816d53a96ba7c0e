//! A scratch project, a server that goes by several names, and runs that try to reach it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use sandkeep_egress::Decision;
use sandkeep_policy::Verdict;
use sandkeep_testkit::{WebServer, missing};
use tempfile::TempDir;

use crate::supervisor::{ORDINARY_ID, Order, SUPERVISE, Wishes};

/// Both are pinned to loopback.
const NAMES: [&str; 2] = ["a.test", "b.test"];

/// Opens a WebSocket at `argv[1]`, and sends each further argument as `OPCODE:TEXT`.
const WEBSOCKET_CLIENT: &str = r#"
import os, socket, ssl, sys
port = int(os.environ['T_PORT'])
s = ssl.create_default_context().wrap_socket(socket.create_connection(('a.test', port)), server_hostname='a.test')
s.sendall(f'GET {sys.argv[1]} HTTP/1.1\r\nHost: a.test:{port}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n'
          'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n'.encode())
f = s.makefile('rb')
print(f.readline().split()[1].decode())
while f.readline().strip(): pass
for opcode, text in (message.split(':') for message in sys.argv[2:]):
    s.sendall(bytes([0x80 | int(opcode), 0xfe]) + len(text).to_bytes(2, 'big') + bytes(4) + text.encode())
    kind, size = f.read(2)
    data = f.read(int.from_bytes(f.read(2), 'big') if size == 126 else size)
    print(int.from_bytes(data[:2], 'big') if kind == 0x88 else data.decode())
"#;

/// The port of a server that gives `answer` to its first request.
pub fn answer_once(answer: &'static str) -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
        stream.write_all(answer.as_bytes()).unwrap();
    });
    port
}

pub struct World {
    pub wishes: Wishes,
    pub server: WebServer,
    _top: TempDir,
}

/// A policy of one rule. `endpoints` and `more` are YAML, in which `PORT` is the server's.
pub fn rule(endpoints: &str, more: &str) -> String {
    format!("network_policies:\n  own:\n    endpoints: [{endpoints}]\n    {more}\n")
}

pub const OPEN: &str = "{host: a.test, port: PORT}";
pub const INSPECTED: &str = "{host: a.test, port: PORT, protocol: rest, access: full}";
pub const READ_ONLY: &str = "{host: a.test, port: PORT, protocol: rest, access: read-only}";

impl World {
    /// Scripts have `$A` and `$B`, the names with the port, and `get`, a quiet `curl`.
    pub fn new(is_ordinary: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let top = fs::canonicalize(&directory).unwrap();
        let server = WebServer::start(&[&NAMES[..], &["localhost", "far.test"]].concat());
        fs::create_dir(top.join("work")).unwrap();
        fs::write(top.join("work/ws.py"), WEBSOCKET_CLIENT).unwrap();
        fs::copy(server.ca_file(), top.join("ca.pem")).unwrap();
        let switch_user = is_ordinary && rustix::process::geteuid().is_root();
        for path in [&top, &top.join("work")].into_iter().filter(|_| switch_user) {
            std::os::unix::fs::chown(path, Some(ORDINARY_ID), Some(ORDINARY_ID)).unwrap();
        }
        let pins = NAMES.map(|name| format!("{name}=127.0.0.1").parse().unwrap()).into();
        let wishes = Wishes { top, switch_user, pins, ..Wishes::default() };
        let mut world = Self { wishes, server, _top: directory };
        world.set("PATH", "/usr/bin:/bin").set("T_PORT", "PORT");
        world.set("SSL_CERT_FILE", &world.path("ca.pem").display().to_string());
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.wishes.top.join(name)
    }

    pub fn fill(&self, text: &str) -> String {
        text.replace("PORT", &self.server.port().to_string())
    }

    /// Sets a variable of the caller. Those that start with `T_` are passed in.
    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.wishes.env.insert(name.into(), self.fill(value));
        self
    }

    pub fn allow(&mut self, endpoints: &str) -> &mut Self {
        self.policy(&rule(endpoints, ""))
    }

    pub fn policy(&mut self, sections: &str) -> &mut Self {
        self.wishes.policy = self.fill(sections);
        self
    }

    /// Puts the real directory of one of the test's own programs on `PATH`, or skips the test.
    pub fn needs(&mut self, program: &str) -> bool {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let mut directories =
            [PathBuf::from("/usr/bin")].into_iter().chain(std::env::split_paths(&path));
        let Some(directory) = directories.find(|directory| directory.join(program).exists()) else {
            missing(program);
            return false;
        };
        self.add_to_path(&directory);
        true
    }

    pub fn add_to_path(&mut self, directory: &Path) {
        let path = self.wishes.env.get_mut("PATH").unwrap();
        *path = format!("{}:{path}", directory.display());
    }

    /// Runs a script unconfined, among the server's files.
    pub fn stock(&self, script: &str) {
        let mut command = Command::new("sh");
        let output =
            command.args(["-ec", &self.fill(script)]).current_dir(self.server.files()).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }

    fn supervisor(&self, script: &str) -> Command {
        let prelude = "A=a.test:$T_PORT B=b.test:$T_PORT; get() { curl -sS --max-time 60 \"$@\"; }
            code() { get -o /dev/null -w '%{http_code} ' \"$@\" || true; }";
        let wishes = Wishes { script: format!("{prelude}\n{script}"), ..self.wishes.clone() };
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env_clear().env(SUPERVISE, serde_json::to_string(&wishes).unwrap());
        command
    }

    /// The output of a script, each of whose commands must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let output = self.supervisor(script).output().unwrap();
        let [out, errors] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert!(output.status.success(), "{script}: {}\n{out}{errors}", output.status);
        out.into_owned()
    }

    #[track_caller]
    pub fn fails(&self, script: &str) {
        self.run(&format!("if ({script}); then exit 1; fi"));
    }

    pub fn decisions(&self) -> Vec<Decision> {
        serde_json::from_slice(&fs::read(self.path("decisions")).unwrap()).unwrap()
    }

    /// The last run's decisions, each as `allow a.test:PORT GET /path`.
    pub fn log(&self) -> Vec<String> {
        let line = |Decision { host, port, request, verdict, .. }| {
            let verdict = match verdict {
                Verdict::Allow(_) => "allow",
                Verdict::Audit(_) => "audit",
                Verdict::Deny(_) => "deny",
            };
            let port = port.map(|port| format!(":{port}").replace(&self.fill("PORT"), "PORT"));
            let request = request.map(|(method, path)| format!(" {method} {path}"));
            format!("{verdict} {host}{}{}", port.unwrap_or_default(), request.unwrap_or_default())
        };
        self.decisions().into_iter().map(line).collect()
    }

    pub fn start(&self, script: &str) -> Running {
        let listener = UnixListener::bind(self.path("orders")).unwrap();
        let mut command = self.supervisor(script);
        command.stderr(Stdio::null());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let orders = BufReader::new(listener.accept().unwrap().0);
        fs::remove_file(self.path("orders")).unwrap();
        Running { child, output, orders }
    }
}

pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    orders: BufReader<UnixStream>,
}

impl Running {
    /// The next line that is not empty.
    pub fn line(&mut self) -> String {
        let mut lines = self.output.by_ref().lines().map(Result::unwrap);
        lines.find(|line| !line.is_empty()).unwrap().trim_end().to_owned()
    }

    /// Lets the script past a `read`.
    pub fn go_on(&mut self) -> &mut Self {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        self
    }

    pub fn order(&mut self, order: &Order) -> String {
        writeln!(self.orders.get_ref(), "{}", serde_json::to_string(order).unwrap()).unwrap();
        self.orders.by_ref().lines().next().unwrap().unwrap()
    }

    pub fn finish(mut self) -> String {
        drop(self.child.stdin.take());
        let mut rest = String::new();
        self.output.read_to_string(&mut rest).unwrap();
        self.child.wait().unwrap();
        rest
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
