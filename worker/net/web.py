"""HTTP to servers that we do not trust. Those of OpenAPI plugins, and of callers' image URLs."""

import asyncio
import errno
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from worker._util.threads import in_thread
from worker.errors import ToolError
from worker.net.policy import Policy, origin_of

CONNECT_TIMEOUT = 10.0
MAX_REDIRECTS = 5
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_MAY_HAVE_RUN = "The request may have taken effect."
_CHARSETS = ("iso-8859-1", "iso-8859-15", "windows-1252", "utf-16", "shift_jis", "euc-kr", "gbk", "big5")


class AddressRefused(ToolError):
    """The policy does not allow the address that a URL resolves to."""

    default_message = "Its address is private, and is not allowed."


class BrokeOff(ToolError):
    """The connection failed after the request was sent."""

    default_message = f"The server broke off its answer. {_MAY_HAVE_RUN}"


@dataclass(frozen=True, kw_only=True)
class Site:
    """An origin that the operator named. It may be private, and it alone gets these credentials."""

    url: URL
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    query: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class WebRequest:
    """A request before any credentials are added."""

    url: URL
    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None


@dataclass(frozen=True, kw_only=True)
class WebResponse:
    """A response, with as much of its body as the limit allowed."""

    url: URL
    status: int
    content_type: str
    charset: str | None
    body: bytes
    is_cut: bool

    @property
    def text(self) -> str:
        # A server may name any codec, and some of Python's are slow or no character sets at all.
        charset = (self.charset or "").lower()
        return self.body.decode(charset if charset in _CHARSETS else "utf-8-sig", errors="replace")


class Web:
    """An HTTP client that connects only where the policy allows.

    The caller owns the timeout. No message raised from here names an address or holds a credential.
    """

    def __init__(self, policy: Policy, resolver: AbstractResolver | None = None) -> None:
        self.policy = policy
        self.reading = asyncio.Lock()
        """Held while a description is read. Several threads at once would starve the event loop."""
        resolver = resolver or _Resolver()
        # Two pools, so that a connection made for the operator is never reused for anyone else.
        self._guarded = _session(resolver, self._guarded_socket)
        self._unguarded = _session(resolver, None)

    async def close(self) -> None:
        await self._guarded.close()
        await self._unguarded.close()

    async def send(
        self,
        request: WebRequest,
        *,
        max_bytes: int,
        sites: tuple[Site, ...] = (),
        permits: Callable[[URL], bool] = lambda url: True,
    ) -> WebResponse:
        """Send a request, and follow its redirects with the same checks. Raises `ToolError`."""
        was_taken = False
        try:
            for _ in range(MAX_REDIRECTS + 1):
                url = request.url
                if url.scheme not in ("http", "https") or not url.host:
                    raise ToolError("Only http and https URLs can be used.")
                if not permits(url):
                    raise ToolError("Its URL is not allowed.")
                site = _site_at(url, sites)
                response, location = await self._send_once(request, site, max_bytes)
                if location is None:
                    return response
                was_taken |= request.method not in SAFE_METHODS and response.status in (302, 303)
                request = _redirected(request, response.status, join(url, location))
                if origin_of(request.url) != origin_of(url):
                    # For good: a stranger who redirects back must not choose what our credentials do.
                    site_there = _site_at(request.url, sites)
                    sites = (Site(url=site_there.url),) if site_there else ()
                    kept = {name: value for name, value in request.headers.items() if name == "Content-Type"}
                    url = request.url.without_query_params(*site.query) if site else request.url
                    request = replace(request, url=url, headers=kept)
            raise ToolError("The server redirects too often.")
        except ToolError:
            if was_taken:  # Told only that a server is out of reach, the model would make the change again.
                raise ToolError(f"Its redirect cannot be followed. {_MAY_HAVE_RUN}") from None
            raise

    async def _send_once(
        self, request: WebRequest, site: Site | None, max_bytes: int
    ) -> tuple[WebResponse, str | None]:
        """The response to one request, and where it redirects to."""
        url, headers = request.url.with_user(None), dict(request.headers)
        if site is not None:
            url = url.update_query(site.query) if site.query else url
            headers |= site.headers
        try:
            async with (self._unguarded if site else self._guarded).request(
                request.method, url, headers=headers, data=request.body, allow_redirects=False
            ) as answer:
                is_redirect = answer.status in (301, 302, 303, 307, 308)
                location = answer.headers.get("Location") if is_redirect else None
                body = bytearray()
                while location is None and len(body) <= max_bytes and not answer.content.at_eof():
                    body += await answer.content.read(2**16)
                return WebResponse(
                    url=request.url,
                    status=answer.status,
                    content_type=answer.content_type,
                    charset=answer.charset,
                    body=bytes(body[:max_bytes]),
                    is_cut=len(body) > max_bytes,
                ), location
        except aiohttp.ClientSSLError:
            raise ToolError("No secure connection to the server could be made.") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if getattr(error, "errno", None) == errno.EACCES:
                raise AddressRefused from None
            raise ToolError("The server cannot be reached.") from None
        except ValueError:
            raise ToolError("The URL or a header is not valid.") from None
        except (aiohttp.ClientError, OSError):
            raise BrokeOff from None

    def _guarded_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        """A socket for an allowed address. The check comes after DNS, so no later answer can change it."""
        family, kind, protocol, _, (host, *_) = address
        if not self.policy.allows_address(str(host)):
            raise OSError(errno.EACCES, "not allowed")
        return socket.socket(family, kind, protocol)


class _Resolver(AbstractResolver):
    """Looks each name up on its own thread, since a slow name server could hold all of the event loop's."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await in_thread(partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM))
        return [
            ResolveResult(hostname=host, host=str(address), port=port, family=kind, proto=protocol, flags=0)
            for kind, _, protocol, _, (address, *_) in found
        ]

    async def close(self) -> None:
        pass


def join(base: URL, reference: str) -> URL:
    """Resolve a reference against a base URL. Raises `ToolError`."""
    try:
        url = base.join(URL(reference.strip()))
        _ = url.host  # A bad international name fails only when it is decoded.
    except ValueError:
        raise ToolError("It names a URL that is not valid.") from None
    return url


def _site_at(url: URL, sites: tuple[Site, ...]) -> Site | None:
    return next((site for site in sites if origin_of(site.url) == origin_of(url)), None)


def _session(resolver: AbstractResolver, sockets: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
    # One slow server could use up a limit on connections, and end users' names would fill a DNS cache.
    connector = aiohttp.TCPConnector(resolver=resolver, socket_factory=sockets, limit=0, use_dns_cache=False)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
        headers={"User-Agent": "chat-worker"},
        middlewares=[_at_most_once],
    )


async def _at_most_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A middleware that keeps aiohttp from sending a PUT or DELETE again when its connection drops."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if request.method in SAFE_METHODS or isinstance(error, aiohttp.ClientConnectorError):
            raise
        raise BrokeOff from None


def _redirected(request: WebRequest, status: int, url: URL) -> WebRequest:
    if request.url.scheme == "https" and url.scheme == "http":
        raise ToolError("The server redirects from https to http.")
    if status in (307, 308) or request.method in SAFE_METHODS:
        return replace(request, url=url)
    if status != 303 and (status, request.method) != (302, "POST"):
        # A GET in its place would answer 200, and the model would think that the change was made.
        raise ToolError(f"HTTP {status}: a redirect that this request cannot follow.")
    return WebRequest(url=url)
