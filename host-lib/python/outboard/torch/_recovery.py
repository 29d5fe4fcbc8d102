"""Tells a program of its process group's fault, and replaces the group with one of the survivors."""

import socket
from datetime import timedelta

import torch.distributed as dist

from outboard._errors import ArgumentError, Error, PeerLostError
from outboard._team import Team
from outboard.torch._group import Formed, ProcessGroup, open_groups

# A host's name has at most 64 bytes, and a port five digits.
_ADDRESS_BYTES = 80


def _ours(group: dist.ProcessGroup | None) -> ProcessGroup:
    group = group or dist.group.WORLD
    if not isinstance(group, ProcessGroup):
        raise ArgumentError('the process group is not outboard\'s; make it with `init_process_group("outboard")`')
    return group


def team(group: dist.ProcessGroup | None = None) -> Team:
    """The team behind a process group, by default the whole job's. Its `context.progress` tells whether it offloads."""
    return _ours(group).team


def fault(group: dist.ProcessGroup | None = None) -> Error | None:
    """The error that has failed `group`, or by default any of this rank's groups. It is None if there is none.

    Torch turns an error that passes through a future, as in DDP's `backward()`, into a plain `RuntimeError`. This tells
    such an error from any other, and gives its cause and its ranks.
    """
    groups = [_ours(group), *(open_groups() if group is None else ())]
    return next((one.works.fault for one in groups if one.works.fault), None)


def shrink(timeout: timedelta | None = None) -> list[int]:
    """Replaces the job's process group with one of the survivors, and returns each new rank's number in the old one.

    Every survivor calls it. Ranks that live but do not call are left out after `timeout`, or else after the group's
    timeout. All subgroups are destroyed. Make them again, and also whatever holds a group, such as the DDP wrapper.
    """
    old = _ours(None)
    # A survivor may be waiting for this rank in a subgroup that the fault has not touched.
    for group in open_groups():
        if group is not old:
            group.abort()
    survivors, former = old.team, list(range(old.team.size))
    while True:
        survivors = survivors.shrink(timeout.total_seconds() if timeout else None)
        former = [former[rank] for rank in survivors.former_ranks or ()]
        try:
            store = _new_store(survivors, old.timeout)
            break
        except PeerLostError:
            # A rank that died during the shrink is still in the new team, so that is shrunk in turn.
            continue
    dist.destroy_process_group()
    dist.init_process_group(
        "outboard",
        store=store,
        rank=survivors.rank,
        world_size=survivors.size,
        timeout=old.timeout,
        pg_options=Formed(survivors),
    )
    return former


def _new_store(survivors: Team, timeout: timedelta) -> dist.Store:
    """Starts a store on the new rank 0, since the old one may have died with its rank."""
    host, port = socket.gethostname(), 0
    if survivors.rank == 0:
        store = dist.TCPStore("localhost", 0, is_master=True, timeout=timeout, wait_for_workers=False)
        port = store.port
    addresses = bytearray(_ADDRESS_BYTES * survivors.size)
    survivors.allgather(f"{host} {port}".encode().ljust(_ADDRESS_BYTES), addresses)
    if survivors.rank != 0:
        first_host, first_port = addresses[:_ADDRESS_BYTES].decode().split()
        store = dist.TCPStore("localhost" if first_host == host else first_host, int(first_port), timeout=timeout)
    survivors.barrier()
    return store
