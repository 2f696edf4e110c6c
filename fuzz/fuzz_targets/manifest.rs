//! A checkpoint's manifest, with the sizes, durations, rules and packages of its spec.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = napbox::Checkpoint::from_manifest(bytes);
});
