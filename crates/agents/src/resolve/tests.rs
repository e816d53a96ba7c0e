use super::*;

/// From words such as `sandbox=true model=codex`.
fn wishes(words: &str) -> Wishes {
    let value = |key| words.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    Wishes {
        sandbox: value("sandbox").map(|text| text.parse().unwrap()),
        mode: value("mode").map(|text| text.parse().unwrap()),
        model: value("model").map(|text| text.parse().unwrap()),
        fallback: value("fallback").map(|text| text.parse().unwrap()),
    }
}

fn resolved([flags, file, config]: [&str; 3]) -> Result<Resolution> {
    resolve(&[
        (WishSource::Flags, wishes(flags)),
        (WishSource::File("p.md".into()), wishes(file)),
        (WishSource::File("config.yaml".into()), wishes(config)),
    ])
}

#[test]
fn flags_prompt_file_and_config_resolve_to_these_candidates() {
    for (sources, sandbox, expected) in [
        (["", "", ""], false, "cli:claude"),
        (["sandbox=true", "", ""], true, "cli:claude"),
        (["sandbox=false", "sandbox=true", ""], true, "cli:claude"),
        (["sandbox=false", "sandbox=false", "sandbox=true"], true, "cli:claude"),
        (["", "", "mode=api model=codex/o fallback=gemini"], false, "api:codex/o api:gemini"),
        (["mode=cli", "", "mode=api"], false, "cli:claude"),
        (["", "mode=api", "mode=cli"], false, "api:claude"),
        (["model=gemini", "model=codex", "model=claude"], false, "cli:gemini"),
        (["", "model=codex", "model=claude fallback=gemini/g"], false, "cli:codex cli:gemini/g"),
        (["fallback=codex", "", "fallback=gemini"], false, "cli:claude cli:codex"),
        (["mode=api model=claude/opus,cli:codex", "", ""], false, "api:claude/opus cli:codex"),
        (["model=API:Codex/ft:a/b", "", ""], false, "api:codex/ft:a/b"),
        (
            ["model=claude/opus,cli:codex", "fallback=gemini/a,gemini/b", "sandbox=true"],
            true,
            "cli:claude/opus cli:codex cli:gemini/a cli:gemini/b",
        ),
        (["sandbox=true mode=cli", "", "mode=api"], true, "cli:claude"),
        (["sandbox=true model=codex", "", "model=api:claude"], true, "cli:codex"),
    ] {
        let resolution = resolved(sources).unwrap();
        let names: Vec<_> = resolution.candidates.iter().map(ToString::to_string).collect();
        assert_eq!((resolution.sandbox, &*names.join(" ")), (sandbox, expected), "{sources:?}");
        let mut ways = resolution.candidates.iter().map(Candidate::way);
        assert!(ways.all(|way| (way == Way::SandboxedCli) == sandbox), "{sources:?}");
    }
}

#[test]
fn a_sandbox_with_api_mode_is_a_usage_error_that_names_both_sources() {
    let askers = ["`--sandbox`", "`sandbox: true` in p.md", "`sandbox: true` in config.yaml"];
    for (asker, asker_named) in askers.into_iter().enumerate() {
        for (key, value) in [("mode", "api"), ("model", "api:codex"), ("fallback", "api:gemini/g")]
        {
            let places = [
                format!("`--{key} {value}`"),
                format!("`{key}: {value}` in p.md"),
                format!("`{key}: {value}` in config.yaml"),
            ];
            for (place, place_named) in places.into_iter().enumerate() {
                let mut sources = <[String; 3]>::default();
                sources[place] = format!("{key}={value}");
                assert!(resolved(sources.each_ref().map(String::as_str)).is_ok());
                sources[asker] += " sandbox=true";
                let error = resolved(sources.each_ref().map(String::as_str)).unwrap_err();
                assert_eq!(error.kind, sandkeep_types::ErrorKind::Usage);
                assert!(error.message.contains(asker_named), "{error}");
                assert!(error.message.contains(&place_named), "{error}");
            }
        }
    }
    assert!(resolved(["sandbox=true model=claude,api:codex", "", ""]).is_err());
}

#[test]
fn a_malformed_selector_says_what_would_do() {
    for (text, cause) in [
        ("llama/3", "claude, codex, gemini"),
        ("claude,", "claude, codex, gemini"),
        ("web:claude", "cli, api"),
        ("claude/", "no model's name"),
    ] {
        assert!(text.parse::<Selector>().unwrap_err().message.contains(cause), "{text}");
    }
}
