//! Claude Code's choice of provider. Its settings' `env` replaces the variables that it starts with.

use sandkeep_types::{Error, Result};
use serde_json::Value;

use super::VENDOR;
use crate::provider::is_on;
use crate::settings::load;
use crate::{Agent, ProviderAccess, UserChoices};

pub const HOSTS_MANAGED: &str = "/etc/claude-code/managed-settings.json";
const BEDROCK: &str = "CLAUDE_CODE_USE_BEDROCK";
const BEDROCK_URL: &str = "ANTHROPIC_BEDROCK_BASE_URL";
const BEDROCK_KEY: &str = "AWS_BEARER_TOKEN_BEDROCK";
const OTHER_CLOUDS: [(&str, &str); 5] = [
    ("CLAUDE_CODE_USE_VERTEX", "Vertex AI"),
    ("CLAUDE_CODE_USE_FOUNDRY", "Microsoft Foundry"),
    ("CLAUDE_CODE_USE_MANTLE", "Bedrock's Mantle endpoint"),
    ("CLAUDE_CODE_USE_ANTHROPIC_AWS", "Claude Platform on AWS"),
    ("CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD", "Claude Platform on Google Cloud"),
];
/// Those that are read here, and that reach the CLI by its environment.
pub const VARIABLES: [&str; 7] = [
    VENDOR.base_url,
    VENDOR.keys[0],
    VENDOR.keys[1],
    VENDOR.keys[2],
    BEDROCK,
    BEDROCK_URL,
    BEDROCK_KEY,
];

pub const KEYS: [&str; 4] = [VENDOR.keys[0], VENDOR.keys[1], VENDOR.keys[2], BEDROCK_KEY];

pub fn provider(choices: &UserChoices) -> Result<ProviderAccess> {
    let settings = [
        load(choices.read, HOSTS_MANAGED.as_ref())?,
        load(choices.read, &choices.users_file(Agent::Claude, "settings.json"))?,
    ];
    let variables = &|name: &str| match settings.iter().find_map(|it| it["env"].get(name)) {
        Some(Value::String(text)) => Some(text.trim().to_owned()).filter(|it| !it.is_empty()),
        Some(other) => Some(other.to_string()),
        None => (choices.variables)(name),
    };
    if is_on(variables(BEDROCK)) {
        let Some(key) = variables(BEDROCK_KEY) else {
            let instead = format!("set {BEDROCK_KEY} to a Bedrock API key");
            return choices.unsupported("Amazon Bedrock with no API key", BEDROCK, &instead);
        };
        let region = variables("AWS_REGION").or(variables("AWS_DEFAULT_REGION"));
        let region = region.unwrap_or("us-east-1".into());
        if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(Error::usage("AWS_REGION is no region").hint("give one such as us-east-1"));
        }
        let url = variables(BEDROCK_URL)
            .unwrap_or(format!("https://bedrock-runtime.{region}.amazonaws.com"));
        let mut access = ProviderAccess::at(&url, BEDROCK_URL)?;
        access.add_key(BEDROCK_KEY, Some(key))?;
        access.env.push(("AWS_REGION".into(), region));
        return Ok(access.passing(&[BEDROCK, BEDROCK_URL], variables));
    }
    if let Some((switch, mode)) = OTHER_CLOUDS.iter().find(|(switch, _)| is_on(variables(switch))) {
        return choices.unsupported(mode, switch, "use a gateway, with ANTHROPIC_BASE_URL");
    }
    let url = variables(VENDOR.base_url);
    let access =
        ProviderAccess::of_vendor(Agent::Claude, url.as_deref(), VENDOR.base_url, variables)?;
    Ok(access.passing(&[VENDOR.base_url], variables))
}
