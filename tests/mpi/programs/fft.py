"""mpi4py-fft solves the diffusion equation in a periodic cube. The argument is SIDE,STEPS."""

import sys

import numpy as np
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray

side, steps = (int(word) for word in sys.argv[1].split(","))
fft = PFFT(MPI.COMM_WORLD, [side] * 3, dtype=float, grid=(-1,), planner_effort="FFTW_ESTIMATE")
field = newDistArray(fft, False)
field[:] = np.random.default_rng(MPI.COMM_WORLD.rank).random(field.shape)

waves = np.fft.fftfreq(side, 1 / side)
axes = np.meshgrid(*(waves[part] for part in fft.local_slice(True)), indexing="ij", sparse=True)
decay = np.exp(-1e-5 * sum(axis**2 for axis in axes))
for _ in range(steps):
    spectrum = fft.forward(field)
    spectrum *= decay
    fft.backward(spectrum, field)

energy = MPI.COMM_WORLD.allreduce(float(np.square(field).sum()))
if MPI.COMM_WORLD.rank == 0:
    print("result energy", energy)
