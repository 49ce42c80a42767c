"""The names of keys, channels and replies."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from redis.crc import key_slot

from worker.errors import ReplyNotFound

FORMAT = "cw1"
"""Starts every key and channel. Its number is the format version."""
QUEUES_CHANNEL = f"{FORMAT}:queues"
DEFAULT_RETENTION = 3600.0

# In the order in which lua/common.lua names them.
_QUEUE_KEYS = (
    *("jobs", "waiting", "suspects", "held", "turns"),
    *("workers", "roster", "missing", "state", "finished", "poisoned", "lines", "tenants", "idle"),
    "deadlines",
)
_TAG_LENGTH = 12
_REPLY_ID = re.compile(rf"([0-9a-f]{{{_TAG_LENGTH}}})-[0-9a-f]{{32}}")
_WORKER_ID_LENGTH = 10
ATTEMPT_ID_LENGTH = 20
_TOOL_LENGTH = 12


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def tool_set(names: Iterable[str]) -> str:
    """Tool names in the form that scripts compare."""
    return "".join(sorted({digest(name)[:_TOOL_LENGTH] + "," for name in names})) or "-"


def new_worker_id() -> str:
    return secrets.token_hex(_WORKER_ID_LENGTH // 2)


def new_attempt_id(worker_id: str) -> str:
    """The fencing token of one claim."""
    return worker_id + secrets.token_hex((ATTEMPT_ID_LENGTH - _WORKER_ID_LENGTH) // 2)


def worker_of(attempt_id: str) -> str | None:
    """`None` for an entry that the queue itself wrote."""
    return attempt_id[:_WORKER_ID_LENGTH] if len(attempt_id) == ATTEMPT_ID_LENGTH else None


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


@dataclass(frozen=True)
class Queue:
    """All of a queue's keys share one hash tag, so it lives on one shard."""

    tag: str

    @classmethod
    def of_model(cls, name: str) -> Self:
        return cls(digest(name)[:_TAG_LENGTH])

    @classmethod
    def of_reply(cls, reply_id: str) -> Self:
        if (match := _REPLY_ID.fullmatch(reply_id)) is None:
            raise ReplyNotFound("That is not the id of a reply.")
        return cls(match[1])

    @classmethod
    def of_key(cls, key: str) -> Self:
        return cls(key[key.index("{") + 1 : key.index("}")])

    @cached_property
    def prefix(self) -> str:
        return f"{FORMAT}:{{{self.tag}}}:"

    @cached_property
    def slot(self) -> int:
        return key_slot(self.prefix.encode())

    @cached_property
    def keys(self) -> list[str]:
        return [self.prefix + name for name in _QUEUE_KEYS]

    def new_reply_id(self, tenant: str, idempotency_key: str | None) -> str:
        """The id names its queue, so that it alone is enough to follow the reply."""
        name = secrets.token_hex(16) if idempotency_key is None else digest(tenant, idempotency_key)
        return f"{self.tag}-{name}"

    def reply_keys(self, reply_id: str) -> tuple[str, str]:
        return f"{self.prefix}reply:{reply_id}", self.log_key(reply_id)

    def log_key(self, reply_id: str) -> str:
        return f"{self.prefix}log:{reply_id}"

    def channel(self, name: str) -> str:
        return self.prefix + name


class _Directory(Queue):
    """The one key that belongs to no queue. It lists the models that are being served."""

    @cached_property
    def keys(self) -> list[str]:
        return [self.prefix + "models"]


DIRECTORY = _Directory("directory")


def any_queue_key(name: str) -> str:
    """A SCAN pattern."""
    return Queue("*").prefix + name
