"""Writes an HDF5 file in parallel by rows, and reads it back by columns. The argument is the number of rounds."""

import sys

import h5py
import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
SIDE = 960
share = slice(rank * SIDE // size, (rank + 1) * SIDE // size)
field = np.sin(np.arange(SIDE * SIDE, dtype=float)).reshape(SIDE, SIDE)

total = 0.0
for step in range(int(sys.argv[1])):
    with h5py.File("field.h5", "w", driver="mpio", comm=world) as file:
        file.attrs["step"] = step
        data = file.create_dataset("field", field.shape, float, chunks=(120, 240))
        with data.collective:
            data[share] = field[share] + step
    with h5py.File("field.h5", "r", driver="mpio", comm=world) as file:
        data = file["field"]
        with data.collective:
            columns = data[:, share]
        assert file.attrs["step"] == step
        assert np.array_equal(columns, field[:, share] + step)
        total += float(np.abs(columns).sum())

totals = world.gather(total)
if rank == 0:
    print("result totals", *totals)
