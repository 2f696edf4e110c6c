# shellcheck shell=bash
# The other engines and users that the contract suite runs on. Sourced by scripts/test, as root.

# Programs that the test users run are copied here, as they cannot enter the checkout.
stage=/var/tmp/napbox-test
podman_run=/run/napbox-test-podman

add_user() {
    id "$1" >/dev/null 2>&1 || useradd --create-home "$@"
}

# Prints the words that run a command as a user, with the variables given and no others.
as_user() {
    local user=$1
    shift
    echo "setpriv --reuid $user --regid $user --init-groups env -i -C / HOME=/home/$user PATH=$stage:/usr/local/bin:/usr/bin:/usr/sbin" \
        "NAPBOX_TEST_BINARY=$stage/napbox ${SSL_CERT_FILE:+SSL_CERT_FILE=$SSL_CERT_FILE} $*"
}

# shellcheck disable=SC2034 # scripts/test uses it.
as_docker_user=$(as_user napbox-docker)
as_podman_user=$(as_user napbox-podman XDG_RUNTIME_DIR=$podman_run DOCKER_HOST=unix://$podman_run/podman.sock)

# Starts rootless Podman, unless it runs, and gives it the images that the contract suite uses.
start_podman() {
    add_user napbox-docker --groups docker
    add_user napbox-podman
    install -d -m 700 -o napbox-podman "$podman_run"
    # Most distributions open this device to everyone. Here the test user alone gets it.
    if ! $as_podman_user test -w /dev/fuse; then
        chgrp napbox-podman /dev/fuse
        chmod g+rw /dev/fuse
    fi
    # shellcheck disable=SC2016 # The user's own shell expands it.
    $as_podman_user sh -ec '
        mkdir -p ~/.config/containers && cd ~/.config/containers
        printf "[storage]\ndriver = \"overlay\"\nrunroot = \"%s\"\ngraphroot = \"%s\"\n" "$XDG_RUNTIME_DIR/containers" ~/.local/share/containers/storage >storage.conf
        printf "[storage.options.overlay]\nmount_program = \"/usr/bin/fuse-overlayfs\"\n" >>storage.conf
        printf "[engine]\nruntime = \"runc\"\nevents_logger = \"file\"\ncgroup_manager = \"cgroupfs\"\n" >containers.conf'
    if ! $as_podman_user docker version >/dev/null 2>&1; then
        $as_podman_user setsid -f podman system service --time=1800 "unix://$podman_run/podman.sock" >"$stage/podman.log" 2>&1
        timeout 30 sh -c "until $as_podman_user docker version >/dev/null 2>&1; do sleep 0.2; done"
    fi
    local tag
    for tag in $(docker images --format '{{.Repository}}:{{.Tag}}' | grep -E '^napbox/(bash|python):'); do
        $as_podman_user docker image inspect "$tag" >/dev/null 2>&1 || docker save "$tag" | $as_podman_user docker load -q >/dev/null
    done
}
