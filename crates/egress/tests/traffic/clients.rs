//! Everyday programs reach an allowed server over inspected TLS, and are named when denied.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::world::{READ_ONLY, World};

crate::tests![
    git_clones,
    node_fetches,
    python_verifies_strictly,
    java_connects,
    npm_installs_a_scoped_package,
    pip_downloads,
    cargo_fetches,
    a_self_signed_server_is_trusted_when_it_is_the_callers_ca,
];

/// `script` reaches the host and port in `$AT`.
#[track_caller]
fn check(world: &mut World, endpoint: &str, script: &str) -> String {
    world.allow(endpoint).fails(&format!("AT=$B; {script}"));
    assert!(world.log().iter().any(|line| line.starts_with("deny b.test")), "{:?}", world.log());
    let output = world.run(&format!("AT=$A; {script}"));
    assert!(world.log().iter().any(|line| line.starts_with("allow a.test:PORT GET")));
    output
}

fn git_clones(world: &mut World) {
    if world.needs("git") {
        world.stock(
            "git init -q repo; cd repo; echo content > file; git add .
            git -c user.name=a -c user.email=a@a.test commit -qm a",
        );
        let fetching = "{host: a.test, port: PORT, protocol: rest, rules: [
            {allow: {method: GET, path: '/**'}}, {allow: {method: POST, path: '/**/git-upload-pack'}}]}";
        assert_eq!(
            check(world, fetching, "git clone -q https://$AT/git/repo && cat repo/file"),
            "content\n"
        );
        world.fails("git -C repo push origin HEAD:refs/heads/new");
        assert_eq!(world.log().pop().unwrap(), "deny a.test:PORT POST /git/repo/git-receive-pack");
    }
}

fn node_fetches(world: &mut World) {
    if world.needs("node") {
        assert_eq!(world.run("node -e 'require(\"tls\").createSecureContext()' 2>&1"), "");
        let script = "node -e \"fetch('https://$AT/').then(r => r.text()).then(console.log)\"";
        assert_eq!(check(world, READ_ONLY, script), "ok\n");
    }
}

fn python_verifies_strictly(world: &mut World) {
    let script = "python3 -c \"
import ssl, urllib.request
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
print(urllib.request.urlopen('https://$AT/', context=context).read())\"";
    assert_eq!(check(world, READ_ONLY, script), "b'ok'\n");
}

fn java_connects(world: &mut World) {
    if world.needs("javac") {
        let source = "class Get { public static void main(String[] at) throws Exception {
            java.net.URI.create(at[0]).toURL().openStream().transferTo(System.out); System.out.flush(); } }";
        std::fs::write(world.path("work/Get.java"), source).unwrap();
        world.run("javac Get.java");
        assert_eq!(check(world, READ_ONLY, "java Get https://$AT/"), "ok");
    }
}

fn npm_installs_a_scoped_package(world: &mut World) {
    if world.needs("node") && world.needs("npm") {
        world.stock(
            r#"mkdir -p package @corp; echo '{"name": "@corp/part", "version": "1.0.0"}' > package/package.json
            tar czf part.tgz package
            echo '{"name": "@corp/part", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name":
            "@corp/part", "version": "1.0.0", "dist": {"tarball": "https://a.test:PORT/files/part.tgz"}}}}' > @corp/part"#,
        );
        let script = "echo {} > package.json; npm install --no-audit --no-update-notifier \
            --fetch-retries 0 --registry https://$AT/files/ @corp/part >&2 && ls node_modules/@corp";
        let endpoint = READ_ONLY.replace('}', ", allow_encoded_slash: true}");
        assert_eq!(check(world, &endpoint, script), "part\n");
    }
}

fn pip_downloads(world: &mut World) {
    if !Command::new("/usr/bin/python3")
        .args(["-c", "import ensurepip"])
        .status()
        .unwrap()
        .success()
    {
        return sandkeep_testkit::missing("python3-venv");
    }
    world.stock(
        r#"info=part-1.dist-info wheel=part-1-py3-none-any.whl; mkdir part $info; touch $info/RECORD
        printf 'Metadata-Version: 2.1\nName: part\nVersion: 1\n' > $info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > $info/WHEEL
        /usr/bin/python3 -m zipfile -c part/$wheel $info; echo "<a href='$wheel'>x</a>" > part/index.html"#,
    );
    world.run("python3 -m venv env");
    let script = "PIP_CONFIG_FILE=/dev/null env/bin/pip install -q --disable-pip-version-check \
        --retries 0 -i https://$AT/files part && env/bin/pip freeze";
    assert_eq!(check(world, READ_ONLY, script), "part==1\n");
}

fn cargo_fetches(world: &mut World) {
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    world.add_to_path(&Path::new(String::from_utf8(sysroot).unwrap().trim()).join("bin"));
    world.stock(
        r#"mkdir -p part-1.0.0/src pa/rt; touch part-1.0.0/src/lib.rs
        printf '[package]\nname = "part"\nversion = "1.0.0"\n' > part-1.0.0/Cargo.toml
        tar czf part.crate part-1.0.0; sum=$(sha256sum part.crate | cut -c -64)
        echo '{"dl": "https://a.test:PORT/files/{crate}.crate"}' > config.json
        echo '{"name": "part", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "'$sum'"}' > pa/rt/part"#,
    );
    world.run(r#"cargo init -q --vcs none --name app; echo 'part = { version = "1", registry = "own" }' >> Cargo.toml"#);
    let script =
        "CARGO_NET_RETRY=0 CARGO_REGISTRIES_OWN_INDEX=sparse+https://$AT/files/ cargo fetch -q";
    check(world, READ_ONLY, script);
    assert_eq!(world.log().pop().unwrap(), "allow a.test:PORT GET /files/part.crate");
}

fn a_self_signed_server_is_trusted_when_it_is_the_callers_ca(world: &mut World) {
    if !world.needs("openssl") {
        return;
    }
    world.stock(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own \
        -addext subjectAltName=DNS:a.test -keyout key -out certificate; cat key certificate > both",
    );
    let file = world.server.files().join("both").display().to_string();
    let mut server = Command::new("openssl");
    server.args(["s_server", "-www", "-accept", "127.0.0.1:0", "-naccept", "2", "-cert", &file]);
    let mut server = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let port = lines
        .find_map(|line| Some(line.ok()?.strip_prefix("ACCEPT 127.0.0.1:")?.to_owned()))
        .unwrap();

    let endpoints = ["a", "b"]
        .map(|name| READ_ONLY.replace("PORT", &port).replace("a.test", &format!("{name}.test")));
    world.set("SSL_CERT_FILE", &file).allow(&endpoints.join(","));
    let answers = world.run(&format!(
        "code https://a.test:{port}/; code https://b.test:{port}/; ! grep 'PRIVATE KEY' $SSL_CERT_FILE"
    ));
    let _ = (server.kill(), server.wait());
    assert_eq!(answers, "200 502 ");
}
