//! Each command and each change of a file is a tool call: the guard judges it, and it is a step.

use std::path::Path;

use sandkeep_agents::{
    CallEffect, CallOutcome, CallTarget, GUARD_VARIABLE, HookEvent, PathUse, Script, ToolCall,
};
use sandkeep_operations::paths::resolve;
use sandkeep_supervisor::{HookReply, ask_guard};
use sandkeep_types::{Error, HostPath, Result, RunId};

use crate::connect::{Code, Fault, Outcome, blocking};

/// The guard cuts it shorter still.
const MAX_ARGUMENT: usize = 4096;

pub enum Action<'a> {
    Command { line: &'a str },
    Terminal { line: &'a str },
    Change { tool: &'static str, paths: &'a [&'a Path] },
}

/// One that has begun.
pub struct Step(String);

impl Action<'_> {
    fn call(&self) -> Result<ToolCall> {
        let target = |path: &&Path| {
            let named = path
                .parent()
                .zip(path.file_name())
                .map_or_else(|| resolve(path), |(parent, name)| resolve(parent).join(name));
            // Only a write goes through a link at the end of its path.
            let real = if matches!(self, Self::Change { tool: "write", .. }) {
                resolve(path)
            } else {
                named.clone()
            };
            Ok(CallTarget {
                access: PathUse::Write,
                spelt: HostPath::new(named)?,
                real: HostPath::new(real)?,
            })
        };
        let (tool, argument, effect, targets, script) = match *self {
            Self::Command { line } => (
                "command",
                line.into(),
                CallEffect::Anything,
                Vec::new(),
                Some(Script::parse(line)),
            ),
            Self::Terminal { line } => (
                "terminal",
                line.into(),
                CallEffect::Anything,
                Vec::new(),
                Some(Script::parse(line)),
            ),
            Self::Change { tool, paths } => {
                let shown =
                    Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(" ");
                (
                    tool,
                    shown,
                    CallEffect::Named,
                    paths.iter().map(target).collect::<Result<_>>()?,
                    None,
                )
            }
        };
        let argument: String = argument;
        Ok(ToolCall {
            agent: "e2b".parse()?,
            tool: tool.into(),
            key: RunId::random()?.to_string(),
            argument: argument.chars().take(MAX_ARGUMENT).collect(),
            effect,
            targets,
            urls: Vec::new(),
            script,
        })
    }
}

async fn tell(event: HookEvent) -> Outcome<HookReply> {
    let address = std::env::var(GUARD_VARIABLE).ok().and_then(|text| text.parse().ok());
    let address = address
        .ok_or_else(|| Fault::new(Code::Internal, "the sandbox has no line to the guard"))?;
    blocking(move || ask_guard(address, &event).map_err(|error| Fault::new(Code::Internal, error)))
        .await
}

impl Step {
    pub async fn begin(action: Action<'_>) -> Outcome<Self> {
        let call =
            action.call().map_err(|error: Error| Fault::new(Code::InvalidArgument, error))?;
        let (key, is_change) = (call.key.clone(), call.effect == CallEffect::Named);
        match tell(HookEvent::Before(call)).await? {
            HookReply::Denial(denial) => {
                // The usual cure is a grant, which a gateway's user cannot make.
                let hint = if is_change && denial.rule.is_none() {
                    "a sandbox can write its workspace and /tmp"
                } else {
                    &denial.hint
                };
                Err(Fault::new(Code::PermissionDenied, format!("{}; {hint}", denial.reason)))
            }
            _ => Ok(Self(key)),
        }
    }

    /// When this returns, the step is in the log. If the guard cannot be told, it ends with the next one.
    pub async fn end(self, has_failed: bool) {
        let outcome = if has_failed { CallOutcome::Failed } else { CallOutcome::Done };
        let _ = tell(HookEvent::After { key: self.0, failed: has_failed, outcome }).await;
    }

    pub async fn around<T>(
        action: Action<'_>,
        work: impl Future<Output = Outcome<T>>,
    ) -> Outcome<T> {
        let step = Self::begin(action).await?;
        let done = work.await;
        step.end(done.is_err()).await;
        done
    }
}
