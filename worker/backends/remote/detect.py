"""Finds out which kind of server is at a URL."""

import asyncio
from contextlib import suppress

from loguru import logger

from worker.backends.base import BackendOptions
from worker.backends.remote.address import Address, locate
from worker.backends.remote.probes import PROBE_ROUTES, probing, read_document
from worker.errors import BackendUnavailable, ConfigError
from worker.net.http import HttpClient


async def detect_kind(options: BackendOptions) -> str:
    """The kind of the first server to show it. All are taken to be of that kind.

    Raises `BackendUnavailable` while the servers are down or loading, and otherwise `ConfigError`.
    """
    probes = [asyncio.create_task(_kind_at(url, options)) for url in options.urls]
    try:
        for probe in asyncio.as_completed(probes):
            with suppress(BackendUnavailable, ConfigError):
                return await probe
    finally:
        for task in probes:
            task.cancel()
        outcomes = await asyncio.gather(*probes, return_exceptions=True)
    problems = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    raise next((problem for problem in problems if isinstance(problem, ConfigError)), problems[0])


async def _kind_at(url: str, options: BackendOptions) -> str:
    address = locate(url, options)
    http = HttpClient(address.endpoint)
    try:
        async with probing():
            kind = await _probe(http, address, options.route)
    finally:
        await http.close()
    logger.info("Found a server for --backend {} at {}.", kind, str(address.endpoint).rstrip("/"))
    return kind


async def _probe(http: HttpClient, address: Address, route: str | None) -> str:
    if address.names_openai:
        await read_document(http, f"{address.openai_prefix}/models")  # Raises while the server is down.
        return "openai"
    # OpenAI's API comes last, because TGI and LightLLM serve it too, with fewer options.
    routes = {kind: PROBE_ROUTES[kind] for kind in ("tgi", "lightllm", "gradio")}
    statuses = set()
    for kind, (path, field) in (routes | {"openai": ("/v1/models", "data")}).items():
        status, document = await read_document(http, path)
        if field in document:
            return kind
        statuses.add(status)

    # Look-alikes have only the route that generates. It refuses an empty request without work.
    for path in [route] if route else ["/generate_stream", "/v1/chat/completions"]:
        async with http.request("POST", path, {}) as response:
            if response.status in (400, 422):
                return "openai" if path.endswith("completions") else "tgi"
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
