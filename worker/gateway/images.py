"""Turns the images and files of a request, in any API, into the parts that are stored.

An API's parser notes each as an `Attachment`. `Intake` then has a `MediaLoader` fetch and check them. So no
URL is ever stored, and none reaches a model server.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from yarl import URL

from worker._util.together import run_together
from worker.errors import InvalidRequest, ToolError
from worker.gateway.options import GatewayOptions
from worker.net.policy import Policy
from worker.net.web import Web, WebRequest, join
from worker.protocol import MAX_PART_BYTES, MediaPart
from worker.protocol.attachments import (
    MAX_CHAT_BYTES,
    Attachment,
    AttachmentLoader,
    too_large,
    too_large_together,
)

MAX_FETCHES_AT_ONCE = 4
"""The limit for one request."""
EXPECTED_FETCH_BYTES = 3 * 2**20
"""The room that a request needs for each of those before it knows their sizes."""


class MediaLoader:
    """Fetches and checks attachments, for all of a gateway's requests. Raises `ConfigError`."""

    def __init__(self, options: GatewayOptions) -> None:
        self._policy = Policy(options.allow_image_url, options.allow_image_network, subject="image")
        self._web = Web(self._policy) if self._policy.allows_some_url else None
        self._timeout = options.fetch_timeout
        # One thread, since the largest image takes 500 MB while it is decoded.
        self._threads = ThreadPoolExecutor(1, "images")

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._web is not None:
            await self._web.close()

    async def load(
        self, attachments: Sequence[Attachment], hold: Callable[[int], Awaitable[None]]
    ) -> dict[Attachment, MediaPart]:
        """The part for each of one chat's attachments. Raises `InvalidRequest`.

        `hold` makes room for so many more bytes. No URL is fetched unless all are allowed.
        """
        urls = {it: self._allowed_url(it) for it in attachments if it.is_link}
        expected = min(len(urls), MAX_FETCHES_AT_ONCE) * EXPECTED_FETCH_BYTES
        await hold(expected)
        fetched = await self._fetch_all(urls)
        await hold(max(sum(len(it.source) for it in fetched.values()) - expected, 0))
        loader, loop = AttachmentLoader(), asyncio.get_running_loop()
        # One at a time, so that a chat with hundreds lets other requests take turns.
        return {
            it: await loop.run_in_executor(self._threads, loader.load, fetched.pop(it, it))
            for it in attachments
        }

    async def _fetch_all(self, urls: dict[Attachment, URL]) -> dict[Attachment, Attachment]:
        """Each link's attachment with its bytes."""
        links = list(urls)
        fetched: dict[Attachment, Attachment] = {}
        places = asyncio.Semaphore(MAX_FETCHES_AT_ONCE)

        async def fetch(link: Attachment) -> None:
            async with places:
                fetched[link] = await self._fetch(link, urls[link])
            if sum(len(it.source) for it in fetched.values()) > MAX_CHAT_BYTES:
                raise too_large_together(link.field)

        try:
            async with asyncio.timeout(self._timeout):
                await run_together(map(fetch, links))
        except TimeoutError:
            late = next((link for link in links if link not in fetched), links[-1])
            raise _not_fetched(late, f"It did not arrive within {self._timeout:g} s.") from None
        return fetched

    def _allowed_url(self, link: Attachment) -> URL:
        try:
            url = join(URL(), str(link.source))
        except ToolError:
            raise InvalidRequest("it is not a valid URL", field=link.field) from None
        if not self._policy.allows_url(url):
            problem = "this gateway does not fetch that URL (--allow-image-url). Send the data, in base64"
            raise InvalidRequest(problem, field=link.field)
        return url

    async def _fetch(self, link: Attachment, url: URL) -> Attachment:
        assert self._web is not None
        try:
            response = await self._web.send(
                WebRequest(url=url), max_bytes=MAX_PART_BYTES, permits=self._policy.allows_url
            )
        except ToolError as error:
            raise _not_fetched(link, str(error)) from None
        if response.status != 200:
            raise _not_fetched(link, f"Its server answered HTTP {response.status}.")
        if response.is_cut:
            raise too_large(link)
        filename, media_type = link.filename or url.name, link.media_type or response.content_type
        return replace(link, source=response.body, filename=filename, media_type=media_type)


def _not_fetched(link: Attachment, reason: str) -> InvalidRequest:
    return InvalidRequest(f"the {link.kind} cannot be fetched. {reason}", field=link.field)
