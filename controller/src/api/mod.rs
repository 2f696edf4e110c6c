//! The JSON that the server, its clients and `--json` speak.

mod events;

pub use self::events::Encoder;
