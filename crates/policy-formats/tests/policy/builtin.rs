use sandkeep_policy_formats::{builtin, builtins, load, rules};

use crate::{check, policy};

#[test]
fn every_built_in_preset_is_described_and_could_be_copied_under_another_name() {
    for layer in builtins() {
        assert!(!rules(&layer).unwrap().description.is_empty());
        let copy = layer.content.replacen(&format!("name: {}\n", layer.name), "name: copy\n", 1);
        assert!(load("copy.yaml", copy.as_bytes()).unwrap().warnings.is_empty());
    }
}

#[test]
fn a_registry_or_forge_lets_things_be_fetched_and_not_published() {
    let cases: &[(&str, &[&str], &[&str])] = &[
        ("cargo", &["GET index.crates.io/se/rd/serde"], &["PUT crates.io/api/v1/crates/new"]),
        (
            "npm",
            &[
                "GET registry.npmjs.org/@types%2fnode",
                "POST registry.npmjs.org/-/npm/v1/security/advisories/bulk",
            ],
            &["PUT registry.npmjs.org/@me%2fx", "POST registry.npmjs.org/-/v1/login"],
        ),
        ("pypi", &["GET pypi.org/simple/a/"], &["POST upload.pypi.org/legacy/", "POST pypi.org"]),
        ("go", &["GET proxy.golang.org/a.com/!b/@v/list"], &["GET storage.googleapis.com/mine/x"]),
        ("maven", &["GET repo.maven.apache.org/maven2/a"], &["PUT repo1.maven.org/maven2/a"]),
        ("rubygems", &["GET rubygems.org/gems/a.gem"], &["POST rubygems.org/api/v1/gems"]),
        ("debian", &["GET http://deb.debian.org/debian/g%2b%2b.deb"], &["PUT deb.debian.org/a"]),
        (
            "github",
            &["POST github.com/a/b.git/git-upload-pack", "GET raw.githubusercontent.com/a/b"],
            &["POST github.com/a/b.git/git-receive-pack", "POST api.github.com/gists"],
        ),
        ("github-write", &["POST github.com/a/b.git/git-receive-pack"], &["GET gitlab.com"]),
        (
            "gitlab",
            &["POST gitlab.com/a/b/c.git/git-upload-pack", "GET gitlab.com/api/v4/projects/a%2Fb"],
            &[
                "POST gitlab.com/a/b.git/git-receive-pack",
                "POST gitlab.com/api/v4/projects/1/repository/files/a.git%2Fgit-upload-pack",
            ],
        ),
        (
            "huggingface",
            &["GET huggingface.co/a/b/resolve/main/c", "GET cas-bridge.xethub.hf.co/x"],
            &[
                "POST huggingface.co/api/models/a/b/commit/main",
                "POST huggingface.co/api/models/a/b/commit/git-upload-pack",
            ],
        ),
        ("anthropic", &["POST api.anthropic.com/v1/messages"], &["POST api.openai.com"]),
    ];
    for (name, allowed, denied) in cases {
        check(&policy(&[builtin(name).unwrap()]), allowed, denied);
    }
}

#[test]
fn a_wrong_name_is_answered_with_the_likely_one() {
    for (asked, meant) in [("pip", "`pypi`"), ("gihtub", "`github`")] {
        assert!(builtin(asked).unwrap_err().message.contains(meant));
    }
}
