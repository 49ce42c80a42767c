"""Tries an Open-Assistant server's address and key for `chat-worker doctor`, without becoming its worker."""

import asyncio
import json
from contextlib import suppress

from websockets.exceptions import ConnectionClosed

from worker.coordinators.oasst.connection import REFUSALS
from worker.coordinators.oasst.coordinator import Disconnected, OasstCoordinator
from worker.coordinators.oasst.model_configs import MODEL_CONFIGS
from worker.errors import ConfigError

REFUSAL_WAIT = 2.0


class KeyTrial(OasstCoordinator):
    """A coordinator that connects as a worker does, but sends no handshake.

    The server refuses a key before the handshake, and sends work only after it.
    """

    def __init__(self, url: str, key: str) -> None:
        super().__init__(url, key=key, model_config=MODEL_CONFIGS["_lorem"], concurrency=1)

    async def check(self) -> None:
        """Tries the address and the key, and raises `ConfigError` if either is refused.

        Nothing confirms a good key, so a short silence counts as success.
        """
        try:
            socket = await self._connect()
        except Disconnected as problem:
            raise ConfigError(f"{self._server} {problem}: check --coordinator (BACKEND_URL).") from None
        try:
            frame = None
            with suppress(ConnectionClosed, ValueError):
                frame = json.loads(await asyncio.wait_for(socket.recv(), REFUSAL_WAIT))
        except TimeoutError:
            await socket.close()
            return
        finally:
            socket.transport.abort()  # After a refusal the server answers no close frame.
        match frame:
            case {"request_type": str(kind)} if kind in REFUSALS:
                refusal = REFUSALS[kind].value
            case _:
                refusal = "did not wait for a handshake: check --coordinator (BACKEND_URL)"
        raise ConfigError(f"{self._server} {refusal}.")
