//! Claude Code's choice of provider. Its settings' `env` replaces the variables that it starts with.

use std::path::{Path, PathBuf};

use sandkeep_types::Result;
use serde_json::Value;

use crate::cloud::{self, AwsProfile, checked};
use crate::provider::is_on;
use crate::settings::{is_secret_header, load};
use crate::{KeySource, ProviderAccess, UserChoices, Variables};

const MANAGED: &str = "/etc/claude-code/managed-settings.json";
const BEDROCK: &str = "CLAUDE_CODE_USE_BEDROCK";
const BEDROCK_URL: &str = "ANTHROPIC_BEDROCK_BASE_URL";
const BEDROCK_KEY: &str = "AWS_BEARER_TOKEN_BEDROCK";
const VERTEX: &str = "CLAUDE_CODE_USE_VERTEX";
const VERTEX_URL: &str = "ANTHROPIC_VERTEX_BASE_URL";
const VERTEX_PROJECT: &str = "ANTHROPIC_VERTEX_PROJECT_ID";
const SKIP_BEDROCK: &str = "CLAUDE_CODE_SKIP_BEDROCK_AUTH";
const SKIP_VERTEX: &str = "CLAUDE_CODE_SKIP_VERTEX_AUTH";
const TOKEN: &str = "ANTHROPIC_AUTH_TOKEN";
const HEADERS: &str = "ANTHROPIC_CUSTOM_HEADERS";
const OTHER_CLOUDS: [(&str, &str); 4] = [
    ("CLAUDE_CODE_USE_FOUNDRY", "Microsoft Foundry"),
    ("CLAUDE_CODE_USE_MANTLE", "Bedrock's Mantle endpoint"),
    ("CLAUDE_CODE_USE_ANTHROPIC_AWS", "Claude Platform on AWS"),
    ("CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD", "Claude Platform on Google Cloud"),
];
/// The variables that can hold a credential.
pub const KEYS: [&str; 8] = [
    "ANTHROPIC_API_KEY",
    TOKEN,
    "CLAUDE_CODE_OAUTH_TOKEN",
    BEDROCK_KEY,
    HEADERS,
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];
/// The settings that would have it look for credentials itself.
pub const HELPERS: [&str; 4] =
    ["apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh"];

/// Whether the variable is read here, and so reaches the CLI by its environment or not at all.
pub fn is_of_provider(name: &str) -> bool {
    let others = [
        "ANTHROPIC_BASE_URL",
        "AWS_PROFILE",
        "AWS_REGION",
        "CLOUD_ML_REGION",
        "GOOGLE_APPLICATION_CREDENTIALS",
    ];
    let clouds =
        [BEDROCK, BEDROCK_URL, SKIP_BEDROCK, VERTEX, VERTEX_URL, VERTEX_PROJECT, SKIP_VERTEX];
    KEYS.contains(&name) || others.contains(&name) || clouds.contains(&name)
}

/// The administrator's settings on the host. Each overrides those after it.
pub fn managed_files(list: &dyn Fn(&Path) -> Vec<PathBuf>) -> Vec<PathBuf> {
    let drop_ins = list(&Path::new(MANAGED).with_extension("d")).into_iter().rev();
    drop_ins
        .filter(|path| path.extension().is_some_and(|kind| kind == "json"))
        .chain([MANAGED.into()])
        .collect()
}

pub fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let paths =
        managed_files(choices.list).into_iter().chain([choices.users_file("settings.json")]);
    let settings = paths.map(|path| load(choices.read, &path)).collect::<Result<Vec<_>>>()?;
    let variables = &|name: &str| match settings.iter().find_map(|it| it["env"].get(name)) {
        Some(Value::String(text)) => Some(text.trim().to_owned()).filter(|it| !it.is_empty()),
        Some(other) => Some(other.to_string()),
        None => (choices.variables)(name),
    };
    let is_by_hand = cloud::PASSED_BY_HAND.iter().any(|name| (choices.is_passed)(name));
    let helper = settings.iter().find_map(|it| it["apiKeyHelper"].as_str());
    let mut access = if [BEDROCK, VERTEX].iter().any(|it| is_on(variables(it))) && is_by_hand {
        ProviderAccess::granted_by_user().passing(&[BEDROCK, VERTEX], variables)
    } else if is_on(variables(BEDROCK)) {
        bedrock(choices, variables)?
    } else if is_on(variables(VERTEX)) {
        let in_settings =
            settings.iter().filter_map(|it| it["env"].as_object()).flat_map(|it| it.keys());
        vertex(choices, variables, in_settings.chain(choices.variable_names))?
    } else if let Some((switch, mode)) = OTHER_CLOUDS.iter().find(|(it, _)| is_on(variables(it))) {
        choices.unsupported(mode, switch, "use a gateway, with ANTHROPIC_BASE_URL")?
    } else {
        let mut access = ProviderAccess::of_vendor(choices.agent, None, variables)?;
        let is_first = |name: &&str| variables(name).is_none();
        if let Some(command) = helper.filter(|_| KEYS[..2].iter().all(is_first)) {
            // Claude sends what the helper prints in both headers.
            for name in &KEYS[..2] {
                access.add_key(name, Some(KeySource::Command(command.into())))?;
            }
        }
        access
    };
    if let Some(headers) = variables(HEADERS) {
        let mut lines = Vec::new();
        for (number, (name, value)) in
            headers.lines().filter_map(|it| it.split_once(':')).enumerate()
        {
            let (variable, mut value) =
                (format!("ANTHROPIC_HEADER_{number}"), value.trim().to_owned());
            if is_secret_header(name, &value) {
                let secret = std::mem::replace(
                    &mut value,
                    variable.parse::<sandkeep_policy::EnvName>()?.placeholder(),
                );
                access.add_key(&variable, Some(KeySource::Text(secret)))?;
            }
            lines.push(format!("{name}: {value}"));
        }
        access.env.push((HEADERS.into(), lines.join("\n")));
    }
    Ok(access)
}

/// A gateway in front of a cloud, which has the cloud's credentials itself.
fn gateway(mut access: ProviderAccess, variables: Variables) -> Result<ProviderAccess> {
    access.add_key(TOKEN, variables(TOKEN).map(KeySource::Text))?;
    Ok(access.passing(&[SKIP_BEDROCK, SKIP_VERTEX], variables))
}

fn bedrock(choices: &UserChoices, variables: Variables) -> Result<ProviderAccess> {
    let profile = AwsProfile::of(choices, variables);
    let region = profile.region(variables)?;
    let usual = format!("https://bedrock-runtime.{region}.amazonaws.com");
    let mut access = ProviderAccess::at(&variables(BEDROCK_URL).unwrap_or(usual), BEDROCK_URL)?;
    access.env.push(("AWS_REGION".into(), region.clone()));
    access = access.passing(&[BEDROCK, BEDROCK_URL], variables);
    if is_on(variables(SKIP_BEDROCK)) {
        return gateway(access, variables);
    }
    let key = variables(BEDROCK_KEY).map(KeySource::Text);
    let Some(key) = key.or_else(|| profile.credentials(variables, region.clone())) else {
        let instead = format!("set AWS_PROFILE, AWS's access keys or {BEDROCK_KEY}");
        return choices.unsupported("Amazon Bedrock with no keys or profile", BEDROCK, &instead);
    };
    // Where it learns which models the account has.
    for path in ["inference-profiles", "inference-profiles/**"] {
        access.traffic.push(format!("GET bedrock.{region}.amazonaws.com/{path}").parse()?);
    }
    access.add_key(BEDROCK_KEY, Some(key)).map(|()| access)
}

fn vertex<'a>(
    choices: &UserChoices,
    variables: Variables,
    names: impl Iterator<Item = &'a String>,
) -> Result<ProviderAccess> {
    let mut names =
        Vec::from_iter(names.map(String::as_str).filter(|it| it.starts_with("VERTEX_REGION_")));
    let usual = variables("CLOUD_ML_REGION").unwrap_or("us-east5".into());
    let regions = names.iter().filter_map(|name| variables(name)).chain([usual]);
    let regions = regions.map(|it| checked(it, "CLOUD_ML_REGION")).collect::<Result<Vec<_>>>()?;
    names.extend([VERTEX, VERTEX_URL, "CLOUD_ML_REGION"]);
    let url = variables(VERTEX_URL).map(|url| (url, VERTEX_URL));
    let mut access = cloud::vertex(&regions, url)?.passing(&names, variables);
    let project =
        [VERTEX_PROJECT, "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"].into_iter().find_map(variables);
    access.env.extend(project.map(|project| (VERTEX_PROJECT.into(), project)));
    if is_on(variables(SKIP_VERTEX)) {
        return gateway(access, variables);
    }
    match cloud::google_credentials(choices, variables)? {
        Ok(credentials) => access.add_key(TOKEN, Some(KeySource::Google(credentials)))?,
        Err(unfit) => {
            return choices.unsupported(
                &format!("Vertex AI with {unfit}"),
                VERTEX,
                cloud::GOOGLE_CURE,
            );
        }
    }
    access.env.push((SKIP_VERTEX.into(), "1".into()));
    Ok(access)
}
