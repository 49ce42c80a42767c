"""Loads the Lua scripts, each behind a prelude that declares the names of layout.py."""

import hashlib
from functools import cache
from importlib.resources import files

from worker.queue import layout

_LIBRARY = ("common", "charges", "jobs", "pauses", "homes")


class Script:
    """A script as it is sent to Redis."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


@cache
def load(name: str, *, even_when_full: bool) -> Script:
    """The script of lua/NAME.lua. With `even_when_full`, Redis runs it beyond its `maxmemory`."""
    folder = files(__package__) / "lua"
    parts = [(folder / f"{part}.lua").read_text(encoding="utf-8") for part in (*_LIBRARY, name)]
    flags = ["#!lua flags=allow-oom"] if even_when_full else []
    return Script("\n".join([*flags, *_prelude(), *parts]))


def _prelude() -> list[str]:
    constants = {name: value for name, value in vars(layout).items() if name.isupper()}
    return [
        *(f"local {name} = {value!r}" for name, value in constants.items() if isinstance(value, str | int)),
        *(f"local {name} = KEYS[{index}]" for index, name in enumerate(layout.QUEUE_KEYS, 1)),
        f"local JOB_KEYS = {{{', '.join(layout.JOB_KEYS)}}}",
        f"local WORKER_KEYS = {{{', '.join(layout.WORKER_KEYS)}}}",
        f"local QUEUE_KEY_COUNT = {len(layout.QUEUE_KEYS)}",
    ]
