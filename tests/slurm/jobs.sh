#!/bin/bash
# The jobs that `cargo xtask full slurm` submits to the cluster of cluster.sh.
# shellcheck disable=SC2016 # Variables in single quotes are expanded in each rank.
set -euo pipefail
example=$(dirname "$0")/../../deploy/job.sbatch
bench='outboard bench --iters 2 --time-only --json'
# As in the shell of someone who has just checked one host with `outboard doctor`.
export OUTBOARD_AGENT=node1-dpu:7470 OUTBOARD_TIMEOUT=2min

# Runs a job on both nodes, with its output in the file `printed`.
submit() {
    sbatch --quiet --nodes=2 --ntasks-per-node=2 --output=printed "$@"
    while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done
}

# Requires that this many lines of the output match a pattern.
expect() {
    [ "$(grep -c -E "$2" printed)" = "$1" ] || { cat printed; echo "expected $1 lines with: $2"; exit 1; }
}

echo "job.sbatch gives each node's ranks their own agent, and finds rank 0 although its name means 127.0.1.1"
submit "$example" sh -c "$bench --sizes 8,1M"
expect 4 '"ranks":4,.*"agents":2,.*"verified":true'
expect 0 'outboard:'

echo "so does MASTER_ADDR, with enough ranks that some have their parent on the other node"
submit --ntasks-per-node=35 --wrap "MASTER_ADDR=\$(hostname) MASTER_PORT=29500 \
    srun --distribution=cyclic $bench --sizes 8 --progress thread"
expect 1 '"ranks":70,.*"agents":2,.*"verified":true'

echo "two steps at once share the address, while each has ranks that are late"
cat >step <<END
#!/bin/sh
[ \$((SLURM_PROCID % 2)) = "\$1" ] || sleep 3
exec $bench --progress offload --sizes "\$2"
END
chmod +x step
submit --wrap "export SLURM_OVERLAP=1; $example ./step 0 64 & $example ./step 1 128 & wait"
expect 1 '"bytes":64,.*"ranks":4,.*"verified":true'
expect 1 '"bytes":128,.*"ranks":4,.*"verified":true'

echo "a launcher inside a step wins"
submit "$example" outboard run -n 2 -- sh -c "$bench --sizes 8 --progress offload"
expect 4 '"ranks":2,.*"verified":true'
submit "$example" sh -c "[ \$SLURM_PROCID != 0 ] || \
    mpiexec.hydra -launcher fork -hosts localhost -n 3 $bench --sizes 8 --progress offload"
expect 1 '"ranks":3,.*"verified":true'

echo "compare measures outboard beside MPICH"
SLURM_MPI_TYPE=pmi2 submit "$example" \
    outboard compare allreduce --mpicc mpicc.mpich --sizes 8,64K --iters 2 --repeats 1 --out report
[ -s report/report.html ] || { cat printed; exit 1; }
cat report/results.csv >>printed
for progress in offload host thread mpi; do
    expect 2 ",$progress,.*,true,library"
    expect 2 ",$progress,.*,true,plain"
done

echo "ranks on two machines that use one agent get a warning"
outboard run -n 2 -- unshare --mount sh -ec \
    'mount --bind node$((OUTBOARD_RANK + 1)).boot /proc/sys/kernel/random/boot_id; exec $0' \
    "$bench --sizes 8 --progress offload" >printed 2>&1
expect 1 'ranks 0 and 1 are on different machines but both use agent local-0'
