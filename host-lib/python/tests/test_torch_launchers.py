"""An unmodified script, which never imports outboard, under each launcher."""

import pytest

from harness import command, free_port

SCRIPT = """
import os, sys, torch, torch.distributed as dist

def main(rank, size):
    for _ in range(2):
        dist.init_process_group("outboard", rank=rank, world_size=size)
        total = torch.ones(9000)
        dist.all_reduce(total)
        if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and rank == 1:
            sys.exit(1)
        dist.barrier()
        team = dist.group.WORLD.team
        os.write(1, f"sum {total[0].item()}, {team.context.progress} on {team.agents}\\n".encode())
        if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
            return
        dist.destroy_process_group()

if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(main, (2,), 2)
    else:
        main(int(os.environ[sys.argv[1]]), 2)
"""
ALONE = """
import multiprocessing, outboard

def work():
    try:
        outboard.init()
    except outboard.Error as error:
        print(error)

if __name__ == "__main__":
    for _ in range(2):
        multiprocessing.get_context("spawn").Process(target=work).start()
"""
TWO_AGENTS = ["outboard", "run", "--agents", "2", "--"]


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return lambda *words: command(*words, variables=variables, cwd=tmp_path)


def test_torchrun_restarts_a_job_whose_store_holds_the_keys_of_the_last_attempt(launch):
    torchrun = ["torchrun", "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    assert launch(*TWO_AGENTS, *torchrun, "script.py", "RANK").stdout.count("sum 2.0, offload on 2") == 4


def test_spawned_ranks_are_dealt_out_over_the_agents(launch):
    assert launch(*TWO_AGENTS, "python", "script.py", "spawn").stdout.count("sum 2.0, offload on 2") == 2


def test_spawned_workers_without_ranks_are_not_teams_of_one(launch, tmp_path):
    (tmp_path / "alone.py").write_text(ALONE)
    for launcher in ([], TWO_AGENTS):
        assert launch(*launcher, "python", "alone.py").stdout.count("set RANK and WORLD_SIZE") == 2


def test_mpirun_without_an_agent_says_so_once(launch):
    done = launch("mpirun.mpich", "-iface", "lo", "-n", "2", "python", "script.py", "PMI_RANK")
    assert done.stdout.count("sum 2.0, thread on 1") == 2
    assert done.stderr.count("found no agent") == 1


def test_the_variables_of_srun(launch):
    rank = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={0} SLURM_LOCALID={0} python script.py SLURM_PROCID"
    both = f"{rank.format(0)} & {rank.format(1)} && wait $!"
    assert launch(*TWO_AGENTS, "sh", "-c", both).stdout.count("sum 2.0, offload on 2") == 2
