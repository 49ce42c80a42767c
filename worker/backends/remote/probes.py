"""Asks a server about itself, through routes that do no work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from worker.backends.remote.values import Json, version_in
from worker.errors import BackendError, BackendUnavailable
from worker.net.http import HttpClient, read_json

PROBE_TIMEOUT = 10.0
MAX_DOCUMENT_BYTES = 16 * 2**20

PROBE_ROUTES = {
    "tgi": ("/info", "max_total_tokens"),
    "lightllm": ("/get_model_name", "model_name"),
    "gradio": ("/config", "dependencies"),
    "ollama": ("/api/version", "version"),
    "webui": ("/v1/internal/health", "status"),
}
"""By the name of a backend or a dialect: a route that only that server has, and a field of its answer."""


@asynccontextmanager
async def probing() -> AsyncIterator[None]:
    """Limits the time for a round of probes. Any failure of the server becomes `BackendUnavailable`."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            yield
    except TimeoutError:
        raise BackendUnavailable(f"The model server did not answer within {PROBE_TIMEOUT:g} s.") from None
    except BackendError as error:
        raise BackendUnavailable(str(error)) from None


async def read_document(http: HttpClient, route: str, body: Json | None = None) -> tuple[int, Json]:
    """The status of a GET, or of a POST of `body`, and its JSON object, which is empty unless that is 200.

    Raises `BackendError` if the server says to try later.
    """
    async with http.request("GET" if body is None else "POST", route, body) as response:
        # A body that was read leaves the connection open for the next probe.
        document = await read_json(response, most=MAX_DOCUMENT_BYTES)
    if response.status in (429, 502, 503, 504):
        raise http.status_error(response)
    return response.status, document if response.status == 200 and isinstance(document, dict) else {}


class TgiLinkProbe:
    """Finds out whether a TGI takes `![](URL)` in a prompt for an image, which it would then download.

    Its `/info` does not always say. But with such a model it refuses to tokenize a link that has no URL.
    """

    def __init__(self) -> None:
        self.may_fetch = True
        self._asked_about: object = None

    async def update(self, http: HttpClient, info: Json) -> None:
        """Ask once for each model and version. Before 2.1, it may pass the probe and still fetch."""
        about = info.get("model_id"), version_in(info)
        if about == self._asked_about:
            return
        self.may_fetch = True
        if version_in(info) >= (2, 1):
            async with http.request("POST", "/tokenize", {"inputs": "![](none)"}) as response:
                tokens = await read_json(response)
            self.may_fetch = not (response.status == 200 and isinstance(tokens, list))
        self._asked_about = about
