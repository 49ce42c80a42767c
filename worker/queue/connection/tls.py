"""TLS to servers that a Sentinel or a cluster names by their IP address."""

from collections.abc import Mapping
from ssl import SSLCertVerificationError
from typing import Any

from redis.asyncio.connection import SSLConnection


class DiscoveredTlsConnection(SSLConnection):
    """Takes a certificate for the server's own address, or else for `seed_name`, the host in the URL.

    A managed service's certificate has only the name under which it was first reached.
    """

    def __init__(self, *, seed_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._seed_name = seed_name
        self._server_name = self.host

    async def _connect(self) -> None:
        self._server_name = self.host
        try:
            await super()._connect()  # type: ignore[no-untyped-call]
        except SSLCertVerificationError:
            self._server_name = self._seed_name
            await super()._connect()  # type: ignore[no-untyped-call]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._server_name}
