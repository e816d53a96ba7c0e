//! The capabilities of the broker's threads, which count only within the sandbox's user namespace.
//!
//! A thread makes the caller's calls with none that bears on files.

use rustix::io::Errno;
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// To read the arguments of a caller that cannot be dumped.
const ALWAYS: CapabilitySet = CapabilitySet::SYS_PTRACE;
/// They pass over the modes of the user's own files, and of no others.
const OVER_OWN_FILES: CapabilitySet = CapabilitySet::DAC_OVERRIDE
    .union(CapabilitySet::DAC_READ_SEARCH)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);

/// Gives up all others for good, in this thread and those that it starts.
pub fn reduce() -> Result<(), Errno> {
    let (permitted, inheritable) = (ALWAYS | OVER_OWN_FILES, CapabilitySet::empty());
    set_capabilities(None, CapabilitySets { effective: ALWAYS, permitted, inheritable })
}

pub fn with<T, E: From<Errno>>(
    effective: CapabilitySet,
    act: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let before = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: effective & before.permitted, ..before })?;
    let result = act();
    if set_capabilities(None, before).is_err() {
        // Nothing more may be done with rights that the next caller lacks.
        super::end_the_run();
    }
    result
}

/// For the broker's own copies and records, which a file's mode must not prevent.
pub fn as_owner<T, E: From<Errno>>(act: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    with(ALWAYS | OVER_OWN_FILES, act)
}

/// The same, at no cost where the mode allows it anyway.
pub fn as_owner_if_need_be<T>(act: impl Fn() -> Result<T, Errno>) -> Result<T, Errno> {
    act().or_else(|error| if error == Errno::ACCESS { as_owner(act) } else { Err(error) })
}

/// What to act with for a caller that has `held`, if that is more than usual.
pub fn like(held: CapabilitySet) -> Option<CapabilitySet> {
    held.intersects(OVER_OWN_FILES).then_some(ALWAYS | held & OVER_OWN_FILES)
}
