# shellcheck shell=sh
install_base
