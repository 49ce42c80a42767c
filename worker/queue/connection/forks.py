"""Keeps subscriptions out of forked children, such as those of a tool that uses `multiprocessing`.

A worker counts as alive while its subscription is open, so a child that held the socket would hide its
parent's death until the lease ran out.
"""

import os
from weakref import WeakSet

from redis.asyncio.connection import AbstractConnection

_connections: WeakSet[AbstractConnection] = WeakSet()


def keep_from_forks(connection: AbstractConnection) -> None:
    _connections.add(connection)


def _let_go() -> None:
    """In a child, point each socket's descriptor elsewhere. Closing it would free its number for reuse."""
    with open(os.devnull, "rb") as nothing:
        for connection in _connections:
            writer = connection._writer
            if writer is not None and not writer.is_closing():
                os.dup2(nothing.fileno(), writer.get_extra_info("socket").fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_let_go)
