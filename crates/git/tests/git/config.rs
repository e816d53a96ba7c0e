//! A key that git sees and the parser does not would go unjudged.

use sandkeep_git::{Entry, GitConfig};

use crate::Scratch;

/// What `git config --list --null` prints, or `None` if git refuses the text.
fn listed_by_git(scratch: &Scratch, text: &[u8]) -> Option<String> {
    std::fs::write(scratch.path("config"), text).unwrap();
    let output = scratch.try_sh("exec git config --file config --list --null");
    output.status.success().then(|| output.stdout.escape_ascii().to_string())
}

fn listed(config: &GitConfig) -> String {
    let line = |entry: &Entry| {
        let value = entry.value.iter().flat_map(|value| [b"\n", &value[..]].concat());
        entry.name().into_iter().chain(value).chain([0]).collect::<Vec<_>>()
    };
    config.entries().iter().flat_map(line).collect::<Vec<_>>().escape_ascii().to_string()
}

/// Whether the text is valid.
fn agree(scratch: &Scratch, text: &[u8]) -> bool {
    // Before 2.45 git turned each tab or carriage return within a value into a space.
    let blur = |list: Option<String>| list.map(|all| all.replace("\\t", " ").replace("\\r", " "));
    let ours = GitConfig::parse(text).ok();
    let theirs = listed_by_git(scratch, text);
    assert_eq!(blur(ours.as_ref().map(listed)), blur(theirs), "{}", text.escape_ascii());
    let written = ours.map(|ours| {
        assert_eq!(listed_by_git(scratch, &ours.to_bytes()), Some(listed(&ours)), "{ours:?}");
    });
    written.is_some()
}

#[test]
fn odd_spellings_read_as_git_reads_them() {
    let Some(scratch) = Scratch::new() else { return };
    let valid: [&[u8]; 11] = [
        b"",
        b"\xef\xbb\xbf[Core]\r\n\tPager = less\r\n",
        b"[core] pager = a [alias] b = c\n",
        b"[user][core]pager",
        b"above = the first header\n",
        b"[a.B]c=1\n[a.B \"C.d\"]e=2\n[a \"\"]f=3",
        b"[a \"q\\\"\\\\\\n\xff\"]\nb = \" c ; d \" # e\n",
        b"[a]\nb = c\\\n[core]\\\npager = x\n",
        b"[a]\nb = c # \\\n[core]\npager = x\n",
        b"[a]\n# b\rpager = x\nc = d\re = f\n",
        b"[a]\nb = c\0d\ne = \\n\\t\\b\\",
    ];
    for text in valid {
        assert!(agree(&scratch, text), "{}", text.escape_ascii());
    }
    for text in
        ["[a", "[]", "[a b]", "[a \"b\" ]", "[a]\n1b", "[a]\nb # c", "a=\"b", "a=\\q", "\x0c"]
    {
        assert!(!agree(&scratch, text.as_bytes()), "{text:?}");
    }
}

#[test]
fn random_texts_read_as_git_reads_them() {
    let Some(scratch) = Scratch::new() else { return };
    let common = ["[a]", "[B \"c\"]", "[d.E]", "\n", "\n", "\nKey = ", "\nk=", "v", " "];
    let rare = ["\"", "\\", "\\\n", "\\n", "#", ";", "\r", "\r\n", "\t", "=", "[", "]", ".", "é"];
    let mut random = fastrand::Rng::with_seed(1);
    let mut text = || -> String {
        let piece =
            |_| if random.u8(..4) == 0 { random.choice(rare) } else { random.choice(common) };
        (0..10).filter_map(piece).collect()
    };
    let valid = (0..600).filter(|_| agree(&scratch, text().as_bytes())).count();
    assert!((100..500).contains(&valid), "{valid} valid texts test only one side");
}

#[test]
fn a_nul_that_would_turn_one_key_into_another_is_refused() {
    let text = b"[core \"pager\0\"]\nharmless = program\n";
    assert!(GitConfig::parse(text).unwrap_err().message.contains("line 1"));
    let Some(scratch) = Scratch::new() else { return };
    assert!(listed_by_git(&scratch, text).is_none_or(|list| list.starts_with("core.pager\\n")));
}

#[test]
fn an_entry_that_would_be_read_back_as_others_cannot_be_written() {
    let entry =
        |key: &str| Entry { section: "a".into(), subsection: None, key: key.into(), value: None };
    assert!(GitConfig::from_entries([entry("b")]).is_ok());
    assert!(GitConfig::from_entries([entry("b\n[core]\npager")]).is_err());
}
