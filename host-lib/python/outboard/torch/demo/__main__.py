"""The demonstration's command line."""

import argparse
import gc
import os

import torch
import torch.distributed as dist

import outboard.torch
from outboard.torch import demo
from outboard.torch.demo.models import MODELS
from outboard.torch.demo.training import Run, distribute, train


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        "outboard.torch.demo", description=demo.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, default="resnet18", help="default: %(default)s")
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp", help="default: %(default)s")
    parser.add_argument("--steps", type=_positive, default=20, help="timed steps with each backend; default: 20")
    parser.add_argument("--batch-size", type=_positive, help="for each rank; the default depends on the model")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 -m outboard.torch.demo")

    store, rank, size = next(dist.rendezvous("env://"))
    make_task, batch_size = MODELS[arguments.model]
    runs: dict[str, Run] = {}
    for backend in "gloo", "outboard":
        dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=size)
        torch.manual_seed(0)
        task = make_task(arguments.batch_size or batch_size)
        runs[backend] = train(task, distribute(task, arguments.parallel), arguments.steps)
        if backend == "outboard":
            team = outboard.torch.team()
            set_up = f"{team.context.progress} progress, link {team.context.link}, fabric {team.fabric}"
        del task
        gc.collect()
        dist.destroy_process_group()

    if rank == 0:
        print(f"{arguments.model} with {arguments.parallel} on {size} ranks; outboard used {set_up}")
        for backend, (seconds, losses) in runs.items():
            print(f"{backend:>9}: {seconds * 1000:7.1f} ms a step, loss {losses[0]:.4f} -> {losses[-1]:.4f}")
        gloo, ours = runs.values()
        gap = max(abs(theirs - mine) for theirs, mine in zip(gloo.losses, ours.losses, strict=True))
        print(
            f"outboard is {gloo.step_seconds / ours.step_seconds:.2f} times as fast; losses differ by {gap:.1e} at most"
        )


main()
