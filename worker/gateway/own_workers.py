"""The workers that `up` runs beside its gateway. An operator may kill one, to watch a takeover."""

import socket
from collections.abc import Iterable, Mapping
from typing import Protocol

from worker.gateway.origins import host_name, is_loopback
from worker.queue.status import QueueStatus

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via")


class Supervisor(Protocol):
    """Runs workers as child processes, and replaces those that die."""

    @property
    def pids(self) -> set[int]: ...

    def kill(self, pid: int) -> None:
        """End a child at once. Any other pid is left alone."""


def own_workers(supervisor: Supervisor, queues: Iterable[QueueStatus]) -> dict[str, int]:
    """The pids of those of the queues' workers that are the supervisor's, by their ids."""
    host, pids = socket.gethostname(), supervisor.pids
    workers = (worker for queue in queues for worker in queue.workers)
    return {worker.id: worker.pid for worker in workers if worker.host == host and worker.pid in pids}


def is_from_this_machine(listening_on: str, headers: Mapping[str, str]) -> bool:
    """Whether a request came over loopback, through no proxy, and from no other site's page."""
    host, origin = headers.get("Host", ""), headers.get("Origin")
    is_own_page = origin is None or origin.partition("://")[2] == host.lower()
    is_direct = is_loopback(host_name(host)) and not any(name in headers for name in _PROXY_HEADERS)
    return is_loopback(listening_on) and is_direct and is_own_page
