"""How a gateway is set up, and the limits that are the same for all."""

from collections.abc import Sequence
from dataclasses import dataclass

from worker.gateway.auth import ApiKey

MAX_MESSAGES = 4096
MAX_COPIES = 32
"""Replies for one request, from `n`, `best_of` and a list of prompts."""
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 200_000
MAX_JSON_FIELDS = 8192
"""In one object. Validation reports every bad field, which takes long for many."""


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    """Times are in seconds."""

    host: str = "127.0.0.1"
    port: int = 8000
    keys: Sequence[ApiKey] = ()
    allow_anonymous: bool = False
    cors_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    model: str | None = None
    queues: Sequence[str] = ()
    max_body: int = 4 * 2**20
    max_context: int | None = None
    shutdown_timeout: float = 25.0
    body_timeout: float = 60.0
    header_delay: float = 2.0
    """How long a stream's status line waits for the first event, so that a refusal gets its own status."""
    heartbeat: float = 15.0
    reader_timeout: float = 120.0
    """How long a reader may take nothing before it is dropped."""
    outage_timeout: float = 60.0
    """How long an open reply is waited for while Redis is away."""
