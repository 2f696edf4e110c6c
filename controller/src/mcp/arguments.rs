//! What the tools take. The comments are what a model reads.

use std::time::Duration;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

use crate::{Error, Result, Run};

/// What both kinds of run take.
#[derive(Deserialize, JsonSchema)]
pub struct Needs {
    /// Packages to install first, such as "numpy" or "lodash@4". A prefix of pip:, npm: or system:
    /// picks the manager.
    #[serde(default)]
    packages: Vec<String>,
    /// Hosts that the code may reach over HTTP and HTTPS, such as "*.example.com". By default there
    /// is no network. A named sandbox keeps its list until another is given.
    #[serde(default)]
    allow_hosts: Vec<String>,
    /// An image with more tools: "media" has ffmpeg and libvips, "browser" has Chromium and
    /// Playwright.
    runtime: Option<String>,
    /// Seconds until it is killed.
    timeout_seconds: Option<u32>,
}

impl Needs {
    pub fn apply(self, mut run: Run) -> Result<Run> {
        for package in &self.packages {
            run.options.install.push(package.parse()?);
        }
        for host in &self.allow_hosts {
            run.options
                .allow
                .push(host.parse().map_err(Error::invalid)?);
        }
        if let Some(runtime) = self.runtime {
            run.options.runtime = Some(runtime.parse()?);
        }
        if let Some(seconds) = self.timeout_seconds {
            run.command.timeout = Some(Duration::from_secs(seconds.into()).into());
        }
        Ok(run)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    /// The source. Print what you want to see.
    pub code: String,
    /// "python" (the default), "node" for JavaScript, "bun" or "deno" for TypeScript, or "bash".
    pub language: Option<String>,
    /// The name of a sandbox in which files, packages and environment variables are kept between
    /// calls; a program's own variables never are. It keeps the runtime of its first use. With no
    /// name, nothing is kept.
    pub sandbox: Option<String>,
    /// Files that the code writes and that you want back, such as "plot.png" or "out/*.png".
    /// Pictures come back as images.
    #[serde(default)]
    pub outputs: Vec<String>,
    #[serde(flatten)]
    pub needs: Needs,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCommand {
    /// The sandbox's name. It is created on first use, with Python, Node.js, git and curl.
    pub sandbox: String,
    /// A line for sh, run in /workspace.
    pub command: String,
    #[serde(flatten)]
    pub needs: Needs,
}

#[derive(Deserialize, JsonSchema)]
pub struct Location {
    /// The sandbox's name.
    pub sandbox: String,
    /// Any path in it: absolute, below ~, or relative to /workspace. By default, /workspace itself.
    #[serde(default)]
    pub path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    #[serde(flatten)]
    pub at: Location,
    /// List what matches below the folder, such as "**/*.py", in place of what it holds itself.
    pub glob: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    #[serde(flatten)]
    pub at: Location,
    /// How many bytes of a text file to skip, to read on where the last call stopped.
    #[serde(default)]
    pub offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    #[serde(flatten)]
    pub at: Location,
    /// The text that replaces the file's contents.
    pub content: String,
}
