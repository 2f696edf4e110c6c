# shellcheck shell=sh
# The official image has Node.js; the bootstrapped base takes Debian's.
if command -v node >/dev/null; then
    install_base
else
    install_system nodejs npm
fi
