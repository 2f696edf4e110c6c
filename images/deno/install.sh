# shellcheck shell=sh
install -m 755 /.napbox/packages/node_modules/@deno/linux-*-glibc/deno /usr/local/bin/deno
DENO_DIR=/tmp/deno deno --version
rm -rf /tmp/deno
