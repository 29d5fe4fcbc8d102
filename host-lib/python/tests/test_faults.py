"""Faults as exceptions, shrinking, missing agents, and the end of a process."""

import os
import pickle
import signal
import time

import numpy as np
import pytest

import outboard
from harness import command, run, unique_address


def dies(_):
    team = outboard.init()
    if team.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(outboard.PeerLostError, match="rank 0") as caught:
        team.allreduce(np.ones(100_000))
    error = pickle.loads(pickle.dumps(caught.value))
    survivors = team.shrink()
    return error.cause, error.rank, survivors.former_ranks, survivors.allreduce(np.array(team.rank)).item()


def test_a_dead_rank_is_named_and_the_survivors_shrink():
    assert run(dies, 3, agent_count=2, killed=[0])[1:] == [("rank_died", 0, [1, 2], 3)] * 2


def faults(_):
    world, seen = outboard.init(), []
    for kind, call in [
        (outboard.MismatchError, lambda team: team.allreduce(np.ones(8 + team.rank))),
        (outboard.LateRankError, lambda team: team.rank or team.barrier(timeout=0.1)),
        (outboard.AbortedError, lambda team: team.abort() if team.rank else team.barrier()),
    ]:
        team = world.dup()
        with pytest.raises(kind) as caught:
            try:
                call(team)
            finally:
                world.barrier()
            team.close()
        seen.append((caught.value.cause, sorted(caught.value.ranks)))
    return seen


def test_faults_carry_their_cause_and_their_ranks():
    assert run(faults, 2) == [[("mismatch", [0, 1]), ("timeout", [1]), ("aborted", [1])]] * 2


def loses_its_agent(_):
    team, array = outboard.init(), outboard.empty(9000)
    array[:] = 1
    os.kill(int(os.environ["TEST_AGENT_PIDS"]), signal.SIGKILL)
    with pytest.raises(outboard.AgentError, match="lost agent a0"):
        while True:
            team.allreduce(array)
    assert array.min() == 1


def test_a_lost_agent_is_named_and_its_arrays_stay_readable():
    run(loses_its_agent, 1)


def names_an_agent(rank):
    os.environ["OUTBOARD_AGENT"] = unique_address() if rank.rank == 1 else os.environ["OUTBOARD_AGENT"]
    with pytest.raises(outboard.Error, match="cannot reach an agent at @outboard-test") as caught:
        outboard.init()
    return type(caught.value), str(caught.value).count("rank 1")


def test_a_named_agent_that_does_not_answer_is_an_error_on_every_rank():
    assert run(names_an_agent, 2) == [(outboard.FormationError, 1), (outboard.AgentError, 0)]


def leaves_early(rank):
    team = outboard.init()
    if rank.rank == 1:
        # This is longer than the others of a rank that dies get to finish what it has posted.
        time.sleep(1)
    return team.bcast(np.array([7 - rank.rank])).item()


@pytest.mark.parametrize("progress", ["offload", "thread"])
def test_a_rank_that_exits_without_closing_lets_the_others_finish(progress):
    assert run(leaves_early, 2, agent_count=2, variables={"OUTBOARD_PROGRESS": progress}) == [7, 7]


ENDS = """
import sys, time, numpy, outboard
team = outboard.init()
if team.rank == 0:
    request = team.iallreduce(numpy.ones(9000))
    sys.exit(int(sys.argv[1]))
time.sleep(1 if sys.argv[1] == "0" else 9999)
print(team.allreduce(numpy.ones(9000)).min())
"""


@pytest.mark.parametrize("progress", ["offload", "thread"])
def test_an_exit_waits_for_unfinished_requests_only_if_its_status_is_0(progress):
    words, variables = ["outboard", "run", "-n", "2", "--", "python", "-c", ENDS], {"OUTBOARD_PROGRESS": progress}
    assert command(*words, 0, variables=variables).stdout == "2.0\n"
    assert command(*words, 3, variables=variables, check=False).returncode == 3


def test_the_package_brings_its_programs_and_needs_neither_torch_nor_an_agent():
    script = """
import sys, numpy, outboard
early = outboard.empty(1, int)
team, again = outboard.init(), outboard.init()
early[0] = 1
words = team.context.progress, again.context is team.context, team.allreduce(early), "torch" in sys.modules
sys.stdout.write("%s %s %s %s\\n" % words)
assert "libibverbs" not in open("/proc/self/maps").read()
"""
    offloaded = command("outboard", "run", "-n", "2", "--", "python", "-c", script)
    assert (offloaded.stdout, offloaded.stderr) == ("offload True [2] False\n" * 2, "")
    alone = command("outboard", "run", "-n", "2", "--", "env", "-u", "OUTBOARD_AGENT", "python", "-c", script)
    assert alone.stdout == "thread True [2] False\n" * 2
    assert alone.stderr.count("ranks 0, 1 found no agent, so all ranks use thread progress") == 1
    assert outboard.__version__ in command("outboard-agent", "--version").stdout
