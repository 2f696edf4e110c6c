//! Frames in both directions, and the files that a watchdog writes.
#![no_main]

use napbox_watchdog::{
    bundle::Bundle,
    frame::{Inbox, decode, encode},
    journal::Entry,
    protocol::{Input, Reply, Request},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut rest, mut inbox) = (bytes, Inbox::default());
    while let Ok(Some((_, payload))) = inbox.read(&mut rest) {
        let _ = (decode::<(u16, Request)>(&payload), decode::<Input>(&payload));
        let _ = (decode::<Entry>(&payload), decode::<Bundle>(&payload));
        if let Ok(reply) = decode::<Reply>(&payload) {
            assert_eq!(decode::<Reply>(&encode(&reply)).unwrap(), reply);
        }
    }
});
