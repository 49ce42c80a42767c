"""The settings of the gateway, and of `up`."""

from typing import Annotated

from pydantic import Field

from worker.settings.base import Bytes, Count, Group, Items


class GatewaySettings(Group):
    """Gateway"""

    keys_file: str | None = None
    """A TOML file of API keys and their tenants."""
    allow_anonymous: bool = False
    """Listen beyond loopback without keys. Anyone who reaches the port can then use and see the fleet."""
    allowed_host: Items = Field([])
    """Without keys, a name that the gateway goes by, besides localhost and its addresses. Repeatable."""
    cors_origin: Items = Field([])
    """A site whose pages may call the gateway, such as https://chat.example.com. Repeatable."""
    queue: Items = Field([])
    """A model whose jobs wait while no worker serves it, as those of --model do. Repeatable."""
    max_waiting: Count = 10_000
    """How many jobs may wait in one queue before callers get 429."""
    max_body: Bytes = 4 * 2**20
    """The largest request body, such as 16MiB."""
    shutdown_timeout: Annotated[float, Field(gt=0, le=86400)] = 25.0
    """Seconds that a stopping gateway gives to the requests that cannot move to another."""


class FleetSettings(Group):
    """Work"""

    workers: Annotated[Count, Field(le=256)] = 1
    """How many workers to start."""
