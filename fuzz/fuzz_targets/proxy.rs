//! The proxy's requests, and the rules that they are held against.
#![no_main]

#[path = "../../watchdog/src/bin/napbox-proxy/request.rs"]
mod request;

use napbox_watchdog::rules::{Host, HostRule};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(request) = request::Request::read(bytes) {
        let name = request.host.to_string();
        assert_eq!(Host::with_port(&name), Some((request.host.clone(), None)));
        // The head that goes on ends where ours says, so no second request hides in it.
        let onward = request.onward(None);
        assert!(
            request.is_tunnel()
                || httparse::Request::new(&mut [httparse::EMPTY_HEADER; 200])
                    .parse(&onward)
                    .unwrap()
                    .is_complete()
        );
    }
    if let Ok(rule) = String::from_utf8_lossy(bytes).parse::<HostRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
});
