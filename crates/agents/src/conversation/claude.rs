//! Claude Code's transcripts. Each line is an entry, which names the one before it in the conversation.
//!
//! Entries are only ever added, also by a compaction, so a conversation as it was is the start of its file.

use memchr::{memchr_iter, memmem};
use sandkeep_types::{ConversationId, Error, Result};
use serde::Deserialize;

/// The major version of Claude Code whose transcripts this has been tested with.
const KNOWN_VERSION: &str = "2.";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    uuid: Option<String>,
    parent_uuid: Option<String>,
    prompt_id: Option<String>,
    version: Option<String>,
}

/// The first entry that has `text` in it and that `is_meant`, with where its line ends.
fn find(
    transcript: &[u8],
    text: &str,
    is_meant: impl Fn(&Entry) -> bool,
) -> Option<(Entry, usize)> {
    let mut next = 0;
    while let Some(at) = memmem::find(transcript.get(next..)?, text.as_bytes()).map(|at| next + at)
    {
        let start = memchr::memrchr(b'\n', &transcript[..at]).map_or(0, |it| it + 1);
        next = at + memchr::memchr(b'\n', &transcript[at..])? + 1;
        if let Some(entry) = serde_json::from_slice(&transcript[start..next]).ok().filter(&is_meant)
        {
            return Some((entry, next));
        }
    }
    None
}

/// A copy of `transcript` from before `prompt`, as the conversation `new`. `None` if the model had not
/// answered by then.
pub fn cut(
    transcript: &[u8],
    prompt: &ConversationId,
    [old, new]: [&ConversationId; 2],
) -> Result<Option<Vec<u8>>> {
    let is_prompt =
        |it: &Entry| it.kind == "user" && it.prompt_id.as_deref() == Some(prompt.as_str());
    let (entry, _) = find(transcript, prompt.as_str(), is_prompt)
        .ok_or_else(|| Error::damaged("its transcript no longer has that prompt"))?;
    if let Some(version) = entry.version.filter(|it| !it.starts_with(KNOWN_VERSION)) {
        return Err(Error::refused(format!(
            "its transcript is from Claude Code {version:.20?}, which Sandkeep does not know"
        )));
    }
    let Some(parent) = entry.parent_uuid.filter(|it| !it.is_empty()) else { return Ok(None) };
    let (_, end) = find(transcript, &parent, |it| it.uuid.as_ref() == Some(&parent))
        .ok_or_else(|| Error::damaged("its transcript lacks what came before that prompt"))?;
    let kept = &transcript[..end];
    let mut start = 0;
    for end in memchr_iter(b'\n', kept) {
        if !matches!(kept[start..end].trim_ascii(), [] | [b'{', .., b'}']) {
            return Err(Error::damaged("a line of its transcript is cut short"));
        }
        start = end + 1;
    }
    let has_answer = find(kept, r#""type":"assistant""#, |it| it.kind == "assistant").is_some();
    Ok(has_answer.then(|| super::renamed(kept, old, new)))
}

/// The directory in which Claude files the conversations that were begun in `cwd`. `None` if the name is so
/// long that Claude shortens it.
pub fn directory_for(cwd: &str) -> Option<String> {
    let units =
        cwd.encode_utf16().map(|unit| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric));
    Some(String::from_iter(units.map(|byte| char::from(byte.unwrap_or(b'-')))))
        .filter(|name| name.len() <= 200)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRANSCRIPT: &str = r#"{"type":"user","uuid":"u1","parentUuid":null,"promptId":"p1","sessionId":"old"}
{"type":"assistant","uuid":"a1","parentUuid":"u1","text":"p2 in old/"}
{"type":"user","uuid":"u2","parentUuid":"a1","promptId":"p2"}
{"type":"assistant","uuid":"a2","parentUuid":"u2"}
{"type":"user","uuid":"u3","parentUuid":"a1","promptId":"p3","version":"2.1.0"}
{"type":"assi"#;

    fn before(transcript: &str, prompt: &str) -> Result<Option<String>> {
        let [prompt, old, new] = [prompt, "old", "new"].map(|it| it.parse().unwrap());
        Ok(cut(transcript.as_bytes(), &prompt, [&old, &new])?
            .map(|it| String::from_utf8(it).unwrap()))
    }

    #[test]
    fn the_copy_ends_with_what_the_prompt_followed_even_on_another_branch() {
        let two = TRANSCRIPT
            .split_inclusive('\n')
            .take(2)
            .collect::<String>()
            .replace(r#""old""#, r#""new""#);
        assert_eq!(
            [before(TRANSCRIPT, "p2"), before(TRANSCRIPT, "p3")],
            [Ok(Some(two.clone())), Ok(Some(two))]
        );
        assert_eq!(before(TRANSCRIPT, "p1"), Ok(None));
    }

    #[test]
    fn a_transcript_that_is_cut_short_or_newer_is_refused() {
        for (from, to, cause) in [
            ("p3", "p4", "no longer has"),
            (r#""2.1"#, r#""3.1"#, "does not know"),
            (r#""old"}"#, "", "cut short"),
            (r#""uuid":"a1""#, r#""uuid":"b""#, "lacks"),
        ] {
            assert!(
                before(&TRANSCRIPT.replace(from, to), "p3").unwrap_err().message.contains(cause),
                "{cause}"
            );
        }
    }
}
