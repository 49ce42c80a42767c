"""A loopback TCP proxy that can fail as a network does."""

import asyncio
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self.answers_lost = 0
        self._target_port = target_port
        self._is_cut = False
        self._doomed = None
        self._writers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        self.cut()

    def cut(self):
        """Close every connection, and each new one until `mend`."""
        self._is_cut = True
        for writer in self._writers:
            writer.close()

    def mend(self):
        self._is_cut = False

    def lose_answer_to(self, marker, *, and_cut=False):
        """The next request with these bytes that succeeds has its connection closed, unanswered."""
        self._doomed, self._then_cuts = marker, and_cut

    async def _relay(self, client_reader, client):
        if self._is_cut:
            client.close()
            return
        server_reader, server = await asyncio.open_connection("127.0.0.1", self._target_port)
        self._writers |= {client, server}
        last_request = b""

        async def requests():
            nonlocal last_request
            while last_request := await client_reader.read(65536):
                server.write(last_request)

        async def answers():
            while data := await server_reader.read(65536):
                if self._doomed and self._doomed in last_request and not data.startswith(b"-"):
                    self._doomed, self.answers_lost = None, self.answers_lost + 1
                    if self._then_cuts:
                        self.cut()
                    return
                client.write(data)

        async def pump(direction):
            with suppress(ConnectionError):
                await direction()
            client.close()
            server.close()

        await asyncio.gather(pump(requests), pump(answers))
