//! Short names that napbox makes up.

use sha2::{Digest, Sha256};

/// A stable name for `parts`.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part);
        hash.update([0]);
    }
    hash.finalize()[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

pub(crate) fn random_id() -> String {
    format!("{:012x}", fastrand::u64(..1 << 48))
}
