"""Finds the job that kills workers, without blaming those that only shared a worker with it.

A job's `deaths` counts the workers that died while holding it, and its `strikes` those that held
nothing else. With each death a job is retried beside fewer others, until it runs alone. A job is given
up only for its strikes.
"""

from collections.abc import Collection

from worker.queue.layout import SUSPECT_AFTER

_MAX_SUSPECTS_PER_WORKER = {2: 8, 3: 1}
"""By the deaths of the worst among them."""
_ALONE_AFTER = 4
_ANY = 2**31


def is_poison(deaths: int, strikes: int) -> bool:
    return deaths >= 3 and strikes >= 2


def must_run_alone(deaths: int) -> bool:
    return deaths >= _ALONE_AFTER


def max_deaths_to_claim(held_deaths: Collection[int]) -> int | None:
    """The most deaths that a worker's next job may have, or `None` if it may take no job."""
    suspects = [deaths for deaths in held_deaths if deaths >= SUSPECT_AFTER]
    if not suspects:
        return _ANY
    worst = max(suspects)
    if must_run_alone(worst):
        return None
    if len(suspects) >= _MAX_SUSPECTS_PER_WORKER[worst]:
        return SUSPECT_AFTER - 1
    return max(deaths for deaths, limit in _MAX_SUSPECTS_PER_WORKER.items() if limit > len(suspects))
