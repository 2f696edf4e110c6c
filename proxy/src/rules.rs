//! Which hosts a filtered network may reach. Pure: nothing here resolves or connects.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// The proxy's rules.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    /// What may be reached. Empty allows nothing.
    pub allow: Vec<HostRule>,
    /// What may not, whatever `allow` says.
    pub deny: Vec<HostRule>,
    /// Package mirrors, whose addresses may be reached on their port even if they are private.
    pub mirrors: Vec<Endpoint>,
}

/// A host and a port.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The host.
    pub host: Host,
    /// The port.
    pub port: u16,
}

impl Endpoint {
    /// Reads `host` or `host:port`.
    pub fn parse(text: &str, usual_port: u16) -> Option<Self> {
        let (host, port) = Host::with_port(text)?;
        Some(Self {
            host,
            port: port.unwrap_or(usual_port),
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Rules {
    /// Whether the name or address may be asked for. Decided before any lookup.
    pub fn permits(&self, host: &Host, port: u16) -> bool {
        any_matches(&self.allow, host, port) && !any_matches(&self.deny, host, port)
    }

    /// Whether a permitted name may lead to `address`: a private one has to be listed itself.
    pub fn permits_address(&self, address: IpAddr, port: u16) -> bool {
        let host = Host::Address(address.to_canonical());
        let lists = |rules: &[HostRule]| {
            rules
                .iter()
                .any(|rule| rule.address().is_some() && rule.matches(&host, port))
        };
        (lists(&self.allow) || is_public(address)) && !lists(&self.deny)
    }
}

/// Whether one of `rules` covers the host and port.
pub fn any_matches(rules: &[HostRule], host: &Host, port: u16) -> bool {
    rules.iter().any(|rule| rule.matches(host, port))
}

/// A host in canonical form.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Host {
    /// A lower-case DNS name with no final dot.
    Name(String),
    /// An address.
    Address(IpAddr),
}

impl Host {
    /// Splits `host`, `host:port` or `[v6]:port`. `None` if either part is malformed.
    pub fn with_port(text: &str) -> Option<(Self, Option<u16>)> {
        let (host, port) = split_port(text)?;
        Some((Self::parse(host)?, port))
    }

    fn parse(text: &str) -> Option<Self> {
        let bare = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Some(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        // A resolver would read "0x7f.1" or "2130706433" as an address.
        let numeric = name
            .rsplit('.')
            .next()?
            .starts_with(|first: char| first.is_ascii_digit())
            && name
                .bytes()
                .all(|b| b.is_ascii_hexdigit() || b".x".contains(&b));
        (name.len() < 254 && name.split('.').all(is_label) && !numeric).then_some(Self::Name(name))
    }
}

fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
            Some((host, Some(port.parse().ok().filter(|port| *port > 0)?)))
        }
        _ => Some((text, None)),
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

/// A host name, `*.suffix`, `*` or an address, with an optional `:port`; or a
/// `/regular expression/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    pattern: Pattern,
    port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Pattern {
    Any,
    Below(String),
    /// A regular expression, which has to match somewhere in the host that is asked for.
    Regex(String),
    Exactly(Host),
}

impl HostRule {
    /// The address that it names, if it names just one.
    pub fn address(&self) -> Option<IpAddr> {
        if let Pattern::Exactly(Host::Address(address)) = self.pattern {
            Some(address)
        } else {
            None
        }
    }
    fn matches(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|only| only == port)
            && match (&self.pattern, host) {
                (Pattern::Any, _) => true,
                (Pattern::Regex(source), _) => {
                    regex(source).is_ok_and(|regex| regex.is_match(&host.to_string()))
                }
                (Pattern::Below(suffix), Host::Name(name)) => name
                    .strip_suffix(suffix)
                    .is_some_and(|rest| rest.ends_with('.')),
                (Pattern::Below(_), Host::Address(_)) => false,
                (Pattern::Exactly(only), _) => only == host,
            }
    }
}

fn regex(source: &str) -> Result<regex_lite::Regex, regex_lite::Error> {
    regex_lite::RegexBuilder::new(source)
        .case_insensitive(true)
        .size_limit(1 << 18)
        .build()
}

impl FromStr for HostRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(source) = text
            .strip_prefix('/')
            .and_then(|rest| rest.strip_suffix('/'))
        {
            let rule = Self {
                pattern: Pattern::Regex(source.into()),
                port: None,
            };
            return regex(source)
                .map(|_| rule)
                .map_err(|error| format!("{text} is not a regular expression: {error}"));
        }
        let parse = || {
            let (host, port) = split_port(text.trim())?;
            let pattern = match (host, host.strip_prefix("*.").map(Host::parse)) {
                ("*", _) => Pattern::Any,
                (_, Some(Some(Host::Name(suffix)))) => Pattern::Below(suffix),
                _ => Pattern::Exactly(Host::parse(host)?),
            };
            Some(Self { pattern, port })
        };
        parse().ok_or_else(|| {
            format!(
                "{text:?} is not a host rule; write example.com, *.example.com, \
                 example.com:443 or an address"
            )
        })
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pattern {
            Pattern::Any => f.write_str("*")?,
            Pattern::Regex(source) => write!(f, "/{source}/")?,
            Pattern::Below(suffix) => write!(f, "*.{suffix}")?,
            Pattern::Exactly(host) => write!(f, "{host}")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for HostRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.to_string()
    }
}

/// Whether an address is globally routable, by IANA's special-purpose registries.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            let special = matches!(
                v4.octets(),
                [0 | 224.., ..]
                    | [100, 64..128, ..]
                    | [192, 0, 0, _]
                    | [192, 88, 99, _]
                    | [198, 18 | 19, ..]
            );
            !(special
                || v4.is_private()
                || v4.is_loopback()
                || v4.is_link_local()
                || v4.is_documentation())
        }
        IpAddr::V6(v6) => match v6.segments() {
            // NAT64 leads to the IPv4 address in the last 32 bits.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] => {
                is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [0x2001, ..0x200 | 0xdb8, ..] | [0x2002, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(allow: &[&str], deny: &[&str]) -> Rules {
        let parse = |list: &[&str]| list.iter().map(|rule| rule.parse().unwrap()).collect();
        Rules {
            allow: parse(allow),
            deny: parse(deny),
            ..Rules::default()
        }
    }

    fn permits(rules: &Rules, target: &str) -> bool {
        Host::with_port(target)
            .is_some_and(|(host, port)| rules.permits(&host, port.unwrap_or(443)))
    }

    #[test]
    fn only_the_listed_names_pass() {
        let list = rules(&["ok.test", "*.cdn.test:443"], &["bad.cdn.test"]);
        for target in ["ok.test", "OK.Test.:80", "a.b.cdn.test"] {
            assert!(permits(&list, target), "{target}");
        }
        let refused = "notok.test ok.test.bad.test ok.test\0.x ok.test\r\n x@ok.test ok.test@x cdn.test xcdn.test \
                       a.cdn.test:80 bad.cdn.test BAD.cdn.test. ok.test:0";
        for target in refused.split(' ') {
            assert!(!permits(&list, target), "{target:?}");
        }
        assert!(!permits(&rules(&[], &[]), "ok.test"));
        assert!(
            !permits(&rules(&["*"], &[]), "0x7f.1") && !permits(&rules(&["*"], &[]), "2130706433")
        );
    }

    #[test]
    fn a_private_address_must_be_listed_itself() {
        let private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.169.254 100.64.0.1 0.0.0.0 224.0.0.1 \
                       ::1 :: fe80::1 fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::";
        for text in private.split(' ') {
            let address = text.parse().unwrap();
            assert!(!rules(&["*"], &[]).permits_address(address, 80), "{text}");
            assert!(rules(&[text], &[]).permits_address(address, 80), "{text}");
        }
        for text in ["93.184.216.34", "2606:2800::1"] {
            assert!(rules(&[], &[]).permits_address(text.parse().unwrap(), 80));
            assert!(!rules(&[], &[text]).permits_address(text.parse().unwrap(), 80));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_rule_reads_back_as_itself(text in r"(\*\.)?[a-zA-Z0-9.:\[\]*@-]{1,12}(:[0-9]{1,5})?") {
            if let Ok(rule) = text.parse::<HostRule>() {
                prop_assert_eq!(rule.to_string().parse::<HostRule>(), Ok(rule));
            }
        }
    }
}
