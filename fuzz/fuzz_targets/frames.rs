//! Frames in both directions, and the files that a watchdog writes.
#![no_main]

use napbox_protocol::{
    files::{FileReply, Operation},
    frame::{Inbox, decode, encode},
    journal::Entry,
    messages::{Input, Reply, Request},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut rest = bytes;
    let mut inbox = Inbox::default();
    while let Ok(Some((_, payload))) = inbox.read(&mut rest) {
        let _ = decode::<(u16, Request)>(&payload);
        let _ = decode::<Input>(&payload);
        let _ = decode::<Entry>(&payload);
        let _ = decode::<Operation>(&payload);
        let _ = decode::<FileReply>(&payload);
        if let Ok(reply) = decode::<Reply>(&payload) {
            assert_eq!(decode::<Reply>(&encode(&reply)).unwrap(), reply);
        }
    }
});
