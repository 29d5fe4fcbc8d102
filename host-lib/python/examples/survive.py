"""Trains with DDP, kills one rank in the middle of `backward()`, and finishes on the survivors.

    outboard run -- python survive.py --ranks 3 --kill-rank 0

It starts its own ranks, because torchrun ends all ranks when one dies. On a cluster, use `srun --no-kill`.
"""

import argparse
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import outboard.torch

STEPS = 20
# Any number of ranks up to six divides it.
BATCH = 60


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, rank: int, size: int) -> None:
    """The whole batch is the same for any number of ranks, so a shrink does not change the result."""
    batch = torch.randn(BATCH, 256, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]
    optimizer.zero_grad()
    (model(batch) - batch).square().mean().backward()
    optimizer.step()


def agree_on_state(optimizer: torch.optim.Optimizer, step: int) -> int:
    """Takes rank 0's step and optimizer, since one survivor may have finished a step that failed on another.

    DDP's wrapper takes rank 0's weights by itself.
    """
    state = [(step, optimizer.state_dict())]
    dist.broadcast_object_list(state)
    optimizer.load_state_dict(state[0][1])
    return state[0][0]


def train(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("outboard", f"file://{folder}/store", rank=rank, world_size=arguments.ranks)
    (model, optimizer), step = make_model(), 0

    def die(_gradient: torch.Tensor) -> None:
        if rank == arguments.kill_rank and step == STEPS // 2:
            (folder / "killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    next(model.parameters()).register_hook(die)

    while True:
        try:
            step = agree_on_state(optimizer, step)
            wrapped = DistributedDataParallel(model)
            while step < STEPS:
                train_step(wrapped, optimizer, step, dist.get_rank(), dist.get_world_size())
                step += 1
            # A rank that leaves could no longer help the others to shrink.
            dist.barrier()
            break
        except RuntimeError:
            fault = outboard.torch.fault()
            if not isinstance(fault, outboard.PeerLostError | outboard.AbortedError):
                raise
            delay = time.time() - float((folder / "killed").read_text())
            print(f"rank {rank}: {fault} ({delay * 1000:.0f} ms ago)\n", end="", flush=True)
        # The old wrapper holds the old group, and its hooks stay on the parameters until it is collected.
        wrapped = None  # type: ignore[assignment]
        gc.collect()
        outboard.torch.shrink()

    alone, optimizer = make_model()
    for step in range(STEPS):
        train_step(alone, optimizer, step, 0, 1)
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
    print(
        f"rank {rank}: finished {STEPS} steps on {dist.get_world_size()} ranks; "
        f"the weights differ from a single process's by {difference:.1e}\n",
        end="",
    )
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=3, choices=range(2, 7))
    parser.add_argument("--kill-rank", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("spawn").Process
        ranks = [start(target=train, args=(rank, arguments, Path(folder))) for rank in range(arguments.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for rank, process in enumerate(ranks) if rank != arguments.kill_rank))


if __name__ == "__main__":
    main()
