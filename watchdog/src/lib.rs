//! All that the watchdog and its controller must agree on, written once: the wire protocol, the files of
//! the control folder, and the code that both ends run. It is portable; the Linux-only PID 1 is this
//! crate's binary.

pub mod bundle;
pub mod control;
pub mod duration;
pub mod frame;
pub mod journal;
pub mod mux;
pub mod outbox;
pub mod poller;
pub mod protocol;
pub mod tree;
pub mod usage;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
