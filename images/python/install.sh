# shellcheck shell=sh
install_system python3 python3-pip python3-venv
set_up_python
