# shellcheck shell=sh
install_system ffmpeg libvips-tools
