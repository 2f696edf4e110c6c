# shellcheck shell=sh
# Defines install_system, for every image's install.sh and for `--install system:NAME`.
set -eu

install_system() {
    if command -v apt-get >/dev/null; then
        export DEBIAN_FRONTEND=noninteractive
        set -- install -y --no-install-recommends -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io \
            -o 'Dpkg::Options::=--path-exclude=/usr/share/doc/*' \
            -o 'Dpkg::Options::=--path-include=/usr/share/doc/*/copyright' \
            -o 'Dpkg::Options::=--path-exclude=/usr/share/locale/*' \
            -o APT::Cmd::Pattern-Only=true -- "$@"
        trust=${SSL_CERT_FILE:+Acquire::https::CaInfo=$SSL_CERT_FILE}
        apt-get ${trust:+-o "$trust"} -o Acquire::Languages=none -o APT::Update::Error-Mode=any update
        apt-get ${trust:+-o "$trust"} "$@"
        apt-get clean
        rm -rf /var/lib/apt/lists/* /var/cache/debconf/*-old
    elif command -v apk >/dev/null; then
        apk add --no-cache -- "$@"
    elif command -v dnf >/dev/null; then
        dnf install -y "$@"
        dnf clean all
    else
        echo "this image has none of apt-get, apk and dnf" >&2
        return 1
    fi
}

# What every runtime has, whichever image it starts from.
install_base() {
    install_system ca-certificates "$@"
    mkdir -p /workspace /home/sandbox /opt/napbox
    ln -sfn workspace /sandbox
}

# Makes the pip and npm packages that were fetched for this image a part of it.
keep_packages() {
    mkdir -p /opt/napbox
    cp -Rp /.napbox/packages/. /opt/napbox/
    chown -Rh 0:0 /opt/napbox
}

set_up_python() {
    ln -sf /usr/bin/python3 /usr/local/bin/python
    site=$(echo /usr/local/lib/python3*/dist-packages)
    # Installed packages are then found whatever the user does to PYTHONPATH.
    printf '/.napbox/packages/python\n/opt/napbox/python\n' >"$site/napbox.pth"
    # Root with no capability cannot write here, so its `pip install` lands in $HOME, where a rebuild keeps it.
    chmod a-w "$site"
}
