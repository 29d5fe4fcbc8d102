"""The allgather by which a process group's ranks form their team, built on the group's `Store`."""

import secrets
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from outboard._errors import FormationError

_LISTED_RANKS = 8


class StoreBootstrap:
    """An allgather through rank 0, under keys that no earlier group has used.

    A store outlives its groups: torchrun keeps one across restarts, and torch reuses group names after
    `destroy_process_group`. So rank 0 publishes a random session name. Another rank may read a stale name at first,
    and trusts one only once rank 0 has echoed that rank's own random token under it.

    Waits poll the store, because its blocking calls can neither be interrupted nor tell who is missing.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._rank, self._size, self._seconds = rank, size, timeout.total_seconds()
        self._round = 0
        token = secrets.token_hex(16)
        self.store = self._open_session(store, token) if rank == 0 else self._join_session(store, token)
        """A store that is this group's alone."""

    def allgather(self, mine: bytes) -> list[bytes]:
        """Returns every rank's bytes, in rank order."""
        self._round += 1
        store = dist.PrefixStore(str(self._round), self.store)
        if self._rank == 0:
            parts = [mine, *self._collect(store)]
            _set(store, "all", b"".join(parts))
            # This process may hold the store, and may exit on what it has just learnt, so the others read first.
            self._collect(dist.PrefixStore("read", store))
            return parts
        _set(store, str(self._rank), mine)
        self._poll(lambda: store.check(["all"]), lambda: self._missing(store))
        joined = store.get("all")
        dist.PrefixStore("read", store).set(str(self._rank), "")
        return [joined[rank * len(mine) : (rank + 1) * len(mine)] for rank in range(self._size)]

    def _open_session(self, store: dist.Store, name: str) -> dist.Store:
        store.set("session", name)
        session = dist.PrefixStore(name, store)
        _set(session, "tokens", b"".join(self._collect(session)))
        return session

    def _join_session(self, store: dist.Store, token: str) -> dist.Store:
        name = ""

        def is_accepted() -> bool:
            nonlocal name
            latest = store.get("session").decode() if store.check(["session"]) else ""
            session = dist.PrefixStore(latest, store)
            if latest != name:
                name = latest
                session.set(str(self._rank), token)
            return bool(name) and session.check(["tokens"]) and token.encode() in session.get("tokens")

        self._poll(is_accepted, lambda: self._missing(dist.PrefixStore(name, store)) if name else [0])
        return dist.PrefixStore(name, store)

    def _collect(self, store: dist.Store) -> list[bytes]:
        """On rank 0, waits for the value of every other rank."""
        keys = [str(rank) for rank in range(1, self._size)]
        self._poll(lambda: not keys or store.check(keys), lambda: self._missing(store))
        return store.multi_get(keys) if keys else []

    def _missing(self, store: dist.Store) -> list[int]:
        """The ranks that have not set their key, or rank 0 if all have."""
        return [rank for rank in range(1, self._size) if not store.check([str(rank)])] or [0]

    def _poll(self, is_done: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
        started = time.monotonic()
        while not is_done():
            waited = time.monotonic() - started
            if waited > self._seconds:
                late = missing()
                listed = ", ".join(map(str, late[:_LISTED_RANKS])) + (" and more" if late[_LISTED_RANKS:] else "")
                raise FormationError(
                    f"the process group cannot form: rank{'s' if late[1:] else ''} {listed} did not arrive "
                    f"within {self._seconds:g} s",
                    "formation",
                    late[:_LISTED_RANKS],
                )
            time.sleep(min(0.0002 + waited / 8, 0.1))


def _set(store: dist.Store, key: str, value: bytes) -> None:
    store.set(key, value)  # type: ignore[arg-type]  # It takes bytes too.
