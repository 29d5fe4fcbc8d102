#!/bin/bash
# Starts a Slurm cluster of two nodes, each with an agent, and runs a command on its controller:
#
#     cluster.sh FOLDER_WITH_SLURM_UNPACKED COMMAND...
#
# It must be the first process of new network, mount, UTS and PID namespaces, so that everything ends with it. Each node
# has its own network namespace, name and boot id, and an /etc/hosts as Debian writes it. It writes to the current folder.
set -euo pipefail
[ $$ = 1 ] || { echo "run this through \`cargo xtask full slurm\`" >&2; exit 1; }
slurm=$1
shift

# Installing the packages would have made these links.
mkdir -p links/sbin
for daemon in slurmctld slurmd slurmstepd; do ln -s $daemon-wlm links/sbin/$daemon; done
mount -t overlay overlay -o "ro,lowerdir=/usr:$slurm/usr:$PWD/links" /usr
mount -t tmpfs -o mode=755 tmpfs /run
export TMPDIR=$PWD/tmp
mkdir /run/munge "$TMPDIR" state
hostname head
hosts='127.0.0.1 localhost
10.0.0.254 head
10.0.0.1 node1-dpu
10.0.0.2 node2-dpu'
printf '%s\n' "$hosts" "10.0.0.1 node1" "10.0.0.2 node2" >hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip link add switch up type bridge
ip address add 10.0.0.254/24 dev switch

export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=head(10.0.0.254)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool-%n
SlurmdPidFile=$PWD/%n.pid
SlurmdLogFile=$PWD/%n-steps.log
TmpFS=$TMPDIR
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MessageTimeout=60
MailProg=/bin/true
NodeName=node[1-2] NodeAddr=10.0.0.[1-2] CPUs=64
PartitionName=all Nodes=ALL Default=YES
END
mungekey --create --keyfile munge.key
munged --foreground --force --key-file munge.key --seed-file munge.seed 2>munge.log &
outboard credentials keys >/dev/null
export OUTBOARD_CREDENTIALS=$PWD/keys/client.pem

# Waits until a command succeeds.
await() {
    local deadline=$((SECONDS + 120))
    while [ $SECONDS -lt $deadline ]; do
        if "$@" >/dev/null 2>&1; then return; fi
        sleep 0.1
    done
    echo "gave up waiting for: $*" >&2
    return 1
}
trap '[ $? = 0 ] || tail -n 20 ./*.log >&2' EXIT
await munge --no-input
slurmctld -D >head.log 2>&1 &

for number in 1 2; do
    node=node$number address=10.0.0.$number other=$((3 - number))
    ip netns add $node
    ip link add $node master switch up type veth peer eth0 netns $node
    ip -n $node address add $address/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    printf '%s\n' "$hosts" "127.0.1.1 $node" "10.0.0.$other node$other" >$node.hosts
    cat /proc/sys/kernel/random/uuid >$node.boot
    # shellcheck disable=SC2016 # The inner shell expands them.
    nsenter --net=/run/netns/$node unshare --uts --mount sh -ec '
        hostname $0
        mount --bind $0.hosts /etc/hosts
        mount --bind $0.boot /proc/sys/kernel/random/boot_id
        mount -t tmpfs tmpfs /dev/shm
        outboard agent --ready --name $0-dpu --listen $1:7470 --fabric tcp@$1:7471 \
            --set credentials=$PWD/keys/agent.pem --set silence=1min >$0.ready 2>$0-dpu.log &
        exec slurmd -D -N $0' $node $address >$node.log 2>&1 &
done
await grep -q ready node1.ready
await grep -q ready node2.ready
await sh -c 'sinfo --noheader --states idle --format %D | grep -qx 2'
"$@"
