//! Builds the watchdog and the proxy as small static Linux binaries, for the controller to embed.

use std::{
    env, fs,
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::Command,
};

const PROGRAMS: [&str; 3] = ["napbox-watchdog", "napbox-bridge", "napbox-proxy"];
const PROFILE: [&str; 6] = [
    "opt-level='z'",
    "lto='fat'",
    "codegen-units=1",
    "panic='abort'",
    "strip=true",
    "debug=false",
];

fn main() {
    watch_targets();
    let toolchain = Toolchain::find();
    toolchain.build(&variable("DEP_NAPBOX_WATCHDOG_SOURCE"));
    toolchain.build(&variable("DEP_NAPBOX_PROXY_SOURCE"));
    let folder = toolchain
        .out
        .join("guest")
        .join(&toolchain.target)
        .join("release");
    let mut hasher = DefaultHasher::new();
    for program in PROGRAMS {
        hasher.write(&fs::read(folder.join(program)).expect("the program was built"));
    }
    println!("cargo::rustc-env=NAPBOX_GUEST={}", folder.display());
    println!(
        "cargo::rustc-env=NAPBOX_WATCHDOG_HASH={:016x}",
        hasher.finish()
    );
}

/// So that a musl target that is added later is used.
fn watch_targets() {
    let sysroot = Command::new(variable("RUSTC"))
        .args(["--print", "sysroot"])
        .output()
        .expect("rustc starts");
    let components =
        Path::new(String::from_utf8_lossy(&sysroot.stdout).trim()).join("lib/rustlib/components");
    if components.exists() {
        println!("cargo::rerun-if-changed={}", components.display());
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// A way to link static Linux binaries on this machine.
struct Toolchain {
    target: String,
    flags: Vec<String>,
    out: PathBuf,
}

impl Toolchain {
    /// The one that makes the smallest files. musl is smaller; static glibc needs no further
    /// target.
    fn find() -> Self {
        let arch = variable("CARGO_CFG_TARGET_ARCH");
        let out = PathBuf::from(variable("OUT_DIR"));
        let musl = format!("{arch}-unknown-linux-musl");
        let gnu = format!("{arch}-unknown-linux-gnu");

        // Nothing unwinds, and glibc's tables for it are a tenth of the file. Only lld drops them,
        // and has --icf.
        let script = out.join("no-unwind.ld");
        fs::write(
            &script,
            "SECTIONS { /DISCARD/ : { *(.eh_frame .eh_frame_hdr) } } INSERT AFTER .text;",
        )
        .expect("OUT_DIR is writable");
        let script = format!("-Clink-arg=-T{}", script.display());
        let candidates: [(&str, &[&str]); 4] = [
            // This linker comes with rustup's Rust on every host.
            (
                &musl,
                &["-Clinker=rust-lld", "-Clink-arg=--icf=all", &script],
            ),
            (&musl, &[]),
            (&gnu, &["-Clink-arg=-Wl,--icf=all", &script]),
            (&gnu, &[]),
        ];
        let toolchains = candidates.into_iter().map(|(target, flags)| Self {
            target: target.into(),
            flags: ["-Ctarget-feature=+crt-static"]
                .iter()
                .chain(flags)
                .map(|flag| (*flag).into())
                .collect(),
            out: out.clone(),
        });
        toolchains.into_iter().find(Self::links).unwrap_or_else(|| {
            let other_way = match env::consts::OS {
                "linux" => {
                    ", or install the static C library (glibc-static on Fedora, \
                     glibc-devel-static on SUSE)"
                }
                _ => "",
            };
            panic!(
                "this Rust cannot link a static Linux program; \
             run `rustup target add {musl}`{other_way}"
            )
        })
    }

    fn links(&self) -> bool {
        let source = self.out.join("probe.rs");
        fs::write(&source, "fn main() {}").expect("OUT_DIR is writable");
        let mut rustc = Command::new(variable("RUSTC"));
        rustc
            .args(["--target", &self.target, "-Cpanic=abort"])
            .args(&self.flags);
        rustc.arg(source).arg("--out-dir").arg(&self.out);
        rustc.output().is_ok_and(|output| output.status.success())
    }

    fn build(&self, source: &str) {
        let source = Path::new(source);
        // In a checkout the libraries that the watchdog shares lie beside it.
        for package in [
            source.to_owned(),
            source.with_file_name("protocol"),
            source.with_file_name("files"),
        ] {
            for part in ["src", "Cargo.toml"]
                .map(|part| package.join(part))
                .iter()
                .filter(|it| it.exists())
            {
                println!("cargo::rerun-if-changed={}", part.display());
            }
        }
        // The outer build holds the lock on its own target folder.
        let folder = self.out.join("guest");
        let mut cargo = Command::new(variable("CARGO"));
        cargo.args(["build", "--release", "--bins", "--target", &self.target]);
        cargo.args(PROFILE.map(|setting| format!("--config=profile.release.{setting}")));
        cargo
            .arg("--manifest-path")
            .arg(source.join("Cargo.toml"))
            .arg("--target-dir")
            .arg(&folder);
        cargo
            .env("CARGO_BUILD_BUILD_DIR", &folder)
            .env("CARGO_ENCODED_RUSTFLAGS", self.flags.join("\x1f"));
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
        if self.target.ends_with("musl") {
            // ring's C needs no C library, so the host's compiler does in place of a cross one.
            let target = self.target.replace('-', "_");
            if env::var_os(format!("CC_{target}")).is_none() {
                cargo.env(format!("CC_{target}"), "cc");
                cargo.env(format!("CFLAGS_{target}"), "-U_FORTIFY_SOURCE");
            }
        }
        let status = cargo.status().expect("cargo starts");
        assert!(
            status.success(),
            "{} did not build for {}",
            source.display(),
            self.target
        );
    }
}
