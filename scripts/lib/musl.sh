# shellcheck shell=bash
# What napbox ships has its watchdog and proxy on musl. The controller's build uses that target if Rust has it.

add_musl_target() {
    local target
    target=$(uname -m | sed s/arm64/aarch64/)-unknown-linux-musl
    [ -d "$(rustc --print target-libdir --target "$target")" ] || rustup target add "$target"
}

check_musl_watchdog() {
    local watchdog is_on_glibc=
    watchdog=$(mktemp)
    "$1" watchdog "$watchdog"
    ! grep --quiet GLIBC_TUNABLES "$watchdog" || is_on_glibc=1
    rm "$watchdog"
    if [ -n "$is_on_glibc" ]; then
        echo "$1 has its watchdog on glibc: add Rust's musl target, and build it again" >&2
        return 1
    fi
}
