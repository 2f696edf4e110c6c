//! Globs, matched one name at a time, so that a walk can leave out the folders that cannot match.

use std::{
    ffi::OsStr,
    io,
    path::{Path, PathBuf},
};

const ANY_DEPTH: &str = "**";
const MAX_LENGTH: usize = 1024;
const MAX_NAMES: usize = 63;
/// Each group of alternatives multiplies the work of a match.
const MAX_GROUPS: usize = 3;

/// A pattern for relative paths. As in a shell, a name that starts with a dot is matched only by a
/// dot.
#[derive(Debug, Clone)]
pub struct Glob {
    names: Vec<String>,
}

/// How far a path has got through a glob: one bit for each name of the pattern that may come next.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Progress(u64);

fn has_wildcard(name: &str) -> bool {
    name.contains(['*', '?', '[', '{'])
}

impl Glob {
    /// Reads a pattern such as `src/**/*.{c,h}`.
    pub fn new(pattern: &str) -> io::Result<Self> {
        let refuse = |problem: &str| {
            Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                format!("the glob {problem}"),
            ))
        };
        let names: Vec<&str> = pattern
            .split('/')
            .filter(|name| !["", "."].contains(name))
            .collect();
        if pattern.len() > MAX_LENGTH
            || names.len() > MAX_NAMES
            || pattern.matches('{').count() > MAX_GROUPS
        {
            return refuse("is too long; keep it to 1,024 bytes, 63 names and 3 groups in braces");
        }
        if pattern.ends_with('/') {
            return refuse("cannot end in a slash; write */* for what the folders hold");
        }
        if pattern.starts_with('/')
            || pattern.starts_with("~/")
            || names.is_empty()
            || names.contains(&"..")
        {
            return refuse("has to name what is below its folder; write it like src/**/*.py");
        }
        if names.iter().any(|name| fast_glob::validate(name).is_err()) {
            return refuse(
                "has a bracket or brace that is not closed; put \\ before a literal one",
            );
        }
        // The matcher would read a leading `!` as "all but".
        let escape = |name: &str| {
            if name.starts_with('!') {
                format!("\\{name}")
            } else {
                name.into()
            }
        };
        Ok(Self {
            names: names.into_iter().map(escape).collect(),
        })
    }

    /// Splits a path at its first name with a wildcard, into a folder and a pattern below that.
    pub fn split(path: &Path) -> Option<(PathBuf, String)> {
        let is_literal = |name: &&OsStr| !name.to_str().is_some_and(has_wildcard);
        let folder: PathBuf = path.iter().take_while(is_literal).collect();
        let pattern = path.strip_prefix(&folder).ok()?.to_str()?;
        let slash = if crate::paths::names_a_folder(path) {
            "/"
        } else {
            ""
        };
        (!pattern.is_empty()).then(|| (folder.clone(), format!("{pattern}{slash}")))
    }

    /// Whether `path`, or a folder that it is in, matches.
    pub fn covers(&self, path: &Path) -> bool {
        let mut progress = self.start();
        path.iter().any(|name| {
            progress = self.step(progress, name);
            self.is_match(progress)
        })
    }

    pub(crate) fn start(&self) -> Progress {
        self.skip_any_depth(1)
    }

    pub(crate) fn step(&self, Progress(now): Progress, name: &OsStr) -> Progress {
        let name = name.as_encoded_bytes();
        let mut next = 0;
        for (position, pattern) in self.names.iter().enumerate() {
            let is_hidden = name.starts_with(b".") && !pattern.starts_with('.');
            if now & (1 << position) == 0 || is_hidden {
                continue;
            }
            if pattern == ANY_DEPTH {
                next |= 1 << position;
            } else if fast_glob::glob_match(pattern, name) {
                next |= 1 << (position + 1);
            }
        }
        self.skip_any_depth(next)
    }

    pub(crate) fn is_match(&self, Progress(now): Progress) -> bool {
        now & (1 << self.names.len()) != 0
    }

    /// Whether anything below could match.
    pub(crate) fn goes_on(&self, Progress(now): Progress) -> bool {
        now & !(1 << self.names.len()) != 0
    }

    /// `**` also stands for no folder at all.
    fn skip_any_depth(&self, mut positions: u64) -> Progress {
        for (position, pattern) in self.names.iter().enumerate() {
            if pattern == ANY_DEPTH && positions & (1 << position) != 0 {
                positions |= 1 << (position + 1);
            }
        }
        Progress(positions)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn matches(pattern: &str, path: &str) -> bool {
        let glob = Glob::new(pattern).unwrap();
        let end = Path::new(path)
            .iter()
            .fold(glob.start(), |progress, name| glob.step(progress, name));
        glob.is_match(end)
    }

    #[test]
    fn it_reads_as_a_shell_does() {
        for (pattern, path) in [
            ("*.py", "a.py"),
            ("**/*.py", "a.py"),
            ("**/*.{c,h}", "x/y/a.h"),
            (".*", ".env"),
            ("!a", "!a"),
        ] {
            assert!(matches(pattern, path), "{pattern} {path}");
        }
        for (pattern, path) in [
            ("*.py", "x/a.py"),
            ("*", ".env"),
            ("**/a", ".git/a"),
            ("!a", "b"),
        ] {
            assert!(!matches(pattern, path), "{pattern} {path}");
        }
        assert_eq!(
            Glob::split("/tmp/d/*/a".as_ref()),
            Some(("/tmp/d".into(), "*/a".into()))
        );
        assert_eq!(Glob::split("d/a".as_ref()), None);
    }

    fn by_definition(pattern: &[String], path: &[String]) -> bool {
        match (pattern, path) {
            ([], []) => true,
            ([any, rest @ ..], _) if any == "**" => {
                (0..=path.len()).any(|skipped| by_definition(rest, &path[skipped..]))
            }
            ([first, rest @ ..], [name, below @ ..]) => {
                (first == "*" || first == name) && by_definition(rest, below)
            }
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_name_at_a_time_agrees_with_the_definition(pattern in vec(r"a|b|\*|\*\*", 1..5), path in vec("a|b", 1..6)) {
            prop_assert_eq!(matches(&pattern.join("/"), &path.join("/")), by_definition(&pattern, &path));
        }
    }
}
