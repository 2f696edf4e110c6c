# shellcheck shell=dash
# The guest's boot, under BusyBox: it lays out what an engine would, and starts the watchdog. When that
# exits, so does the machine.
# shellcheck disable=SC2154 # The controller writes the variables.
# shellcheck source=/dev/null
. /shared/0/vm/variables
set -e

mkdir -p /dev /lower /upper /new /cgroup
mount -t devtmpfs dev /dev
mount -t virtiofs -o ro root /lower
mount -t tmpfs -o size=90% upper /upper
mkdir /upper/files /upper/work
mount -t overlay -o lowerdir=/lower,upperdir=/upper/files,workdir=/upper/work root /new

mkdir -p /new/proc /new/sys/fs/cgroup /new/dev /new/tmp /new/var/tmp
chmod 1777 /new/tmp /new/var/tmp
mount -t tmpfs -o mode=755,nosuid dev /new/dev
cd /new/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty .
mkdir pts shm mqueue
mount -t devpts -o newinstance,ptmxmode=666,mode=620 devpts pts
mount -t tmpfs -o "mode=1777,nosuid,nodev,noexec,size=$shm" shm shm
mount -t mqueue mqueue mqueue
ln -s pts/ptmx /proc/self/fd .
ln -s fd/0 stdin
ln -s fd/1 stdout
ln -s fd/2 stderr
cd /

# Each line is a source, mount options, and a target that may hold any character but a newline.
while read -r source options target; do
    if [ "$source" = tmpfs ]; then
        mkdir -p "/new$target"
        mount -t tmpfs -o "$options" tmpfs "/new$target"
        continue
    elif [ -d "$source" ]; then
        mkdir -p "/new$target"
    elif [ ! -f "/new$target" ] || [ -L "/new$target" ]; then
        mkdir -p "/new${target%/*}"
        rm -f "/new$target"
        : >"/new$target"
    fi
    # The host's side of a read-only share is read-only too.
    mount -o bind "$source" "/new$target"
    [ "$options" = rw ] || mount -o remount,bind,ro "/new$target"
done </shared/0/vm/mounts

mount -t cgroup2 cgroup /cgroup
echo '+memory +pids' >/cgroup/cgroup.subtree_control
mkdir /cgroup/sandbox
echo "$memory" >/cgroup/sandbox/memory.max
echo "$pids" >/cgroup/sandbox/pids.max
mount -o bind /cgroup/sandbox /new/sys/fs/cgroup
mount -o remount,bind,ro /new/sys/fs/cgroup
echo "$hostname" >/proc/sys/kernel/hostname
[ "$role" != spare ] || echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets

ip link set lo up
if [ "$network" = open ]; then
    for module in failover net_failover virtio_net; do
        [ ! -e /modules/$module.ko ] || insmod /modules/$module.ko
    done
    ip link set eth0 up
    ip address add 10.0.2.15/24 dev eth0
    ip route add default via 10.0.2.2
    rm -f /new/etc/resolv.conf
    echo 'nameserver 10.0.2.3' >/new/etc/resolv.conf
elif [ "$network" = filtered ]; then
    proxy=/new/.napbox/gate/control/proxy
    mount -t tmpfs proxy $proxy
    /new/.napbox/bridge offer $proxy/socket /dev/vport*p2 $proxy/lifeline &
    until [ -S $proxy/socket ]; do sleep 0.01; done
    chmod 666 $proxy/*
fi
if [ "$role" = builder ]; then
    mkdir /new/.napbox/gate/changes
    mount -o bind /upper/files /new/.napbox/gate/changes
else
    mount -o remount,bind,ro /new
fi

for port in /dev/vport*p1; do
    chroot /new /.napbox/watchdog relay <>"$port" >&0 &
done
# Its own pid namespace keeps the kernel's threads and these helpers out of the watchdog's sight.
(
    echo 0 >/cgroup/sandbox/cgroup.procs
    exec unshare --pid --fork sh -c "mount -t proc proc /new/proc && exec chroot /new /.napbox/watchdog sandbox $generation"
) || :
# The relay is still passing on the last words.
sleep 0.1
