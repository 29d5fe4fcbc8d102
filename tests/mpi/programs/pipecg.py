"""PETSc's pipelined CG on a Laplacian. The argument is the side of the grid."""

import sys

from petsc4py import PETSc

side = int(sys.argv[1])
matrix = PETSc.Mat().createAIJ([side * side, side * side], nnz=5)
for row in range(*matrix.getOwnershipRange()):
    i, j = divmod(row, side)
    near = [(i - 1, j), (i, j - 1), (i, j + 1), (i + 1, j)]
    columns = [a * side + b for a, b in near if 0 <= a < side and 0 <= b < side]
    matrix.setValues(row, [row, *columns], [4.0] + [-1.0] * len(columns))
matrix.assemble()

solution, load = matrix.createVecs()
load.set(1.0)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("pipecg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-8)
solver.solve(load, solution)
assert solver.getConvergedReason() > 0

PETSc.Sys.Print("result iterations", solver.getIterationNumber())
PETSc.Sys.Print("result solution", solution.norm(), solution.sum(), solution.max()[1])
