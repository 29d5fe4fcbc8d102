#!/bin/sh
# Installs .rpm files into a root that has nothing but the oldest glibc, runs the product there, and removes them again:
#
#     oldest-glibc.sh SYSROOT MACHINE PACKAGE...
#
# It must run as root of its own mount and network namespaces. It writes to the current folder.
set -eu
sysroot=$1 machine=$2
shift 2
root=$PWD/root
mkdir -p "$root/lib64" "$root/usr/lib64" "$root/proc" "$root/dev" "$root/tmp"
cp -a "$sysroot"/lib64/* "$sysroot/usr/lib64/libgcc_s.so.1" "$root/lib64"
ln -s lib64 "$root/lib"

# The root has no rpm database that knows of its glibc, and neither a shell nor systemd for the scripts.
in_database() { rpm --root "$root" --dbpath /var/lib/rpm "$@"; }
for package in "$@"; do
    case $package in *.rpm) in_database --install --nodeps --noscripts --ignorearch "$package" ;; esac
done
in_database --verify --all --nodeps --noscripts
# On a real system, rpm would refuse a package that asks for a version that these libraries do not have.
in_database --query --all --requires | grep -o -E '\(G(LIBC|CC)_[^)]*' | tr -d '(' | sort -u >versions
[ -s versions ]
while read -r version; do
    grep -q -r -F "$version" "$root/lib64"
done <versions

if [ "$machine" = "$(uname -m)" ]; then
    emulator=
    mount --rbind /proc "$root/proc"
    mount --rbind /dev "$root/dev"
    chroot "$root" /usr/bin/outboard bench --sizes 8,1M --iters 2 --time-only --json >rows
    grep -q '"progress":"offload".*"verified":true' rows
    umount --lazy "$root/proc" "$root/dev"
else
    # An emulated program cannot start another, as the benchmark does.
    emulator=qemu-$machine-static
fi
with_its_loader() { $emulator "$root"/lib64/ld-linux-* --inhibit-cache --library-path "$root/lib64" "$@"; }
with_its_loader "$root/usr/bin/outboard-agent" --check-config "$root/etc/outboard/agent.toml"
with_its_loader "$root/usr/bin/outboard" --version
for library in "$root"/usr/lib64/liboutboard*.so; do
    with_its_loader --list "$library" >loaded
    grep -q "libc.so.6 => $root/lib64/" loaded
done

in_database --query --all | xargs rpm --root "$root" --dbpath /var/lib/rpm --erase --nodeps --noscripts
[ -z "$(find "$root/usr" "$root/etc" -type f)" ]
echo "the $machine rpms install and run with $(basename "$root"/lib64/libc-*.so .so)"
