//! Whether this host can run sandboxes, and making it so.

mod deep;
mod doctor;
mod facts;
mod gvisor;
mod remedy;
mod setup;

pub use self::{
    doctor::{Check, Report, Verdict, doctor},
    remedy::Step,
    setup::{Setup, setup},
};
