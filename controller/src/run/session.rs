//! Carrying the variables that code sets over to a session's next run.

use std::collections::BTreeMap;

use napbox_protocol::messages::MAX_REPORT;

use crate::spec::{Options, Pair, check_variable};

/// A shell changes these by itself.
const VOLATILE: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];

/// What the code did to its variables.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Changes {
    pub options: Options,
    /// Why some cannot be kept, a line each.
    pub losses: Vec<String>,
}

/// A report is two snapshots, each a list of `NAME=VALUE` and an empty entry, every entry ending in
/// NUL. Code that did not exit normally leaves less, and changes nothing.
pub(super) fn changes(report: &[u8], secrets: &[String]) -> Changes {
    let mut changes = Changes::default();
    if report.len() >= MAX_REPORT {
        changes.losses.push("they are over 1 MiB together".into());
        return changes;
    }
    let mut entries = report
        .strip_suffix(&[0])
        .unwrap_or_default()
        .split(|byte| *byte == 0);
    let Some((before, after)) = snapshot(&mut entries).zip(snapshot(&mut entries)) else {
        return changes;
    };
    let holds_secret = |text: &str| {
        secrets
            .iter()
            .any(|secret| !secret.is_empty() && text.contains(secret))
    };
    for (name, value) in after
        .iter()
        .filter(|(name, value)| before.get(*name) != Some(value))
    {
        if holds_secret(name) || holds_secret(&String::from_utf8_lossy(value)) {
            continue;
        }
        match str::from_utf8(value).map(|value| check_variable(name, value).map(|()| value)) {
            Ok(Ok(value)) => changes.options.env.push(Pair(name.clone(), value.into())),
            Ok(Err(error)) => changes.losses.push(error.to_string()),
            Err(_) => changes
                .losses
                .push(format!("the variable {name} is not UTF-8")),
        }
    }
    changes.options.unset_env = before
        .into_keys()
        .filter(|name| !after.contains_key(name))
        .collect();
    changes
}

fn snapshot<'a>(
    entries: &mut impl Iterator<Item = &'a [u8]>,
) -> Option<BTreeMap<String, &'a [u8]>> {
    let mut variables = BTreeMap::new();
    while let entry @ [_, ..] = entries.next()? {
        let Some(equals) = entry.iter().position(|byte| *byte == b'=') else {
            continue;
        };
        variables.insert(
            String::from_utf8_lossy(&entry[..equals]).into_owned(),
            &entry[equals + 1..],
        );
    }
    variables.retain(|name, _| !VOLATILE.contains(&name.as_str()));
    Some(variables)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_changed_but_no_secret_and_nothing_from_half_a_report() {
        let report = b"A=1\0GONE=x\0S=hush\0PWD=/\0\0A=2\0S=hush\0COPY=is hush\0PWD=/tmp\0\0";
        let expected = Options {
            unset_env: vec!["GONE".into()],
            ..Options::new().env("A", "2")
        };
        assert_eq!(
            changes(report, &["hush".into()]),
            Changes {
                options: expected,
                losses: Vec::new()
            }
        );
        assert!(
            (0..report.len()).all(|length| changes(&report[..length], &[]) == Changes::default())
        );
    }

    #[test]
    fn what_cannot_be_kept_is_named() {
        let report = [b"\0RAW=\xff\0BIG=", &[b'x'; 200_000][..], b"\0\0"].concat();
        let losses = changes(&report, &[]).losses.join("\n");
        assert!(
            losses.contains("BIG is over 128 KiB") && losses.contains("RAW is not UTF-8"),
            "{losses}"
        );
    }
}
