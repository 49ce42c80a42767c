"""Loads the Lua scripts. Each runs after lua/common.lua, and is safe to send twice."""

import hashlib
from importlib.resources import files


class Script:
    def __init__(self, name: str, *, when_full: bool = True) -> None:
        folder = files(__package__) / "lua"
        # Work that was accepted must be able to finish, or a full Redis could never empty.
        flags = "#!lua flags=allow-oom\n" if when_full else ""
        self.source = flags + "".join((folder / f"{part}.lua").read_text() for part in ("common", name))
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


SUBMIT = Script("submit", when_full=False)
CLAIM = Script("claim")
APPEND = Script("append")
TEND = Script("tend")
LEAVE = Script("leave")
END = Script("end")
CHECK = Script("check")
TAKE_FINISHED = Script("take_finished")
