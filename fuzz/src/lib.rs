//! What must hold for any input to the parsers and decoders: no panic, and a few properties each.
//!
//! `cargo xtask fuzz` searches with libFuzzer, and this crate's test with seeded mutations. It must
//! not know the services.

#![allow(clippy::unwrap_used, reason = "a check fails by panicking")]

mod files;
mod matchers;
mod repositories;
mod stored;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: [Target; 10] = [
    files::POLICIES,
    matchers::MATCHERS,
    matchers::HOOKS,
    files::SELECTORS,
    files::PLANS,
    files::DEVCONTAINERS,
    repositories::PROTECTION,
    repositories::GIT_OBJECTS,
    stored::PACKS,
    stored::MESSAGES,
];

fn texts(all: &[&str]) -> Vec<Vec<u8>> {
    all.iter().map(|text| text.as_bytes().to_vec()).collect()
}

/// A message may have several lines, but nothing that drives a terminal.
fn accepted<T>(outcome: sandkeep_types::Result<T>) -> Option<T> {
    if let Err(error) = &outcome {
        let said = format!("{error} {}", error.hint.as_deref().unwrap_or_default());
        assert!(!said.contains(|c: char| c.is_control() && !matches!(c, '\n' | '\t')), "{said:?}");
    }
    outcome.ok()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    fn mutate(random: &mut Rng, input: &mut Vec<u8>, seeds: &[Vec<u8>]) {
        let from = random.usize(..=input.len());
        let to = (from + random.usize(..4)).min(input.len());
        let other = random.choice(seeds).unwrap();
        let start = random.usize(..other.len());
        let with = match random.u8(..4) {
            0 => Vec::new(),
            1 => vec![random.u8(..)],
            2 => vec![*random.choice(b"\0\x1b\n\r\t \"'*.:/\\%[]{}$-0").unwrap()],
            _ => other[start..].iter().take(random.usize(..24)).copied().collect(),
        };
        input.splice(from..to, with);
    }

    #[test]
    fn the_seeds_and_their_mutations_pass_every_check() {
        let mut random = Rng::with_seed(1);
        for target in super::TARGETS {
            let seeds = (target.seeds)();
            seeds.iter().for_each(|seed| (target.check)(seed));
            for _ in 0..1500 {
                let mut input = random.choice(&seeds).unwrap().clone();
                (0..random.u8(1..4)).for_each(|_| mutate(&mut random, &mut input, &seeds));
                let passed = std::panic::catch_unwind(|| (target.check)(&input)).is_ok();
                assert!(passed, "{}: {}", target.name, input.escape_ascii());
            }
        }
    }
}
