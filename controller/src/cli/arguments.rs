//! The command line's grammar and help.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgAction, Args, Parser, Subcommand};

use crate::{
    CommandId, Language, Options, Pair, Runtime, Size, Sweep, Timeout, host::Setup, server::Serve,
};

/// Sandboxes that stop themselves.
#[derive(Parser)]
#[command(
    name = "napbox",
    version,
    max_term_width = 110,
    after_help = "\
Examples:
  napbox run -e \"print('hi')\"              run code in a warm sandbox that is wiped afterwards
  napbox create job --memory 1g --idle 2m  get a sandbox that has at least this much
  napbox exec job 'npm test'               run a command in it
  napbox ls                                see what runs, and why the rest stopped"
)]
pub struct Cli {
    #[command(subcommand)]
    pub verb: Verb,
    /// Print the result, or the error, as JSON
    #[arg(long, global = true, help_heading = "General")]
    pub json: bool,
    /// The engine's socket or address
    #[arg(long, global = true, value_name = "ADDRESS", help_heading = "General")]
    pub engine: Option<String>,
    /// Work on this napbox server instead: http://HOST:PORT, https://… or unix://PATH
    #[arg(
        long,
        global = true,
        env = "NAPBOX_HOST",
        value_name = "URL",
        help_heading = "General"
    )]
    pub host: Option<String>,
    /// The key for --host, or for serve to accept
    #[arg(
        long,
        global = true,
        env = "NAPBOX_KEY",
        hide_env_values = true,
        help_heading = "General"
    )]
    pub key: Vec<String>,
    /// Say what is being done; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, help_heading = "General")]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Verb {
    #[command(flatten)]
    Sandbox(SandboxVerb),
    #[command(flatten)]
    Host(HostVerb),
}

/// The verbs that also work against a server.
#[derive(Subcommand)]
pub enum SandboxVerb {
    /// Run code, a script or a command in a throwaway sandbox, or in a session
    #[command(after_help = "\
Examples:
  napbox run -e \"import numpy; print(numpy.pi)\" --install numpy
  napbox run --in data.csv --out report.html report.py data.csv
  napbox run --persistent --runtime bash -e 'echo kept > state'
  napbox run 'node --version'")]
    Run(Box<RunArguments>),
    /// Get a running sandbox that meets or exceeds these options, reusing the one of that name if
    /// it can
    #[command(after_help = "\
Examples:
  napbox create job --memory 2g --idle 10m
  napbox create crawl --runtime browser --allow '*.example.com'")]
    Create(Box<CreateArguments>),
    /// Set exactly these options of a sandbox, and leave the rest
    #[command(after_help = "Example:\n  napbox update job --memory 256m")]
    Update(Box<UpdateArguments>),
    /// Run a command in a sandbox, starting it again if it has stopped
    #[command(after_help = "\
Examples:
  napbox exec job 'pytest -q | tail'       one argument goes through sh -c
  napbox exec job --timeout 5m -- make -j2
  napbox exec job -d 'npm start'           prints an id for logs, wait and kill
  napbox exec job                          opens a shell")]
    Exec(Box<ExecArguments>),
    /// List the sandboxes
    Ls {
        /// Keep the list up to date until interrupted
        #[arg(long)]
        watch: bool,
        /// Only those with this label
        #[arg(long, value_name = "K=V")]
        label: Vec<Pair>,
    },
    /// Show all about one sandbox
    Inspect { name: String },
    /// Restart a sandbox's idle clock, starting it again if it has stopped
    Touch { name: String },
    /// Stop sandboxes; their files stay
    Stop(Selection),
    /// Remove sandboxes, with their workspaces
    Rm {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first; with no terminal, --all and --label need this

        #[arg(short, long)]
        yes: bool,
    },
    /// Copy a file or a tree into or out of a sandbox
    #[command(
        after_help = "Examples:\n  napbox cp ./src job:src\n  napbox cp job:dist/ .\n  napbox cp job:/etc/os-release -"
    )]
    Cp {
        /// A path here, or NAME:PATH
        source: String,
        /// NAME:PATH, or a path here
        destination: String,
    },
    /// Make an independent copy of a sandbox, which carries on meanwhile
    Fork { name: String, new: String },
    /// Save sandboxes, and move them between hosts
    #[command(subcommand)]
    Checkpoint(CheckpointVerb),
    /// Say which isolation levels this host offers
    Capabilities,
    /// List a sandbox's commands: those that run, and the latest that ended unattended
    Ps { name: String },
    /// Show a command's recent output
    Logs {
        #[command(flatten)]
        target: Target,
        /// Go on until the command ends
        #[arg(short, long)]
        follow: bool,
        /// Skip this many bytes, as when resuming
        #[arg(long, default_value_t = 0, value_name = "BYTES")]
        offset: u64,
    },
    /// Follow a command and exit with its status; Ctrl-\ leaves one that has a terminal
    Attach(Target),
    /// Wait for a command, and exit with its status
    Wait(Target),
    /// Kill a command's whole tree
    Kill {
        #[command(flatten)]
        target: Target,
        /// Send this signal instead, by name or number
        #[arg(short, long, value_parser = signal_number)]
        signal: Option<i32>,
    },
}

#[derive(Subcommand)]
pub enum CheckpointVerb {
    /// Save a sandbox's root filesystem, workspace, home and spec; `create --from TAG` starts from
    /// it
    Create { name: String, tag: String },
    /// List the checkpoints
    Ls,
    /// Remove a checkpoint
    Rm { tag: String },
    /// Write a checkpoint as one archive
    Export { tag: String, file: PathBuf },
    /// Read an archive in; it brings no mounts and no network
    Import {
        file: PathBuf,
        /// The tag to give it, in place of its own
        #[arg(long)]
        tag: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum HostVerb {
    /// Serve napbox's HTTP API, and isol8's
    #[command(
        after_help = "Example:\n  napbox serve --port 3000 --key-file keys --policy memory=4g"
    )]
    Serve {
        #[command(flatten)]
        options: Serve,
        #[command(flatten)]
        bounds: Bounds,
    },
    /// Serve MCP on standard input and output
    Mcp(Bounds),
    /// Make a sandbox's port reachable on this machine's loopback, whatever its network
    #[command(after_help = "Example:\n  napbox forward job 8080:3000")]
    Forward {
        name: String,
        /// A LOCAL of 0 takes any free port
        #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
        ports: Ports,
    },
    /// Retire what is past its lifetime, and clear debris
    Sweep(Sweep),
    /// Stream creations, reuses, rebuilds and stops
    Events,
    /// Say whether this host can run sandboxes, and what mends it
    Doctor {
        /// Prove it with a real sandbox
        #[arg(long)]
        deep: bool,
    },
    /// Make this host ready, and build the usual images
    #[command(
        after_help = "Examples:\n  napbox setup --print\n  napbox setup --yes --python numpy,pandas"
    )]
    Setup {
        #[command(flatten)]
        wanted: Setup,
        /// Do not ask before each change
        #[arg(short, long, conflicts_with = "print")]
        yes: bool,
    },
    /// Get images ahead of their first use, or their latest updates (default node-python)
    Pull { runtimes: Vec<Runtime> },
    /// Show the settings, and where each came from
    Config,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the manual page
    #[command(hide = true)]
    Manual,
    /// Write the static watchdog to a file, to use as the entrypoint of other containers
    Watchdog { file: PathBuf },
}

#[derive(Args)]
pub struct Bounds {
    /// A bound on what clients may ask for: any policy_ setting that `napbox config` lists, without
    /// that prefix
    #[arg(long, value_name = "KEY=VALUE")]
    pub policy: Vec<Pair>,
}

#[derive(Args)]
pub struct CreateArguments {
    pub name: String,
    /// Start from this checkpoint
    #[arg(long, value_name = "TAG")]
    pub from: Option<String>,
    /// Delete any sandbox of that name first, workspace and all
    #[arg(long)]
    pub replace: bool,
    /// Stop what runs, if a new container is needed
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct UpdateArguments {
    pub name: String,
    /// Stop what runs, if a new container is needed
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub options: Options,
}

/// What `exec` and `run` share.
#[derive(Args)]
pub struct CommandArguments {
    /// Kill the whole tree after this long, or off (default: 30s for code, off for a command)
    #[arg(long, value_name = "D")]
    pub timeout: Option<Timeout>,
    /// A variable whose value shows as *** and is stored nowhere; K alone takes it from your
    /// environment
    #[arg(long, value_name = "K[=V]")]
    pub secret: Vec<String>,
    /// The working folder (default /workspace)
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<String>,
    /// With --json, how much of each stream to keep, from both its ends (default 1m)
    #[arg(long, value_name = "SIZE")]
    pub max_output: Option<Size>,
}

#[derive(Args)]
pub struct ExecArguments {
    pub name: String,
    /// A variable for this command
    #[arg(long, value_name = "K=V")]
    pub env: Vec<Pair>,
    /// Give it a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Print its id and leave it running
    #[arg(short, long)]
    pub detach: bool,
    #[command(flatten)]
    pub common: CommandArguments,
    /// One argument goes through sh -c; several are run as they are; none opens a shell
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct RunArguments {
    /// Code to run: Python, unless --runtime or --language says otherwise
    #[arg(short, long, value_name = "CODE", allow_hyphen_values = true)]
    pub eval: Option<OsString>,
    /// The code's language, where the runtime has several
    #[arg(long)]
    pub language: Option<Language>,
    /// Copy a file or folder in first
    #[arg(long = "in", value_name = "SRC[:DST]")]
    pub inputs: Vec<String>,
    /// Copy a file, a folder or what a glob matches out afterwards, however the run ends
    #[arg(long = "out", value_name = "PATH[:DEST]")]
    pub outputs: Vec<String>,
    /// Take a new container, never a warm one
    #[arg(long, group = "place")]
    pub fresh: bool,
    /// Run in this runtime's session, which keeps files, packages and variables
    #[arg(long, group = "place")]
    pub persistent: bool,
    /// Run in this named sandbox, creating it if need be
    #[arg(long, group = "place")]
    pub name: Option<String>,
    #[command(flatten)]
    pub common: CommandArguments,
    /// A script (.py .js .mjs .cjs .ts .mts .sh), - for code on standard input, or a command; then
    /// its arguments
    #[arg(
        trailing_var_arg = true,
        value_name = "FILE|COMMAND",
        required_unless_present = "eval"
    )]
    pub words: Vec<OsString>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct Selection {
    #[arg(required_unless_present_any = ["all", "label"], conflicts_with_all = ["all", "label"])]
    pub names: Vec<String>,
    /// Every sandbox
    #[arg(long)]
    pub all: bool,
    /// Those with this label
    #[arg(long, value_name = "K=V")]
    pub label: Vec<Pair>,
}

#[derive(Args)]
pub struct Target {
    pub name: String,
    /// As printed by `exec -d` or `ps`
    pub id: CommandId,
}

/// Linux's numbers, whatever the host is.
fn signal_number(text: &str) -> Result<i32, String> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
                         TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let upper = text.to_ascii_uppercase();
    let named = (1..)
        .zip(NAMES.split(' '))
        .find(|(_, name)| *name == upper.trim_start_matches("SIG"));
    named
        .map(|(number, _)| number)
        .or(text.parse().ok())
        .ok_or("write a name like TERM, or a number".into())
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub local: u16,
    pub inside: u16,
}

fn ports(text: &str) -> Result<Ports, String> {
    let (local, inside) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), inside.parse()) {
        (Ok(local), Ok(inside @ 1..)) => Ok(Ports { local, inside }),
        _ => Err("write a port from 1 to 65535, like 3000 or 8080:3000".into()),
    }
}
