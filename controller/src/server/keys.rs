//! Reading the keys that a server accepts. No message here quotes a word of them, as any might be
//! the secret.

use std::{collections::BTreeMap, fs, path::Path};

use crate::{Error, Result, error::Doing, ids::digest, spec::check_name};

/// A shorter word could as well be a name.
const PLAINLY_A_KEY: usize = 16;

struct Entry<'a> {
    name: Option<&'a str>,
    key: &'a str,
}

impl Entry<'_> {
    fn could_be_a_heading(&self) -> bool {
        let is_a_word =
            self.key.len() < PLAINLY_A_KEY && !self.key.contains(|c: char| c.is_ascii_digit());
        self.name.is_none() && (is_a_word || self.key.starts_with('['))
    }
}

fn unclear(problem: &str) -> Error {
    Error::invalid(problem)
        .fix("write `NAME: KEY`, with the colon and a space, and `#` before a comment")
}

/// Each key with its name. A key without one is named by its digest, so a name is what lets a key
/// be changed.
pub fn named_keys(keys: &[String], file: Option<&Path>) -> Result<BTreeMap<String, String>> {
    let mut named = BTreeMap::new();
    for key in keys {
        add(
            &mut named,
            &Entry {
                name: None,
                key: key.trim(),
            },
        )
        .map_err(|error| located(error, "--key"))?;
    }
    if let Some(path) = file {
        let text = fs::read_to_string(path).doing("read", path)?;
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .flat_map(|line| line.split('\r'));
        let entries: Vec<_> = lines.map(parse).collect();
        let has_secrets = entries
            .iter()
            .flatten()
            .flatten()
            .any(|entry| looks_secret(entry.key));
        for (index, entry) in entries.into_iter().enumerate() {
            let added = entry.and_then(|entry| match entry {
                Some(entry) if has_secrets && entry.could_be_a_heading() => {
                    Err(unclear("it could be a key, or a heading"))
                }
                Some(entry) => add(&mut named, &entry),
                None => Ok(()),
            });
            added.map_err(|error| {
                located(error, &format!("{}, line {}", path.display(), index + 1))
            })?;
        }
    }
    if named.is_empty() {
        return Err(
            Error::invalid("a server needs a key").fix("give --key, NAPBOX_KEY or --key-file")
        );
    }
    Ok(named)
}

fn located(mut error: Error, place: &str) -> Error {
    error.message = format!("{place}: {}", error.message);
    error
}

fn add(named: &mut BTreeMap<String, String>, entry: &Entry<'_>) -> Result<()> {
    if entry.key.is_empty() || !entry.key.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::invalid(
            "the key is empty, or holds a space or a character that is not ASCII",
        )
        .fix("make one with `openssl rand -hex 24`"));
    }
    let name = entry
        .name
        .map_or_else(|| format!("key-{}", digest([entry.key])), String::from);
    // The message must not repeat the word, which may be a key that was put in the wrong place.
    if let Err(mut error) = check_name(&name) {
        error.message = "its first word is not a valid name".into();
        return Err(error);
    }
    if named
        .insert(entry.key.into(), name.clone())
        .is_some_and(|other| other != name)
    {
        return Err(Error::invalid("the key is listed under another name too").fix("keep one"));
    }
    Ok(())
}

/// `KEY`, `NAME KEY` or `NAME: KEY`. A word that starts with `#` begins a comment.
fn parse(line: &str) -> Result<Option<Entry<'_>>> {
    let words: Vec<&str> = line
        .split_whitespace()
        .take_while(|word| !word.starts_with('#'))
        .collect();
    let has_comment = words.len() < line.split_whitespace().count();
    let refuse = |problem: &str| Err(unclear(problem));
    let is_quoted = |word: &str| {
        word.len() > 1
            && ['"', '\'']
                .iter()
                .any(|quote| word.starts_with(*quote) && word.ends_with(*quote))
    };
    let joins_two = |word: &str| {
        word.split_once([':', '='])
            .is_some_and(|(name, key)| !looks_secret(name) && looks_secret(key))
    };
    match words[..] {
        [] => Ok(None),
        [name] if name.ends_with(':') => refuse("it has a name and no key"),
        [word] if has_comment && !looks_secret(word) => {
            refuse("it could be a key, or a name whose key is commented out")
        }
        [.., key] if is_quoted(key) => refuse("the quotes could be part of the key"),
        [word] if joins_two(word) => refuse("it could be a key, or a name joined to one"),
        [name, key] if looks_secret(name) && !looks_secret(key) => {
            refuse("its first word could be the key")
        }
        [key] => Ok(Some(Entry { name: None, key })),
        [name, key] if name.ends_with(':') => Ok(Some(Entry {
            name: name.strip_suffix(':'),
            key,
        })),
        [name, key]
            if looks_secret(name) || (key.len() < name.len() && key.len() < PLAINLY_A_KEY) =>
        {
            refuse("either word could be the key")
        }
        [name, key] => Ok(Some(Entry {
            name: Some(name),
            key,
        })),
        _ => refuse("it has more than two words"),
    }
}

/// Whether it has a long stretch of letters and digits, as no name that people choose does.
fn looks_secret(word: &str) -> bool {
    let is_random = |stretch: &str| {
        let has_digit = stretch.contains(|c: char| c.is_ascii_digit());
        stretch.len() >= 24 || (stretch.len() >= 12 && has_digit)
    };
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    word.split(|c: char| !c.is_ascii_alphanumeric())
        .any(is_random)
        || (word.len() >= 2 * PLAINLY_A_KEY && digits > 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_key_is_the_secret_or_the_line_is_refused(
            secret in "[0-9][0-9a-f]{19,47}", name in "[a-z][a-z-]{0,22}", comment in "( #| # )[a-z ]{0,9}|",
        ) {
            for line in [format!("{secret}{comment}"), format!("{name} {secret}{comment}"), format!("{name}:\t{secret}{comment}")] {
                prop_assert_eq!(parse(&line).unwrap().unwrap().key, &secret);
            }
            for line in [format!("{secret} {name}{comment}"), format!("{name} #{secret}"), format!("{name} {secret} {name}"), format!("{secret}: {name}"), format!("{name}:{secret}"), format!("{name}={secret}"), format!("{name}: '{secret}'")] {
                prop_assert!(parse(&line).is_err_and(|error| !error.to_string().contains(&secret)), "{}", line);
            }
        }
    }
}
