//! The relay's loop, with any bytes on its trunk.
#![no_main]

use std::{cell::RefCell, io::Write, net::Shutdown, os::unix::net::UnixStream};

use napbox_protocol::mux::{self, End};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut peer, trunk) = UnixStream::pair().unwrap();
    peer.write_all(bytes)
        .and_then(|()| peer.shutdown(Shutdown::Write))
        .unwrap();
    trunk.set_nonblocking(true).unwrap();
    let far_ends = RefCell::new(Vec::new());
    let connect =
        || UnixStream::pair().map(|(near, far)| (near, far_ends.borrow_mut().push(far)).0);
    assert!(mux::run(&trunk, &trunk, &End::Callee(&connect)).is_err());
});
