# shellcheck shell=bash
# Sourced by scripts/package-clients and scripts/test-clients, from the repository's root.

node_tools=$PWD/target/clients/node

# Installs the locked TypeScript tools outside the sources, unless they are there.
install_node_tools() {
    if ! cmp -s clients/typescript/package-lock.json "$node_tools/installed"; then
        mkdir -p "$node_tools"
        cp clients/typescript/{package.json,package-lock.json} "$node_tools"
        (cd "$node_tools" && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error)
        cp clients/typescript/package-lock.json "$node_tools/installed"
    fi
}
