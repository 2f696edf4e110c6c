# shellcheck shell=sh
# Takes the updates of a runtime's system packages, for `napbox pull`. Exits with 3 if there are none.
export DEBIAN_FRONTEND=noninteractive
trust=${SSL_CERT_FILE:+Acquire::https::CaInfo=$SSL_CERT_FILE}
apt-get ${trust:+-o "$trust"} -o Acquire::Languages=none -o APT::Update::Error-Mode=any update
pending=$(apt-get --simulate --with-new-pkgs upgrade | sed -n 's/^Inst \([^ ]*\) \[.*/\1/p')
[ -n "$pending" ] || exit 3
# shellcheck disable=SC2086 # The names are meant to be split.
install_system $pending
