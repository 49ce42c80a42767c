"""A loopback TCP proxy that puts its target a given round trip away."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def distant(target_port, round_trip):
    """The port of a proxy that delays each direction by half of `round_trip` seconds."""
    writers = set()

    async def carry(reader, writer):
        loop, parcels = asyncio.get_running_loop(), asyncio.Queue()

        async def deliver():
            while True:
                due, data = await parcels.get()
                await asyncio.sleep(due - loop.time())
                if not data or writer.is_closing():
                    return writer.close()
                writer.write(data)

        delivering = asyncio.create_task(deliver())
        with suppress(ConnectionError):
            while data := await reader.read(2**18):
                parcels.put_nowait((loop.time() + round_trip / 2, data))
        parcels.put_nowait((loop.time() + round_trip / 2, b""))
        await delivering

    async def relay(client_reader, client):
        server_reader, server = await asyncio.open_connection("127.0.0.1", target_port)
        writers.update((client, server))
        with suppress(asyncio.CancelledError):  # The loop is closing.
            await asyncio.gather(carry(client_reader, server), carry(server_reader, client))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        try:
            yield proxy.sockets[0].getsockname()[1]
        finally:
            for writer in writers:
                writer.close()
