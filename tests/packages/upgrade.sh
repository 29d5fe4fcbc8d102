#!/bin/sh
# Upgrades the agent's package on each of two nodes in turn, while an MPI job and a job on the C library run on both.
# Each node is a throw-away guest that has booted systemd and has a RoCE device. Node 1 gives node 2 its commands.
# The current folder has the packages in first/, a later revision of the agent's, credentials in keys/, and the programs.
# shellcheck shell=dash
set -eu
unit=outboard-agent.service
here=$PWD

# shellcheck source=tests/packages/guest.sh
. "$(dirname "$0")/guest.sh"

# `on NODE COMMAND` runs a command in this folder on that node, and has its output and its status.
on() {
    if [ "$1" = 1 ]; then
        sh -ec "$2"
    else
        answer=$(printf '%s\n' "cd $here; ($2) </dev/null 2>&1 && echo succeeded; exit" | nc 192.0.2.2 2222)
        printf %s "${answer%succeeded}"
        [ "$answer" != "${answer%succeeded}" ]
    fi
}

install_node() {
    dpkg --install first/*.deb >/dev/null
    install -m 640 -g outboard keys/agent.pem /etc/outboard/
    install -m 644 keys/client.pem /etc/outboard/
    # The settings that install.md names, and then those that an emulated machine needs.
    sed -i -E -e "s/192\.0\.2\.11/192.0.2.$1/" -e 's/^#(credentials|listen|links|kind|\[\[fabric)/\1/' \
        -e 's/^#pool.*/pool = "8M"\nspin = "0us"/' -e 's/^#(silence|handover_timeout).*/\1 = "5min"/' /etc/outboard/agent.toml
    systemctl restart $unit
}

ulimit -l unlimited
export OUTBOARD_FABRIC=verbs OUTBOARD_SPIN=0us OUTBOARD_RDMA_TIMEOUT_MS=5000 OUTBOARD_CREDENTIALS=/etc/outboard/client.pem
case $1 in
install)
    install_node "$2"
    exit
    ;;
# Open MPI starts its daemon with this, as with ssh.
shell)
    shift 2
    on 2 "$*"
    exit
    ;;
2) exec nc -ll -p 2222 -e /bin/sh ;;
1) ;;
esac

explain() {
    tail -n 20 /run/*.out || true
    for node in 1 2; do on $node "journalctl --no-pager --lines 20 --unit $unit"; done
}
trap '[ $? = 0 ] || explain' EXIT

# The MPI job reaches its agents over the rdma link, as with cards. The other job uses shm, and so the direct path.
start_jobs() {
    rm -f /run/*.out
    OUTBOARD_LINK=rdma OUTBOARD_MPI_MIN_BYTES=0 OUTBOARD_MPI_REQUIRE=1 OUTBOARD_MPI_REPORT=1 \
        mpiexec.openmpi --allow-run-as-root --mca plm_rsh_agent "$here/upgrade.sh shell" --mca plm_rsh_no_tree_spawn 1 \
        --mca pml ob1 --mca btl self,tcp --mca osc ^ucx --mca mpi_yield_when_idle 1 --host 192.0.2.1,192.0.2.2 -n 2 \
        -x OUTBOARD_LINK -x OUTBOARD_MPI_MIN_BYTES -x OUTBOARD_MPI_REQUIRE -x OUTBOARD_MPI_REPORT \
        outboard exec -- ./steady-mpi "$1" /run/stop >/run/mpi.out 2>&1 &
    jobs=$!
    for node in 1 2; do
        on $node "OUTBOARD_LINK=shm OUTBOARD_RANK=$((node - 1)) OUTBOARD_SIZE=2 OUTBOARD_RENDEZVOUS=192.0.2.1:7500 \
            setpriv --reuid nobody --regid nogroup --clear-groups steady $2 /run/stop" >/run/c$node.out 2>&1 &
        jobs="$jobs $!"
    done
}
finish_jobs() {
    for job in $jobs; do wait "$job"; done
    grep -E 'offloaded ([0-9]+) of \1 ' /run/mpi.out
    grep -h ^result /run/c1.out /run/c2.out /run/mpi.out | sort | tee "$1"
    [ "$(wc -l <"$1")" = 4 ]
}
steps() { grep -c ^step "/run/$1.out" || true; }
has_passed() {
    for running in $jobs; do kill -0 "$running" || exit 1; done
    [ "$(steps "$1")" -gt "$2" ]
}
go_on() {
    for job in mpi c1; do eventually has_passed $job $(($(steps $job) + 3)); done
}

step "the packages install on both nodes"
eventually on 2 true
for node in 1 2; do on $node "./upgrade.sh install $node && install steady /usr/bin/"; done

step "two jobs start"
start_jobs 0 0
go_on
for node in 1 2; do
    step "node $node is upgraded"
    on $node "systemctl show --value --property MainPID $unit >/run/pid &&
        dpkg --install outboard-agent_*.deb >/dev/null && dpkg-query --show outboard-agent | grep -e '-2$' &&
        ! systemctl show --value --property MainPID $unit | cmp -s - /run/pid"
    go_on
    on $node "journalctl --no-pager --unit $unit | grep 'took over' | grep -v 'clients=0'"
done
touch /run/stop
finish_jobs /run/upgraded

step "an undisturbed run of as many steps gives the same results"
rm /run/stop
start_jobs "$(steps mpi)" "$(steps c1)"
finish_jobs /run/undisturbed
cmp /run/upgraded /run/undisturbed
step "done"
