# shellcheck shell=sh
# Runs one guest, as the unprivileged workload of a container with a watchdog of its own.
# Arguments: the accelerator, MiB of memory, CPUs, and the network mode.
set -eu
accelerator=$1 memory=$2 cpus=$3 network=$4 hints=''

# Whoever the guest says wrote a file, it belongs to this user on the host.
share() {
    /usr/libexec/virtiofsd --sandbox none --log-level warn --rlimit-nofile 0 --socket-path "/tmp/$1" --shared-dir "/guest/$1" \
        --translate-uid "squash-guest:0:$(id -u):4294967295" --translate-gid "squash-guest:0:$(id -g):4294967295" \
        --cache "$2" --allow-mmap &
}
share root always
# The host changes these files too, so the guest must not cache them.
share shared never
/.napbox/bridge offer /link/socket /tmp/relay &

set --
case $network in
open) set -- -netdev user,id=net -device virtio-net-device,netdev=net ;;
filtered)
    /.napbox/bridge answer /tmp/proxy &
    until [ -S /tmp/proxy ]; do sleep 0.01; done
    set -- -chardev socket,id=proxy,path=/tmp/proxy -device virtserialport,chardev=proxy,nr=2
    ;;
esac
case $accelerator in
kvm) set -- "$@" -accel kvm -cpu host ;;
*)
    set -- "$@" -accel tcg,tb-size=96 -cpu max
    # On a busy host an emulated guest fails to time its own clock, and hangs. That clock is the host's.
    hints="no_timer_check tsc=reliable tsc_early_khz=$(awk '/^cpu MHz/ { printf "%d", $4 * 1000; exit }' /proc/cpuinfo)"
    ;;
esac
until [ -S /tmp/root ] && [ -S /tmp/shared ] && [ -S /tmp/relay ]; do sleep 0.01; done

qemu-system-x86_64 -M microvm,memory-backend=ram,rtc=on -m "$memory" -smp "$cpus" \
    -object "memory-backend-memfd,id=ram,size=${memory}M,share=on" -global virtio-mmio.force-legacy=false \
    -nodefaults -no-user-config -display none -no-reboot -serial stdio \
    -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny \
    -kernel /opt/napbox/vm/kernel -initrd /opt/napbox/vm/initramfs -append "console=ttyS0 quiet loglevel=1 panic=-1 reboot=t $hints" \
    -chardev socket,id=root,path=/tmp/root -device vhost-user-fs-device,chardev=root,tag=root \
    -chardev socket,id=shared,path=/tmp/shared -device vhost-user-fs-device,chardev=shared,tag=shared \
    -device virtio-serial-device -chardev socket,id=relay,path=/tmp/relay -device virtserialport,chardev=relay,nr=1 \
    "$@" </dev/null &
guest=$!

# A stop from outside becomes the guest's own, with its grace.
trap '/.napbox/bridge stop /link/socket || kill $guest' TERM
while ! wait $guest && kill -0 $guest 2>/dev/null; do :; done
