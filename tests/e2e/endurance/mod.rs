//! Nothing is lost, whatever happens. The suite runs a slice, and `cargo xtask endure` the whole.

mod cluster;
mod damage;
mod faults;
mod kills;
mod model;
mod scenarios;
mod soak;
mod writers;

pub use self::scenarios::Context;

pub fn cases() -> Vec<sandkeep_tests::Case> {
    [
        cluster::CASES,
        damage::CASES,
        faults::CASES,
        kills::CASES,
        model::CASES,
        soak::CASES,
        writers::CASES,
    ]
    .concat()
}
