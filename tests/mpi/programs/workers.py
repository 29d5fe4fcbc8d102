"""mpi4py beside forked `multiprocessing` workers, which read the rank's arrays and scribble on their copies."""

import multiprocessing

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
WORKERS = 2
field = np.random.default_rng(world.rank).random(1 << 19)


def take_share(index: int) -> float:
    share = field[index::WORKERS]
    total = float(np.square(share).sum())
    share[:] = np.nan
    return total


for step in range(3):
    with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        # The workers must see the field as it was when they were forked.
        world.Iallreduce(MPI.IN_PLACE, field).Wait()
        shares = pool.map(take_share, range(WORKERS))
    totals = world.gather(sum(shares))
    if world.rank == 0:
        print("result step", step, field.sum(), *totals)
