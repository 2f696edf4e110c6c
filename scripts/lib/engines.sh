# shellcheck shell=bash
# The other engines and users that the contract suite runs on. Sourced by scripts/test, as root.

# shellcheck source=scripts/lib/debian.sh
. scripts/lib/debian.sh

registry=127.0.0.1:5055
new_docker=$stage/new-docker.sock
# The ids of the servers that were started here, which end with the script.
servers=()

stop_servers() {
    [ ${#servers[@]} = 0 ] || kill "${servers[@]}" 2>/dev/null || true
    wait
}

# Starts a server unless PROBE succeeds, and waits until it does: start_server NAME PROBE COMMAND...
start_server() {
    local log=$stage/$1.log probe=$2
    shift 2
    if sh -c "$probe" >/dev/null 2>&1; then return; fi
    "$@" >"$log" 2>&1 </dev/null &
    servers+=($!)
    timeout 60 sh -c "until $probe; do sleep 0.2; done" >/dev/null 2>&1 || { tail "$log" >&2 && false; }
}

add_user() {
    id "$1" >/dev/null 2>&1 || useradd --create-home "$@"
}

# Prints the words that run a command as a user, with the variables given and no others.
as_user() {
    local user=$1
    shift
    echo "setpriv --reuid $user --regid $user --init-groups env -i -C / HOME=/home/$user PATH=$stage:/usr/local/bin:/usr/bin:/usr/sbin" \
        "NAPBOX_TEST_BINARY=$stage/napbox NAPBOX_TEST_REGISTRY=$registry ${SSL_CERT_FILE:+SSL_CERT_FILE=$SSL_CERT_FILE} $*"
}

# The same for a user who has a rootless Podman.
as_podman_user() {
    as_user "$1" "XDG_RUNTIME_DIR=/run/$1" "DOCKER_HOST=unix:///run/$1/podman.sock"
}

# Serves the bash runtime as $registry/tools:1, for the tests of pulling.
start_registry() {
    printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: %s}}\nhttp: {addr: "%s"}\n' "$stage/registry" "$registry" >"$stage/registry.yml"
    start_server registry "curl -sf --noproxy '*' http://$registry/v2/" docker-registry serve "$stage/registry.yml"
    docker tag "napbox/bash:$("$stage/napbox" --version | cut -d' ' -f2)" "$registry/tools:1"
    docker push --quiet "$registry/tools:1" >/dev/null
    docker rmi "$registry/tools:1" >/dev/null
}

# Gives another engine the base image, and has napbox build the contract's runtimes there. The arguments choose it.
build_runtimes() {
    local base
    for base in napbox/base:trixie debian:trixie-slim; do
        if docker image inspect "$base" >/dev/null 2>&1 && ! "$@" docker image inspect "$base" >/dev/null 2>&1; then
            docker save "$base" | "$@" docker load --quiet >/dev/null
        fi
    done
    "$@" "$stage/napbox" setup --yes --runtime bash,python
}

# Starts a user's rootless Podman: start_podman USER RUNTIME [RUNNER...]
start_podman() {
    local user=$1 runtime=$2 as
    shift 2
    add_user "$user"
    as=$(as_podman_user "$user")
    install -d -m 700 -o "$user" "/run/$user"
    # Most distributions open this device to everyone. Here the test users alone get it.
    if ! $as test -w /dev/fuse; then
        groupadd --force napbox-fuse
        usermod --append --groups napbox-fuse "$user"
        chgrp napbox-fuse /dev/fuse
        chmod g+rw /dev/fuse
    fi
    $as sh -ec "mkdir -p ~/.config/containers && cd ~/.config/containers
        printf '[storage]\ndriver = \"overlay\"\nrunroot = \"/run/$user/containers\"\ngraphroot = \"/home/$user/storage\"\n' >storage.conf
        printf '[storage.options.overlay]\nmount_program = \"/usr/bin/fuse-overlayfs\"\n' >>storage.conf
        printf '[engine]\nruntime = \"$runtime\"\nevents_logger = \"file\"\ncgroup_manager = \"cgroupfs\"\n' >containers.conf
        printf '[[registry]]\nlocation = \"$registry\"\ninsecure = true\n' >registries.conf"
    # shellcheck disable=SC2086 # The words are meant to be split.
    start_server "$user" "$as docker version" "$@" $as podman system service --time=0 "unix:///run/$user/podman.sock"
    # shellcheck disable=SC2086
    build_runtimes $as NAPBOX_NO_LIMITS=1
}

# Debian 13's Podman 5, on a cgroup v2 that delegates nothing, as under WSL2 and in most CI.
start_new_podman() {
    unpack_release podman trixie podman crun
    write_overlay_runner podman
    start_podman napbox-podman5 crun "$stage/with-podman" \
        sh -ec 'umount --recursive /sys/fs/cgroup; mount -t cgroup2 cgroup /sys/fs/cgroup; exec "$@"' sh
}

# Debian sid's Docker with the containerd image store. In the host's network and with no bridge of its own, it
# would delete the main engine's.
start_new_docker() {
    unpack_release docker sid docker.io containerd runc
    write_overlay_runner docker
    local data=$stage/new-docker
    mkdir -p "$data"
    ip link show napbox0 >/dev/null 2>&1 || { ip link add napbox0 type bridge && ip address add 172.31.254.1/24 dev napbox0; }
    echo '{"features": {"containerd-snapshotter": true}}' >"$data/daemon.json"
    # With /run/containerd hidden it starts a containerd of its own, which has to share its mounts.
    start_server new-docker "docker --host unix://$new_docker version" "$stage/with-docker" \
        sh -ec 'mkdir -p /run/containerd; mount -t tmpfs run /run/containerd; exec "$@"' sh \
        dockerd --config-file "$data/daemon.json" \
        --data-root "$data/docker" --exec-root /run/napbox-docker --pidfile "$data/pid" --host "unix://$new_docker" \
        --bridge napbox0 --iptables=false --ip6tables=false
    build_runtimes env "DOCKER_HOST=unix://$new_docker"
}
