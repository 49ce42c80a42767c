"""Requirements in the form that the scripts compare, and why a job that no worker meets is refused. No I/O.

A set of requirements is stored as their digests, sorted, each followed by a comma, or as `-` if it is empty.
Scripts of every release give a job only to a worker whose set includes the job's.
"""

from collections.abc import Collection, Iterable

from worker.errors import InvalidRequest, UnknownTool, UnsupportedOption
from worker.protocol import OPTION_NAMES
from worker.queue.layout import REQUIREMENT_LENGTH, digest

NOTHING = "-"
COPIES = "queue:copies"
"""What a job requires whose request is stored once for several replies."""
MAX_WAIT = "queue:max_wait"
"""What a job requires that must not start after a certain time."""


def encode(requirements: Iterable[str], besides: str = NOTHING) -> str:
    """The stored form of these requirements, together with those of another stored set."""
    digests = {*map(_digest, requirements), *besides.split(",")[:-1]}
    return "".join(f"{each}," for each in sorted(digests)) or NOTHING


def refusal(required: Collection[str], offers: Collection[str]) -> InvalidRequest:
    """The error for a job that none of the live workers can run. `offers` has each one's stored set."""

    def is_met(*together: str) -> bool:
        return any(all(_digest(requirement) in offer for requirement in together) for offer in offers)

    def lacking(kind: str) -> list[str]:
        return sorted(
            each.removeprefix(kind) for each in required if each.startswith(kind) and not is_met(each)
        )

    if tools := lacking("tool:"):
        return UnknownTool(f"no worker of this model has a tool named {tools[0]!r}", field="plugins")
    if not is_met(*(each for each in required if each.startswith("tool:"))):
        return UnknownTool("no one worker of this model has all of these tools", field="plugins")
    if media := lacking("media:"):
        return UnsupportedOption(f"no worker of this model takes {media[0]}s", field="input")
    if added := [name.partition(":")[2] for name in lacking("")]:
        problem = f"this model's workers need upgrading before a request can use {', '.join(added)}"
        return UnsupportedOption(problem, field=added[0] if added[0] in {*OPTION_NAMES, "secrets"} else None)
    return UnsupportedOption(f"no one worker of this model has all of these: {', '.join(sorted(required))}")


def _digest(requirement: str) -> str:
    """A tool's is hexadecimal, as in the first release. No tool's name can give another kind's."""
    kind, _, name = requirement.partition(":")
    return (digest(name) if kind == "tool" else "x" + digest(requirement))[:REQUIREMENT_LENGTH]
