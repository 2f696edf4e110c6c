//! Carrying the variables that code sets over to a session's next run.

use std::collections::BTreeMap;

use crate::spec::{Options, Pair, check_variable};

/// A shell changes these by itself.
const VOLATILE: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];

/// What the code changed, if anything. A report is two snapshots, each a list of `NAME=VALUE` and an empty
/// entry, every entry ending in NUL. Code that did not exit normally leaves less, and changes nothing.
pub(super) fn changes(report: &[u8], secrets: &[String]) -> Option<Options> {
    let mut entries = report.strip_suffix(&[0])?.split(|byte| *byte == 0);
    let mut snapshot = || {
        let mut variables = BTreeMap::new();
        while let entry @ [_, ..] = entries.next()? {
            variables.extend(str::from_utf8(entry).ok().and_then(|entry| entry.split_once('=')));
        }
        variables.retain(|name, _| !VOLATILE.contains(name));
        Some(variables)
    };
    let (before, after) = (snapshot()?, snapshot()?);
    let holds_secret = |text: &str| secrets.iter().any(|secret| !secret.is_empty() && text.contains(secret));
    let set = after.iter().filter(|(name, value)| {
        before.get(*name) != Some(value)
            && !holds_secret(name)
            && !holds_secret(value)
            && check_variable(name, value).is_ok()
    });
    let options = Options {
        env: set.map(|(name, value)| Pair((*name).into(), (*value).into())).collect(),
        unset_env: before
            .keys()
            .filter(|name| !after.contains_key(*name))
            .map(|name| (*name).into())
            .collect(),
        ..Options::new()
    };
    (options != Options::new()).then_some(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_changed_but_no_secret_and_nothing_from_half_a_report() {
        let report = b"A=1\0GONE=x\0S=hush\0PWD=/\0\0A=2\0S=hush\0COPY=is hush\0PWD=/tmp\0\0";
        let expected = Options { unset_env: vec!["GONE".into()], ..Options::new().env("A", "2") };
        assert_eq!(changes(report, &["hush".into()]), Some(expected));
        assert!((0..report.len()).all(|length| changes(&report[..length], &[]).is_none()));
    }
}
