"""How a gateway is set up."""

from collections.abc import Sequence

from worker.gateway.auth import ApiKey
from worker.settings.gateway import GatewaySettings, HttpSettings

DEFAULT_MAX_BODY_BYTES = 64 * 2**20
DEFAULT_MAX_TEXT_BYTES = 4 * 2**20


class GatewayOptions(HttpSettings, GatewaySettings):
    """The operator's settings for a gateway, and the timeouts that have no flag. Times are in seconds.

    A field with the name of a setting gets that setting's value.
    """

    port: int = 8000
    keys: Sequence[ApiKey] = ()
    model: str | None = None
    max_context: int | None = None
    body_timeout: float = 60.0
    room_timeout: float = 30.0
    """How long a large request waits for room in the `BodyRoom`."""
    fetch_timeout: float = 30.0
    """How long the image URLs of one request may take together."""
    header_delay: float = 2.0
    """How long a stream's status line waits for the first event, so that a refusal gets its own status."""
    heartbeat: float = 15.0
    reader_timeout: float = 120.0
    """How long a reader may take nothing before it is dropped."""
    outage_timeout: float = 60.0
    """How long an open reply is waited for while Redis is away."""

    @property
    def max_body_bytes(self) -> int:
        return self.max_body or DEFAULT_MAX_BODY_BYTES

    @property
    def max_text_bytes(self) -> int:
        """The limit for what a body has besides its images and files."""
        return self.max_body or DEFAULT_MAX_TEXT_BYTES
