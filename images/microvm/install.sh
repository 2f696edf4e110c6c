# shellcheck shell=sh
# Not a runtime: the toolkit in which each microVM's QEMU runs, with the guest's kernel and initramfs.
install_system qemu-system-x86 virtiofsd

# The kernel and BusyBox are only unpacked, which spares the image their dependencies.
mkdir -p /tmp/parts /tmp/initramfs/bin /tmp/initramfs/modules /opt/napbox/vm
cd /tmp/parts || exit
apt-get -qq -o Acquire::Languages=none update
kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-[0-9].*\)/\1/p')
apt-get -qq -o APT::Sandbox::User=root download "$kernel" busybox-static
for package in *.deb; do dpkg-deb -x "$package" .; done
cp boot/vmlinuz-* /opt/napbox/vm/kernel
cp usr/bin/busybox /tmp/initramfs/bin/
# A driver that the kernel has built in has no file.
for module in virtio_mmio virtio_console fuse virtiofs overlay failover net_failover virtio_net; do
    find usr/lib/modules -name "$module.ko.xz" -exec sh -c 'usr/bin/busybox unxz <"$1" >"/tmp/initramfs/modules/$2.ko"' sh {} "$module" \;
done

cd /tmp/initramfs || exit
for applet in $(bin/busybox --list); do [ -e "bin/$applet" ] || ln -s busybox "bin/$applet"; done
cat >init <<'INIT'
#!/bin/sh
export PATH=/bin
mkdir /proc && mount -t proc proc /proc
for module in virtio_mmio virtio_console fuse virtiofs overlay; do
    [ ! -e /modules/$module.ko ] || insmod /modules/$module.ko
done
mkdir /shared && mount -t virtiofs shared /shared && . /shared/0/vm/guest.sh
reboot -f
INIT
chmod +x init
find . | bin/busybox cpio -o -H newc >/opt/napbox/vm/initramfs
cd / && rm -rf /tmp/parts /tmp/initramfs /var/lib/apt/lists/* /var/cache/apt/*.bin
