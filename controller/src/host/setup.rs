//! Applying what the doctor found, and getting the images.

use std::{
    fs::{self, File},
    io,
    process::Stdio,
    time::Duration,
};

use tokio_util::io::ReaderStream;
use url::Url;

use super::{
    doctor::{Verdict, judge},
    facts::{Facts, Installer, has_program},
    remedy::Step,
};
use crate::{
    backend::engine::api::is_unreachable,
    error::{Doing, Error, ErrorKind, Result},
    fleet::Fleet,
    images::{BASE, indexes::apt_repositories, official_base, without_base},
    spec::{Isolation, Language, Package, Runtime},
};

/// How long a new engine gets to answer.
const ENGINE_START: Duration = Duration::from_secs(30);

/// What [`setup`] is to provide.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[group(skip)]
#[non_exhaustive]
pub struct Setup {
    /// Show the commands that would change the system, and change nothing
    #[arg(long)]
    pub print: bool,
    /// The images to get (default python, node, bun, deno and bash)
    #[arg(long = "runtime", value_name = "RUNTIME", value_delimiter = ',')]
    pub runtimes: Vec<Runtime>,
    /// Also make this isolation level available: gvisor or microvm
    #[arg(long, value_name = "LEVEL", value_delimiter = ',')]
    pub isolation: Vec<Isolation>,
    /// pip packages to bake into the python runtime, separated by commas
    #[arg(long, value_name = "PKGS")]
    pub python: Vec<String>,
    /// npm packages to bake into the node runtime
    #[arg(long, value_name = "PKGS")]
    pub node: Vec<String>,
    /// npm packages to bake into the bun runtime
    #[arg(long, value_name = "PKGS")]
    pub bun: Vec<String>,
    /// npm packages to bake into the deno runtime
    #[arg(long, value_name = "PKGS")]
    pub deno: Vec<String>,
    /// System packages to bake into the bash runtime
    #[arg(long, value_name = "PKGS")]
    pub bash: Vec<String>,
}

impl Setup {
    fn baking(&self) -> Result<Vec<(Runtime, Vec<Package>)>> {
        let lists =
            Language::ALL
                .iter()
                .zip([&self.python, &self.node, &self.bun, &self.deno, &self.bash]);
        let parse = |language: &Language, lists: &[String]| {
            let packages = lists
                .iter()
                .flat_map(|list| split_list(list))
                .map(|text| text.parse::<Package>());
            packages
                .map(|package| Ok(package?.or_from(language.manager())))
                .collect::<Result<_>>()
        };
        lists
            .filter(|(_, lists)| !lists.is_empty())
            .map(|(it, lists)| Ok((it.runtime(), parse(it, lists)?)))
            .collect()
    }
}

/// Splits at commas, but not those of `numpy>=1,<3` or `requests[socks,security]`.
fn split_list(list: &str) -> Vec<String> {
    let mut items = Vec::<String>::new();
    for part in list
        .split(',')
        .map(str::trim)
        .filter(|part| !part.is_empty())
    {
        let continues = |last: &&mut String| {
            part.starts_with(['<', '>', '=', '!', '~']) || last.contains('[') && !last.contains(']')
        };
        match items.last_mut().filter(continues) {
            Some(last) => *last = format!("{last},{part}"),
            None => items.push(part.into()),
        }
    }
    items
}

/// Makes this host ready. Each command that changes the system runs only if `approve` says so.
///
/// Returns what was done, or with [`Setup::print`] what would be, a line each: nothing, if all was
/// ready.
pub async fn setup(
    fleet: &Fleet,
    wanted: &Setup,
    approve: impl FnMut(&Step) -> bool,
) -> Result<Vec<String>> {
    let baking = wanted.baking()?;
    let mut runtimes = wanted.runtimes.clone();
    if runtimes.is_empty() {
        runtimes.extend(Language::ALL.iter().map(|language| language.runtime()));
    }
    let facts = Facts::gather(&fleet.backend.engine);
    let profile = fleet.backend.engine.probe().await;
    let checks = judge(&facts, &profile, fleet.settings().no_limits);
    let mut worker = Worker {
        fleet,
        facts,
        approve,
        print: wanted.print,
        done: Vec::new(),
    };
    for step in checks.into_iter().flat_map(|check| check.steps) {
        worker.run(step, None).await?;
    }
    if wanted.print && profile.is_err() {
        worker
            .done
            .push("# then, once the engine answers, the images are built".into());
        return Ok(worker.done);
    }
    if !wanted.print {
        worker.await_readiness(profile.is_err()).await?;
    }
    let mut missing = Vec::new();
    for runtime in runtimes
        .iter()
        .chain(baking.iter().map(|(runtime, _)| runtime))
    {
        if !fleet.images().has_runtime(*runtime).await? {
            missing.push(runtime);
        }
    }

    let needs_toolkit =
        wanted.isolation.contains(&Isolation::Microvm) && !fleet.images().has_toolkit().await?;
    if !missing.is_empty() || needs_toolkit {
        fleet.backend.check_commits().await?;
        worker.ensure_base().await?;
    }
    for runtime in &runtimes {
        if !wanted.print {
            fleet.images().provide(*runtime).await?;
        }
        if missing.contains(&runtime) {
            worker.done.push(format!("napbox pull {runtime}"));
        }
    }
    if wanted.isolation.contains(&Isolation::Gvisor) {
        worker.ensure_gvisor().await?;
    }
    if needs_toolkit {
        worker
            .done
            .push("# build the image in which microVMs run".into());
        if !wanted.print {
            fleet.images().toolkit().await?;
        }
    }
    for (runtime, packages) in baking {
        if wanted.print || fleet.bake(runtime, &packages).await? {
            let names: Vec<_> = packages.iter().map(Package::specifier).collect();
            worker.done.push(format!(
                "# bake into the {runtime} runtime: {}",
                names.join(" ")
            ));
        }
    }
    Ok(worker.done)
}

pub(super) struct Worker<'a, F> {
    pub fleet: &'a Fleet,
    pub facts: Facts,
    approve: F,
    pub print: bool,
    pub done: Vec<String>,
}

impl<F: FnMut(&Step) -> bool> Worker<'_, F> {
    pub async fn run(&mut self, step: Step, output: Option<File>) -> Result<()> {
        self.done.push(step.to_string());
        if self.print {
            return Ok(());
        }
        if !(self.approve)(&step) {
            return Err(Error::invalid(format!("setup stopped before `{step}`"))
                .fix("run that yourself, and then setup again"));
        }
        let mut command = tokio::process::Command::new(&step.0[0]);
        command
            .args(&step.0[1..])
            .env("DEBIAN_FRONTEND", "noninteractive");
        let status = command
            .stdout(output.map_or(io::stderr().into(), Stdio::from))
            .status()
            .await;
        match status.map_err(|error| Error::io(format_args!("run `{step}`"), &error))? {
            status if status.success() => Ok(()),
            status => Err(
                Error::new(ErrorKind::Io, format!("`{step}` failed with {status}"))
                    .fix("see its messages above"),
            ),
        }
    }

    /// Fails with the first fault that is left, such as a group that takes effect only at the next
    /// login.
    async fn await_readiness(&mut self, engine_was_down: bool) -> Result<()> {
        if engine_was_down && !self.done.is_empty() && !self.facts.socket_denied {
            let answers = async {
                while self.fleet.backend.engine.probe().await.is_err() {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            };
            let _ = tokio::time::timeout(ENGINE_START, answers).await;
        }
        let facts = Facts::gather(&self.fleet.backend.engine);
        let profile = self.fleet.backend.engine.probe().await;
        let faults = judge(&facts, &profile, self.fleet.settings().no_limits);
        let Some(fault) = faults
            .into_iter()
            .find(|check| check.verdict == Verdict::Failure)
        else {
            return Ok(());
        };
        let kind = if profile.is_err() {
            ErrorKind::EngineUnavailable
        } else {
            ErrorKind::LimitsUnavailable
        };
        let mut error = Error::new(kind, fault.detail);
        error.fix = fault.fix;
        Err(error)
    }

    /// The official base where a registry answers, and otherwise one made from the host's Debian
    /// mirror.
    pub async fn ensure_base(&mut self) -> Result<()> {
        let fleet = self.fleet;
        let official = official_base();
        if fleet.backend.engine.image(BASE).await?.is_some()
            || fleet.backend.engine.image(official).await?.is_some()
        {
            return Ok(());
        }
        let mut cause = format!("no registry has {official}");
        if self.print {
            self.done.push(format!("# only if {cause}:"));
        } else {
            let Err(error) = fleet.backend.pulled(official).await else {
                return Ok(());
            };
            // A rate limit or a bad certificate is to be mended, unless the operator has named
            // another source.
            if !is_unreachable(&error) && fleet.settings().debian_mirror.is_none() {
                return Err(if error.kind == ErrorKind::ImageUnavailable {
                    without_base(error)
                } else {
                    error
                });
            }
            fleet.backend.notices.warn(format!(
                "making a base from a Debian mirror: {}",
                error.message
            ));
            cause = error.message;
        }
        let Some(mirror) = self.debian_mirror("").await else {
            let error = Error::new(
                ErrorKind::ImageUnavailable,
                format!("{cause}, and no Debian mirror is known"),
            );
            return if self.print {
                Ok(())
            } else {
                Err(error.fix("name one in NAPBOX_DEBIAN_MIRROR, or `docker load` that image"))
            };
        };
        if !has_program("mmdebstrap") {
            let keyring =
                (self.facts.installer == Some(Installer::Apt)).then_some("debian-archive-keyring");
            for step in self
                .facts
                .install(&Vec::from_iter(["mmdebstrap"].into_iter().chain(keyring)))
            {
                self.run(step, None).await?;
            }
        }
        // Written whole first, so that a failure imports nothing; and nameless, so that a kill
        // leaves nothing.
        let path = fleet
            .backend
            .state
            .root()
            .join(format!("base-{}.tar", std::process::id()));
        let mut archive = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)
            .doing("make", &path)?;
        fs::remove_file(&path).doing("remove", &path)?;
        let slim = ["doc", "man", "locale", "info"]
            .map(|part| format!("--dpkgopt=path-exclude=/usr/share/{part}/*"));
        let words = ["mmdebstrap", "--variant=minbase"]
            .into_iter()
            .chain(slim.iter().map(String::as_str));
        let security = self
            .debian_mirror("-security")
            .await
            .map(|mirror| format!("deb {mirror} trixie-security main"));
        let sources = [mirror.as_str()].into_iter().chain(security.as_deref());
        let words = words.chain([
            "--dpkgopt=path-include=/usr/share/doc/*/copyright",
            "trixie",
            "-",
        ]);
        let step = self.facts.as_root(words.chain(sources));
        self.run(step, Some(archive.try_clone().doing("use", &path)?))
            .await?;
        if self.print {
            return Ok(());
        }
        io::Seek::rewind(&mut archive).doing("read", &path)?;
        fleet
            .backend
            .engine
            .import(
                BASE,
                ReaderStream::with_capacity(tokio::fs::File::from_std(archive), 1 << 20),
            )
            .await
    }

    /// The mirror of this Debian's own release with `suffix` added, without any login, which the
    /// base would keep.
    async fn debian_mirror(&self, suffix: &str) -> Option<Url> {
        let from_apt = async {
            let release = fs::read_to_string("/etc/os-release")
                .ok()
                .filter(|text| text.lines().any(|line| line == "ID=debian"))?;
            let codename = release
                .lines()
                .find_map(|line| line.strip_prefix("VERSION_CODENAME="))?;
            let repositories = apt_repositories().await.into_iter();
            let wanted = repositories.filter(|it| {
                it.release == format!("{codename}{suffix}") && it.url.starts_with("http")
            });
            wanted
                .map(|it| it.url)
                .min_by_key(|url| !url.ends_with(&format!("/debian{suffix}/")))
        };
        let text = match &self.fleet.settings().debian_mirror {
            Some(chosen) => suffix.is_empty().then(|| chosen.clone()),
            None => from_apt.await,
        };
        let mut url = Url::parse(&text?).ok()?;
        url.set_username("")
            .and_then(|()| url.set_password(None))
            .ok()?;
        Some(url)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_inside_a_specifier_does_not_split_it() {
        assert_eq!(
            super::split_list("a>=1,<3, b[x,y],,@s/c"),
            ["a>=1,<3", "b[x,y]", "@s/c"]
        );
    }
}
