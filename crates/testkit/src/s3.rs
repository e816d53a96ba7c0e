//! A real S3 server: SeaweedFS.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use tempfile::TempDir;

use crate::{installed, missing, wait_until};

/// The flags of the server's ports. The first two are S3's own.
const PORTS: [&str; 9] = [
    "s3.port",
    "s3.port.https",
    "s3.port.grpc",
    "master.port",
    "master.port.grpc",
    "volume.port",
    "volume.port.grpc",
    "filer.port",
    "filer.port.grpc",
];

/// It has one empty bucket and one key, listens only on loopback, and ends when dropped.
pub struct S3Server {
    child: Child,
    address: Ipv4Addr,
    ports: [u16; PORTS.len()],
    directory: TempDir,
}

impl S3Server {
    pub const BUCKET: &str = "bucket";
    pub const KEY_ID: &str = "tester";
    pub const SECRET: &str = "only-for-tests";

    /// `None`, after [`missing`], if it is not installed.
    pub fn start() -> Option<Self> {
        let program = installed().join("servers/bin/weed");
        if !program.exists() {
            missing("SeaweedFS (.ci/install-servers installs it)");
            return None;
        }
        // It cannot pick its own ports. At an address of this process's own, no other test takes
        // them before it has started.
        let address = Ipv4Addr::from_bits(0x7f80_0000 | std::process::id());
        let held = PORTS.map(|_| TcpListener::bind((address, 0)).unwrap());
        let ports = held.map(|listener| listener.local_addr().unwrap().port());
        // An ordinary user reads the certificate.
        let readable = fs::Permissions::from_mode(0o755);
        let directory = tempfile::Builder::new().permissions(readable).tempdir().unwrap();
        let mut openssl = Command::new("openssl");
        openssl.args(["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]);
        openssl.args(["-nodes", "-subj", "/CN=s3", "-keyout", "key.pem", "-out", "cert.pem"]);
        openssl.args(["-addext", "basicConstraints=critical,CA:FALSE", "-addext"]);
        openssl.arg(format!("subjectAltName=IP:{address}")).current_dir(&directory);
        assert!(openssl.output().expect("starting openssl").status.success());

        let log = File::create(directory.path().join("log")).unwrap();
        let child = Command::new(program)
            .args(["server", "-s3", "-dir=.", "-master.peers=none", "-master.telemetry=false"])
            .args(["-s3.port.iceberg=0", "-s3.cert.file=cert.pem", "-s3.key.file=key.pem"])
            .args(["-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=64MiB"])
            .args([format!("-ip={address}"), format!("-ip.bind={address}")])
            .args(PORTS.iter().zip(ports).map(|(flag, port)| format!("-{flag}={port}")))
            .current_dir(&directory)
            .env_clear()
            .envs([("AWS_ACCESS_KEY_ID", Self::KEY_ID), ("AWS_SECRET_ACCESS_KEY", Self::SECRET)])
            // It would make seven volumes for the first object, and wait ten seconds for the second.
            .env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .expect("starting SeaweedFS");
        let mut server = Self { child, address, ports, directory };
        wait_until("SeaweedFS has made the bucket", || {
            let log = || fs::read_to_string(server.directory.path().join("log")).unwrap();
            assert!(matches!(server.child.try_wait(), Ok(None)), "it has exited:\n{}", log());
            std::net::TcpStream::connect((address, ports[0])).is_ok()
                && server.curl("PUT", "").status.success()
        });
        Some(server)
    }

    pub fn url(&self) -> String {
        format!("http://{}:{}", self.address, self.ports[0])
    }

    pub fn tls_url(&self) -> String {
        format!("https://{}:{}", self.address, self.ports[1])
    }

    /// The file of the certificate at [`S3Server::tls_url`], which signs itself.
    pub fn certificate(&self) -> PathBuf {
        self.directory.path().join("cert.pem")
    }

    /// The keys in the bucket, as a client other than Sandkeep's sees them.
    pub fn keys(&self) -> Vec<String> {
        let listed = self.curl("GET", "");
        assert!(listed.status.success(), "{listed:?}");
        let listing = String::from_utf8(listed.stdout).unwrap();
        listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().into()).collect()
    }

    pub fn delete(&self, key: &str) {
        assert!(self.curl("DELETE", key).status.success());
    }

    /// Ends the server as a crash would.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn curl(&self, method: &str, key: &str) -> Output {
        let mut curl = Command::new("curl");
        curl.args(["--disable", "--silent", "--fail", "--noproxy", "*", "--request", method]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user"]);
        curl.arg(format!("{}:{}", Self::KEY_ID, Self::SECRET));
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        curl.arg(format!("{}/{}/{key}", self.url(), Self::BUCKET)).output().expect("starting curl")
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        self.kill();
        // No flag moves the sockets that it makes beside its ports.
        for (flag, port) in PORTS.iter().zip(self.ports) {
            let part = flag.replace(".port", "").replace('.', "-");
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-{port}.sock"));
        }
    }
}
