use std::fs;
use std::path::{Path, PathBuf};

use sandkeep_policy::{Format, Policy};
use sandkeep_policy_formats::{Loaded, builtin, is_preset_file, load};

use crate::{check, policy};

/// Other projects' real files, which are not ours to commit.
const REAL_FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/data");

fn loaded(file: &str, text: &str) -> (Policy, Loaded) {
    let loaded = load(file, text.as_bytes()).unwrap();
    (policy(std::slice::from_ref(&loaded.layer)), loaded)
}

fn srt(text: &str) -> Policy {
    loaded(".srt-settings.json", text).0
}

#[test]
fn an_openshell_policy_is_named_after_its_file_and_gets_none_of_the_hosts_scratch_space() {
    let text = "\
version: 1
filesystem_policy: {read_only: [/srv, /proc], read_write: [/sandbox, /tmp, /dev/null, /mnt/out]}
landlock: {compatibility: best_effort}
process: {run_as_user: sandbox}
network_policies:
  api:
    endpoints: [{host: a.com, port: 443, protocol: rest, access: read-only}]
    binaries: [{path: /usr/bin/curl}]
";
    let (policy, Loaded { layer, warnings, binaries }) = loaded("d/my policy.yaml", text);
    assert_eq!((layer.name.as_str(), layer.format), ("my-policy", Format::Openshell));
    assert_eq!(binaries, ["/usr/bin/curl".parse().unwrap()]);
    assert!(warnings[0].starts_with("d/my policy.yaml:2: ") && warnings[1].contains("`process`"));
    check(
        &policy,
        &["GET a.com", "read /srv", "write /mnt/out", "write x"],
        &["PUT a.com", "write /srv", "read /tmp/x", "read /proc/1"],
    );
    let read_only = "version: 1\nfilesystem_policy: {include_workdir: false}";
    check(&loaded("p.yaml", read_only).0, &["read x"], &["write x"]);
    for (more, reason) in [("network_middlewares: {m: {}}", "p.yaml:9: "), ("env: {}", "\"env\"")] {
        let error = load("p.yaml", format!("{text}{more}").as_bytes()).unwrap_err();
        assert!(error.message.contains(reason), "{error}");
    }
}

#[test]
fn srt_domains_match_any_depth_and_any_port_and_a_deny_wins() {
    let text = "{\n\t\"network\": {\n\t\t\"allowedDomains\":[\"*.a.com\", \"b.com:8443\"],\n\t\t\
                \"deniedDomains\": [\"*.x.a.com\"]\n\t}\n}";
    check(
        &srt(text),
        &["GET y.z.a.com:22", "GET x.a.com", "GET b.com:8443"],
        &["GET a.com", "GET b.com", "GET y.z.x.a.com"],
    );
    check(&srt(&text.replace("*.x.a.com", "*")), &[], &["GET x.a.com"]);
}

#[test]
fn srt_allow_read_reopens_only_a_part_of_its_own_deny() {
    let text = r#"{"filesystem": {"denyRead": ["~", ".env", "**/*.pem"], "allowRead": [".", "~/.m2"],
        "allowWrite": [".", "/tmp"], "denyWrite": ["**/gen/*.json"]}}"#;
    let (alone, loaded) = loaded("s.json", text);
    check(
        &alone,
        &["read src", "write src", "read /home/me/.m2/x"],
        &["read .env", "read a/b.pem", "read /home/me/.ssh", "write a/gen/b.json", "write /tmp/x"],
    );
    let deny = crate::preset("deny", "filesystem: {deny_read: [~/.m2]}");
    check(&policy(&[loaded.layer, deny]), &[], &["read /home/me/.m2/x"]);
}

#[test]
fn srt_keeps_the_workspace_read_only_unless_it_is_listed() {
    let with = |list: &str| srt(&format!(r#"{{"filesystem": {{"allowWrite": [{list}]}}}}"#));
    check(&with(""), &["read x"], &["write x"]);
    check(&with(r#""./src""#), &["write src/x"], &["write x"]);
    check(&with(r#""/home/me""#), &["write x"], &[]);
}

#[test]
fn srt_credentials_are_kept_out_and_what_only_grants_is_skipped_aloud() {
    let text = r#"{"network": {"allowedDomains": ["a.com"], "allowUnixSockets": ["/run/d.sock"]},
        "enableWeakerNestedSandbox": false,
        "credentials": {"files": [{"path": "key", "mode": "deny"}],
        "envVars": [{"name": "TOKEN", "mode": "mask"}, {"name": "USER", "mode": "deny"}]}}"#;
    let (policy, Loaded { warnings, .. }) = loaded("s.json", text);
    check(&policy, &["GET a.com"], &["read key", "env USER", "env TOKEN"]);
    assert!(policy.credentials()[0].is_bound_to(&"a.com".parse().unwrap(), 443));
    assert!(matches!(&warnings[..], [only] if only.starts_with("s.json:1: `allowUnixSockets`")));
    for (key, reason) in [("mitmProxy", "filter"), ("deniedDomain", "mean `deniedDomains`")] {
        let error = load("s.json", text.replace("allowUnixSockets", key).as_bytes()).unwrap_err();
        assert!(error.message.contains(reason), "{error}");
    }
}

fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().map(|x| x.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn every_real_file_loads_unless_it_restricts_by_a_middleware() {
    let mut all = files(&Path::new(REAL_FILES).join("policies"));
    all.retain(|file| is_preset_file(file));
    all.extend(files(&Path::new(REAL_FILES).join("srt")));
    let mut counts = std::collections::BTreeMap::<String, usize>::new();
    for file in all {
        let text = fs::read_to_string(&file).unwrap();
        let stem = file.file_stem().unwrap().to_str().unwrap();
        let is_taken = builtin(stem).is_ok();
        let own = text.replacen(&format!("  name: {stem}"), &format!("  name: their-{stem}"), 1);
        assert!(!is_taken || load(&file, text.as_bytes()).is_err());
        let outcome = match load(&file, if is_taken { &own } else { &text }.as_bytes()) {
            Ok(Loaded { layer, .. }) => {
                let (format, policy) = (layer.format, policy(&[layer]));
                assert_eq!(policy.has_network(), text.contains("endpoints:"), "{file:?}");
                format!("{format:?}{}", if is_taken { ", renamed" } else { "" })
            }
            Err(error) => {
                let line = text.lines().position(|line| line == "network_middlewares:");
                let reason = format!(":{}: `network_middlewares`", line.unwrap_or_default() + 1);
                assert!(error.message.contains(&reason), "{error}");
                "refused".to_owned()
            }
        };
        *counts.entry(outcome).or_default() += 1;
    }
    println!("{counts:?}");
}

#[test]
fn what_srt_says_and_cannot_be_had_is_warned_about_and_errs_on_the_safe_side() {
    let text = r#"{"filesystem": {"denyRead": ["~"], "allowRead": ["~/*.md", "$HOME/a"]},
        "credentials": {"files": [{"path": ".netrc", "mode": "mask"}]}}"#;
    let (policy, Loaded { warnings, .. }) = loaded("s.json", text);
    for said in ["reopens nothing denied", "is skipped", "cannot be masked"] {
        assert!(warnings.iter().any(|one| one.contains(said)), "{warnings:?}");
    }
    check(&policy, &[], &["read .netrc", "read /home/me/a.md", "read /home/me/a"]);
}
