"""Real agents and ranks for a test.

Ranks are forked from a server that has imported torch, since importing it in each rank would take most of the time.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXAMPLES = Path(__file__).parent.parent / "examples"
# After this many seconds, a test is taken to hang.
HANG_SECONDS = int(os.environ.get("TEST_HANG_SECONDS", "300"))

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["numpy", "pytest", "torch", "torch._dynamo", "torch.distributed.fsdp", "outboard"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def unique_address():
    return f"@outboard-test-{secrets.token_hex(8)}"


class Agent:
    def __init__(self, name, *flags):
        self.address = unique_address()
        self.command = [SCRIPTS / "outboard-agent", "--ready", "--name", name, "--listen", self.address]
        self.command += ["--log", "warn", *flags]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE)
        assert self.process.stdout.readline().startswith(b"ready")

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.communicate(timeout=HANG_SECONDS)


@contextlib.contextmanager
def agents(count, *flags):
    """Yields the variables by which ranks find `count` new agents."""
    started = [Agent(f"a{index}", *flags) for index in range(count)]
    try:
        pids = ",".join(str(agent.process.pid) for agent in started)
        yield {"OUTBOARD_AGENT": ",".join(agent.address for agent in started), "TEST_AGENT_PIDS": pids}
    finally:
        for agent in started:
            agent.stop()


@dataclass
class Rank:
    """What a rank's function is given."""

    rank: int
    size: int
    port: int

    def init_process_group(self, seconds=HANG_SECONDS):
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        address = f"tcp://127.0.0.1:{self.port}"
        timeout = timedelta(seconds=seconds)
        dist.init_process_group("outboard", init_method=address, rank=self.rank, world_size=self.size, timeout=timeout)


def _become_rank(body, arguments, rank, variables, results):
    os.environ.update(variables, OUTBOARD_RANK=str(rank.rank), OUTBOARD_SIZE=str(rank.size))
    try:
        results.send((True, body(rank, *arguments)))
    except BaseException:
        results.send((False, traceback.format_exc()))
        os._exit(1)


def run(body, size, *arguments, agent_count=1, agent_flags=(), variables=None, killed=()):
    """Runs `body(rank, *arguments)` as each rank of a job, and returns what each returned.

    The ranks in `killed` must die of a signal, and all others must exit in good order.
    """
    with agents(agent_count, *agent_flags) as found:
        variables = {**found, "OUTBOARD_RENDEZVOUS": unique_address(), "GLOO_SOCKET_IFNAME": "lo", **(variables or {})}
        port, ranks, pending, returned = free_port(), [], {}, [None] * size
        try:
            for index in range(size):
                reader, writer = processes.Pipe(duplex=False)
                rank = Rank(index, size, port)
                ranks.append(processes.Process(target=_become_rank, args=(body, arguments, rank, variables, writer)))
                ranks[-1].start()
                writer.close()
                pending[reader] = index
            deadline = time.monotonic() + HANG_SECONDS
            while set(pending.values()) - set(killed):
                ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
                assert ready, f"ranks {sorted(pending.values())} hang"
                for reader in ready:
                    index = pending.pop(reader)
                    if index not in killed:
                        is_well, returned[index] = reader.recv()
                        assert is_well, f"rank {index} failed:\n{returned[index]}"
            for index, process in enumerate(ranks):
                process.join(HANG_SECONDS)
                assert process.exitcode is not None, f"rank {index} hangs as it exits"
                assert process.exitcode < 0 if index in killed else process.exitcode == 0, (index, process.exitcode)
            return returned
        finally:
            for process in ranks:
                process.kill()


def command(*words, variables=None, cwd=None, check=True):
    """Runs a program of this environment, with the PATH of a user who has activated it."""
    environment = {**os.environ, "PATH": f"{SCRIPTS}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", **(variables or {})}
    words = [sys.executable if word == "python" else str(word) for word in words]
    done = subprocess.run(
        words, env=environment, cwd=cwd, capture_output=True, text=True, timeout=HANG_SECONDS, check=False
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
