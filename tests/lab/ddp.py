"""Trains with DDP over the `rdma` link and the `verbs` fabric, in a guest of the lab.

The ranks are forked, because importing torch takes minutes under emulation.
"""

import tempfile
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

import outboard.torch

RANKS, STEPS = 2, 4


def train(model: nn.Module, rank: int, size: int) -> list[torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        batch = torch.randn(8, 256, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return [weight.data for weight in model.parameters()]


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))


def run_rank(rank: int, folder: str) -> None:
    dist.init_process_group("outboard", f"file://{folder}/store", rank=rank, world_size=RANKS)
    team = outboard.torch.team()
    assert (team.context.progress, team.context.link, team.fabric, team.agents) == ("offload", "rdma", "verbs", 2)
    weights = train(nn.parallel.DistributedDataParallel(network()), rank, RANKS)
    torch.testing.assert_close(weights, train(network(), 0, 1), rtol=1e-5, atol=1e-6)
    dist.destroy_process_group()


def packets_sent() -> int:
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").read_text())


if __name__ == "__main__":
    torch.set_num_threads(1)
    before = packets_sent()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="fork")
    packets = packets_sent() - before
    # In each step, each rank's gradients are fetched, sent and stored, in packets of at most 4 KiB.
    gradient_bytes = sum(weight.nbytes for weight in network().parameters())
    assert packets * 4096 >= 3 * RANKS * STEPS * gradient_bytes, packets
    print(f"DDP gave a single process's weights, in {packets} RoCE packets")
