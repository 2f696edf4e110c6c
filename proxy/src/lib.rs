//! What the proxy and its controller must agree on. The proxy itself is this crate's binary.

#![forbid(unsafe_code)]

pub mod config;
pub mod rules;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
