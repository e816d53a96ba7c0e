//! Gemini CLI's transcripts. Each line adds a message or changes earlier ones, and none is rewritten. So a
//! conversation as it was is the start of its file.

use memchr::memmem;
use sandkeep_types::{ConversationId, Digest, Error, Result};
use serde_json::Value;

use super::Position;

/// A copy of `transcript` up to `end`, as the conversation `new`. `None` if the model had not answered by then.
pub fn cut(
    transcript: &[u8],
    (length, tail): (u64, Digest),
    [old, new]: [&ConversationId; 2],
) -> Result<Option<Vec<u8>>> {
    let kept = usize::try_from(length).ok().and_then(|length| transcript.get(..length));
    let is_same = |kept: &&[u8]| {
        Digest::of(&kept[kept.len().saturating_sub(Position::TAIL as usize)..]) == tail
    };
    let kept = kept.filter(is_same).ok_or_else(|| {
        Error::damaged("its transcript was cut short or rewritten since that prompt")
    })?;
    let first = kept.split(|byte| *byte == b'\n').next().unwrap_or_default();
    if !kept.is_empty()
        && serde_json::from_slice::<Value>(first).unwrap_or_default()["sessionId"] != old.as_str()
    {
        return Err(Error::refused("its transcript is in a form that Sandkeep does not know"));
    }
    Ok(memmem::find(kept, br#""type":"gemini""#).map(|_| super::renamed(kept, old, new)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_is_the_file_as_it_was_unless_that_has_been_rewritten() {
        let then = "{\"sessionId\":\"old\"}\n{\"type\":\"gemini\"}\n";
        let (end, [old, new]) = (
            (then.len() as u64, Digest::of(then.as_bytes())),
            ["old", "new"].map(|it| it.parse().unwrap()),
        );
        let copy = |now: &str| cut(now.as_bytes(), end, [&old, &new]);
        assert_eq!(copy(&format!("{then}{{}}\n")), Ok(Some(then.replace("old", "new").into())));
        assert!(copy(&then[..9]).is_err() && copy(&then.replace("gemini", "GEMINI")).is_err());
    }
}
