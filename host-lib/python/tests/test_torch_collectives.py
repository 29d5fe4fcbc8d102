"""The collectives of torch.distributed, on what torch's own tests leave out."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import outboard
from harness import run


def data(rank, *shape, dtype=torch.float32):
    return torch.randint(0, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def strided(tensor):
    """The same values, with gaps and in another order."""
    return torch.zeros(*tensor.shape[::-1], 2, dtype=tensor.dtype)[..., 0].mT.copy_(tensor)


def every_layout(job):
    job.init_process_group()
    rank, size, same = job.rank, job.size, torch.testing.assert_close
    for columns in 0, 3, 9001:
        for place in torch.clone, strided:
            everyone = [data(other, 2 * size, columns) for other in range(size)]
            total, mine = sum(everyone), everyone[rank]
            tensor, whole, block = place(mine), place(torch.cat(everyone)), place(mine[:2])
            # The first use of a tensor is staged, and the later ones find it moved.
            for _ in range(3):
                dist.all_reduce(tensor.copy_(mine))
                same(tensor, total)
                dist.broadcast(tensor.copy_(mine), 1)
                same(tensor, everyone[1])
                dist.reduce(tensor.copy_(mine), 1)
                same(tensor, total if rank == 1 else mine)
                dist.all_gather_single(whole.zero_(), tensor.copy_(mine))
                same(whole, torch.cat(everyone))
                dist.all_gather_single(whole, whole.zero_().chunk(size)[rank].copy_(mine))
                same(whole, torch.cat(everyone))
                dist.reduce_scatter_single(block, tensor)
                same([block, tensor], [total.chunk(size)[rank], mine])
                for own in rank, 0:
                    dist.reduce_scatter_single(tensor[2 * own :][:2], tensor.copy_(mine))
                    same(tensor[2 * own :][:2], total.chunk(size)[rank])
                dist.all_to_all_single(tensor, tensor.copy_(mine))
                same(tensor, torch.cat([other.chunk(size)[rank] for other in everyone]))
            uneven = [data(other, other, columns) for other in range(size)]
            outputs = [place(0 * part) for part in uneven]
            dist.all_gather(outputs, place(uneven[rank]))
            same(outputs, uneven)
            dist.reduce_scatter(outputs[rank], [place(part) for part in uneven])
            same(outputs[rank], size * uneven[rank])
            outputs = [place(0 * uneven[rank]) for _ in range(size)]
            splits = torch.arange(size).numpy()
            joined = place(torch.cat(outputs))
            dist.all_to_all_single(joined, torch.cat(uneven), 0 * splits + rank, splits)
            same(joined, torch.cat([uneven[rank]] * size))
            dist.all_to_all(outputs, [place(part + rank) for part in uneven])
            same(outputs, [uneven[rank] + other for other in range(size)])
            outputs = [place(0 * mine) for _ in range(size)] if rank == 2 else None
            dist.gather(place(mine), outputs, 2)
            dist.scatter(tensor.zero_(), outputs, 2)
            same(tensor, mine)


@pytest.mark.parametrize("variables", [{}, {"OUTBOARD_PROGRESS": "thread"}, {"OUTBOARD_TORCH_MOVE": "0"}], ids=str)
def test_every_collective_on_contiguous_strided_and_overlapping_tensors(variables):
    run(every_layout, 3, agent_count=2, variables=variables)


def special_tensors(job):
    job.init_process_group()
    for dtype in torch.bfloat16, torch.float16, torch.int8, torch.float64, torch.complex64:
        tensor = data(job.rank, 20_000, dtype=dtype)
        dist.all_reduce(tensor)
        assert tensor.equal(data(0, 20_000, dtype=dtype) + data(1, 20_000, dtype=dtype))
    flags = torch.tensor([True, job.rank == 0, False])
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]

    parameter = torch.nn.Parameter(torch.full((9000,), float(job.rank)))
    loss = (parameter * parameter).sum()
    dist.all_reduce(parameter, dist.ReduceOp.AVG)
    loss.backward()
    assert parameter.grad.unique().tolist() == [1]
    with torch.inference_mode():
        inferred = torch.ones(9000)
    for _ in range(3):
        dist.all_reduce(inferred, async_op=True).get_future().wait()
    assert inferred.unique().tolist() == [8]
    conjugate = torch.tensor([1j]).conj() if job.rank else torch.tensor([1j])
    dist.group.WORLD.broadcast(conjugate, 1).wait()
    assert conjugate.item() == -1j


def test_types_parameters_and_lazy_views():
    run(special_tensors, 2)


def refused(job):
    job.init_process_group()
    good = torch.ones(4)
    for call, words in [
        (lambda: dist.all_reduce(good.to("meta")), "device meta"),
        (lambda: dist.all_reduce(good.to_sparse()), "to_dense"),
        (lambda: dist.all_reduce(good, dist._make_nccl_premul_sum(0.5)), "lacks the operator PREMUL_SUM"),
        (lambda: dist.all_reduce(good, dist.ReduceOp.BAND), "BAND on torch.float32"),
        (lambda: dist.all_reduce(good.to(torch.float8_e4m3fn)), "SUM on torch.float8"),
        (lambda: dist.group.WORLD.allreduce_coalesced([good, good.to_sparse()]), "to_dense"),
        (lambda: dist.all_gather_single(torch.ones(9), good), "needs a tensor of 8"),
        (lambda: dist.all_gather_single(torch.ones(8).int(), good), "one type"),
        (lambda: dist.all_gather([good], good), "each of the 2 ranks"),
        (lambda: dist.all_to_all_single(good.clone(), good, [1, 1], [2, 2]), "cannot be cut"),
    ]:
        # Only one rank makes the bad call, so the next collective shows that nothing was sent.
        if job.rank == 0:
            with pytest.raises(outboard.ArgumentError, match=words):
                call()
    dist.all_reduce(good)
    assert good.tolist() == [2] * 4


def test_what_outboard_lacks_is_refused_before_anything_is_sent():
    run(refused, 2)


def works(job):
    job.init_process_group()
    assert dist.Backend.default_device_backend_map["cpu"] == "gloo"
    tensors = [torch.full((1 + 3000 * (index % 3),), float(index)) for index in range(2500)]
    for tensor in tensors:
        dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    assert [tensor[-1].item() for tensor in tensors] == [4 * index for index in range(2500)]
    assert "outboard-futures" not in [thread.name for thread in threading.enumerate()]

    def second_allreduce(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    side = dist.new_group()
    if job.rank == 1:
        dist.barrier(side)
    work = dist.all_reduce(torch.ones(9000), async_op=True)
    future = work.get_future().then(second_allreduce)
    if job.rank == 0:
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="still running"):
            work.wait(timedelta(milliseconds=20))
        dist.barrier(side)
    assert future.wait().unique().tolist() == [4] and work.is_completed()

    objects = [None] * 2
    dist.all_gather_object(objects, {"rank": "x" * 50_000 * job.rank})
    assert objects == [{"rank": ""}, {"rank": "x" * 50_000}]
    token = torch.tensor(job.rank)
    sending = dist.isend(token.clone(), 1 - job.rank)
    dist.barrier()
    dist.recv(token, 1 - job.rank)
    assert sending.wait() and token == 1 - job.rank
    dist.destroy_process_group()
    assert "outboard-futures" not in [thread.name for thread in threading.enumerate()]


def test_works_futures_objects_and_point_to_point():
    run(works, 2)
