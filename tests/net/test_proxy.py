import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest
from yarl import URL

from harness.tgi_server import TgiServer
from tests.backends.helpers import collect, connect
from worker.errors import BackendUnavailable, ConfigError
from worker.net.proxy import proxy_for


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@asynccontextmanager
async def proxy_to(server):
    """A proxy that reaches only this server, and refuses tunnels. Yields its URL and all that it was sent."""
    heard = bytearray()

    async def pipe(reader, writer, record):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(2**16):
                record += data
                writer.write(data)

    async def join(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        heard.extend(head)
        if head.startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            writer.close()
            return
        answers, requests = await asyncio.open_connection("127.0.0.1", server.port)
        requests.write(head)
        await asyncio.gather(pipe(reader, requests, heard), pipe(answers, writer, bytearray()))

    with closing(await asyncio.start_server(join, "127.0.0.1", 0)) as listener:
        yield f"http://me:pass@127.0.0.1:{listener.sockets[0].getsockname()[1]}", heard


@pytest.mark.parametrize(("no_proxy", "is_used"), [("", True), ("other,127.0.0.1", False)])
async def test_a_model_server_is_reached_through_the_proxy_unless_it_is_exempt(
    monkeypatch, no_proxy, is_used
):
    async with TgiServer(key="s3cret") as server, proxy_to(server) as (url, heard):
        monkeypatch.setenv("HTTP_PROXY", url)
        monkeypatch.setenv("NO_PROXY", no_proxy)
        async with connect("tgi", server.url, key="s3cret") as backend:
            assert (await collect(backend))[-1].is_end
    assert (f"POST {server.url}/generate_stream".encode() in heard) == is_used
    assert (b"Proxy-Authorization: Basic bWU6cGFzcw==" in heard) == is_used


async def test_a_tunnels_proxy_is_not_shown_the_servers_credentials(monkeypatch):
    async with TgiServer() as server, proxy_to(server) as (url, heard):
        monkeypatch.setenv("HTTPS_PROXY", url)
        secrets = {"key": "s3cret", "headers": {"X-Key": "s3cret"}}
        async with connect("tgi", server.url.replace("http", "https"), **secrets) as backend:
            with pytest.raises(BackendUnavailable, match="its proxy refused"):
                await backend.ready()
    assert heard.startswith(b"CONNECT")
    assert b"s3cret" not in heard


@pytest.mark.parametrize(
    ("no_proxy", "is_used"),
    [("*", False), ("127.0.0.0/8", False), ("127.0.0.1:8", False), ("127.0.0.1:9, ::1/128, a.test", True)],
)
def test_no_proxy_takes_hosts_ports_and_ranges(monkeypatch, no_proxy, is_used):
    monkeypatch.setenv("http_proxy", "localhost:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert proxy_for(URL("http://127.0.0.1:8")) == (URL("http://localhost:3128") if is_used else None)


def test_a_proxy_of_another_kind_is_refused_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "socks5://me:s3cret@localhost")
    with pytest.raises(ConfigError, match="HTTP_PROXY") as caught:
        proxy_for(URL("http://127.0.0.1:8"))
    assert "s3cret" not in str(caught.value)
