//! Every speed figure, beside its baseline in the same run. `scripts/bench [GROUP…]` runs this.

mod commands;
mod disk;
mod engine;
mod fleet;
mod isolation;
mod release;
mod rig;
mod runs;
mod scale;
mod server;
mod transfers;

use std::process::ExitCode;

use rig::Rig;

/// Names the last release's own bench program, to hold this tree against.
const RELEASED: &str = "NAPBOX_BENCH_RELEASED";

macro_rules! groups {
    ($($name:literal $usual:literal => $group:path,)*) => {
        const GROUPS: &[&str] = &[$($name),*];

        /// Whether a group runs when none is named.
        fn is_usual(group: &str) -> bool {
            $((group == $name && $usual))||*
        }

        async fn measure(group: &str, rig: &Rig) {
            match group {
                $($name => $group(rig).await,)*
                _ => unreachable!("{group} was checked"),
            }
        }
    };
}

groups! {
    "commands" true => commands::commands,
    "watchdog" true => commands::watchdog,
    "interactive" true => commands::interactive,
    "reuse" true => fleet::reuse,
    "files" true => fleet::files,
    "transfers" true => transfers::transfers,
    "disk" true => disk::limit,
    "listing" true => fleet::listing,
    "runs" true => runs::runs,
    "network" true => runs::network,
    "server" true => server::server,
    "load" true => server::load,
    "isolation" true => isolation::levels,
    "checkpoints" true => isolation::checkpoints,
    "scale" false => scale::sandboxes,
    "endurance" false => scale::endurance,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let mut wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    if let Some(unknown) = wanted.iter().find(|name| !GROUPS.contains(&name.as_str())) {
        eprintln!(
            "there is no group {unknown}; the groups are: {}",
            GROUPS.join(" ")
        );
        return ExitCode::from(2);
    }
    if wanted.is_empty() {
        wanted = GROUPS
            .iter()
            .filter(|group| is_usual(group))
            .map(ToString::to_string)
            .collect();
    }
    if let Some(released) = std::env::var_os(RELEASED) {
        return release::compare(released.as_ref(), &wanted);
    }
    println!("| What | napbox | Baseline | Result | Target | Met |\n|---|---|---|---|---|---|");
    for group in wanted {
        let rig = Rig::new();
        measure(&group, &rig).await;
        rig.clear().await;
    }
    if rig::missed() > 0 {
        eprintln!("targets missed: {}", rig::missed());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
