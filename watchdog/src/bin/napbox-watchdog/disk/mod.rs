//! The disk limit, which no filesystem enforces for us.
//!
//! The exact [`meter`] walks every file, so it runs seldom. The [`gauge`] watches free space, which
//! costs next to nothing, and tells when the limit may be near. [`allocations`] that could pass it
//! in one call wait for a verdict. Once it is passed, the [`writers`] are killed. If it grows on,
//! new commands get a [`throttle`].

pub mod allocations;
pub mod gauge;
pub mod meter;
pub mod throttle;
mod writable;
pub mod writers;

/// Growth that is let pass while over the limit, so that a shell's history file does not stop the
/// clean-up.
pub const SLACK: u64 = 64 << 10;
