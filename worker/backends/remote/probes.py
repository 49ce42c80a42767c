"""Asks a server about itself, through routes that do no work."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from worker.backends.remote.values import Json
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
