"""The names of keys, channels and replies, and the constants that Python and Lua share. No I/O.

scripts.py declares each key, and each constant that is a text or an integer, in Lua under the same name.
"""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from redis.crc import key_slot

from worker.errors import ReplyNotFound

FORMAT = "cw1"
"""Starts every key and channel. Its number is the format version."""
DEFAULT_LEASE = 5.0
DEFAULT_RETENTION = 3600.0

JobState = Literal["waiting", "running", "paused", "ended"]
"""In lua/jobs.lua, `state_of` tells a job's state and `move` changes it."""

JOB_KEYS = (
    "jobs",
    "waiting",
    "lines",
    "suspects",
    "held",
    "deadlines",
    "start_by",
    "turns",
    "tenants",
    "copies",
    "inputs",
    "paused",
    "paused_tenants",
    "wakeups",
)
"""A queue has these keys only while it has open jobs."""
WORKER_KEYS = ("workers", "roster", "missing", "idle", "state", "homes", "home_ends")
"""These last while there are jobs, and otherwise until the last lease ends."""
REPLY_KEY, LOG_KEY, OWNER_KEY, TURN_KEY = "reply:", "log:", "owner:", "turn:"
ADMITTING_KEY = "admitting:"
KEPT = "kept:"
"""Starts the name of the charge for a reply's attachment and summary, which can outlast its log."""
QUEUE_KEYS = (*JOB_KEYS, *WORKER_KEYS, "finished", "poisoned", "charges", "reviews", "withdrawn", "guarded")

NAMED = "n"
"""Starts the key of a conversation that its caller has named."""

QUEUES_CHANNEL = f"{FORMAT}:queues"
NEWS_CHANNEL, WORK_CHANNEL, WORKER_CHANNEL = "news", "work", "worker:"
WORKER_ID_LENGTH, ATTEMPT_ID_LENGTH, REQUIREMENT_LENGTH = 10, 20, 12
SUSPECT_AFTER = 2
"""A job that so many workers died with waits apart from the others, as a suspect."""
MAX_PAUSED_PER_TENANT = 10_000
"""Past so many paused replies in a queue, a tenant's requests to its users are denied at once."""
VERDICT = "verdict"
"""The kind of the log entry with which the queue ends a reply without its worker."""
CONSUMER = "reader"
"""The one name of all of a group's consumers. Finished replies are told apart by their idle time."""
STEM_LENGTH = 43
"""The ids of one request's copies have so many characters in common: all but the last two."""
FENCED, CLOSED = -1, -2
"""What an append answers where the worker no longer held the job, and where the append let it go."""

_TAG_LENGTH = 12
_REPLY_ID = re.compile(rf"([0-9a-f]{{{_TAG_LENGTH}}})-[0-9a-f]{{32}}")


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def new_worker_id() -> str:
    return secrets.token_hex(WORKER_ID_LENGTH // 2)


def worker_of(attempt_id: str) -> str | None:
    """The worker that made an attempt, or `None` for an entry that the queue itself wrote."""
    return attempt_id[:WORKER_ID_LENGTH] if len(attempt_id) == ATTEMPT_ID_LENGTH else None


@dataclass(frozen=True)
class Queue:
    """The names in one model's queue. All of its keys share a hash tag, so it lives on one shard."""

    tag: str

    @classmethod
    def of_model(cls, name: str) -> Self:
        return cls(digest(name)[:_TAG_LENGTH])

    @classmethod
    def of_reply(cls, reply_id: str) -> Self:
        match = _REPLY_ID.fullmatch(reply_id)
        if match is None:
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
        return [self.prefix + name for name in QUEUE_KEYS]

    def new_reply_id(self, tenant: str, idempotency_key: str | None) -> str:
        """An id that names its queue, so that it alone is enough to follow the reply."""
        name = secrets.token_hex(16) if idempotency_key is None else digest(tenant, idempotency_key)
        return f"{self.tag}-{name}"

    @staticmethod
    def copy_ids(reply_id: str, copies: int) -> list[str]:
        """The ids of up to 256 copies of a request, starting with its own."""
        stem, first = reply_id[:STEM_LENGTH], int(reply_id[STEM_LENGTH:], 16)
        return [f"{stem}{(first + index) % 256:02x}" for index in range(copies)]

    def reply_keys(self, reply_id: str) -> tuple[str, str]:
        return f"{self.prefix}{REPLY_KEY}{reply_id}", self.log_key(reply_id)

    def log_key(self, reply_id: str) -> str:
        return f"{self.prefix}{LOG_KEY}{reply_id}"

    def owner_key(self, reply_id: str) -> str:
        """The hash in which the copies of a request share its metadata, if that is large."""
        return f"{self.prefix}{OWNER_KEY}{reply_id[:STEM_LENGTH]}"


DIRECTORY = Queue("directory")
MODELS_KEY, SIZES_KEY = "models", "partitions"
"""The directory's keys. They list the models that are being served, and their numbers of partitions."""
