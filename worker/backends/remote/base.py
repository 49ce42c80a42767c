"""The base class of the backends for remote servers: set-up, health checks, `extra` and event streams."""

import re
import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from worker.backends.base import Backend, BackendOptions
from worker.backends.remote.address import locate
from worker.backends.remote.errors import COMMON_WORDING, fields_of, meanings, message_in, reported_error
from worker.backends.remote.probes import MAX_DOCUMENT_BYTES, probing
from worker.backends.remote.values import Json, malformed
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ChatWorkerError,
    ConfigError,
    InvalidRequest,
)
from worker.interface import BackendSettings, Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.net.http import HttpClient, Response, parse_json, read_json
from worker.net.sse import ServerSentEvent

DONE: Json = {}
"""Stands for the event `[DONE]`. Compare by identity."""


class RemoteSettings(BackendSettings, frozen=True):
    """The `--backend-option`s that every remote backend has."""

    allowed_extra: str | None = None
    """The only names that a job's `extra` may set, with commas between them."""


class StreamSettings(RemoteSettings, frozen=True):
    """Those of the backends that read server-sent events."""

    batch_interval: float | None = Field(None, ge=0, le=1)
    """Seconds between the reads of a busy server's streams. By default, the worker's `write_interval`."""


def _names(listing: str) -> set[str]:
    return set(re.findall(r"[^,\s]+", listing.lower())) - {"none"}


MediaKinds = Annotated[frozenset[Literal["image", "file"]], BeforeValidator(_names)]
"""The option `media`: what a server takes besides text, as names with commas between them, or `none`."""


class RemoteBackend(Backend):
    """A backend for one server. A subclass describes the server, and streams from it."""

    kind: ClassVar[str]
    reserved: ClassVar[frozenset[str]]
    """What no `extra` may set: the server's names for the prompt, the budget and the answer's form."""
    operator_only: ClassVar[frozenset[str]]
    """What a job's `extra` may not set, though the operator's may."""

    _wording = COMMON_WORDING
    _seconds_between_checks = 0.0

    def __init__(self, options: BackendOptions, settings: RemoteSettings) -> None:
        if not options.urls:
            raise ConfigError(f"The {self.kind} backend needs a --backend-url.")
        if len(options.urls) > 1:
            raise ConfigError(f"One {self.kind} backend talks to one server. Put several in a Pool.")
        if taken := [name for name in options.extra if name.casefold() in self.reserved]:
            raise ConfigError(f"The backend's extra options cannot set {taken[0]}, which the worker sets.")
        self._options = options
        self._allowed_extra = settings.allowed_extra
        self._address = locate(options.urls[0], options)
        interval = settings.batch_interval if isinstance(settings, StreamSettings) else 0
        if interval is None:
            interval = options.write_interval
        self._http = HttpClient(self._address.endpoint, traced=True, batch_interval=interval)
        self._health_statuses: dict[str, int] = {}
        # Forgotten at any sign of trouble, so that the next check looks at the whole set-up again.
        self._capabilities: Capabilities | None = None
        self._ready_at: float | None = None
        self._max_total_tokens: int | None = None

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close()

    async def ready(self) -> Capabilities:
        if self._capabilities and time.monotonic() < (self._ready_at or 0) + self._seconds_between_checks:
            return self._capabilities
        async with probing():
            try:
                self._capabilities = await self._describe()
            except BaseException as error:
                # A server that limits the rate of our checks is up.
                if self._capabilities is None or not isinstance(error, BackendOverloaded):
                    self._capabilities = None
                    raise
        self._ready_at, self._max_total_tokens = time.monotonic(), self._capabilities.max_total_tokens
        return self._capabilities

    @abstractmethod
    async def _describe(self) -> Capabilities:
        """Check the server, and ask which model it runs: a restart can fall between two checks.

        Called every second, so check the set-up only while `_capabilities` is `None`.
        """

    async def _check_health(self, route: str) -> Json:
        """The JSON object at a route that fails while the server is loading. Empty if there is none."""
        async with self._http.request("GET", route) as response:
            document = await read_json(response, most=MAX_DOCUMENT_BYTES)
        status = response.status
        if status >= 500:
            raise BackendUnavailable(f"The model server is loading or unhealthy (HTTP {status}).")
        if status == 429:
            raise self._http.status_error(response)
        # A gateway may hide this route. Any steady answer will do, and a change calls for a closer look.
        if status != self._health_statuses.get(route):
            self._health_statuses[route], self._capabilities = status, None
        return document if status == 200 and isinstance(document, dict) else {}

    async def _check_route(self, route: str, *, api: str, known: bool = False) -> None:
        """Check the URL and the credentials, by sending the generation route a body that it must refuse.

        Many servers guard no other route. With `known`, the server is known to have the API, so a 404 in
        JSON means only that the body names no model.
        """
        async with self._http.request("POST", route, {}) as response:
            status = response.status
            self._check_access(status)
            if known and status == 404 and "model" in (message_in(await read_json(response)) or "").lower():
                return
            if status in (404, 405, 501) or (status == 200 and response.content_type == "text/html"):
                problem = f"does not serve {api} POST {route} (HTTP {status})"
                raise self._misconfigured(problem, "check --backend-url and --backend")
            if status in (502, 503, 504):
                raise self._http.status_error(response)

    def _check_access(self, status: int) -> None:
        if status in (401, 403):
            fault = "refused the credentials" if self._http.endpoint.headers else "needs credentials"
            raise self._misconfigured(f"{fault} (HTTP {status})", "check --backend-key and --backend-header")
        if 300 <= status < 400:
            raise self._misconfigured(f"redirects (HTTP {status})", "give its final address as --backend-url")

    def _misconfigured(self, problem: str, advice: str) -> ChatWorkerError:
        if self._ready_at is not None:
            # These settings have worked, and proxies answer like this while a server is replaced.
            return BackendUnavailable(f"The model server {problem}.")
        return ConfigError(f"The model server at {self._http.endpoint} {problem}: {advice}.")

    def _context_tokens(self) -> int | None:
        """The length of the context, as far as the server and the operator have said."""
        return min(filter(None, (self._max_total_tokens, self._options.max_context)), default=None)

    def _extra(self, request: GenerateStreamRequest) -> Json:
        """The job's extra options over the operator's. Raises `InvalidRequest`."""
        allowed = self._allowed_extra
        for name, value in request.parameters.extra.items():
            unlisted = allowed is not None and name not in re.findall(r"[^,\s]+", allowed)
            # A template's arguments can replace its messages, or the template itself.
            arguments = value if name.endswith("_kwargs") and isinstance(value, dict) else ()
            for key in (name, *arguments):
                folded = key.casefold()  # Servers written in Go match JSON keys in any case.
                if unlisted or folded in self.reserved or folded in self.operator_only:
                    raise InvalidRequest(f"a job cannot set {key[:64]!r}", field="extra")
        return self._options.extra | request.parameters.extra

    async def _expect(self, response: Response, content_type: str) -> None:
        """Raises the error that the response stands for, unless it is a success of this type."""
        status = response.status
        if status == 200 and response.content_type == content_type:
            return
        if status in (401, 403, 404, 405):
            self._capabilities = None
        # Only JSON is quoted: a proxy's page says little, and names what is behind it.
        report = await read_json(response)
        message = message_in(report) if isinstance(report, dict | list) else None
        is_refusal = status in (404, 500) and "refusal" in meanings(self._wording, message or "")
        if message and (is_refusal or status in (200, 400, 417, 422, 424)):
            raise reported_error(report, self._http.endpoint, self._wording, refused=status not in (200, 424))
        if status == 429 and fields_of(report).get("code") == "insufficient_quota":
            raise BackendError("The model server's account has no quota left (HTTP 429).")
        raise self._http.status_error(response, message)

    def _payload(self, event: ServerSentEvent) -> Json | None:
        """The event's JSON, `DONE`, or `None` for a keep-alive. Raises an error that the event reports."""
        fields = event.fields
        data = fields.get("data")
        if len(fields) > 1 or data is None:
            if event.name == "error" or "error" in fields:
                text = fields.get("error") or data or ""
                raise reported_error(parse_json(text) or text, self._http.endpoint, self._wording)
            if event.name == "ping":
                return None
        if not data:
            return None
        payload = parse_json(data)
        if not isinstance(payload, dict):
            if data.strip() == "[DONE]":
                return DONE
            raise malformed()
        if payload.get("error") is not None or payload.get("object") == "error":
            raise reported_error(payload, self._http.endpoint, self._wording)
        return payload


def prompt_so_far(request: GenerateStreamRequest) -> str:
    """The prompt with the reply so far, for a server that takes text."""
    if not isinstance(request.inputs, str):
        raise TypeError("this backend takes its input as text")
    return request.inputs + request.generated_text


def given_among(names: Iterable[str], parameters: GenerateStreamParameters) -> Json:
    return {name: value for name in names if (value := getattr(parameters, name)) is not None}
