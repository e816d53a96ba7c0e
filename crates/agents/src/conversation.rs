//! An agent's conversations: where a prompt lies in one, and how to go on with one.

pub mod claude;
pub mod gemini;

use std::ffi::OsString;
use std::path::PathBuf;

use sandkeep_types::{ConversationId, Digest, printable};
use serde::{Deserialize, Serialize};

/// With the rest of a hook's request, this fits in a message.
pub const MAX_PROMPT: usize = 256 << 10;
const MAX_FIRST_LINE: usize = 120;

/// What an agent's file says of its conversations.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conversations {
    pub format: ConversationFormat,
    /// The directories that hold them.
    pub kept_in: Vec<String>,
    /// Each way to ask for the newest. A last empty word means that no value follows.
    continues: Vec<Vec<String>>,
    /// The arguments that come before a conversation's id.
    resumes: Vec<String>,
    /// Other options whose value is a conversation's id.
    #[serde(default)]
    selects: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConversationFormat {
    Claude,
    Codex,
    Gemini,
    OpenCode,
}

/// What the user asked. All of it comes from the sandbox, and none is to be believed outside.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prompt {
    pub text: String,
    pub position: Position,
}

/// Where a prompt lies in its conversation. Each vendor gives some of these.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub conversation: Option<ConversationId>,
    /// The vendor's id for the prompt or its turn.
    pub id: Option<ConversationId>,
    pub transcript: Option<PathBuf>,
    /// For a vendor that gives no id: how long the transcript was, and the digest of its last bytes.
    pub end: Option<(u64, Digest)>,
}

impl Position {
    /// How many of a transcript's last bytes `end` has the digest of.
    pub const TAIL: u64 = 4096;
}

impl Prompt {
    pub fn new(text: &str, position: Position) -> Self {
        Self { text: text[..text.floor_char_boundary(MAX_PROMPT)].into(), position }
    }

    /// Short and printable.
    pub fn first_line(&self) -> String {
        let line =
            self.text.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
        match line.char_indices().nth(MAX_FIRST_LINE) {
            Some((end, _)) => printable(&line[..end]) + "…",
            None => printable(line),
        }
    }
}

/// `transcript`, with the id of another conversation. The old one stays where it is part of a path.
fn renamed(transcript: &[u8], old: &ConversationId, new: &ConversationId) -> Vec<u8> {
    let [old, new] = [old, new].map(|id| format!(r#""sessionId":"{id}""#));
    let (mut copy, mut copied) = (Vec::with_capacity(transcript.len()), 0);
    for at in memchr::memmem::find_iter(transcript, &old) {
        copy.extend_from_slice(&transcript[copied..at]);
        copy.extend_from_slice(new.as_bytes());
        copied = at + old.len();
    }
    copy.extend_from_slice(&transcript[copied..]);
    copy
}

impl Conversations {
    /// Where in `arguments` the newest conversation is asked for.
    fn continuing(&self, arguments: &[OsString]) -> Option<std::ops::Range<usize>> {
        let options = arguments.split(|word| word == "--").next().unwrap_or_default();
        let find = |way: &Vec<String>| {
            let words = way.strip_suffix(&[String::new()]).unwrap_or(way);
            let has_no_value = |at: &usize| {
                options
                    .get(at + words.len())
                    .is_none_or(|it| it.as_encoded_bytes().starts_with(b"-"))
            };
            let mut starts = (0..options.len()).filter(|at| {
                options[*at..].iter().take(words.len()).eq(words.iter().map(String::as_str))
            });
            starts
                .find(|at| words.len() == way.len() || has_no_value(at))
                .map(|at| at..at + words.len())
        };
        self.continues.iter().find_map(find)
    }

    pub fn continues_newest(&self, arguments: &[OsString]) -> bool {
        self.continuing(arguments).is_some()
    }

    /// `arguments`, going on with `conversation` in place of the newest. With none, they start a new one.
    pub fn resuming(
        &self,
        arguments: &[OsString],
        conversation: Option<&ConversationId>,
    ) -> Vec<OsString> {
        let (mut all, place) = (arguments.to_vec(), self.continuing(arguments));
        let resume = conversation
            .into_iter()
            .flat_map(|id| self.resumes.iter().map(String::as_str).chain([id.as_str()]));
        if let Some(place) = place {
            all.splice(place, resume.map(Into::into));
        }
        all
    }

    /// The arguments of a run, for starting its agent again where it should continue. `prompt` is the
    /// run's first, which they may have given.
    pub fn restarting(&self, arguments: &[OsString], prompt: &str) -> Vec<OsString> {
        let mut all = self.resuming(arguments, None);
        if let Some(at) = all.iter().position(|word| word == prompt) {
            let is_valued = at > 0
                && ["-i", "--prompt-interactive", "--prompt"].iter().any(|it| all[at - 1] == *it);
            all.drain(at - usize::from(is_valued)..=at);
        }
        let chooses = |word: &OsString| {
            let option = word.as_encoded_bytes().split(|byte| *byte == b'=').next();
            self.resumes.iter().chain(&self.selects).any(|it| Some(it.as_bytes()) == option)
        };
        while let Some(at) = all.iter().position(chooses) {
            let is_next = |it: &OsString| {
                !it.as_encoded_bytes().starts_with(b"-")
                    && !all[at].as_encoded_bytes().contains(&b'=')
            };
            let has_id = all.get(at + 1).is_some_and(is_next);
            all.drain(at..=at + usize::from(has_id));
        }
        all.retain(|word| word != "--");
        all.extend(self.continues.first().into_iter().flatten().map(Into::into));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Agent;

    fn with(
        agent: &str,
        line: &str,
        change: impl Fn(&Conversations, &[OsString]) -> Vec<OsString>,
    ) -> String {
        let conversations = Agent::built_in(agent).unwrap().conversations.unwrap();
        let words = change(&conversations, &Vec::from_iter(line.split(' ').map(Into::into)));
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn only_a_wish_for_the_newest_conversation_is_given_another() {
        for (agent, line, expected) in [
            ("claude", "-c -p go", "--resume ID -p go"),
            ("claude", "--resume other -- -c", "--resume other -- -c"),
            ("codex", "exec resume --last go", "exec resume ID go"),
            ("gemini", "--resume latest -p go", "--resume ID -p go"),
            ("gemini", "-r -p go", "--resume ID -p go"),
            ("gemini", "--resume 3", "--resume 3"),
        ] {
            assert_eq!(
                with(agent, line, |it, words| it.resuming(words, Some(&"ID".parse().unwrap()))),
                expected
            );
        }
        assert_eq!(
            with("codex", "exec resume --last go", |it, words| it.resuming(words, None)),
            "exec go"
        );
    }

    #[test]
    fn a_restart_keeps_the_options_and_drops_the_prompt() {
        let again = |agent, line| with(agent, line, |it, words| it.restarting(words, "go"));
        assert_eq!(
            again("claude", "--permission-mode plan --resume old go"),
            "--permission-mode plan --continue"
        );
        assert_eq!(again("claude", "-r old --session-id=new x"), "x --continue");
        assert_eq!(again("gemini", "-m a -i go"), "-m a --resume latest");
    }

    #[test]
    fn a_first_line_is_text_whatever_the_prompt_has() {
        let line = Prompt::new("\n \u{1b}[2Jfix it\r\nmore", Position::default()).first_line();
        assert!(line.ends_with("[2Jfix it") && !line.contains('\u{1b}'), "{line:?}");
    }
}
