#!/bin/sh
# Unpacks this machine's packages into one tree for each format, and runs the product from each.
set -eu
mkdir deb rpm tar
for package in "$@"; do
    case $package in
    *.deb)
        dpkg-deb --extract "$package" deb
        dpkg-deb --field "$package" Maintainer | grep -q -x '[^<>]* <[^<> ]*@[^<> ]*>'
        ;;
    *.rpm) rpm2cpio "$package" | cpio --quiet --extract --make-directories --directory rpm ;;
    *.tar.gz) tar --extract --file "$package" --strip-components 1 --directory tar ;;
    esac
done

# Debug information is in packages of its own, under each file's build id.
for format in deb rpm; do
    for file in "$format"/usr/bin/* $(find "$format" -name 'liboutboard*' -type f); do
        [ "$(readelf --sections --wide "$file" | grep -c -F .debug_line)" = 0 ]
        for id in $(readelf --notes "$file" | sed -n -E 's|.*Build ID: (..)|\1/|p'); do
            [ -s "$format/usr/lib/debug/.build-id/$id.debug" ]
        done
    done
done

for format in deb rpm tar; do
    usr=$PWD/$format/usr
    "$usr/bin/outboard-agent" --check-config "$format/etc/outboard/agent.toml"
    "$usr/bin/outboard" bench --sizes 8,1M --iters 2 --time-only --json >rows
    grep -q '"progress":"offload".*"verified":true' rows
    for file in lib/systemd/system/outboard-agent.service share/man/man1/outboard.1 share/man/man1/outboard-agent.1 \
        share/bash-completion/completions/outboard.bash share/doc/outboard-agent/install.md; do
        [ -s "$usr/$file" ]
    done
    grep -q '^====.* tokio v' "$usr/share/doc/outboard/third-party.txt"
    # The command finds the MPI layer of its own tree.
    "$usr/bin/outboard" exec -- cat /proc/self/maps | grep -q "$usr/.*liboutboard_mpi.so"
    # A profiler needs names.
    nm --demangle "$usr/bin/outboard-agent" | grep -q 'outboard_driver::'
    mkdir "$format.work"
    (cd "$format.work" && "$(dirname "$0")/installed.sh" "$usr")
done
