"""The queues over which `--partitions` spreads one model, and which of them a process uses. No I/O.

A partition is an ordinary queue. The first is the model's own, which every release knows.
"""

from binascii import crc_hqx
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS

from worker.queue.layout import Queue, digest

MAX_PARTITIONS = 256
MAX_UNGROUPED_PARTITIONS = 16
GROUP_SIZE = 8
# A conversation stays in a partition that has up to this factor of the others' mean, and more jobs besides.
_TOLERATED_LOAD = 1.25
_TOLERATED_JOBS = 8


@lru_cache(maxsize=1024)
def spread(first: Queue, size: int) -> tuple[Queue, ...]:
    """So many queues, starting with `first`, of which one lies in each equal arc of a cluster's slots.

    Shards with equal ranges of slots therefore get equal numbers of them. The tags are part of the stored
    format: each is the first in a fixed series whose slot is the middle of its arc.
    """
    taken = (2 * first.slot + 1) * size // (2 * SLOTS)
    slots = [(2 * arc + 1) * SLOTS // (2 * size) for arc in range(size) if arc != taken]
    stem, lacking, tags = digest(first.tag)[:6].encode(), set(slots), {}
    numbers = count()
    while lacking:
        tag = b"%s%06x" % (stem, next(numbers))
        slot = crc_hqx(tag, 0) % SLOTS
        if slot in lacking:
            lacking.remove(slot)
            tags[slot] = tag.decode()
    return (first, *(Queue(tags[slot]) for slot in slots))


def group_of(partitions: tuple[Queue, ...], lot: int) -> tuple[Queue, ...]:
    """The partitions that a process uses. `lot` is a random number that the process keeps.

    A worker writes once to each partition for a batch of tokens, and a reader hears all of a partition's
    news. So where there are many partitions, each process keeps to one group of them.
    """
    if len(partitions) <= MAX_UNGROUPED_PARTITIONS:
        return partitions
    groups = len(partitions) // GROUP_SIZE
    return partitions[lot % groups :: groups]


class Sighting(NamedTuple):
    """What one partition knows of a conversation, and how busy it is."""

    jobs: int
    rank: int = 0
    """The place of the likeliest key that it knows, from 1. It is 0 if it knows none."""
    kept_until_ms: int = 0
    """When it will forget that key, which is later where the key was used last."""


def home_partition(sightings: Mapping[Queue, Sighting], *, is_named: bool) -> Queue | None:
    """The partition that served a conversation's last turn, unless it is much busier than the others.

    A key that several partitions know belongs to several chats, as "Hi" does, and draws none of them. But a
    conversation with a name has only moved.
    """
    best_rank = min((it.rank for it in sightings.values() if it.rank), default=None)
    found = [queue for queue, it in sightings.items() if it.rank == best_rank]
    if not found or (len(found) > 1 and not is_named):
        return None
    home = max(found, key=lambda queue: sightings[queue].kept_until_ms)
    others = [it.jobs for queue, it in sightings.items() if queue != home]
    if others and sightings[home].jobs >= _TOLERATED_LOAD * sum(others) / len(others) + _TOLERATED_JOBS:
        return None
    return home


@dataclass(frozen=True)
class Partitioning:
    """How one model's jobs are spread, by what its workers have said."""

    first: Queue
    size: int = 1
    """The largest `--partitions` of a live worker."""
    known_sizes: frozenset[int] = frozenset()
    """Every `--partitions` above 1 whose queues may still have jobs or finished replies."""

    @property
    def current(self) -> tuple[Queue, ...]:
        """The partitions that get new jobs."""
        return spread(self.first, self.size)

    @cached_property
    def known(self) -> tuple[Queue, ...]:
        """The current partitions, and then the retired ones."""
        retired = [queue for size in sorted(self.known_sizes) for queue in spread(self.first, size)]
        return tuple(dict.fromkeys([*self.current, *retired]))
