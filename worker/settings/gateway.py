"""The settings of the HTTP servers, and of `up`."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from worker.settings.base import Bytes, Count, Group, Items, Seconds


def _host_name(host: str) -> str:
    try:
        return host.encode("idna").decode()
    except UnicodeError:
        raise ValueError("write an IP address or a host name") from None


def _model_pairs(value: Any) -> Any:
    """Reads `MODEL=OTHER`. Unlike in `Pairs`, a colon belongs to the name, as in `llama3:8b`."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith(("[", "{")) else value.splitlines()
    if not isinstance(value, list):
        return value
    pairs: dict[str, str] = {}
    for text in filter(str.strip, re.split("[,\n]", ",".join(map(str, value)))):
        names = [name.strip() for name in text.split("=")]
        if len(names) != 2 or not all(names):
            raise ValueError("write MODEL=OTHER")
        if pairs.setdefault(names[0], names[1]) != names[1]:
            raise ValueError("a model has one fallback. For a second, write A=B and B=C")
    return pairs


def _none_to_itself(fallbacks: dict[str, str]) -> dict[str, str]:
    if any(model == other for model, other in fallbacks.items()):
        raise ValueError("a model cannot be its own fallback")
    return fallbacks


_ModelName = Annotated[str, Field(min_length=1, max_length=256)]
_Fallbacks = Annotated[
    dict[_ModelName, _ModelName], BeforeValidator(_model_pairs), AfterValidator(_none_to_itself)
]


class HttpSettings(Group, title="HTTP"):
    """Where a gateway, or a worker's probe routes, listen."""

    host: Annotated[str, AfterValidator(_host_name)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port to listen on; 0 picks a free one. A worker serves /health, /ready and /metrics only if it
    is given. A gateway takes 8000."""


class GatewaySettings(Group, title="Gateway"):
    """Who may call a gateway, and its limits. `GatewayOptions` inherits these fields."""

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
    default_max_tokens: Count | None = None
    """The most tokens in the reply to a chat that sets no limit. By default, what the context allows."""
    default_deadline: Seconds | None = None
    """Seconds after which a reply fails, unless its request has a deadline."""
    max_wait: Seconds | None = None
    """Seconds for which a job may wait to start, unless its request has a max_wait."""
    fallback: _Fallbacks = Field({})
    """MODEL=OTHER: the model that answers when the first is down, full or past max_wait. Repeatable."""
    response_retention: Seconds | None = None
    """Seconds for which Redis keeps a stored response of /v1/responses, if that is to be longer than the
    workers' --retention."""
    max_body: Bytes | None = None
    """The largest request body, such as 16MiB. By default 64MiB, of which all but 4MiB must be images or
    files."""
    allow_image_url: Items = Field([])
    """Fetch the images and files that requests name by a URL under this one, or by any with *. Repeatable."""
    allow_image_network: Items = Field([])
    """A private address or network, such as 10.1.0.0/16, that those may be fetched from. Repeatable."""
    shutdown_timeout: Annotated[float, Field(gt=0, le=86400)] = 25.0
    """Seconds that a stopping gateway gives to the requests that cannot move to another."""


class FleetSettings(Group, title="Work"):
    """The size of the fleet that `up` starts."""

    workers: Annotated[Count, Field(le=256)] = 1
    """How many workers to start."""
