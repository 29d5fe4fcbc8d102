"""Dead, late and mismatched ranks under torch.distributed, and going on after them."""

import os
import re
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import outboard.torch
from harness import EXAMPLES, command, run, unique_address


def dies_in_backward(job, victim):
    job.init_process_group()
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Linear(100, 100) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.03)
    for _ in range(2):
        model(torch.ones(100)).sum().backward()
    dist.barrier()
    if job.rank == victim:
        network[1].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=f"rank {victim} exited or was killed"):
        model(torch.ones(100)).sum().backward()
    fault = outboard.torch.fault()

    former = outboard.torch.shrink()
    assert outboard.torch.fault() is None
    ranks = torch.tensor(job.rank)
    dist.all_reduce(ranks, group=dist.new_group([0, 1]))
    (dist.send if dist.get_rank() else dist.recv)(ranks, 1 - dist.get_rank())
    return fault.cause, fault.rank, former, ranks.item()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_is_killed_in_backward_is_named_and_the_group_shrinks(victim):
    survivors = [rank for rank in range(3) if rank != victim]
    results = run(dies_in_backward, 3, victim, agent_count=2, killed=[victim])
    assert [results[rank] for rank in survivors] == [("rank_died", victim, survivors, sum(survivors))] * 2


def dies_in_a_subgroup(job):
    job.init_process_group()
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    dist.barrier()
    if job.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(outboard.TeamError):
        dist.barrier(first if job.rank == 1 else second)
    return outboard.torch.fault().cause, outboard.torch.shrink()


def test_a_shrink_reaches_a_rank_that_waits_in_a_healthy_subgroup():
    assert run(dies_in_a_subgroup, 3, killed=[0])[1:] == [("rank_died", [1, 2]), ("aborted", [1, 2])]


def test_the_example_finishes_with_the_weights_of_a_single_process():
    done = command("outboard", "run", "--agents", "2", "--", "python", EXAMPLES / "survive.py", "--kill-rank", "0")
    assert len(re.findall(r"rank [12]: rank 0 exited or was killed", done.stdout)) == 2
    differences = re.findall(r"finished 20 steps on 2 ranks; .* differ .* by (\S+)", done.stdout)
    assert len(differences) == 2 and max(map(float, differences)) < 1e-6


def late_and_mismatched(job):
    job.init_process_group()
    pair = dist.new_group([1, 2], timedelta(seconds=2))
    mismatched, uneven = dist.new_group(), dist.new_group()
    with pytest.raises(outboard.MismatchError, match="rank 2 posted length 36 bytes"):
        dist.all_reduce(torch.ones(8 + job.rank // 2), group=mismatched)
    with pytest.raises(outboard.TeamError, match=r"rank [12]"):
        splits = [2, 2, 2 + job.rank // 2]
        dist.all_to_all_single(torch.ones(sum(splits)), torch.ones(sum(splits)), splits[::-1], splits, group=uneven)
        dist.barrier(uneven)
    for turn in 1, 2:
        if job.rank == turn:
            with pytest.raises(outboard.LateRankError, match=r"late.*: rank 1 .*global ranks \[1, 2\]"):
                dist.barrier(pair)
        dist.barrier()


def test_late_and_mismatched_ranks_are_named_on_every_rank():
    run(late_and_mismatched, 3, agent_count=2)


def never_arrives(job):
    job.init_process_group()
    if job.rank != 1:
        with pytest.raises(outboard.FormationError, match="rank 1 did not arrive"):
            dist.new_group(timeout=timedelta(seconds=2))
    dist.barrier()


def test_a_rank_that_never_joins_a_group_is_named():
    run(never_arrives, 3)


def absent_agent(job):
    with pytest.raises(outboard.AgentError, match="cannot reach an agent"):
        job.init_process_group()


def test_a_named_agent_that_does_not_answer_is_an_error():
    run(absent_agent, 2, variables={"OUTBOARD_AGENT": unique_address()})


def quorums(job):
    from outboard.torchft import ProcessGroupOutboard

    store = dist.TCPStore("127.0.0.1", job.port, job.size, job.rank == 0)
    group, sums = ProcessGroupOutboard(timedelta(seconds=200)), []
    for quorum, size in enumerate([3, 3, 2]):
        group.configure(f"127.0.0.1:{store.port}/{quorum}", str(job.rank), job.rank, size)
        tensor = torch.ones(9000)
        group.allreduce([tensor], dist.ReduceOp.SUM).get_future().wait()
        sums.append(tensor[0].item())
        if quorum == 1 and job.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        elif quorum == 1:
            with pytest.raises(RuntimeError, match="rank 2 exited"):
                group.barrier().wait()
    group.shutdown()
    return sums


def test_torchft_forms_a_team_for_each_quorum():
    assert run(quorums, 3, killed=[2])[:2] == [[3, 3, 2]] * 2
