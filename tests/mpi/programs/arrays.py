"""mpi4py's collectives on arrays and on objects. The argument is the number of steps."""

import sys

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size


def show(name: str, value: float) -> None:
    """Prints every rank's value."""
    values = world.gather(float(value))
    if rank == 0:
        print("result", name, *values)


def small() -> None:
    flags = np.array([rank == 1, True, False])
    world.Allreduce(MPI.IN_PLACE, flags, MPI.LOR)
    show("flags", flags @ [1, 2, 4])

    product = np.array([complex(rank + 1, 0.5)])
    world.Allreduce(MPI.IN_PLACE, product, MPI.PROD)
    show("complex", abs(product[0]))

    counts = [other + 1 for other in range(size)]
    joined = np.empty(sum(counts), np.int32)
    world.Allgatherv(np.full(rank + 1, rank, np.int32), [joined, counts])
    show("allgatherv", float(joined @ np.arange(joined.size)))

    before = np.zeros(1)
    world.Scan(np.array([rank + 0.25]), before)
    show("scan", before[0])

    show("objects", sum(len(word) for word in world.allgather("x" * rank)))
    show("object", world.bcast({"key": 7.5} if rank == 0 else None)["key"])
    show("exchange", sum(world.alltoall([rank * other for other in range(size)])))


def train(steps: int) -> None:
    """Data-parallel descent, whose gradients are summed while the next ones are computed."""
    comm = world.Dup()
    random = np.random.default_rng(rank)
    weights, target = random.random(1 << 18), random.random(1 << 18)
    comm.Bcast(weights)
    total, loss = np.zeros_like(weights), np.zeros(1)
    mine, theirs = np.array([float(rank)]), np.empty(1)
    for _ in range(steps):
        gradient = weights - target
        requests = [
            comm.Iallreduce(gradient, total),
            comm.Irecv(theirs, (rank - 1) % size),
            comm.Isend(mine, (rank + 1) % size),
        ]
        loss[0] = np.square(gradient).sum()
        MPI.Request.Waitall(requests)
        comm.Allreduce(MPI.IN_PLACE, loss)
        weights -= 0.01 / size * total
    comm.Allreduce(weights, total)
    show("loss", loss[0])
    show("weights", total.sum() + theirs[0])
    comm.Free()


small()
train(int(sys.argv[1]))
