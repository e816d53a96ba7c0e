//! On whose behalf a write is made.

use std::cell::Cell;
use std::sync::Mutex;

use rustix::io::Result;
use sandkeep_journal::CallNumber;
use sandkeep_types::RelPath;

use super::caller::Caller;
use super::contents::{Contents, Stamp};
use super::entry::Found;
use super::lock;
use super::tool_calls::ToolCalls;

/// A rename keeps two files. One that keeps changing is then copied while other calls wait.
const MAX_COPIES_AHEAD: usize = 2;

pub struct Author<'a> {
    source: Source<'a>,
    /// Each file that was copied for this call, and the offset of its copy.
    copied: Vec<(Stamp, u64)>,
    /// A part of the call has been done, so it cannot be begun again.
    is_under_way: Cell<bool>,
}

enum Source<'a> {
    Caller(&'a Caller<'a>, &'a Mutex<ToolCalls>),
    Known(Option<CallNumber>),
}

impl<'a> Author<'a> {
    pub fn new(caller: &'a Caller<'a>, calls: &'a Mutex<ToolCalls>) -> Self {
        Self {
            source: Source::Caller(caller, calls),
            copied: Vec::new(),
            is_under_way: false.into(),
        }
    }

    /// For what the broker completes after the caller has gone on.
    pub fn known(call: Option<CallNumber>) -> Self {
        Self { source: Source::Known(call), copied: Vec::new(), is_under_way: true.into() }
    }

    pub fn tool_call(&self, path: &RelPath) -> Option<CallNumber> {
        match self.source {
            Source::Known(call) => call,
            Source::Caller(caller, calls) => {
                let mut calls = Some(lock(calls)).filter(|calls| !calls.is_empty())?;
                calls.author(caller.process().ok()?, path)
            }
        }
    }

    pub fn get_under_way(&self) {
        self.is_under_way.set(true);
    }

    pub fn can_copy_ahead(&self) -> bool {
        !self.is_under_way.get() && self.copied.len() < MAX_COPIES_AHEAD
    }

    pub fn copy_ahead(&mut self, contents: &Contents, file: &Found) -> Result<()> {
        self.copied.push((Stamp::of(&file.stat), contents.keep(file)?));
        Ok(())
    }

    pub fn copy_of(&self, stamp: Stamp) -> Option<u64> {
        self.copied.iter().rfind(|(copied, _)| *copied == stamp).map(|(_, offset)| *offset)
    }
}
