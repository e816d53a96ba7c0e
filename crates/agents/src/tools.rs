//! What each of an agent's tools reads, writes, runs and fetches, by the fields of its input.

use percent_encoding::percent_decode_str;
use sandkeep_types::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use crate::hook::Reading;
use crate::settings::at;
use crate::{CallEffect, PathUse};

const PATCH_HEADINGS: [&str; 4] = ["Add File:", "Update File:", "Delete File:", "Move to:"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    read: Vec<Field>,
    write: Vec<Field>,
    /// It looks for a file of that name when a relative path to write leads nowhere.
    finds: bool,
    /// Patches in the form of OpenAI's `apply_patch`.
    patch: Vec<Field>,
    list: Option<Matches>,
    search: Option<Matches>,
    shell: Option<Field>,
    /// Where the shell starts.
    directory: Option<Field>,
    url: Vec<Field>,
    /// Prose with URLs in it.
    urls_in: Vec<Field>,
    effect: Option<CallEffect>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Matches {
    #[serde(rename = "in")]
    directory: Option<Field>,
    pattern: Option<Field>,
}

/// Keys joined by `/`, which lead to a string or a list of them. With a last `?` it may be absent.
/// `?` alone is the whole input, if that is a string.
#[derive(Debug, Deserialize)]
struct Field(String);

impl Field {
    fn of<'a>(&self, call: &Reading<'a>) -> Result<Vec<&'a str>> {
        let name = self.0.trim_end_matches('?');
        let texts = match at(call.input(), name) {
            Value::Null if name != self.0 => Some(Vec::new()),
            Value::Object(_) if self.0 == "?" => Some(Vec::new()),
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            other => other.as_str().map(|text| vec![text]),
        };
        texts.ok_or_else(|| {
            Error::failed(format!("this call of {} has no text in `{name}`", call.tool()))
        })
    }
}

fn all<'a>(fields: &[Field], call: &Reading<'a>) -> Result<Vec<&'a str>> {
    Ok(fields.iter().map(|field| field.of(call)).collect::<Result<Vec<_>>>()?.concat())
}

/// With no value, one `None`.
fn each<'a>(field: Option<&Field>, call: &Reading<'a>) -> Result<Vec<Option<&'a str>>> {
    let texts = field.map(|field| field.of(call)).transpose()?.unwrap_or_default();
    Ok(if texts.is_empty() { vec![None] } else { texts.into_iter().map(Some).collect() })
}

impl Tool {
    pub(crate) fn describe(&self, call: &mut Reading, trims_paths: bool) -> Result<()> {
        let mut written = all(&self.write, call)?;
        written.extend(all(&self.patch, call)?.into_iter().flat_map(patched_files));
        for (access, paths) in
            [(PathUse::Read, &all(&self.read, call)?), (PathUse::Write, &written)]
        {
            for path in paths {
                call.path(access, path)?;
                if trims_paths {
                    also_trimmed(call, access, path)?;
                }
            }
        }
        for path in written.iter().filter(|_| self.finds) {
            call.find_if_absent(path)?;
        }
        for (access, matches) in [(PathUse::Read, &self.list), (PathUse::Search, &self.search)] {
            let Some(Matches { directory, pattern }) = matches else { continue };
            let patterns = each(pattern.as_ref(), call)?;
            for directory in each(directory.as_ref(), call)? {
                patterns.iter().try_for_each(|pattern| call.glob(access, directory, *pattern))?;
            }
        }
        let prose = all(&self.urls_in, call)?.into_iter().flat_map(str::split_whitespace);
        for url in all(&self.url, call)?.into_iter().chain(prose.filter_map(url_in)) {
            call.url(url)?;
        }
        if let Some(words) = self.shell.as_ref().map(|field| field.of(call)).transpose()?
            && !words.is_empty()
        {
            call.shell(&words.join(" "));
        }
        for directory in
            each(self.directory.as_ref(), call)?.into_iter().filter(|_| self.directory.is_some())
        {
            call.directory(directory)?;
        }
        let writes_unnamed = written.is_empty() && self.write.len() + self.patch.len() > 0;
        if let Some(effect) = self.effect.or(writes_unnamed.then_some(CallEffect::Anything)) {
            call.set_effect(effect);
        }
        Ok(())
    }
}

fn patched_files(patch: &str) -> impl Iterator<Item = &str> {
    let marked = patch.lines().filter_map(|line| line.trim().strip_prefix("***")).map(str::trim);
    marked
        .filter_map(|line| PATCH_HEADINGS.iter().find_map(|it| line.strip_prefix(it)))
        .map(str::trim)
}

/// After the hook, the agent takes `file://`, or `@` and any slashes, off a path and decodes its escapes.
fn also_trimmed(call: &mut Reading, access: PathUse, path: &str) -> Result<()> {
    let spelt = path.trim();
    let mention = spelt.strip_prefix('@').map(|rest| rest.trim_start_matches(['/', '\\']));
    let url = spelt.trim_start_matches('@').strip_prefix("file://");
    for bare in [Some(spelt), mention, url].into_iter().flatten() {
        let decoded = percent_decode_str(bare).decode_utf8_lossy();
        [bare, &decoded].into_iter().try_for_each(|path| call.also(access, path))?;
    }
    Ok(())
}

/// Without the punctuation of the sentence around it.
fn url_in(word: &str) -> Option<&str> {
    let before = word[..word.find("://")?].trim_end_matches(|c: char| c.is_ascii_alphabetic());
    Some(word[before.len()..].trim_end_matches(['.', ',', ';', ':', '!', ')', '>', '"', '\'']))
}
