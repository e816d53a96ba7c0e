//! What came of trying one thing.

use sandkeep_types::{Error, Result};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ok,
    /// Commands run, but something is slower or weaker than it could be.
    Warning,
    /// Only some commands need it.
    Absent,
    /// It needs something that failed.
    Skipped,
    /// Commands cannot run.
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub state: State,
    pub detail: String,
    pub cure: Option<String>,
}

impl Finding {
    pub fn new(name: &'static str, state: State, detail: impl Into<String>) -> Self {
        Self { name, state, detail: detail.into(), cure: None }
    }

    pub fn of_error(name: &'static str, state: State, error: Error) -> Self {
        Self { name, state, detail: error.message, cure: error.hint }
    }

    /// Of something without which no command runs.
    pub fn needed(name: &'static str, outcome: Result<impl Into<String>>) -> Self {
        match outcome {
            Ok(detail) => Self::new(name, State::Ok, detail),
            Err(error) => Self::of_error(name, State::Failed, error),
        }
    }

    pub fn cure(self, cure: impl Into<String>) -> Self {
        Self { cure: Some(cure.into()), ..self }
    }
}
