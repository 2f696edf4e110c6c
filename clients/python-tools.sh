# shellcheck shell=bash
# Sourced by scripts/generate-clients and scripts/test-clients, from the repository's root.

python_tools=$PWD/target/clients/python
export PIP_DISABLE_PIP_VERSION_CHECK=1

# Installs the pinned Python tools outside the sources, unless they are there.
install_python_tools() {
    if ! cmp -s clients/python/requirements-dev.txt "$python_tools/installed"; then
        python3 -m venv --clear "$python_tools"
        "$python_tools/bin/pip" install --quiet --no-compile -r clients/python/requirements-dev.txt
        cp clients/python/requirements-dev.txt "$python_tools/installed"
    fi
}
