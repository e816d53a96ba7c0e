//! A prompt file: text, after optional YAML front matter between two lines of `---`.

use std::collections::BTreeMap;

use sandkeep_agents::{AgentMode, Selector, Wishes};
use sandkeep_types::{Error, Result, hidden_cause, printable};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::MAX_FILE;

pub const MAX_PROMPT: usize = 8 << 20;
const KEYS: [&str; 4] = ["sandbox", "mode", "model", "fallback"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Prompt {
    pub wishes: Wishes,
    pub text: String,
}

/// Other tools keep keys of their own here, such as `description`.
#[derive(Deserialize)]
struct FrontMatter {
    sandbox: Option<bool>,
    mode: Option<AgentMode>,
    model: Option<Selector>,
    fallback: Option<Selector>,
}

impl Prompt {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_PROMPT {
            return Err(Error::refused(format!("it is larger than {} MiB", MAX_PROMPT >> 20)));
        }
        // UTF-16 without its mark is valid UTF-8, in which no front matter would be found.
        let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| Error::usage("it is not UTF-8").hint("save it as UTF-8"))?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut at = 0;
        let lines = text.split_inclusive('\n').map(|line| {
            at += line.len();
            (at - line.len(), at, line)
        });
        let mut lines = lines.skip_while(|(.., line)| line.trim().is_empty());
        if lines.next().is_none_or(|(.., line)| line.trim() != "---") {
            return Ok(Self { wishes: Wishes::default(), text: text.trim().to_owned() });
        }
        let closing = lines.find(|(.., line)| matches!(line.trim_end(), "---" | "..."));
        let (end, rest, _) = closing.ok_or_else(|| {
            Error::usage("its front matter has no end").hint("close it with a line of `---`")
        })?;
        // Blanks in place of the first `---` keep the numbers of the lines.
        let wishes = wishes(&text[..end].replacen("---", "", 1))?;
        Ok(Self { wishes, text: text[rest..].trim().to_owned() })
    }
}

fn wishes(yaml: &str) -> Result<Wishes> {
    if yaml.len() > MAX_FILE {
        return Err(Error::refused(format!("its front matter is over {} KiB", MAX_FILE >> 10)));
    }
    let fault = |cause: serde_saphyr::Error| Error {
        hint: hidden_cause(yaml.as_bytes()),
        ..Error::usage(cause.to_string())
    };
    let keys: Option<BTreeMap<String, IgnoredAny>> = serde_saphyr::from_str(yaml).map_err(fault)?;
    // A misspelt `sandbox` must not run the agent bare.
    for key in keys.iter().flat_map(BTreeMap::keys).filter(|key| !KEYS.contains(&key.as_str())) {
        let lower = key.to_lowercase();
        let is_near = |ours: &&str| {
            let is_alike = strsim::osa_distance(ours, &lower) <= ours.len() / 3;
            lower.starts_with("sandbox") || is_alike && lower.starts_with(&ours[..1])
        };
        if let Some(meant) = KEYS.into_iter().find(is_near) {
            let key = printable(key);
            return Err(Error::usage(format!("its front matter has the unknown key `{key}`"))
                .hint(format!("did you mean `{meant}`?")));
        }
    }
    // That is the shape of `config.yaml`. Other tools have a plain `agent: NAME`.
    #[derive(Deserialize)]
    struct Nested {
        agent: BTreeMap<String, IgnoredAny>,
    }
    let nested =
        serde_saphyr::from_str::<Nested>(yaml).map(|nested| nested.agent).unwrap_or_default();
    if let Some(key) = KEYS.iter().find(|key| nested.contains_key(**key)) {
        return Err(Error::usage(format!("its front matter has `{key}` under `agent`"))
            .hint("put it at the top"));
    }
    let found: Option<FrontMatter> = serde_saphyr::from_str(yaml).map_err(fault)?;
    let ours =
        |FrontMatter { sandbox, mode, model, fallback }| Wishes { sandbox, mode, model, fallback };
    Ok(found.map(ours).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "---\nsandbox: true\nmodel: codex\ntitle: x\n---\nOne\n---\ntwo\n";

    #[test]
    fn a_prompt_as_people_save_it_reads_like_a_clean_one() {
        let clean = Prompt::parse(CLEAN.as_bytes()).unwrap();
        assert_eq!((clean.wishes.sandbox, &*clean.text), (Some(true), "One\n---\ntwo"));
        let spaced = CLEAN.replacen("---\n", "--- \n", 2);
        let crlf = CLEAN.replace('\n', "\r\n");
        for saved in [format!("\u{feff}{crlf}"), format!("\n\n{spaced}"), CLEAN.replace('\n', "\r")]
        {
            assert_eq!(Prompt::parse(saved.as_bytes()).unwrap(), clean, "{saved:?}");
        }
        for plain in ["Hello", "---\n---\nHello"] {
            let expected = Prompt { wishes: Wishes::default(), text: "Hello".into() };
            assert_eq!(Prompt::parse(plain.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn front_matter_that_could_lose_the_sandbox_is_an_error() {
        let wide: String = CLEAN.chars().flat_map(|c| [c, '\0']).collect();
        for (text, cause) in [
            ("---\nsandbox: true\nHello", "no end"),
            ("---\nsandobx: true\n---\n", "`sandobx`"),
            ("---\nSandbox: true\n---\n", "`Sandbox`"),
            ("---\nagent: {sandbox: true}\n---\n", "under `agent`"),
            ("---\nsandbox:true\n---\n", "line 2"),
            ("---\n\nsandbox: perhaps\n---\n", "line 3"),
            ("---\nmodel: llama\n---\n", "claude, codex, gemini"),
            (&wide, "UTF-8"),
        ] {
            let message = Prompt::parse(text.as_bytes()).unwrap_err().message;
            assert!(message.contains(cause), "{text:?}: {message}");
        }
    }
}
