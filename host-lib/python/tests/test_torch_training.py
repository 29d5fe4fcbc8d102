"""Training with each of torch's kinds of parallelism, against a single process."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from harness import Agent, run
from outboard.torch import _memory

# The ranks add their gradients in another order than one process does. docs/pytorch.md states this tolerance.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128))


def train(model, rank=0, size=1):
    """Ten steps of SGD with momentum on this rank's share of each batch. It returns the whole weights."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(10):
        batch = torch.randn(24, 128, generator=torch.Generator().manual_seed(step)).chunk(size)[rank]
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight.data for weight in model.parameters()]


def count_staged():
    """Returns a list that gets the bytes of each operand that the rank copies."""
    sizes, staged = [], _memory.Operands.staged

    def counted(self, tensors, **flags):
        sizes.append(sum(tensor.nbytes for tensor in tensors))
        return staged(self, tensors, **flags)

    _memory.Operands.staged = counted
    return sizes


def ddp(job, options):
    job.init_process_group()
    model = DistributedDataParallel(network(), **options)
    staged = count_staged()
    torch.testing.assert_close(train(model, job.rank, job.size), train(network()), **TOLERANCE)
    assert staged == []


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}, {"find_unused_parameters": True}],
    ids=str,
)
def test_ddp_gives_a_single_process_s_weights_and_copies_no_bucket(options):
    run(ddp, 3, options, agent_count=2)


def test_ddp_without_an_agent():
    run(ddp, 2, {}, agent_count=0)


def ddp_again_and_again(job, folder):
    """Trains the same model from the start until `folder` has the file `stop`, and adds a dot to `runs` each time."""
    job.init_process_group()
    stop, first = torch.zeros(1), None
    while not stop:
        weights = train(DistributedDataParallel(network()), job.rank, job.size)
        first = first or weights
        assert all(weight.equal(undisturbed) for weight, undisturbed in zip(weights, first, strict=True))
        if job.rank == 0:
            with open(folder / "runs", "a") as runs:
                runs.write(".")
            stop.fill_((folder / "stop").exists())
        dist.broadcast(stop, 0)


def test_ddp_has_the_same_bits_while_each_agent_is_replaced(tmp_path):
    runs = tmp_path / "runs"
    runs.touch()
    agents = [Agent(name, "--set", f"handover_file={tmp_path / name}") for name in ("a0", "a1")]
    variables = {"OUTBOARD_AGENT": ",".join(agent.address for agent in agents)}

    def goes_on(job):
        before = runs.stat().st_size
        while runs.stat().st_size < before + 2:
            assert not job.done(), job.exception()
            time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, ddp_again_and_again, 3, tmp_path, agent_count=0, variables=variables)
        try:
            goes_on(job)
            for agent in agents:
                agent.stop(signal.SIGUSR2)
                agent.start()
                goes_on(job)
            (tmp_path / "stop").touch()
            job.result()
        finally:
            for agent in agents:
                agent.stop()


def hooks(job):
    job.init_process_group()
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    torch.testing.assert_close(train(model, job.rank, job.size), train(network()), **TOLERANCE)
    # The buckets are of one size, so a rank that posted their collectives in another order would get no error.
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(128, 128) for _ in range(8))), bucket_cap_mb=0.06)
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    model.register_forward_hook(lambda *_: time.sleep(0.05 * job.rank))
    return [weight.sum().item() for weight in train(model, job.rank, job.size)]


def test_ddp_hooks_that_wait_inside_callbacks():
    first, second = run(hooks, 2)
    assert first == second


def fsdp(job, shape, folder):
    job.init_process_group()
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])

    def sharded():
        model = network()
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        return model

    model = sharded()
    torch.testing.assert_close(train(model, job.rank, job.size), train(network()), **TOLERANCE)
    staged = count_staged()
    model(torch.ones(1, 128)).sum().backward()
    assert staged == []

    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    loaded = sharded().state_dict()
    checkpoint.load(loaded, checkpoint_id=folder)
    assert all(loaded[name].full_tensor().equal(weight.full_tensor()) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_fsdp2_gives_a_single_process_s_weights_and_its_checkpoint_loads(shape, tmp_path):
    run(fsdp, 3 if shape == (3,) else 4, shape, str(tmp_path), agent_count=2)


def dtensor(job):
    job.init_process_group()
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(15_000.0).view(5, 3000)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    assert rows.redistribute(placements=[Shard(1)]).to_local().equal(whole.chunk(2, 1)[job.rank])
    assert rows.redistribute(placements=[Replicate()]).to_local().equal(whole)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    assert partial.redistribute(placements=[Shard(0)]).full_tensor().equal(2 * whole)
    model = parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    torch.testing.assert_close(train(model), train(network()), **TOLERANCE)


def test_dtensor_and_tensor_parallelism():
    run(dtensor, 2)


def compiled(job):
    job.init_process_group()
    group, ones = dist.group.WORLD, torch.ones(4, 3000)

    def mixed(tensor):
        summed = functional.all_reduce(tensor * (job.rank + 1), "sum", group)
        gathered = functional.all_gather_single(summed + 1, 0, group)
        scattered = functional.reduce_scatter_single(gathered, "sum", 0, group)
        exchanged = functional.all_to_all_single(scattered, None, None, group) + 1
        dist.all_reduce(exchanged)
        return exchanged

    function = torch.compile(mixed, fullgraph=True)
    for _ in range(3):
        assert function(ones).equal(18 * ones)
    model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
    torch.testing.assert_close(train(model, job.rank, job.size), train(network()), **TOLERANCE)


def test_functional_collectives_and_ddp_under_torch_compile():
    run(compiled, 2)
