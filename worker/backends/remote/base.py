"""What the backends for remote servers share: set-up, health checks, `extra` and reported errors."""

import asyncio
import math
import re
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

from worker.backends.base import Backend, BackendOptions
from worker.backends.remote.address import locate
from worker.errors import (
    BackendError,
    BackendOverloaded,
    BackendUnavailable,
    ChatWorkerError,
    ConfigError,
    ContextOverflow,
    InvalidRequest,
    StreamBroken,
)
from worker.interface import Capabilities, GenerateStreamParameters, GenerateStreamRequest
from worker.net.http import HttpClient, Response, parse_json, read_json
from worker.net.sse import ServerSentEvent

READY_TIMEOUT = 10.0
MAX_DOCUMENT_BYTES = 16 * 2**20
UNFINISHED = "The model server ended its stream before the reply was finished."
GIVEN_UP = "The model server gave up the reply, or ended it for an unknown reason."
DONE: dict[str, Any] = {}
"""Stands for the event `[DONE]`. Compare by identity."""

_TRY_LATER = (429, 502, 503, 504)
_MAX_REPORT_CHARS = 2000
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length|prompt is too long|`inputs`.*tokens"
    r"|max_tokens=\d+ cannot be greater",
    re.I,
)
_ERROR_TYPE_STATUSES = {"validation": 400, "invalid_request_error": 400, "rate_limit_error": 429}


class RemoteBackend(Backend):
    """One server. A subclass describes it, and streams from it."""

    kind: ClassVar[str]
    settings: ClassVar[frozenset[str]] = frozenset()
    """The names that it takes in `--backend-option`."""
    reserved: ClassVar[frozenset[str]]
    """What no `extra` may set: the server's names for the prompt, the budget and the answer's form."""
    operator_only: ClassVar[frozenset[str]] = frozenset()
    """What a job's `extra` may not set, though the operator's may."""

    def __init__(self, options: BackendOptions) -> None:
        if not options.urls:
            raise ConfigError(f"The {self.kind} backend needs a --backend-url.")
        if len(options.urls) > 1:
            raise ConfigError(f"One {self.kind} backend talks to one server. Put several in a Pool.")
        known = self.settings | {"allowed_extra"}
        if unknown := options.settings.keys() - known:
            raise ConfigError(
                f"The {self.kind} backend has no --backend-option {min(unknown)}. "
                f"It has {', '.join(sorted(known))}."
            )
        if taken := [name for name in options.extra if name.casefold() in self.reserved]:
            raise ConfigError(f"The backend's extra options cannot set {taken[0]}, which the worker sets.")
        self._options = options
        self._address = locate(options.urls[0], options)
        self._endpoint = self._address.endpoint
        self._http = HttpClient(self._endpoint, traced=True)
        self._health_route = "/health"
        self._health_status: int | None = None
        # Forgotten at any sign of trouble, since the server may come back with another model.
        self._capabilities: Capabilities | None = None
        self._has_been_ready = False

    async def __aexit__(self, *exc_info: object) -> None:
        await self._http.close()

    async def ready(self) -> Capabilities:
        try:
            async with asyncio.timeout(READY_TIMEOUT):
                await self._check_health()
                if self._capabilities is None:
                    self._capabilities = await self._describe()
        except (BackendError, TimeoutError) as error:
            self._capabilities = None
            silence = f"The model server did not answer a health check within {READY_TIMEOUT:g} s."
            raise BackendUnavailable(str(error) or silence) from None
        self._has_been_ready = True
        return self._capabilities

    @abstractmethod
    async def _describe(self) -> Capabilities:
        """Check the set-up, and find out what the server can do. Called at start and after trouble."""

    async def _check_health(self) -> None:
        async with self._http.request("GET", self._health_route) as response:
            await read_json(response)  # A body that was read leaves the connection open for the next check.
        if response.status >= 500:
            raise BackendUnavailable(f"The model server is loading or unhealthy (HTTP {response.status}).")
        # A gateway may hide this route. Any steady answer will do, and a change calls for a closer look.
        if response.status != 429 and response.status != self._health_status:
            self._health_status = response.status
            self._capabilities = None

    async def _check_route(self, route: str, *, api: str, known: bool = False) -> None:
        """Many servers guard only their generation routes, so ask one, with a body that it must refuse.

        `known`: the server has the API, so a 404 in JSON means only that the body names no model.
        """
        async with self._http.request("POST", route, {}) as response:
            status = response.status
            self._check_access(status)
            if known and status == 404 and "model" in (_message_in(await read_json(response)) or "").lower():
                return
            if status in (404, 405, 501) or (status == 200 and response.content_type == "text/html"):
                raise self._misconfigured(
                    f"does not serve {api} POST {route} (HTTP {status})", "check --backend-url and --backend"
                )
            if status in (502, 503, 504):
                raise self._http.status_error(response)

    def _check_access(self, status: int) -> None:
        if status in (401, 403):
            problem = "refused the credentials" if self._endpoint.headers else "needs credentials"
            raise self._misconfigured(
                f"{problem} (HTTP {status})", "check --backend-key and --backend-header"
            )
        if 300 <= status < 400:
            raise self._misconfigured(f"redirects (HTTP {status})", "give its final address as --backend-url")

    def _misconfigured(self, problem: str, advice: str) -> ChatWorkerError:
        if self._has_been_ready:
            # These settings have worked, and proxies answer like this while a server is replaced.
            return BackendUnavailable(f"The model server {problem}.")
        return ConfigError(f"The model server at {self._endpoint} {problem}: {advice}.")

    def _switch(self, name: str, *, default: bool) -> bool:
        value = self._options.settings.get(name, str(default)).lower()
        if value not in ("yes", "true", "1", "no", "false", "0"):
            raise ConfigError(f"--backend-option {name} takes yes or no.")
        return value in ("yes", "true", "1")

    def _extra(self, request: GenerateStreamRequest) -> dict[str, Any]:
        """The job's extra options over the operator's. Raises `InvalidRequest`."""
        allowed = self._options.settings.get("allowed_extra")
        for name, value in request.parameters.extra.items():
            unlisted = allowed is not None and name not in re.findall(r"[^,\s]+", allowed)
            # A template's arguments can replace its messages, or the template itself.
            arguments = value if name.endswith("_kwargs") and isinstance(value, dict) else ()
            for key in (name, *arguments):
                folded = key.casefold()  # Servers written in Go match JSON keys in any case.
                if unlisted or folded in self.reserved or folded in self.operator_only:
                    raise InvalidRequest(f"a job cannot set {key[:64]!r}", field="extra")
        return self._options.extra | request.parameters.extra

    async def _expect_events(self, response: Response) -> None:
        if response.status != 200 or response.content_type != "text/event-stream":
            raise await self._refusal(response)

    async def _refusal(self, response: Response) -> ChatWorkerError:
        status = response.status
        if status in (401, 403, 404, 405):
            self._capabilities = None
        # Only JSON is quoted: a proxy's page says little, and names what is behind it.
        report = await read_json(response)
        message = _message_in(report) if isinstance(report, dict | list) else None
        if message is None:
            return self._http.status_error(response)
        if status in (200, 400, 417, 422, 424):
            return self._reported_error(report, refused=status not in (200, 424))
        if status == 429 and _fields_of(report).get("code") == "insufficient_quota":
            return BackendError("The model server's account has no quota left (HTTP 429).")
        return self._http.status_error(response, message)

    def _payload(self, event: ServerSentEvent) -> dict[str, Any] | None:
        """The event's JSON, `DONE`, or `None` for a keep-alive. Raises an error that the event reports."""
        fields = event.fields
        data = fields.get("data")
        if len(fields) > 1 or data is None:
            if event.name == "error" or "error" in fields:
                text = fields.get("error") or data or ""
                raise self._reported_error(parse_json(text) or text)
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
            raise self._reported_error(payload)
        return payload

    def _reported_error(self, report: object, *, refused: bool = False) -> ChatWorkerError:
        """What the server's own account of a failure means. `refused`: its status blames the request."""
        said = _message_in(report) or "it gave no reason"
        # Judged by its own words, since hiding a key such as "x" garbles them.
        message, said = self._endpoint.quote(said), said[:_MAX_REPORT_CHARS]
        fields = _fields_of(report)
        kind = str(fields.get("error_type") or fields.get("type"))
        status = count(fields.get("code")) or _ERROR_TYPE_STATUSES.get(kind)
        # TGI's OpenAI routes put 422 on every failure, so there only the words tell them apart.
        if "http_status_code" in fields and re.match("Input validation|Template|Missing|Tool", said):
            status = 400
        if status in (401, 403):
            return BackendError("The model server refused this worker's credentials.")
        if status in (429, 503) or kind.startswith("overloaded") or "is overloaded" in said:
            return BackendOverloaded(f"The model server is overloaded: {message}")
        if refused or status in (400, 413, 422):
            too_long = _OVERFLOW.search(f"{kind} {fields.get('code')} {said}")
            return ContextOverflow(message) if too_long else InvalidRequest(message)
        return StreamBroken(f"The model server failed: {message}")


async def read_document(http: HttpClient, route: str) -> tuple[int, dict[str, Any]]:
    """The status of a GET, and its JSON object, which is empty unless the server has this route."""
    async with http.request("GET", route) as response:
        if response.status in _TRY_LATER:
            raise http.status_error(response)
        document = await read_json(response, most=MAX_DOCUMENT_BYTES) if response.status == 200 else None
    return response.status, document if isinstance(document, dict) else {}


def prompt_so_far(request: GenerateStreamRequest) -> str:
    if not isinstance(request.inputs, str):
        raise TypeError("this backend takes its input as text")
    return request.inputs + request.generated_text


def given_among(names: Iterable[str], parameters: GenerateStreamParameters) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(parameters, name)) is not None}


def within_tgi_range(mass: float) -> float:
    """TGI reads a probability mass as a 32-bit float, and refuses one that rounds to 0 or 1."""
    return min(max(mass, 1e-30), 0.9999999)


def malformed() -> BackendError:
    return BackendError("The model server sent an event that is not in the format of its API.")


def version_in(document: dict[str, Any]) -> tuple[int, ...]:
    """Empty if it names none."""
    return tuple(map(int, re.findall(r"\d{1,9}", str(document.get("version")))[:3]))


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**64 else None


def finite(value: object) -> float | None:
    if type(value) is float:
        return value if math.isfinite(value) else None
    return float(value) if type(value) is int and abs(value) < 2**64 else None


def _fields_of(report: object) -> dict[str, Any]:
    """An error's fields, which some servers nest under `error`, and some put in a list."""
    if isinstance(report, list) and report:
        report = report[0]
    if not isinstance(report, dict):
        return {}
    return report["error"] if isinstance(report.get("error"), dict) else report


def _message_in(report: object) -> str | None:
    fields = _fields_of(report)
    candidates = (report, fields.get("error"), fields.get("message"), fields.get("detail"))
    return next((text for text in candidates if isinstance(text, str) and text), None)
