//! Amazon Bedrock and Vertex AI: their hosts, and where the user's credentials for them are.
//!
//! The agent is told that it has a plain key. The proxy signs, or gets an access token, in its place.

use std::path::PathBuf;

use sandkeep_types::{Error, Result};

use crate::settings::{load, looks_secret};
use crate::{AwsKeys, GoogleCredentials, KeySource, ProviderAccess, UserChoices, Variables};

/// With one of these passed, the agent is to find its credentials itself.
pub const PASSED_BY_HAND: [&str; 3] =
    ["AWS_ACCESS_KEY_ID", "AWS_PROFILE", "GOOGLE_APPLICATION_CREDENTIALS"];

/// `text` becomes part of a host's name or of a path.
pub fn checked(text: String, name: &str) -> Result<String> {
    let more: &[u8] = if name.contains("PROJECT") { b"-.:_" } else { b"-" };
    match text.bytes().all(|byte| byte.is_ascii_alphanumeric() || more.contains(&byte)) {
        true if !looks_secret(&text) => Ok(text),
        _ => Err(Error::usage(format!("{name} is no region or project"))
            .hint("use letters, digits and `-`")),
    }
}

/// One profile in the AWS CLI's two files.
pub struct AwsProfile {
    name: String,
    /// Those of `credentials` come first.
    settings: Vec<(String, String)>,
}

impl AwsProfile {
    pub fn of(choices: &UserChoices, variables: Variables) -> Self {
        let name = variables("AWS_PROFILE").unwrap_or("default".into());
        let mut settings = Vec::new();
        for (variable, usual) in
            [("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")]
        {
            let path =
                variables(variable).map_or(choices.home.join(".aws").join(usual), PathBuf::from);
            let content = (choices.read)(&path).unwrap_or_default();
            let mut is_within = false;
            for line in String::from_utf8_lossy(&content).trim_start_matches('\u{feff}').lines() {
                if let Some((section, _)) =
                    line.trim().strip_prefix('[').and_then(|it| it.split_once(']'))
                {
                    is_within = section.strip_prefix("profile ").unwrap_or(section).trim() == name;
                } else if let Some((key, value)) = line.split_once('=').filter(|_| is_within) {
                    settings.push((key.trim().to_lowercase(), value.trim().to_owned()));
                }
            }
        }
        Self { name, settings }
    }

    fn get(&self, key: &str) -> Option<String> {
        self.settings.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone())
    }

    pub fn region(&self, variables: Variables) -> Result<String> {
        let region =
            variables("AWS_REGION").or(variables("AWS_DEFAULT_REGION")).or(self.get("region"));
        checked(region.unwrap_or("us-east-1".into()), "AWS_REGION")
    }

    /// As the SDK for JavaScript does, it takes the variables' keys unless a profile is named.
    pub fn credentials(&self, variables: Variables, region: String) -> Option<KeySource> {
        let keys = |get: Variables| {
            Some(AwsKeys {
                access_key_id: get("aws_access_key_id")?,
                secret_access_key: get("aws_secret_access_key")?,
                session_token: get("aws_session_token"),
            })
        };
        let of_variables = keys(&|name| variables(&name.to_uppercase()));
        let of_profile = keys(&|name| self.get(name)).filter(|_| self.get("role_arn").is_none());
        match of_variables.filter(|_| variables("AWS_PROFILE").is_none()).or(of_profile) {
            Some(keys) => Some(KeySource::Aws { keys, region }),
            None if self.settings.is_empty() => None,
            None => Some(KeySource::AwsProfile { profile: self.name.clone(), region }),
        }
    }
}

/// The error completes "Vertex AI with …".
pub fn google_credentials(
    choices: &UserChoices,
    variables: Variables,
) -> Result<Result<GoogleCredentials, String>> {
    let gcloud =
        variables("CLOUDSDK_CONFIG").map_or(choices.home.join(".config/gcloud"), PathBuf::from);
    let path = variables("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from);
    let file =
        load(choices.read, &path.unwrap_or(gcloud.join("application_default_credentials.json")))?;
    let kind = file["type"].as_str().map(|kind| format!("credentials of the type {kind:.40?}"));
    let unfit = kind.unwrap_or("no Application Default Credentials".into());
    Ok(serde_json::from_value(file).map_err(|_| unfit))
}

pub const GOOGLE_CURE: &str = "run `gcloud auth application-default login`";

pub fn vertex_host(region: &str) -> String {
    match region {
        "global" => "aiplatform.googleapis.com".into(),
        "us" | "eu" => format!("aiplatform.{region}.rep.googleapis.com"),
        _ => format!("{region}-aiplatform.googleapis.com"),
    }
}

/// Only the calls of models, since the token is good for the project's data and jobs too.
pub fn vertex(regions: &[String], url: Option<(String, &str)>) -> Result<ProviderAccess> {
    if let Some((url, source)) = url {
        return ProviderAccess::at(&url, source);
    }
    let models = |region: &String| {
        format!("POST {}/*/projects/*/locations/*/publishers/**", vertex_host(region))
    };
    let traffic = regions.iter().map(|region| models(region).parse()).collect::<Result<_>>()?;
    Ok(ProviderAccess { traffic, is_custom: true, ..ProviderAccess::default() })
}
