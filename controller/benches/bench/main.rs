//! Every speed figure, beside its baseline in the same run. `scripts/bench [GROUP…]` runs this.

mod commands;
mod engine;
mod fleet;
mod isolation;
mod rig;
mod runs;
mod scale;
mod server;

use rig::Rig;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    println!("| What | napbox | Baseline | Result | Target | Met |\n|---|---|---|---|---|---|");
    macro_rules! groups {
        ($($name:literal $usual:literal => $group:path,)*) => {$(
            if wanted.iter().any(|name| name == $name) || (wanted.is_empty() && $usual) {
                let rig = Rig::new();
                $group(&rig).await;
                rig.clear().await;
            }
        )*};
    }
    groups! {
        "commands" true => commands::commands,
        "watchdog" true => commands::watchdog,
        "interactive" true => commands::interactive,
        "reuse" true => fleet::reuse,
        "files" true => fleet::files,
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
}
