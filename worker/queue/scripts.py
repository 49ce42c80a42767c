"""Loads the Lua scripts. Each is safe to send twice."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Self

# Work that was accepted must be able to finish, or a full Redis could never empty.
_EVEN_WHEN_FULL = "#!lua flags=allow-oom\n"


@dataclass(frozen=True)
class Script:
    source: str

    @classmethod
    def load(cls, *parts: str, when_full: bool = True) -> Self:
        folder = files(__package__) / "lua"
        body = "".join((folder / f"{part}.lua").read_text(encoding="utf-8") for part in parts)
        return cls(_EVEN_WHEN_FULL + body if when_full else body)

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    @cached_property
    def without_flags(self) -> "Script":
        return Script(self.source.removeprefix(_EVEN_WHEN_FULL))


SUBMIT = Script.load("common", "submit", when_full=False)
CLAIM = Script.load("common", "claim")
APPEND = Script.load("common", "append")
HEARTBEAT = Script.load("common", "heartbeat")
LEAVE = Script.load("common", "leave")
END = Script.load("common", "end")
CHECK = Script.load("common", "check")
TAKE_FINISHED = Script.load("common", "take_finished")
DIRECTORY = Script.load("directory")
