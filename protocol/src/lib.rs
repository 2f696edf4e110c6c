//! All that a watchdog and its controller must agree on: the messages, their framing, the relay
//! that carries many connections over one stream, and what a watchdog leaves on disk.

#![forbid(unsafe_code)]

pub mod control;
pub mod duration;
pub mod files;
pub mod frame;
pub mod journal;
pub mod messages;
pub mod mux;
pub mod outbox;
pub mod poller;
pub mod settings;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
