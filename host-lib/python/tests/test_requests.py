"""The life of a request: its buffers, the ways to wait for it, and Ctrl-C."""

import asyncio
import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import outboard
from harness import run


def dropped(_):
    team = outboard.init()
    side = team.dup()
    if team.rank == 0:
        array, growing = np.ones(100_000), bytearray(50_000)
        alive = weakref.ref(array)
        team.iallreduce(array)
        team.iallreduce(growing)
        del array
        gc.collect()
        assert alive() is not None
        with pytest.raises(BufferError):
            growing.append(0)
        side.barrier()
        while alive() is not None:
            side.allreduce(np.array(0))
        side.allreduce(np.array(1))
    else:
        side.barrier()
        assert team.allreduce(np.ones(100_000)).min() == 2
        team.allreduce(bytearray(50_000))
        while not side.allreduce(np.array(0)):
            pass
    array = np.ones(100_000)
    alive, request = weakref.ref(array), team.iallreduce(array, out=np.empty_like(array))
    del array
    request.wait()
    assert alive() is None and request.is_released()


def test_a_request_keeps_its_buffers_until_it_ends_even_if_it_is_dropped():
    run(dropped, 2)


def waits(_):
    team = outboard.init()
    slow, quick = team.dup(), team.dup()
    if team.rank == 1:
        team.barrier()
        quick.allreduce(np.ones(9))
        team.barrier()
        slow.allreduce(np.ones(9))
        return
    requests = [slow.iallreduce(np.ones(9)), quick.iallreduce(np.ones(9))]
    for wait in requests[0].wait, lambda timeout: outboard.wait_any(requests, timeout):
        with pytest.raises(TimeoutError):
            wait(0.06)
    # This thread goes on only if the waiting ones have released the GIL.
    results = []
    waiters = [threading.Thread(target=lambda: results.append(requests[0].wait().sum())) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    team.barrier()
    assert outboard.wait_any(requests) == 1
    assert not requests[0].test()
    team.barrier()
    for waiter in waiters:
        waiter.join()
    assert results == [18] * 3


def test_threads_wait_for_one_request_or_for_any():
    run(waits, 2)


async def in_asyncio(team):
    side = team.dup()
    if team.rank == 1:
        await side.ibarrier()
        assert (await team.iallreduce(np.ones(5000))).max() == 2
        await side.ibarrier()
        team.abort()
        return
    request = team.iallreduce(np.ones(5000))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(request, 0.06)
    first, second, _ = await asyncio.gather(
        asyncio.ensure_future(request), asyncio.wait_for(request, 99), side.ibarrier()
    )
    assert first is second and first.min() == 2
    await side.ibarrier()
    with pytest.raises(outboard.AbortedError):
        await team.ibarrier()


def awaited(_):
    asyncio.run(in_asyncio(outboard.init()))


@pytest.mark.parametrize("progress", ["offload", "host"])
def test_requests_are_awaited(progress):
    run(awaited, 2, agent_count=2, variables={"OUTBOARD_PROGRESS": progress})


def interrupted(_):
    team = outboard.init()
    others = [team.dup() for _ in range(4)]
    if team.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        request = others[0].iallreduce(np.ones(9))
        for wait in (
            request.wait,
            lambda: outboard.wait_any([request]),
            others[1].close,
            others[2].shrink,
            others[3].dup,
            lambda: outboard.init(rank=0, size=2, allgather=lambda _: time.sleep(999)),
        ):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
        team.barrier()
        assert request.wait().max() == 2
    else:
        team.barrier()
        others[0].allreduce(np.ones(9))
    team.barrier()
    others[3].abort()


def test_ctrl_c_ends_every_wait_and_the_request_goes_on():
    run(interrupted, 2)


def forked(_):
    team = outboard.init()
    array = outboard.empty(300_000, np.int32)
    array[:] = 1
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(reader, 1)
            assert array.min() == array.max() == 1
            array[:] = 7
            with pytest.raises(outboard.Error, match="parent process"):
                team.barrier()
            del array, team
            status = 0
        finally:
            os._exit(status)
    team.allreduce(array)
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert team.allreduce(array).tolist() == [4] * 300_000


@pytest.mark.parametrize("progress", ["offload", "thread"])
def test_a_forked_child_has_its_own_copy_of_a_library_array(progress):
    run(forked, 2, variables={"OUTBOARD_PROGRESS": progress})
