//! What a container said before it died.

use std::{pin::Pin, time::Duration};

use bollard::{
    container::LogOutput,
    errors::Error as ApiError,
    query_parameters::{AttachContainerOptions, LogsOptions},
};
use futures_util::{Stream, StreamExt};

use super::Engine;
use crate::error::Result;

const SHOWN_LINES: usize = 3;
const READ_FOR: Duration = Duration::from_secs(2);

pub(crate) struct Log(Pin<Box<dyn Stream<Item = Result<LogOutput, ApiError>> + Send>>);

impl Engine {
    /// The output of a container that has yet to start. One that removes itself takes its log
    /// along.
    pub async fn attach(&self, id: &str) -> Result<Log> {
        let options = AttachContainerOptions {
            stream: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = self
            .quick(self.docker().await?.attach_container(id, Some(options)))
            .await?;
        Ok(Log(attached
            .map_err(|error| self.failed("attach to the container", error))?
            .output))
    }

    /// The end of the log of a container that still exists.
    pub async fn log(&self, id: &str) -> Result<Log> {
        let options = LogsOptions {
            stdout: true,
            stderr: true,
            tail: SHOWN_LINES.to_string(),
            ..Default::default()
        };
        Ok(Log(Box::pin(self.docker().await?.logs(id, Some(options)))))
    }
}

impl Log {
    /// The last few lines, as one.
    pub async fn last_words(self) -> Option<String> {
        let chunks = self
            .0
            .take_until(tokio::time::sleep(READ_FOR))
            .take_while(|chunk| std::future::ready(chunk.is_ok()));
        let text: String = chunks
            .map(|chunk| chunk.map(|it| it.to_string()).unwrap_or_default())
            .collect()
            .await;
        let lines: Vec<&str> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect();
        Some(lines[lines.len().saturating_sub(SHOWN_LINES)..].join(" / "))
            .filter(|words| !words.is_empty())
    }
}
