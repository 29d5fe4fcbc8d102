#!/bin/sh
# The functions that service.sh and upgrade.sh share.
step() { echo "[$(cut -d. -f1 /proc/uptime) s] $*"; }
eventually() {
    for _ in $(seq 300); do
        if "$@"; then return; fi
        sleep 1
    done
    echo "gave up waiting for: $*"
    return 1
}
