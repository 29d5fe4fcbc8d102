#!/bin/bash
# A Slurm job whose collectives run on each node's BlueField:
#
#     sbatch job.sbatch                  # the benchmark
#     sbatch job.sbatch ./solver input   # a program that is linked with liboutboard
#
# For an unmodified MPI program, run it as `outboard exec -- ./solver`; see mpi.md.
#SBATCH --job-name=outboard
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --time=00:10:00
set -euo pipefail

[ $# -gt 0 ] || set -- outboard bench allreduce --progress offload

export OUTBOARD_CREDENTIALS=${OUTBOARD_CREDENTIALS:-/etc/outboard/client.pem}

# Rank 0 waits here while the team forms. Jobs and steps that come to the same port at once take turns.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OUTBOARD_RENDEZVOUS=$first_node:$((20000 + SLURM_JOB_ID % 10000))

# Each rank uses the card in its own node. This is the agent's address, with %N for the node's name. It replaces any
# OUTBOARD_AGENT from the shell that submitted the job, which would send every node's ranks to the same card.
export NODE_AGENT=${NODE_AGENT:-%N-dpu:7470}

# RDMA needs the nodes' limit on locked memory, not the one of the shell that submitted the job.
# shellcheck disable=SC2016 # The variables are expanded on each node.
srun --kill-on-bad-exit --propagate=NONE \
    bash -c 'OUTBOARD_AGENT=${NODE_AGENT//"%N"/$SLURMD_NODENAME} exec "$@"' rank "$@"
