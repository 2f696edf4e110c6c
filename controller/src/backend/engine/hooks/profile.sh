# shellcheck shell=sh
# /etc/profile has just reset PATH, which held the image's own tools and the installed packages.
PATH=${NAPBOX_PATH:+$NAPBOX_PATH:}$PATH
