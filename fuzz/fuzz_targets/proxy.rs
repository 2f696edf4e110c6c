//! The hosts that requests name, and the rules that they are held against.
#![no_main]

use napbox_proxy::rules::{Host, HostRule};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // The name that is checked is the name that is then connected to.
    if let Some((host, _)) = Host::with_port(text) {
        assert_eq!(Host::with_port(&host.to_string()), Some((host, None)));
    }
    if let Ok(rule) = text.parse::<HostRule>() {
        assert_eq!(rule.to_string().parse(), Ok(rule));
    }
});
