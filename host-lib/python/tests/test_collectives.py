"""The results of the Python API's collectives, and what it makes of bad arguments."""

import array
import functools

import numpy as np
import pytest

import outboard
from harness import run


def data(rank, length, dtype=np.int64):
    return np.random.default_rng(rank).integers(0, 5, length).astype(dtype)


def every_collective(_):
    team = outboard.init()
    rank, size, root = team.rank, team.size, 1

    def library(values):
        copy = outboard.empty(values.shape, values.dtype)
        copy[...] = values
        return copy

    for length in 0, 1, 1000, 70_001:
        for place in np.copy, library:
            everyone = np.stack([data(other, length) for other in range(size)])
            mine, total = functools.partial(place, everyone[rank]), everyone.sum(0)
            same = np.testing.assert_array_equal
            same(team.allreduce(mine()), total)
            same(team.allreduce(mine(), "max", out=mine()), everyone.max(0))
            same(team.bcast(mine(), root), everyone[root])
            same(team.reduce(mine(), root=root), total if rank == root else None)
            same(team.scan(mine()), everyone[: rank + 1].sum(0))
            same(team.exscan(mine()), everyone[:rank].sum(0) if rank else everyone[0])
            same(team.allgather(mine()), everyone)
            same(team.gather(mine(), root=root), everyone if rank == root else None)
            same(team.scatter(place(everyone) if rank == root else None, place(0 * total), root), everyone[rank])
            shifted = everyone + rank
            same(team.alltoall(place(shifted)), everyone[rank] + np.arange(size)[:, None])
            same(team.reduce_scatter(place(shifted)), [size * everyone[rank] + sum(range(size))])

            whole = place(np.zeros_like(everyone))
            whole[rank] = everyone[rank]
            same(team.allgather(whole[rank], whole), everyone)
            same(team.reduce_scatter(whole, whole[rank]), size * everyone[rank])
            whole = place(shifted)
            same(team.alltoall(whole, whole), everyone[rank] + np.arange(size)[:, None])

            counts = [other * length for other in range(size)]
            blocks = [data(other, count) for other, count in enumerate(counts)]
            joined = np.concatenate(blocks)
            same(team.allgatherv(place(blocks[rank]), counts=counts), joined)
            same(team.gatherv(place(blocks[rank]), root=root, counts=counts), joined if rank == root else None)
            same(team.scatterv(place(joined), place(0 * blocks[rank]), root, counts=counts), blocks[rank])
            same(team.reduce_scatterv(place(joined), counts=counts), size * blocks[rank])
            received = team.alltoallv(place(joined + rank), counts=counts, out_counts=[counts[rank]] * size)
            same(received, np.concatenate([blocks[rank] + other for other in range(size)]))
    gaps = team.allgatherv(np.array([rank], np.int16), np.full(6, 9, np.int16), counts=[1] * 3, offsets=[4, 2, 0])
    assert gaps.tolist() == [2, 9, 1, 9, 0, 9]
    assert [team.barrier(), team.fan_in(root), team.fan_out(root)] == [None] * 3
    team.close()
    return team.context.progress, team.agents


@pytest.mark.parametrize("progress", ["offload", "host", "thread"])
def test_every_collective_on_every_kind_of_memory(progress):
    assert run(every_collective, 3, agent_count=2, variables={"OUTBOARD_PROGRESS": progress}) == [(progress, 2)] * 3


def types(_):
    team = outboard.init()
    for dtype in "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", "q":
        result = team.allreduce(data(team.rank, 300, dtype), "PROD")
        np.testing.assert_array_equal(result, data(0, 300, dtype) * data(1, 300, dtype))
    flags = [True, team.rank == 0, False]
    assert team.allreduce(np.array(flags)).view("u1").tolist() == [1, 1, 0]
    assert team.allreduce(np.array(flags), "min").tolist() == [True, False, False]
    for value in "i4", "i8", "f4", "f8":
        pairs = np.array([(5 - team.rank, team.rank)], np.dtype([("value", value), ("index", "i4")], align=True))
        assert team.allreduce(pairs, "minloc").tolist() == [(4, 1)]
    assert team.allreduce(np.array([0x3F80], "u2"), dtype="bf16").tolist() == [0x4000]
    assert team.allreduce(np.array(1.5)) == 3
    assert team.allreduce(array.array("d", [1, team.rank])).tolist() == [2, 1]
    assert team.bcast(b"read-only" if team.rank == 0 else bytearray(9)) == b"read-only"
    assert team.allgather(np.array(["ab", "cd"])[team.rank :][:1]).tolist() == [["ab"], ["cd"]]


def test_types_come_from_the_buffer_protocol():
    run(types, 2)


def bad_arguments(_):
    team, good = outboard.init(), np.ones(4, np.float32)
    for call, words in [
        (lambda: team.allreduce([1, 2]), "is a list"),
        (lambda: team.allreduce(None), "was given None"),
        (lambda: team.allreduce(b"abcd"), "read-only"),
        (lambda: team.allreduce(np.ones(8)[::2]), "not contiguous"),
        (lambda: team.allreduce(np.ones((2, 3), order="F")), "Fortran order"),
        (lambda: team.allreduce(np.ones(4, ">f4")), "byte order"),
        (lambda: team.bcast(np.array([{}, {}])), "Python objects"),
        (lambda: team.allreduce(good, "median"), "use one of: sum"),
        (lambda: team.allreduce(good, "band"), "not defined on f32"),
        (lambda: team.allreduce(np.array([True]), "avg"), "not defined on bool"),
        (lambda: team.allreduce(good, out=np.ones(4, np.int32)), "use one type"),
        (lambda: team.allreduce(good, out=good[:3].copy()), "holds 12 bytes"),
        (lambda: team.allreduce(good[1:], out=good[:3]), "overlap"),
        (lambda: team.allreduce(good, algorithm="bruck"), "has no algorithm"),
        (lambda: team.allreduce(good, timeout=float("nan")), "not possible"),
        (lambda: team.bcast(good, 2), "root 2 is not in the team"),
        (lambda: team.bcast(good, -1), "root -1 is not in the team"),
        (lambda: team.allgatherv(good, counts=[4]), "has 1 entries"),
        (lambda: team.allgatherv(good, counts=[4, -4]), "negative"),
        (lambda: team.split(-1), "out of range"),
        (lambda: outboard.empty(-1), "no array of shape"),
        (lambda: outboard.empty(1, object), "no array of shape"),
        (lambda: outboard.init(rank=0), "together"),
        (lambda: outboard.Context(progress="fast"), "offload, host, thread"),
    ]:
        with pytest.raises(outboard.ArgumentError, match=words):
            call()
    with pytest.raises(TypeError, match="timeuot"):
        team.allreduce(good, timeuot=1)
    assert team.allreduce(good).tolist() == [2] * 4
    team.close()
    with pytest.raises(outboard.ArgumentError, match="closed"):
        team.barrier()


def test_bad_arguments_are_explained_and_leave_the_team_working():
    run(bad_arguments, 2)


def teams(_):
    with outboard.init() as team:
        half = team.split(None if team.rank == 3 else team.rank % 2, -team.rank)
        place = half and (half.rank, half.allgather(np.array(team.rank)).tolist())

        def allgather(mine):
            return [bytes(part) for part in team.allgather(mine)]

        with outboard.Context(progress="thread") as context:
            other = context.team(rank=team.rank, size=team.size, allgather=allgather)
            ones = context.empty((2, 3), "i4")
            ones[...] = 1
            assert other.allreduce(ones).tolist() == [[4] * 3] * 2
            other.close()
            with pytest.raises(ZeroDivisionError):
                context.team(rank=0, size=1, allgather=lambda _: 1 / 0)
            with pytest.raises(outboard.ArgumentError, match="each of the 1 ranks"):
                context.team(rank=0, size=1, allgather=lambda _: [])
        assert team.dup().allreduce(np.array(1)) == 4
        return place


def test_teams_split_and_form_through_the_callers_allgather():
    assert run(teams, 4, agent_count=2) == [(1, [2, 0]), (0, [1]), (0, [2, 0]), None]
