//! The tools as a client sees them: their names, descriptions and arguments.
//!
//! A snapshot is named by its number alone. Elsewhere a name may also mean another sandbox.

use std::num::NonZeroU32;
use std::path::PathBuf;

use rmcp::ErrorData;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use sandkeep_types::{Error, Label, Result, RunId, SandboxName, Version, printable};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

pub const DEFAULT_TIMEOUT_SECONDS: u32 = 120;

pub struct Request {
    /// Absent: the server's own sandbox.
    pub fork: Option<SandboxName>,
    pub action: Action,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Action {
    Run {
        command: Vec<String>,
        #[serde(default)]
        stdin: String,
        timeout_seconds: Option<NonZeroU32>,
    },
    Log {
        run: Option<RunId>,
        #[serde(default)]
        paths: Vec<PathBuf>,
    },
    Diff {
        #[serde(default, deserialize_with = "version")]
        step: Option<Version>,
        #[serde(default, deserialize_with = "version")]
        from: Option<Version>,
        #[serde(default, deserialize_with = "version")]
        to: Option<Version>,
        #[serde(default)]
        paths: Vec<PathBuf>,
    },
    Snapshot {
        label: Option<Label>,
    },
    Undo {
        #[serde(default, deserialize_with = "version")]
        step: Option<Version>,
        run: Option<RunId>,
        #[serde(default)]
        paths: Vec<PathBuf>,
        #[serde(default)]
        dry_run: bool,
    },
    Redo {
        #[serde(default)]
        dry_run: bool,
    },
    Fork {
        name: SandboxName,
    },
}

fn version<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Version>, D::Error> {
    let text = Option::<String>::deserialize(from)?;
    text.map(|text| text.parse()).transpose().map_err(serde::de::Error::custom)
}

impl Request {
    /// An unknown tool is an error of the protocol. Bad arguments are the tool's, for the model.
    pub fn parse(tool: &str, mut arguments: JsonObject) -> Result<Result<Self>, ErrorData> {
        let known: Vec<_> = catalogue().into_iter().map(|tool| tool.name).collect();
        if !known.iter().any(|name| name == tool) {
            let (tool, known) = (printable(tool), known.join(", "));
            let why = format!("there is no tool `{tool:.60}`; the tools are {known}");
            return Err(ErrorData::invalid_params(why, None));
        }
        // Some models give every argument, with null for those that they do not mean.
        arguments.retain(|_, value| !value.is_null());
        let fork = serde_json::from_value(arguments.remove("fork").unwrap_or_default());
        let request = fork.and_then(|fork| {
            Ok(Self { fork, action: serde_json::from_value(json!({ tool: arguments }))? })
        });
        Ok(request.map_err(|cause| {
            Error::usage(format!("bad arguments for {tool}: {:.500}", cause.to_string()))
        }))
    }
}

pub fn catalogue() -> Vec<Tool> {
    let of = |kind: &str, description: &str| json!({ "type": kind, "description": description });
    let text = |description: &str| of("string", description);
    let list = |description: &str| json!({ "type": "array", "items": { "type": "string" }, "description": description });
    let paths = list("Only these files or directories, from the top of the project");
    let run = text("The id of a run, as `run` and `log` give it");
    let step = text("The one step that ended at this checkpoint, such as v4");
    let dry_run = of("boolean", "Only say what would change");
    let timeout = format!("Stop it after this long. Default: {DEFAULT_TIMEOUT_SECONDS}");
    let tool = |name, description, hints, required: &[&str], mut properties: Value| {
        properties["fork"] = text("Act on this fork, made with `fork`, and not on the project");
        let schema = [
            ("type", json!("object")),
            ("properties", properties),
            ("required", json!(required)),
            ("additionalProperties", json!(false)),
        ];
        let schema = JsonObject::from_iter(schema.map(|(key, value)| (key.to_owned(), value)));
        Tool::new::<&str, &str, _>(name, description, schema).annotate(hints)
    };
    let local = || ToolAnnotations::new().open_world(false);
    vec![
        tool(
            "run",
            "Run a command at the top of the project, confined: it can write only there, and reach \
             only the hosts that the user has allowed. What it changes can be undone. Its \
             processes end with it.",
            ToolAnnotations::new(),
            &["command"],
            json!({
                "command": list(r#"The program and its arguments. For a shell: ["sh", "-c", "…"]"#),
                "stdin": text("What it reads on standard input"),
                "timeout_seconds": of("integer", &timeout),
            }),
        ),
        tool(
            "log",
            "List the steps, oldest first, each with its checkpoint, the files that it changed \
             and what it was denied.",
            local().read_only(true),
            &[],
            json!({ "run": run, "paths": paths }),
        ),
        tool(
            "diff",
            "Show changes as a git patch: by default, those of the last run.",
            local().read_only(true),
            &[],
            json!({
                "step": step,
                "from": text("Compare from this snapshot, such as v2"),
                "to": text("With `from`: to this snapshot, and not to the present"),
                "paths": paths,
            }),
        ),
        tool(
            "snapshot",
            "Take a snapshot of the project, to `diff` from. The user can restore it.",
            local().destructive(false),
            &[],
            json!({ "label": text("A name by which the user will know it") }),
        ),
        tool(
            "undo",
            "Revert what a run or a step changed, and keep later edits: by default, the newest \
             run that has changes left. On a conflict nothing changes.",
            local(),
            &[],
            json!({ "step": step, "run": run, "paths": paths, "dry_run": dry_run }),
        ),
        tool(
            "redo",
            "Bring back what the last undo reverted.",
            local(),
            &[],
            json!({ "dry_run": dry_run }),
        ),
        tool(
            "fork",
            "Copy the project as it is now, to try something without touching it. Give the name \
             as `fork` to the other tools. Only the user can merge it back.",
            local().destructive(false),
            &["name"],
            json!({ "name": text("A new name, of letters, digits, `-`, `_` and `.`") }),
        ),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tool_takes_the_arguments_that_it_lists_and_no_others() {
        for Tool { name, input_schema, .. } in catalogue() {
            let sample = |(key, schema): (&String, &Value)| {
                let value = match (key.as_str(), schema["type"].as_str().unwrap()) {
                    ("step" | "from" | "to", _) => json!("v3"),
                    ("run", _) => json!(RunId::random().unwrap()),
                    (_, "array") => json!(["word"]),
                    (_, "integer") => json!(1),
                    (_, "boolean") => json!(true),
                    _ => json!("word"),
                };
                (key.clone(), value)
            };
            let mut all: JsonObject =
                input_schema["properties"].as_object().unwrap().iter().map(sample).collect();
            let fault = |arguments| Request::parse(&name, arguments).unwrap().err();
            assert_eq!(fault(all.clone()), None);
            let needs_some = input_schema["required"] != json!([]);
            assert_eq!(fault(JsonObject::new()).is_some(), needs_some, "{name}");
            all.insert("force".into(), json!(true));
            assert!(fault(all).unwrap().message.contains("unknown field `force`"), "{name}");
        }
    }
}
