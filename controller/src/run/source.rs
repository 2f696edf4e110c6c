//! Source code, and the command line that runs it.

use std::{
    ffi::OsString,
    fs,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use napbox_files::paths;

use super::{Contents, RunInput};
use crate::{
    backend::engine::kit::HOOKS,
    error::{Doing, Error, ErrorKind, Result},
    spec::{Language, Size, WORKSPACE},
};

const MAX_CODE: Size = Size::mib(32);
/// Linux allows 128 KiB for one argument. Longer code goes in a file.
const MAX_INLINE: usize = 100 << 10;

/// Code that holds one of these looks for its own file, or has a child process load it, and so runs
/// from one. Other inline code leaves the workspace as it is.
fn signs_of_a_script(language: Language) -> &'static [&'static str] {
    match language {
        Language::Python => &[
            "__main__",
            "__file__",
            "multiprocessing",
            "ProcessPool",
            "getsource",
        ],
        Language::Node | Language::Bun | Language::Deno => &[
            "__filename",
            "require.main",
            "import.meta",
            "worker_threads",
            "cluster",
        ],
        Language::Bash => &["BASH_SOURCE"],
    }
}

/// Source code to run.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Code {
    pub(crate) source: Vec<u8>,
    pub(crate) name: Option<PathBuf>,
    pub(crate) language: Option<Language>,
    pub(crate) arguments: Vec<OsString>,
    /// The file of the host's that it was read from.
    pub(crate) origin: Option<PathBuf>,
    /// The sandbox's folder that it runs from, if not the top of the workspace.
    pub(crate) folder: Option<PathBuf>,
}

impl Code {
    /// Inline code, in the runtime's first language: Python, unless another runtime is named.
    pub fn new(source: impl Into<Vec<u8>>) -> Self {
        Self {
            source: source.into(),
            ..Self::default()
        }
    }

    /// Inline code from a stream.
    pub fn read(source: impl Read) -> io::Result<Self> {
        let mut bytes = Vec::new();
        source
            .take(MAX_CODE.as_bytes() + 1)
            .read_to_end(&mut bytes)
            .map(|_| Self::new(bytes))
    }

    /// A script of the host's, in the language of its extension.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let code = fs::File::open(path)
            .and_then(Self::read)
            .doing("read", path)?;
        Ok(Self {
            origin: path.canonicalize().ok(),
            ..code.named(path)
        })
    }

    /// Has it run as a file of this name, which errors then show.
    pub fn named(self, name: impl AsRef<Path>) -> Self {
        Self {
            name: name.as_ref().file_name().map(PathBuf::from),
            ..self
        }
    }

    /// Sets its language, whatever its name or the runtime suggest.
    pub fn language(self, language: Language) -> Self {
        Self {
            language: Some(language),
            ..self
        }
    }

    /// Adds arguments for it.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub(super) fn language_by_name(&self) -> Option<Language> {
        Language::of_file(self.name.as_deref()?)
    }

    /// Settles the language, and undoes what editors and templates do to code. Line numbers stay as
    /// they are.
    pub(super) fn clean(&mut self, language: Language) -> Result<()> {
        if self.source.len() > MAX_CODE.as_usize() {
            return Err(
                Error::new(ErrorKind::TooLarge, format!("the code is over {MAX_CODE}"))
                    .fix("pass data with --in"),
            );
        }
        if [b"\xff\xfe", b"\xfe\xff"]
            .iter()
            .any(|mark| self.source.starts_with(*mark))
        {
            return Err(Error::invalid("the code is saved as UTF-16").fix("save it as UTF-8"));
        }
        let text = self
            .source
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&self.source);
        let lines = || {
            text.split(|byte| *byte == b'\n')
                .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        };
        // Valid Python starts at the margin, so this changes no program that would have run.
        let first = lines().find(|line| {
            line.trim_ascii()
                .first()
                .is_some_and(|first| *first != b'#')
        });
        let indent = first
            .filter(|_| language == Language::Python)
            .map_or(&[][..], |line| {
                &line[..line.len() - line.trim_ascii_start().len()]
            });
        let mut cleaned = Vec::with_capacity(text.len() + 1);
        for line in lines() {
            cleaned.extend_from_slice(line.strip_prefix(indent).unwrap_or(line));
            cleaned.push(b'\n');
        }
        cleaned.pop();
        self.source = cleaned;
        self.language = Some(language);
        Ok(())
    }

    /// A script that is itself among the inputs runs from their folder, so that it finds the files
    /// beside it.
    pub(super) fn find_among(&mut self, inputs: &[RunInput]) {
        let place = |input: &RunInput| match &input.contents {
            Contents::File { bytes, .. } => {
                let is_this =
                    Some(paths::name(&input.path)) == self.name.as_deref() && *bytes == self.source;
                is_this.then(|| input.path.clone())
            }
            _ => input.place_of(self.origin.as_deref()?),
        };
        if let Some(path) = inputs.iter().find_map(place) {
            self.folder = Some(paths::parent(&path).into());
        }
    }

    /// The paths that it may run from, the best first. There are none if it runs inline.
    pub(super) fn file_paths(&self, language: Language, cwd: &str) -> Vec<PathBuf> {
        // Inline code finds its imports in the working folder, also when it runs from a file.
        let working = Path::new(WORKSPACE).join(cwd);
        let uses_working = self.name.is_none() && working.starts_with(WORKSPACE);
        let usual = if uses_working {
            &working
        } else {
            Path::new(WORKSPACE)
        };
        let folder = self.folder.as_deref().unwrap_or(usual);
        self.file_names(language)
            .iter()
            .map(|name| folder.join(name))
            .collect()
    }

    fn mentions(&self, word: &str) -> bool {
        self.source
            .windows(word.len())
            .any(|part| part == word.as_bytes())
    }

    fn can_run_inline(&self, language: Language) -> bool {
        let fits = self.source.len() <= MAX_INLINE && !self.source.contains(&0);
        fits && !signs_of_a_script(language)
            .iter()
            .any(|sign| self.mentions(sign))
    }

    /// Its own name, then one that nothing else has. There are none if it runs inline.
    fn file_names(&self, language: Language) -> Vec<PathBuf> {
        let usual = match language {
            Language::Python => "py",
            Language::Node => "js",
            Language::Bun | Language::Deno => "ts",
            Language::Bash => "sh",
        };
        let unique =
            |name: &Path| PathBuf::from(format!(".{:08x}.{}", fastrand::u32(..), name.display()));
        match &self.name {
            None if self.can_run_inline(language) => Vec::new(),
            None => vec![unique(&Path::new("inline").with_extension(usual))],
            Some(name) => {
                // Interpreters go by the extension, and only in lower case.
                let name =
                    name.with_extension(name.extension().unwrap_or_default().to_ascii_lowercase());
                vec![name.clone(), unique(&name)]
            }
        }
    }

    /// The command line, for the code in `file` or else inline. With `report`, it loads the hook
    /// that reports its variables.
    pub(super) fn argv(
        &self,
        language: Language,
        file: Option<&Path>,
        report: bool,
    ) -> Vec<OsString> {
        let hook =
            |flag: &str, name: &str, wanted: bool| wanted.then(|| format!("{flag}={HOOKS}/{name}"));

        let (program, hooks, inline): (&[&str], _, &[&str]) = match (language, file) {
            (Language::Python, _) => (&["python3"], [None, None], &["-c"]),
            (Language::Bash, _) => (&["bash"], [None, None], &["-c", "--"]),
            (Language::Node, _) => {
                let hooks = [
                    hook("--require", "require.cjs", self.mentions("require")),
                    hook("--require", "report-env.cjs", report),
                ];
                (&["node"], hooks, &["-e"])
            }
            (Language::Bun, _) => (
                &["bun", "--no-install"],
                [hook("--preload", "report-env.cjs", report), None],
                &["-e"],
            ),
            (Language::Deno, None) => (
                &["deno", "eval", "--node-modules-dir=manual"],
                [hook("--preload", "report-env.cjs", report), None],
                &[],
            ),
            (Language::Deno, Some(_)) => (
                &["deno", "run", "-A", "--node-modules-dir=manual"],
                [hook("--preload", "report-env.cjs", report), None],
                &[],
            ),
        };
        let mut argv: Vec<OsString> = program
            .iter()
            .map(OsString::from)
            .chain(hooks.into_iter().flatten().map(OsString::from))
            .collect();
        if let Some(file) = file {
            argv.push(file.into());
        } else {
            // Code that starts with a dash would be read as an option.
            let space = (self.source.starts_with(b"-")
                && !matches!(language, Language::Python | Language::Bash))
            .then_some(b' ');
            argv.extend(inline.iter().map(OsString::from));
            argv.push(OsString::from_vec(
                space
                    .into_iter()
                    .chain(self.source.iter().copied())
                    .collect(),
            ));
            let before_arguments = match language {
                Language::Python => None,
                Language::Bash => Some("bash"),
                _ => Some("--").filter(|_| !self.arguments.is_empty()),
            };
            argv.extend(before_arguments.map(OsString::from));
        }
        argv.into_iter()
            .chain(self.arguments.iter().cloned())
            .collect()
    }

    /// What listings call it.
    pub(super) fn label(&self, language: Language) -> String {
        let start = self.source.trim_ascii_start();
        let inline = || String::from_utf8_lossy(&start[..start.len().min(MAX_INLINE)]).into_owned();
        format!(
            "{language} {}",
            self.name
                .as_ref()
                .map_or_else(inline, |name| name.display().to_string())
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn saving_or_indenting_python_changes_nothing(
            rest in vec(" {0,4}[a-z#]{0,3}", 0..5), indent in "[ \t]{0,4}", crlf: bool, mark: bool,
        ) {
            let lines = [vec![String::new(), "x".into()], rest].concat();
            let typed: Vec<_> = lines.iter().map(|line| format!("{indent}{line}")).collect();
            let mut code = Code::new(format!("{}{}", if mark { "\u{feff}" } else { "" }, typed.join(if crlf { "\r\n" } else { "\n" })));
            code.clean(Language::Python).unwrap();
            prop_assert_eq!(String::from_utf8(code.source).unwrap(), lines.join("\n"));
        }
    }
}
