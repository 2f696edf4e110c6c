//! The real binaries on a real engine. `scripts/test` readies the host and runs these.
//!
//! `contract` holds what must work on every engine, transport and isolation level, and is run on
//! each. The other modules need Docker as root.

mod bounds;
mod checkpoints;
mod contract;
mod deadlines;
mod disk;
mod engines;
mod host;
mod host_files;
mod indexes;
mod input;
mod isol8;
mod isolation;
mod limits;
mod mock;
mod network;
mod new_engines;
mod operations;
mod output;
mod overload;
mod packages;
mod protocol;
mod proxy;
mod races;
mod rebuilds;
mod records;
mod runs;
mod runtimes;
mod scripts;
mod server;
mod standalone;
mod terminal;
mod upgrade;
mod world;
