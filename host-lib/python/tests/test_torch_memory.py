"""Which tensors move into library buffers, and that a program cannot tell."""

import copy
import gc
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

import outboard.torch
from harness import run
from outboard.torch import _storage

LENGTH = 50_000


def is_in_library(tensor):
    return outboard.torch.team().context._native.owns(tensor.data_ptr())


def reduce_thrice(tensor):
    for _ in range(3):
        dist.all_reduce(tensor)


def moved(job):
    job.init_process_group()
    context = outboard.torch.team().context._native
    tensor = torch.ones(LENGTH)
    dist.all_reduce(tensor)
    assert not is_in_library(tensor)
    dist.all_reduce(tensor)
    assert is_in_library(tensor) and tensor.unique().tolist() == [4]
    assert copy.deepcopy(tensor).equal(pickle.loads(pickle.dumps(tensor)))
    assert tensor.resize_(2 * LENGTH)[:LENGTH].unique().tolist() == [4]
    assert context.buffer_count == 0

    base = torch.ones(2, LENGTH)
    view = base[1]
    reduce_thrice(view)
    assert is_in_library(base) and base[:, 0].tolist() == [1, 8]
    alias = base.numpy()
    dist.all_reduce(base)
    assert alias[:, 0].tolist() == [2, 16]
    del base, view, alias
    gc.collect()
    assert context.buffer_count == 0


def test_a_tensor_that_comes_back_moves_and_behaves_as_before():
    assert _storage.can_move() and _storage.can_move_any()
    run(moved, 2)


def aliased(job):
    job.init_process_group()
    for export in torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack, lambda tensor: np.from_dlpack(tensor[:]):
        for part in lambda tensor: tensor, lambda tensor: tensor[:]:
            tensor = torch.ones(LENGTH)
            alias, used = export(tensor), part(tensor)
            reduce_thrice(used)
            assert alias.min() == alias.max() == 8
    array = np.ones(LENGTH)
    for tensor in torch.from_numpy(array), torch.ones(LENGTH).share_memory_():
        address = tensor.data_ptr()
        reduce_thrice(tensor)
        assert tensor.data_ptr() == address and tensor.unique().tolist() == [8]


def test_a_tensor_that_something_else_can_address_stays_where_it_is():
    run(aliased, 2)


def without_private_calls(job, name):
    setattr(torch.UntypedStorage if name == "_swap_data_ptr_" else torch._C, name, None)
    job.init_process_group()
    tensor = torch.ones(LENGTH)
    reduce_thrice(tensor)
    assert not is_in_library(tensor) and tensor.unique().tolist() == [8]


@pytest.mark.parametrize("name", ["_swap_data_ptr_", "_storage_Use_Count"])
def test_results_are_right_without_torchs_private_calls(name):
    run(without_private_calls, 2, name)


def over_quota(job):
    job.init_process_group()
    tensors = [torch.ones(LENGTH) for _ in range(12)]
    for tensor in tensors:
        reduce_thrice(tensor)
    assert all(tensor.unique().tolist() == [8] for tensor in tensors)
    assert 0 < sum(map(is_in_library, tensors)) < 12


def test_a_small_quota_leaves_tensors_where_they_are():
    run(over_quota, 2, agent_flags=["--set", "quota.memory=1600K"])


class Writes(torch.utils.data.Dataset):
    """Each item is the tensor's least value, after which the worker scribbles on it."""

    def __init__(self, tensor, scribbles):
        self.tensor, self.scribbles = tensor, scribbles

    def __len__(self):
        return 2

    def __getitem__(self, _):
        least = self.tensor.min().item()
        if self.scribbles:
            self.tensor.fill_(-1)
        return least


def loader(job, method):
    job.init_process_group()
    tensor = torch.ones(LENGTH)
    reduce_thrice(tensor)
    assert is_in_library(tensor)
    # Torch itself shares a tensor with a spawned worker, so only a forked one may write.
    dataset = Writes(tensor, scribbles=method == "fork")
    for expected in 8, 16:
        workers = 2 if method == "fork" else 1
        items = torch.utils.data.DataLoader(dataset, None, num_workers=workers, multiprocessing_context=method)
        assert list(items) == [expected] * 2
        dist.all_reduce(tensor)
        assert tensor.unique().tolist() == [2 * expected]
        if method == "spawn":
            break

    doomed = torch.full((LENGTH,), 0.5)
    reduce_thrice(doomed)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(int(doomed.numpy().min() != 4))
    del doomed
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_a_moved_tensor_and_never_change_the_parents(method):
    run(loader, 2, method)
