//! Builds the watchdog and the proxy as small static Linux binaries, for the controller to embed.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

fn main() {
    let folder = build();
    let mut hasher = DefaultHasher::new();
    for program in ["napbox-watchdog", "napbox-proxy"] {
        hasher.write(&fs::read(folder.join(program)).expect("the program was built"));
    }
    println!("cargo::rustc-env=NAPBOX_GUEST={}", folder.display());
    println!("cargo::rustc-env=NAPBOX_WATCHDOG_HASH={:016x}", hasher.finish());
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

fn build() -> PathBuf {
    let source = PathBuf::from(variable("DEP_NAPBOX_WATCHDOG_SOURCE"));
    println!("cargo::rerun-if-changed={}", source.join("src").display());
    println!("cargo::rerun-if-changed={}", source.join("Cargo.toml").display());

    // musl is smaller; static glibc needs no further toolchain.
    let arch = variable("CARGO_CFG_TARGET_ARCH");
    let musl = format!("{arch}-unknown-linux-musl");
    let target = if is_installed(&musl) { musl } else { format!("{arch}-unknown-linux-gnu") };
    let out = PathBuf::from(variable("OUT_DIR"));
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    if target.ends_with("musl") {
        // Sandboxes run Linux whatever the host is, and this linker comes with Rust everywhere.
        flags.push("-Clinker=rust-lld".into());
    } else if arch == "x86_64" {
        // Nothing unwinds, and glibc's tables for it are a tenth of the file. Only lld, the default here, drops them.
        let script = out.join("no-unwind.ld");
        fs::write(&script, "SECTIONS { /DISCARD/ : { *(.eh_frame .eh_frame_hdr) } } INSERT AFTER .text;")
            .expect("OUT_DIR is writable");
        flags.extend(["-Clink-arg=-Wl,--icf=all".into(), format!("-Clink-arg=-T{}", script.display())]);
    }
    // The outer build holds the lock on its own target folder.
    let folder = out.join("watchdog");
    let profile =
        ["opt-level='z'", "lto='fat'", "codegen-units=1", "panic='abort'", "strip=true", "debug=false"];
    let status = Command::new(variable("CARGO"))
        .args(["build", "--release", "--bins", "--target", &target])
        .args(profile.map(|setting| format!("--config=profile.release.{setting}")))
        .arg("--manifest-path")
        .arg(source.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo starts");
    assert!(
        status.success(),
        "the watchdog did not build for {target}; on macOS, add the musl target with rustup"
    );
    folder.join(target).join("release")
}

fn is_installed(target: &str) -> bool {
    let output =
        Command::new(variable("RUSTC")).args(["--print", "target-libdir", "--target", target]).output();
    output.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
}
