"""One rank of the PyTorch part of `cargo xtask peers`, which starts it under `outboard run`.

It measures one backend, and rank 0 prints a JSON object for each figure. docs/performance.md has the method.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from outboard.torch.demo.models import MODELS
from outboard.torch.demo.training import distribute, train

SIZES = [8, 1 << 10, 32 << 10, 1 << 20, 16 << 20, 64 << 20]
WARM_UP_CALLS = 3


def report(**row: Any) -> None:
    if dist.get_rank() == 0:
        print(json.dumps(row), flush=True)


def training(model: str, parallel: str, steps: int, communicates: bool) -> None:
    torch.manual_seed(0)
    make_task, batch_size = MODELS[model]
    task = make_task(batch_size)
    wrapped: Any = distribute(task, parallel)
    if not communicates:
        wrapped.register_comm_hook(None, noop_hook)
    run = train(task, wrapped, steps)
    report(collective=f"{model} {parallel}", bytes=0, time_us=run.step_seconds * 1e6, losses=run.losses)


def calls_on(size: int) -> dict[str, Callable[[], object]]:
    """Each collective on tensors that it uses again. `size` is the bytes of the longest, or of a list together."""
    ranks, is_root = dist.get_world_size(), dist.get_rank() == 0

    def zeros(share: int = 1) -> Tensor:
        return torch.zeros(size // 4 // share)

    whole, other, block = zeros(), zeros(), zeros(ranks)
    blocks, others = [zeros(ranks) for _ in range(ranks)], [zeros(ranks) for _ in range(ranks)]
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "reduce": lambda: dist.reduce(whole, 0),
        "all_gather_single": lambda: dist.all_gather_single(whole, block),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(block, whole),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole),
        "all_gather": lambda: dist.all_gather(blocks, block),
        "reduce_scatter": lambda: dist.reduce_scatter(block, blocks),
        "all_to_all": lambda: dist.all_to_all(others, blocks),
        "gather": lambda: dist.gather(block, blocks if is_root else None, 0),
        "scatter": lambda: dist.scatter(block, blocks if is_root else None, 0),
        **({"barrier": dist.barrier} if size == SIZES[0] else {}),
    }


def slowest(call: Callable[[], object], repeats: int, clock: Callable[[], float]) -> float:
    """The median, over the repeats, of the slowest rank's microseconds on `clock`."""
    seconds = []
    for _ in range(WARM_UP_CALLS + repeats):
        dist.barrier()
        started = clock()
        call()
        seconds.append(clock() - started)
    longest = torch.tensor(seconds[WARM_UP_CALLS:], dtype=torch.float64)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return 1e6 * float(statistics.median(longest.tolist()))


def collectives() -> None:
    for size in SIZES:
        for name, call in calls_on(size).items():
            repeats = 100 if size < 1 << 20 else 30 if size < 16 << 20 else 5
            report(collective=name, bytes=size, time_us=slowest(call, repeats, time.perf_counter))


def cpu_time() -> None:
    """A rank's CPU time for an allreduce that it overlaps with a sleep, and for one that it waits for at once."""
    size = 25 << 20
    tensor = torch.zeros(size // 4)

    def overlapped() -> None:
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(0.05)
        work.wait()

    def blocking() -> None:
        dist.all_reduce(tensor)

    report(collective="cpu", bytes=size, time_us=slowest(overlapped, 30, time.process_time))
    report(collective="blocking cpu", bytes=size, time_us=slowest(blocking, 30, time.process_time))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["gloo", "outboard", "none"], help="none is DDP without communication")
    parser.add_argument("cases", nargs="+", help="collectives, cpu, or MODEL:PARALLEL:STEPS")
    arguments = parser.parse_args()
    rank, size = int(os.environ["OUTBOARD_RANK"]), int(os.environ["OUTBOARD_SIZE"])
    backend = "gloo" if arguments.backend == "none" else arguments.backend
    torch.set_num_threads(1)
    dist.init_process_group(backend, "tcp://127.0.0.1:29500", rank=rank, world_size=size)
    for case in arguments.cases:
        if case == "collectives":
            collectives()
        elif case == "cpu":
            cpu_time()
        else:
            model, parallel, steps = case.split(":")
            training(model, parallel, int(steps), arguments.backend != "none")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
