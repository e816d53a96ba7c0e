//! Puts a secret in place of its placeholder on the way out, and covers it on the way back.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use memchr::memmem;
use sandkeep_credentials::Renewable;
use sandkeep_policy::{EnvName, Policy};
use sandkeep_types::{Error, Result};

/// A shorter value would be found in answers by chance, and spoil them.
const MIN_COVERED: usize = 6;

pub struct Secret {
    pub variable: EnvName,
    pub placeholder: String,
    /// Empty for one that is `renewable`.
    value: Vec<u8>,
    pub renewable: Option<Arc<Renewable>>,
}

/// Those that the policy bound when the run began, and that the caller has.
pub struct Secrets(Vec<Secret>);

impl Secrets {
    pub fn new(
        policy: &Policy,
        env: &BTreeMap<OsString, OsString>,
        renewables: &[(EnvName, Arc<Renewable>)],
    ) -> Result<Self> {
        let mut secrets = Vec::new();
        for variable in policy.credentials().iter().map(|credential| &credential.variable) {
            let value =
                env.get(OsStr::new(variable.as_str())).map(|value| value.as_encoded_bytes());
            let renewable =
                renewables.iter().find(|(name, _)| name == variable).map(|it| Arc::clone(&it.1));
            let value = value.filter(|_| renewable.is_none()).unwrap_or_default().trim_ascii();
            if HeaderValue::from_bytes(value).is_err() {
                return Err(Error::usage(format!(
                    "the secret {variable} cannot be sent in a header"
                ))
                .hint("its value has a line break or another control character"));
            }
            if !value.is_empty() || renewable.is_some() {
                let (variable, placeholder) = (variable.clone(), variable.placeholder());
                secrets.push(Secret { variable, placeholder, value: value.into(), renewable });
            }
        }
        Ok(Self(secrets))
    }

    pub fn all(&self) -> &[Secret] {
        &self.0
    }

    pub fn bound(&self, variables: &[EnvName]) -> Vec<&Secret> {
        self.0.iter().filter(|secret| variables.contains(&secret.variable)).collect()
    }
}

impl Secret {
    pub fn value(&self) -> &[u8] {
        &self.value
    }

    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        headers
            .values()
            .any(|value| memmem::find(value.as_bytes(), self.placeholder.as_bytes()).is_some())
    }

    /// Returns whether the placeholder was there. That of a renewable one stays.
    pub fn put_into(&self, headers: &mut HeaderMap) -> bool {
        if self.renewable.is_some() {
            return self.is_in(headers);
        }
        let mut found = false;
        for (name, value) in headers.iter_mut() {
            let text = value.as_bytes();
            let real = self
                .swap(text)
                .or_else(|| self.swap_in_login(text).filter(|_| name == AUTHORIZATION));
            if let Some(Ok(mut real)) = real.as_deref().map(HeaderValue::from_bytes) {
                real.set_sensitive(true);
                (*value, found) = (real, true);
            }
        }
        found
    }

    fn swap(&self, text: &[u8]) -> Option<Vec<u8>> {
        let (mut real, mut copied) = (Vec::new(), 0);
        for at in memmem::find_iter(text, &self.placeholder) {
            real.extend([&text[copied..at], &self.value].concat());
            copied = at + self.placeholder.len();
        }
        (copied > 0).then(|| [&real, &text[copied..]].concat())
    }

    fn swap_in_login(&self, text: &[u8]) -> Option<Vec<u8>> {
        let (_, login) =
            text.split_at_checked(6).filter(|(word, _)| word.eq_ignore_ascii_case(b"basic "))?;
        let real = self.swap(&STANDARD.decode(login.trim_ascii()).ok()?)?;
        Some(format!("Basic {}", STANDARD.encode(real)).into_bytes())
    }
}

/// A secret itself, and what it looks like at each of the three offsets within Base64.
fn forms(value: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let encoded = (0..3usize).map(move |offset| {
        let text = STANDARD_NO_PAD.encode([&[0; 2][..offset], value].concat());
        let own = (offset * 8).div_ceil(6)..(offset + value.len()) * 8 / 6;
        text.as_bytes().get(own).unwrap_or_default().to_vec()
    });
    encoded.chain([value.to_vec()]).filter(|form| form.len() >= MIN_COVERED)
}

/// Overwrites secrets in a stream with as many `*`, which keeps every length true.
#[derive(Clone)]
pub struct Veil {
    forms: Arc<[Vec<u8>]>,
    /// The end of the stream so far, where it could be the start of a secret.
    held: Vec<u8>,
}

impl Veil {
    pub fn over<'a>(secrets: impl IntoIterator<Item = &'a [u8]>) -> Option<Self> {
        let forms: Arc<[_]> = secrets.into_iter().flat_map(forms).collect();
        (!forms.is_empty()).then_some(Self { forms, held: Vec::new() })
    }

    fn cover(&self, text: &mut [u8]) {
        for form in self.forms.iter() {
            let found: Vec<_> = memmem::find_iter(text, form).collect();
            found.into_iter().for_each(|at| text[at..at + form.len()].fill(b'*'));
        }
    }

    pub fn cover_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            let mut text = value.as_bytes().to_vec();
            self.cover(&mut text);
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// As much as can safely go on. An event ends in a line break, so none is ever delayed.
    pub fn pass(&mut self, data: &[u8]) -> Vec<u8> {
        let mut text = [&self.release(), data].concat();
        self.cover(&mut text);
        let begun = |form: &Vec<u8>| (1..form.len()).rev().find(|n| text.ends_with(&form[..*n]));
        let held = self.forms.iter().filter_map(begun).max().unwrap_or(0);
        self.held = text.split_off(text.len() - held);
        text
    }

    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret() -> Secret {
        Secret {
            variable: "KEY".parse().unwrap(),
            placeholder: "held".into(),
            value: b"ssecret-value".into(),
            renewable: None,
        }
    }

    #[test]
    fn a_secret_is_covered_wherever_the_stream_is_cut() {
        let text = b"a sssecret-value, ssecret-valu\nssec";
        for size in 1..text.len() {
            let mut veil = Veil::over([secret().value()]).unwrap();
            let passed: Vec<_> = text.chunks(size).flat_map(|chunk| veil.pass(chunk)).collect();
            assert_eq!([passed, veil.release()].concat(), b"a s*************, ssecret-valu\nssec");
        }
    }

    #[test]
    fn a_login_is_swapped_on_the_way_out_and_covered_on_the_way_back() {
        for user in ["", "a", "ab"] {
            let login =
                |password| format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
            let mut headers =
                HeaderMap::from_iter([(AUTHORIZATION, login("held").parse().unwrap())]);
            assert!(secret().put_into(&mut headers));
            assert_eq!(headers[AUTHORIZATION], login("ssecret-value"));
            Veil::over([secret().value()]).unwrap().cover_headers(&mut headers);
            assert!(headers[AUTHORIZATION].to_str().unwrap().contains(&"*".repeat(16)));
        }
    }
}
