"""Heat trains a dense classifier on random data, with its default data parallelism.

The argument is the number of steps.
"""

import sys

import heat as ht
import torch

INPUTS, WIDTH, CLASSES, BATCH = 784, 2048, 10, 32

world = ht.MPI_WORLD
network = ht.nn.Sequential(
    ht.nn.Linear(INPUTS, WIDTH), ht.nn.ReLU(), ht.nn.Linear(WIDTH, WIDTH), ht.nn.ReLU(), ht.nn.Linear(WIDTH, CLASSES)
)
optimizer = ht.optim.DataParallelOptimizer(ht.optim.SGD(network.parameters(), lr=0.01))
model = ht.nn.DataParallel(network, comm=world, optimizer=optimizer)

random = torch.Generator().manual_seed(world.rank)
samples, labels = torch.randn(BATCH, INPUTS, generator=random), torch.randint(CLASSES, (BATCH,), generator=random)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    loss = ht.nn.functional.cross_entropy(model(samples), labels)
    loss.backward()
    optimizer.step()
model.eval()

# The gradients have single precision, so the order of their sums decides the later digits.
if world.rank == 0:
    print(f"result loss {loss.item():.3f}")
