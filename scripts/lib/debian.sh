# shellcheck shell=bash
# Programs from Debian: from this machine's release, and from later ones. Sourced by the test scripts, as root.

# What the tests run is kept here, as the test users cannot enter the checkout.
stage=/var/tmp/napbox-test

install_packages() {
    if [ "$(dpkg-query -W -f '${Status}\n' "$@" 2>/dev/null | grep -c 'ok installed')" != $# ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
    fi
}

debian_mirror() {
    # shellcheck disable=SC2016 # apt expands it.
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p
}

# Unpacks packages of another release, with all that they need, into $stage/NAME: unpack_release NAME RELEASE PACKAGE...
unpack_release() {
    local root=$stage/$1 release=$2
    shift 2
    [ ! -d "$root" ] || return 0
    install_packages mmdebstrap debian-archive-keyring
    rm -rf "$root.part"
    # A caching mirror may serve an index of sid that is past its one week of validity. Its signature is still checked.
    mmdebstrap --quiet --aptopt='Acquire::Check-Valid-Until "false"' --variant=extract --include="$*" "$release" "$root.part" "$(debian_mirror)"
    mv "$root.part" "$root"
}

# Writes $stage/with-NAME, which runs a command with the /usr of $stage/NAME laid over this machine's.
write_overlay_runner() {
    cat >"$stage/with-$1" <<RUNNER
#!/bin/sh
exec unshare --mount --propagation slave sh -ec 'mount -t overlay -o lowerdir=$stage/$1/usr:/usr usr /usr; exec "\$@"' sh "\$@"
RUNNER
    chmod +x "$stage/with-$1"
}

has_python() {
    python3 -c 'import ensurepip, pip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

has_node() {
    command -v npm >/dev/null && printf 'v20.5\n%s\n' "$(node --version)" | sort --version-sort --check=quiet
}

# The clients need Python 3.11 and Node.js 20.5. Debian 12's Node.js is older, so there Debian 13's stands in.
install_interpreters() {
    has_python || install_packages python3 python3-pip python3-venv
    has_node && return
    unpack_release node trixie nodejs npm
    write_overlay_runner node
    mkdir -p "$stage/node-bin"
    local program
    for program in node npm npx; do
        printf '#!/bin/sh\nexec %s env PATH="%s" /usr/bin/%s "$@"\n' "$stage/with-node" "$PATH" "$program" >"$stage/node-bin/$program"
        chmod +x "$stage/node-bin/$program"
    done
    PATH=$stage/node-bin:$PATH
}
