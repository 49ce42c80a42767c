"""OpenTelemetry spans. They record nothing until the process installs a tracer provider."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from worker.errors import ChatWorkerError

Attributes = Mapping[str, str | int | float | list[str] | None]
Annotate = Callable[[Attributes], None]

_TRACER = trace.get_tracer("chat-worker")
_W3C = TraceContextTextMapPropagator()


def trace_headers() -> dict[str, str]:
    """The current span as W3C headers. Baggage is left out, since they go to other people's servers."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return headers


@contextmanager
def span(
    name: str,
    attributes: Attributes | None = None,
    *,
    kind: str = "internal",
    parent: Mapping[str, str] | None = None,
    began_ago: float = 0,
) -> Iterator[Annotate]:
    """A span around the block, which gets a function that adds attributes to it.

    `parent` is what `trace_headers` gave in another process. `began_ago` moves the start back, in seconds.
    """
    with _TRACER.start_as_current_span(
        name,
        context=_W3C.extract(parent) if parent else None,
        kind=trace.SpanKind[kind.upper()],
        start_time=time.time_ns() - int(began_ago * 1e9),
        # An exception's message may quote a chat.
        record_exception=False,
        set_status_on_exception=False,
    ) as current:

        def annotate(attributes: Attributes) -> None:
            current.set_attributes({key: value for key, value in attributes.items() if value is not None})
            if attributes.get("error.type"):
                current.set_status(trace.StatusCode.ERROR)

        annotate(attributes or {})
        try:
            yield annotate
        except Exception as error:
            kind_of_error = error.code if isinstance(error, ChatWorkerError) else type(error).__name__
            annotate({"error.type": kind_of_error})
            raise
