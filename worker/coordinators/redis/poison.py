"""Finds the job that kills workers, without blaming those that only shared a worker with it.

A job's `deaths` counts the workers that died while holding it, and its `strikes` those that held
nothing else. The more deaths, the less company it may keep. Only strikes convict.
"""

from collections.abc import Collection

_SUSPECT_AFTER = 2  # lua/common.lua keeps such jobs in a line of their own
_SUSPECTS_PER_WORKER = {2: 8, 3: 1}
_ALONE_AFTER = 4
_ANY = 2**31


def is_poison(deaths: int, strikes: int) -> bool:
    return deaths >= 3 and strikes >= 2


def must_run_alone(deaths: int) -> bool:
    return deaths >= _ALONE_AFTER


def max_deaths_to_claim(held_deaths: Collection[int]) -> int | None:
    """The most deaths that a worker's next job may have, or `None` if it may take no job."""
    suspects = [deaths for deaths in held_deaths if deaths >= _SUSPECT_AFTER]
    if not suspects:
        return _ANY
    if must_run_alone(worst := max(suspects)):
        return None
    if len(suspects) >= _SUSPECTS_PER_WORKER[worst]:
        return _SUSPECT_AFTER - 1
    return max(deaths for deaths, limit in _SUSPECTS_PER_WORKER.items() if limit > len(suspects))
