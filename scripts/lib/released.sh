# shellcheck shell=bash
# The last release, which the upgrade test and the benchmarks hold this tree against.

released_commit=b20de55
released=$PWD/target/released-$released_commit

check_out_release() {
    [ ! -d "$released" ] || return 0
    mkdir -p "$released.part"
    git archive "$released_commit" | tar -x -C "$released.part"
    mv "$released.part" "$released"
}
