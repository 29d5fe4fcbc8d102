#!/bin/sh
# The life of the agent's package, as root in a throw-away guest that has booted systemd and has a RoCE device.
# The current folder has the packages in first/, a later revision of the agent's, and the program `rank`.
# shellcheck shell=dash
set -eu
unit=outboard-agent.service
config=/etc/outboard/agent.toml
trap '[ $? = 0 ] || journalctl --no-pager --lines 40 --unit $unit' EXIT

# shellcheck source=tests/packages/guest.sh
. "$(dirname "$0")/guest.sh"
property() { systemctl show --value --property "$1" $unit; }
is() { [ "$(property "$1")" = "$2" ]; }
differs() { ! is "$@"; }

# Starts two ranks as an ordinary user. They wait for /run/go after joining.
start_job() {
    rm -f /run/go /run/rank.*
    ranks=
    for rank in 0 1; do
        OUTBOARD_RANK=$rank OUTBOARD_SIZE=2 OUTBOARD_RENDEZVOUS=@job \
            setpriv --reuid nobody --regid nogroup --clear-groups rank /run/go >/run/rank.$rank &
        ranks="$ranks $!"
    done
}
finish_job() {
    touch /run/go
    for rank in $ranks; do wait "$rank"; done
}
job() { start_job && finish_job; }

ulimit -l unlimited
install rank /usr/bin/rank

step "the packages install, and the service is ready"
dpkg --install first/*.deb >/dev/null
is ActiveState active
is UnitFileState enabled
[ "$(stat --format %U "/proc/$(property MainPID)")" = outboard ]
grep -q 'Max locked memory *unlimited' "/proc/$(property MainPID)/limits"
fed=$(property WatchdogTimestampMonotonic)

step "it serves another user's plain memory"
job

step "the watchdog is fed"
eventually differs WatchdogTimestampMonotonic "$fed"

step "the unit is hardened"
systemd-analyze security --no-pager --threshold 30 $unit >/run/rating
tail -n 1 /run/rating

step "with credentials, it serves an allreduce over RoCE"
outboard credentials /run/keys >/dev/null
install -m 640 -g outboard /run/keys/agent.pem /etc/outboard/
install -m 644 /run/keys/client.pem /etc/outboard/
# The settings that install.md names, and then those that an emulated machine needs.
sed -i -E -e 's/192\.0\.2\.11/192.0.2.1/' -e 's/^#(credentials|listen|links|kind|\[\[fabric)/\1/' \
    -e 's/^#pool.*/pool = "8M"\nspin = "0us"/' -e 's/^#(silence|drain_timeout).*/\1 = "10min"/' $config
cp $config /run/edited.toml
systemctl restart $unit
outboard-agent --config $config --name peer --listen 192.0.2.1:7480 --fabric verbs@192.0.2.1 --ready --log warn >/run/peer &
eventually grep -q ready /run/peer
export OUTBOARD_AGENT=192.0.2.1:7470,192.0.2.1:7480 OUTBOARD_CREDENTIALS=/etc/outboard/client.pem
export OUTBOARD_LINK=rdma OUTBOARD_FABRIC=verbs OUTBOARD_SPIN=0us OUTBOARD_RDMA_TIMEOUT_MS=5000
job

step "it comes back after SIGKILL"
kill -KILL "$(property MainPID)"
eventually is NRestarts 1
eventually is ActiveState active
job

step "it drains on stop"
start_job
eventually grep -q joined /run/rank.0
eventually grep -q joined /run/rank.1
systemctl stop --no-block $unit
eventually is StatusText draining
sleep 2
is ActiveState deactivating
finish_job
eventually is ActiveState inactive
is Result success

step "an upgrade keeps the edited config"
dpkg --install outboard-agent_*.deb >/dev/null
dpkg-query --show outboard-agent | grep -q -- '-2$'
cmp $config /run/edited.toml
is ActiveState active
job

step "a purge stops it and removes the config"
dpkg --purge outboard-agent >/dev/null
is ActiveState inactive
[ ! -e $config ]
step "done"
