# shellcheck shell=sh
install -m 755 "$(readlink -f /.napbox/packages/node_modules/.bin/bun)" /usr/local/bin/bun
ln -s bun /usr/local/bin/bunx
bun --version
