//! A web server that a world reaches under the names `a.test`, `b.test` and `c.test`.

use std::ops::Deref;
use std::process::Command;

use sandkeep_testkit::WebServer;
use sandkeep_tests::World;

pub const PINS: &str =
    "--add-host a.test=127.0.0.1 --add-host b.test=127.0.0.1 --add-host c.test=127.0.0.1";

pub struct Web(WebServer);

impl Web {
    pub fn start(w: &mut World) -> Self {
        let server = WebServer::start(&["a.test", "b.test", "c.test"]);
        w.write("../ca.pem", std::fs::read(server.ca_file()).unwrap());
        w.set("SSL_CERT_FILE", "$TOP/home/ca.pem");
        w.set("PORT", &server.port().to_string());
        Self(server)
    }

    /// Puts the server's port in the place of `PORT`.
    pub fn fill(&self, text: &str) -> String {
        text.replace("PORT", &self.port().to_string())
    }

    /// A preset with one endpoint. `more` follows its host and port.
    pub fn preset(&self, name: &str, host: &str, more: &str) -> String {
        self.fill(&format!(
            "preset: {{name: {name}}}\nnetwork_policies:\n  rule:\n    endpoints: [{{host: {host}, port: PORT{more}}}]\n"
        ))
    }

    pub fn add(&self, w: &World, name: &str, host: &str, more: &str) {
        w.write("../preset.yaml", self.preset(name, host, more));
        w.host("sandkeep policy add --from-file ../preset.yaml; rm ../preset.yaml");
    }

    /// The hosts that a run can fetch from. `flags` go before `run`'s own.
    pub fn reachable(&self, w: &World, flags: &str) -> String {
        w.try_run(&format!("{flags} {PINS}"), &self.probe()).ok().trim().to_owned()
    }

    pub fn probe(&self) -> String {
        self.fill("for h in a b c; do if curl -sfo /dev/null https://$h.test:PORT/; then printf \"$h \"; fi; done; echo")
    }

    /// Makes files for it to serve under `/files` and `/git`.
    pub fn stock(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &self.fill(script)]).current_dir(self.files()).env("HOME", self.files());
        assert!(shell.status().unwrap().success(), "{script}");
    }
}

impl Deref for Web {
    type Target = WebServer;

    fn deref(&self) -> &WebServer {
        &self.0
    }
}
