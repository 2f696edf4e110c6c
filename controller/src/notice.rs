//! What napbox has to say on the side of a result.

use std::sync::Arc;

/// A remark for the user. See [`crate::Fleet::with_notices`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice<'a> {
    /// Something that the user may not expect.
    Warning(&'a str),
    /// A slow task, such as getting an image, has begun.
    Began(&'a str),
    /// The task has got further.
    Progress {
        /// The task's title.
        task: &'a str,
        /// Its latest line of output.
        line: &'a str,
        /// Bytes done and in all, where they are known.
        bytes: Option<(u64, u64)>,
    },
    /// The task is over, well or not.
    Ended(&'a str),
}

#[derive(Clone)]
pub(crate) struct Notices(Arc<dyn Fn(Notice<'_>) + Send + Sync>);

impl Default for Notices {
    fn default() -> Self {
        Self(Arc::new(|notice| match notice {
            Notice::Warning(text) => tracing::warn!("{text}"),
            Notice::Began(task) => tracing::info!("{task}"),
            Notice::Progress { task, line, .. } => tracing::debug!("{task}: {line}"),
            Notice::Ended(_) => {}
        }))
    }
}

impl Notices {
    pub fn new(listener: impl Fn(Notice<'_>) + Send + Sync + 'static) -> Self {
        Self(Arc::new(listener))
    }

    /// For a clean-up whose failure must not hide the result of the work itself.
    pub fn note_leftover(&self, cleanup: crate::error::Result<()>) {
        if let Err(error) = cleanup {
            self.warn(format!("left for the next sweep: {error}"));
        }
    }

    pub fn warn(&self, text: impl AsRef<str>) {
        self.0(Notice::Warning(text.as_ref()));
    }

    pub fn begin(&self, title: String) -> Task {
        self.0(Notice::Began(&title));
        Task {
            notices: self.clone(),
            title,
        }
    }
}

/// Reports its end when dropped.
pub(crate) struct Task {
    notices: Notices,
    title: String,
}

impl Task {
    pub fn title(&self) -> &str {
        &self.title
    }

    pub fn progress(&self, line: &str, bytes: Option<(u64, u64)>) {
        self.notices.0(Notice::Progress {
            task: &self.title,
            line,
            bytes,
        });
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.notices.0(Notice::Ended(&self.title));
    }
}
