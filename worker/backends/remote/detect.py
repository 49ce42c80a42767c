"""Which kind of server is at a URL."""

import asyncio

from worker.backends.base import BackendOptions
from worker.backends.remote.address import Address, locate
from worker.backends.remote.base import READY_TIMEOUT, read_document
from worker.errors import BackendError, BackendUnavailable, ConfigError
from worker.net.http import HttpClient

# In this order, because the first two also serve OpenAI's routes, with fewer options.
_PROBE_ROUTES = (
    ("tgi", "/info", "max_total_tokens"),
    ("lightllm", "/get_model_name", "model_name"),
    ("gradio", "/config", "dependencies"),
)


async def detect_kind(url: str, options: BackendOptions) -> str:
    """Raises `BackendUnavailable` while the server is down or loading, and otherwise `ConfigError`."""
    address = locate(url, options)
    http = HttpClient(address.endpoint)
    try:
        async with asyncio.timeout(READY_TIMEOUT):
            return await _probe(http, address, options.route)
    except (BackendError, TimeoutError) as error:
        silence = f"The model server did not answer within {READY_TIMEOUT:g} s."
        raise BackendUnavailable(str(error) or silence) from None
    finally:
        await http.close()


async def _probe(http: HttpClient, address: Address, route: str | None) -> str:
    models = ("openai", f"{address.openai_prefix}/models", "data")
    statuses = set()
    for kind, path, field in (models,) if address.names_openai else (*_PROBE_ROUTES, models):
        status, document = await read_document(http, path)
        if field in document:
            return kind
        statuses.add(status)
    if address.names_openai:
        return "openai"

    # Look-alikes have only the route that generates. It refuses an empty request without work.
    for kind, path in (("tgi", "/generate_stream"), ("openai", "/v1/chat/completions")):
        if route:
            kind, path = "openai" if route.endswith("completions") else "tgi", route
        async with http.request("POST", path, {}) as response:
            if response.status in (400, 422):
                return kind
            statuses.add(response.status)

    if statuses & {401, 403}:
        advice = "it wants other credentials, so check --backend-key and --backend-header"
    elif any(300 <= status < 400 for status in statuses):
        advice = "it redirects, so give its final address"
    elif all(status >= 500 for status in statuses):
        raise BackendUnavailable("The model server is loading or unhealthy.")
    else:
        advice = "check --backend-url, or give --backend"
    raise ConfigError(f"No known kind of model server answers at {address.endpoint}: {advice}.")
