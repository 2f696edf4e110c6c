//! Tells the controller's build script where these sources are, so that it can embed a static
//! build.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=source={}", env!("CARGO_MANIFEST_DIR"));
}
