"""An ordinary training loop, which knows nothing of the backend."""

import statistics
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from outboard.torch.demo.models import Task

# DDP rebuilds its buckets in the second step, so these are not timed.
WARM_UP_STEPS = 3


class Run(NamedTuple):
    """What a training run gave."""

    step_seconds: float
    """The median, over the steps, of the slowest rank's time."""
    losses: list[float]
    """The mean over the ranks, for each step."""


def distribute(task: Task, parallel: str) -> nn.Module:
    """Wraps the model in DDP, or shards it with FSDP2."""
    if parallel == "ddp":
        return DistributedDataParallel(task.model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *task.blocks, task.model:
        fully_shard(module, mesh=mesh)
    return task.model


def train(task: Task, model: nn.Module, steps: int) -> Run:
    """Trains with SGD for `steps` timed steps, after the warm-up."""
    optimizer = torch.optim.SGD(model.parameters(), lr=task.learning_rate)
    random = torch.Generator().manual_seed(dist.get_rank())
    seconds, losses = torch.zeros(2, WARM_UP_STEPS + steps, dtype=torch.float64)
    for step in range(len(seconds)):
        batch, started = task.batch(random), time.perf_counter()
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        optimizer.step()
        seconds[step], losses[step] = time.perf_counter() - started, loss.item()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    dist.all_reduce(losses)
    return Run(statistics.median(seconds[WARM_UP_STEPS:].tolist()), (losses / dist.get_world_size()).tolist())
